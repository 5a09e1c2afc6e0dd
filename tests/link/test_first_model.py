"""The first model of an app whose nodes have none of it, or some."""

import numpy as np
import pytest
from flwr.app import ArrayRecord
from flwr.common import ndarrays_to_parameters
from flwr.server import strategy as older
from flwr.serverapp.strategy import FedAvg
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from tests.link import digits
from tests.link.test_two_lines import GOAL, NOISE, federate, learn
from thinwire_link import Compressed, CompressionMod, PayloadError
from thinwire_link.protocol import first_model

arrays = npst.arrays(
    st.sampled_from(["f2", "f4", "f8", "i8", "u1", "?"]), npst.array_shapes(min_dims=0, min_side=0)
)


def strategy(**options):
    return Compressed(FedAvg(fraction_evaluate=0), "budget(bytes=200)", **options)


@given(st.lists(arrays, max_size=4))
def test_packing_loses_no_bit(found):
    model = {str(n): array for n, array in enumerate([*found, *found, NOISE])}
    back = first_model.unpack(first_model.pack(model, model), model, {})
    assert [a.tobytes() for a in back.values()] == [a.tobytes() for a in model.values()]


@given(st.data())
def test_a_damaged_first_model_is_refused_or_has_the_layout(data):
    model = {"a": NOISE[:9], "b": np.ones(40, "f4"), "c": NOISE[:9]}
    payload = bytearray(first_model.pack(model, model))
    payload[data.draw(st.integers(0, len(payload) - 1))] = data.draw(st.integers(0, 255))
    try:
        back = first_model.unpack(bytes(payload), model, {})
    except PayloadError:
        return
    assert [a.shape for a in back.values()] == [a.shape for a in model.values()]


@pytest.mark.parametrize("draw", ["normal", "uniform"])
def test_a_random_start_takes_about_three_bits_and_keeps_its_spread(draw, rng):
    array = (
        rng.normal(0, 1, (300, 200)) if draw == "normal" else rng.uniform(-1, 1, (300, 200))
    ).astype("f4")
    coarse = first_model.rounded(array)
    assert 8 * len(first_model.pack({"w": coarse}, ["w"])) / array.size < 3.3
    assert coarse.std() == pytest.approx(array.std(), rel=0.02)


def test_a_trained_matrix_keeps_each_value_at_any_scale(rng):
    array = (GOAL + NOISE) * 10.0 ** rng.integers(-6, 3, 40).astype("f4")
    np.testing.assert_allclose(first_model.rounded(array), array, rtol=1 / 64)
    assert np.array_equal(first_model.rounded(NOISE.ravel()), NOISE.ravel())


@pytest.mark.parametrize("exact", [False, True])
def test_every_node_starts_from_the_rounded_model_or_from_the_exact_one(exact, caplog):
    seen = []
    wrapper = strategy(first_model="exact" if exact else "rounded")
    _, grid = federate({"kernel": NOISE}, lambda m: seen.append(m["kernel"]) or m, wrapper, 1)
    expected = NOISE if exact else first_model.rounded(NOISE)
    assert [np.array_equal(kernel, expected) for kernel in seen] == [True] * 3
    assert (grid.bytes < 3 * NOISE.nbytes / 6) != exact
    assert ('pass first_model="exact"' in caplog.text) != exact


@pytest.mark.parametrize("form", [dict, lambda m: lambda context: m])
def test_only_the_arrays_that_a_node_lacks_are_sent(form, rng):
    base, seen = rng.normal(size=(300, 300)).astype("f4"), []
    mod = CompressionMod(initial=form({"other": GOAL, "kernel": NOISE, "base": base}))
    step = lambda model: seen.append(model["base"]) or learn(model)  # noqa: E731
    model, grid = federate({"base": base, "kernel": 0 * GOAL}, step, strategy(), 3, [mod])
    assert all(np.array_equal(found, base) for found in (*seen, model["base"]))
    assert grid.bytes < 3 * (700 + 5 * 200)


def test_a_list_of_arrays_is_a_first_model_too():
    mods = [CompressionMod(initial=digits.first())]
    _, grid = digits.run(strategy(), mods, rounds=1, nodes=2)
    assert grid.bytes < 2 * (400 + 200)
    assert list(ArrayRecord(digits.first())) == list(mods[0].initial)


def test_a_strategy_that_was_built_with_the_first_model_does_not_take_its_rounding_for_a_step():
    inner = older.FedAdam(initial_parameters=ndarrays_to_parameters(digits.first()))
    wrapper, mods = Compressed(inner, "budget(ratio=20)"), [CompressionMod()]
    model, _ = digits.run_older(wrapper, mods, rounds=2, nodes=2, step=lambda w, _: w)
    assert np.array_equal(model[0], first_model.rounded(digits.first()[0]))
