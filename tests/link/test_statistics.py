"""Batch-norm statistics within a budget."""

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg
from hypothesis import given
from hypothesis import strategies as st

from tests.link.test_two_lines import GOAL, distance, federate, learn
from thinwire_link import Compressed, CompressionMod, PayloadError
from thinwire_link.common import records
from thinwire_link.protocol import statistics

ONES, ZEROS, KERNEL, COUNT = np.ones(8, "f4"), np.zeros(8, "f4"), np.ones((8, 8), "f4"), np.array(0)
PAIR = (("mean", "var"),)


@pytest.mark.parametrize(
    ("arrays", "variances"),
    [
        ([KERNEL, ZEROS, ONES, ZEROS, ZEROS, ONES, KERNEL], ["5"]),
        ([KERNEL, ONES, ZEROS, ZEROS, ONES, ZEROS, KERNEL], ["4"]),  # Keras, before a PReLU
        ([KERNEL, ZEROS, ONES, COUNT, ONES / 4], ["2"]),  # PyTorch, affine=False, before a PReLU
        ([KERNEL, ZEROS, ONES, ZEROS, ONES, ZEROS, KERNEL], []),  # Two layer norms
        ([KERNEL, ZEROS, ONES, ZEROS, KERNEL], []),
    ],
)
def test_unnamed_statistics_are_found_by_their_place(arrays, variances):
    found = statistics.find({str(n): array for n, array in enumerate(arrays)})
    assert found == tuple((str(int(name) - 1), name) for name in variances)


@pytest.mark.parametrize("name", ["bn.running_{}", "bn/moving_{}", "stats/Norm_0/{}"])
@pytest.mark.parametrize("word", ["var", "variance"])
def test_named_statistics_are_found_in_any_order(name, word):
    model = {name.format(word): ONES, "variety": ONES, "prelu": ONES, name.format("mean"): ZEROS}
    assert statistics.find(model) == ((name.format("mean"), name.format(word)),)


def test_named_scales_are_no_statistics():
    assert not statistics.find({f"norm{n}.weight": ONES for n in range(3)})


def test_ones_that_may_be_a_variance_or_a_scale_are_doubtful():
    assert statistics.doubtful({"0": KERNEL, "1": ZEROS, "2": ONES, "3": KERNEL}) == {"2"}
    assert not statistics.doubtful({"0": KERNEL, "1": ZEROS, "2": ONES, "3": ZEROS})


def through(new, base, room):
    payload = statistics.encode(new, base, PAIR, room)
    return statistics.decode(payload, base, list(new), PAIR), len(payload)


def test_with_room_a_mean_is_within_a_sixteenth_of_sigma_at_any_scale(rng):
    sigmas = (10.0 ** rng.uniform(-2, 4, 500)).astype("f4")
    base = {"mean": 0 * sigmas, "var": sigmas**2, "count": np.array(7)}
    new = {"mean": sigmas * rng.normal(0, 0.3, 500).astype("f4"), "count": np.array(12)}
    new["var"] = base["var"] * rng.uniform(0.5, 2, 500).astype("f4")
    found, size = through(new, base, 10_000)
    assert np.abs((found["mean"] - new["mean"]) / np.sqrt(new["var"])).max() < 1 / 16
    np.testing.assert_allclose(found["var"], new["var"], rtol=1 / 8)
    assert (found["count"], size < 1000 * 5 / 8) == (12, True)


@given(st.integers(0, 300), st.sampled_from(["f2", "f4", "f8"]), st.integers(0, 99))
def test_the_room_is_kept_and_no_variance_is_negative(room, dtype, seed):
    rng = np.random.default_rng(seed)
    base, new = (
        {"mean": rng.normal(size=99).astype(dtype), "var": (rng.random(99) ** 30).astype(dtype)}
        for _ in range(2)
    )
    new["var"][:9] = -1
    found, size = through(new, base, room)
    assert size <= room + through(new, base, 0)[1]
    assert (found["var"] >= 0).all()


def test_altered_statistics_are_refused():
    base = {"mean": ZEROS, "var": ONES}
    payload = statistics.encode({"mean": ONES, "var": 2 * ONES}, base, PAIR, 99)
    for place in range(1, len(payload)):
        with pytest.raises(PayloadError):
            statistics.decode(payload[:place] + payload[place + 1 :], base, list(base), PAIR)


def test_statistics_of_several_budgets_do_not_bound_the_ratio_and_converge(rng):
    true = {"n.running_mean": rng.normal(size=128), "n.running_var": rng.uniform(0.1, 9, 128)}

    def step(model):
        return learn(model) | {n: 0.5 * (model[n] + true[n]).astype("f4") for n in true}

    first = {
        "kernel": 0 * GOAL,
        "n.running_mean": np.zeros(128, "f4"),
        "n.running_var": np.ones(128, "f4"),
    }
    model, _ = federate(
        first, step, Compressed(FedAvg(fraction_evaluate=0), "budget(bytes=300)"), 25
    )
    assert distance(model["kernel"]) < 0.05
    np.testing.assert_allclose(model["n.running_var"], true["n.running_var"], rtol=0.2)
    np.testing.assert_allclose(model["n.running_mean"], true["n.running_mean"], atol=0.3)


def test_statistics_taken_on_the_shared_model_replace_the_trained_ones_and_allow_the_lookahead():
    shared, trained = [], []

    def measure(arrays, context):
        shared.append((model := records.from_record(arrays))["kernel"])
        return model | {"mean": ZEROS + model["kernel"][0, 0]}

    def step(model):
        trained.append(model["kernel"])
        return learn(model) | {"mean": ZEROS + 99}

    strategy = Compressed(FedAvg(fraction_evaluate=0), "budget(bytes=500)")
    first = {"kernel": 0 * GOAL, "mean": ZEROS, "var": ONES}
    model, _ = federate(first, step, strategy, 3, [CompressionMod(statistics=measure)])
    np.testing.assert_allclose(model["mean"], shared[-1][0, 0], rtol=1e-5)
    assert not np.array_equal(shared[-1], trained[-1])
