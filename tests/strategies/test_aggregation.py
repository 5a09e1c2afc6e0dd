import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from strategies.aggregation import parse
from thinwire_link import ModelLayout


def aggregate(text, values, weights=None, dtype=np.float32):
    total = parse(text)({"w": np.zeros((), dtype)})
    for value, weight in zip(values, weights or [1] * len(values), strict=True):
        total.add({"w": np.array(value, dtype)}, weight)
    result = total.result()["w"]
    assert (result.shape, result.dtype) == ((), float if result.dtype.kind == "f" else dtype)
    return result.astype(dtype)


def test_by_hand():
    values, claims = [100, 1, 2, 6, -50], [10**9, 1, 1, 1, 1]
    assert aggregate("mean", values, claims) == 100
    assert aggregate("median", values, claims) == 2
    assert aggregate("trimmed-mean", values, claims) == 3
    assert aggregate("trimmed-mean(fraction=0.19)", values) == np.float32(11.8)
    assert aggregate("median", [1, 2, 5, 9]) == 3.5


def test_integers_take_the_lower_middle_exactly():
    assert (
        aggregate("trimmed-mean", [2**62 + 1, 0, 2**62 + 3, 2**63 - 1], dtype=np.int64) == 2**62 + 1
    )


@given(st.lists(st.floats(-6e4, 6e4, width=16), min_size=1, max_size=30))
def test_the_median_is_numpys_even_in_half_precision(values):
    assert aggregate("median", values, dtype=np.float16) == np.float16(np.median(values))


@pytest.mark.parametrize("text", ["median", "trimmed-mean(fraction=0.3)"])
@given(st.lists(st.floats(-(2.0**100), 2.0**100, width=32), min_size=3, max_size=3))
def test_three_bad_values_of_ten_cannot_leave_the_range_of_the_rest(text, bad):
    assert 1 <= aggregate(text, [*bad, *range(1, 8)]) <= 7


def test_a_step_keeps_variances_positive_and_leaves_integers_whole():
    model, target, origin = (
        {"w": np.array(w), "variance": np.array(variance), "count": np.array(count)}
        for w, variance, count in ((1.0, 0.25, 4), (0.5, 0.125, 9), (3.0, 3.0, 7))
    )
    layout = ModelLayout(exact=frozenset({"variance"}))
    change = layout.change(target, origin)
    assert layout.applied(model, change, 0.5) == {"w": -0.25, "variance": 0.1875, "count": 9}
    assert layout.applied(model, change, 4) == {"w": -9, "variance": 0.125, "count": 9}
