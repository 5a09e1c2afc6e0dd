import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.federations import Federation, link_of
from tests.link.roundtrip import through, vectors
from thinwire_link import PayloadError, parse
from thinwire_link.entropy.symbols import write_symbols
from thinwire_link.entropy.wire import Reader, varint


def test_selects_over_all_tensors_together():
    first, second = through("topk(k=3)", [5.0, -6.0, 7.0], [1.0, 2.0])
    assert (first.tolist(), second.tolist()) == ([5, -6, 7], [0, 0])


def test_ties_keep_exactly_k():
    first, second = through("topk(k=3)", [1.0, -1.0], [1.0, 2.0, 1.0])
    assert (first.tolist(), second.tolist()) == ([1, -1], [0, 2, 0])


def test_a_fraction_counts_all_values_and_keeps_at_least_one():
    x = np.arange(1.0, 201.0)
    assert np.count_nonzero(through("topk(fraction=0.1)", x)) == 20
    assert np.flatnonzero(through("topk(fraction=1e-9)", x)).tolist() == [199]


@given(vectors, st.integers(1, 70), st.integers(1, 12))
def test_quantizes_the_sparse_tensor_as_uniform_does(x, k, bits):
    expected = through(f"uniform(bits={bits})", through(f"topk(k={k})", x))
    assert np.array_equal(through(f"topk(k={k}, bits={bits})", x), expected)


@given(vectors, st.integers(1, 70))
def test_contracts(x, k):
    error = np.sum((x - through(f"topk(k={k})", x)).astype(float) ** 2)
    assert error <= max(0, 1 - k / x.size) * np.sum(x.astype(float) ** 2) * (1 + 1e-9)


def test_size_follows_k_and_not_the_model(rng):
    x = rng.normal(size=600_000).astype(np.float32)
    assert len(parse("topk(k=600, bits=8)").encode([x], 0)) < 600 * 2.7


@pytest.mark.parametrize("text", ["topk(k=2)", "ternary"])
def test_a_position_outside_the_array_is_refused(text):
    positions_2_and_5 = varint(2) + write_symbols(np.array([2, 2]))
    with pytest.raises(PayloadError, match="outside"):
        parse(text).read(Reader(positions_2_and_5), [np.zeros(5)], 0)


def test_the_schedule_runs_from_k_towards_final_k_over_the_run():
    def step(shard, number, weights):
        return {"w": weights["w"] + np.arange(1, 13)}

    link = link_of("topk(k=10, final_k=1)", error_feedback="off", rounds=4)
    federation, kept = Federation({"w": np.zeros(12)}, step, 1, link), []
    for _ in range(4):
        before = federation.weights["w"]
        federation.round()
        kept.append(np.count_nonzero(federation.weights["w"] - before))
    assert kept == [10, 7, 5, 3]


def test_ternary_selects_over_all_tensors_and_takes_each_ones_mean():
    first, second = through("ternary(fraction=0.5)", [5.0, -7.0, 1.0], [2.0, -9.0, 0.0])
    assert (first.tolist(), second.tolist()) == ([6, -6, 0], [0, -9, 0])


@given(vectors, st.floats(0.01, 1))
def test_ternary_keeps_the_places_of_top_k_and_errs_at_right_angles(x, fraction):
    x = x.astype(float)
    sent = through(f"ternary(fraction={fraction})", x)
    assert np.array_equal(np.sign(sent), np.sign(through(f"topk(fraction={fraction})", x)))
    assert abs((x - sent) @ sent) <= 1e-6 * (x @ x)


def test_ternary_a_value_costs_its_position_and_a_sign(rng):
    ideal = 2000 * (np.log2(100) + np.log2(np.e) + 1) / 8
    assert len(parse("ternary").encode([rng.normal(size=200_000)], 0)) < 1.05 * ideal
