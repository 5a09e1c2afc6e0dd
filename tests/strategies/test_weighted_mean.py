import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from strategies.aggregation import WeightedMean


def mean(values, weights, dtype):
    total = WeightedMean({"w": np.zeros((), dtype)})
    for value, weight in zip(values, weights, strict=True):
        total.add({"w": np.array(value, dtype)}, weight)
    result = total.result()["w"]
    assert (result.dtype, result.shape) == (float if result.dtype.kind == "f" else dtype, ())
    return result.astype(dtype).item()


@pytest.mark.parametrize(
    ("values", "weights", "dtype", "expected"),
    [
        ([1, 2, 6], [5, 5, 5], np.float32, 3),
        ([0, 10], [3, 1], np.float32, 2.5),
        ([60000, 60000], [1000, 1000], np.float16, 60000),
        ([1, 2], [1, 1], np.int64, 2),
        ([2, 3], [1, 1], np.int64, 2),
        ([-1, -2, -2], [1, 1, 1], np.int8, -2),
        ([2**62 + 1, 2**62 + 1], [7, 9], np.int64, 2**62 + 1),
        ([True, True, False], [1, 1, 1], np.bool_, True),
    ],
)
def test_hand_computed(values, weights, dtype, expected):
    assert mean(values, weights, dtype) == expected


@given(st.floats(width=32, allow_nan=False, allow_infinity=False), st.integers(1, 10**9))
def test_one_node_gets_its_own_weights_back(value, weight):
    assert mean([value], [weight], np.float32) == value


@given(st.lists(st.integers(1, 1000), min_size=3, max_size=3), st.integers(2, 1000))
def test_scaling_all_counts_changes_nothing(counts, factor):
    values = [0.1, -7.3, 2.2]
    scaled = [factor * count for count in counts]
    assert mean(values, counts, np.float32) == mean(values, scaled, np.float32)
