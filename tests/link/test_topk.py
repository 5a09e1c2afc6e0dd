import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.federations import Federation, link_of
from tests.link.roundtrip import through, vectors
from thinwire_link import PayloadError, parse
from thinwire_link.codecs.topk import read_positions, write_positions
from thinwire_link.entropy.wire import Reader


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


def test_a_position_outside_the_array_is_refused():
    with pytest.raises(PayloadError, match="outside"):
        read_positions(Reader(write_positions(np.array([2, 5]))), 5)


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
