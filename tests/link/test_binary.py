import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.link.roundtrip import through, vectors


def test_onebit_has_two_means_for_each_index_of_the_first_axis():
    x = np.array([[1.0, 3.0, -2.0, 0.0], [5.0, 7.0, 6.0, 2.0]])
    assert through("onebit", x).tolist() == [[2, 2, -1, -1], [5, 5, 5, 5]]
    assert through("onebit", x.ravel()).tolist() == [4, 4, -1, -1, 4, 4, 4, 4]


@given(vectors, st.integers(1, 70))
def test_onebit_keeps_each_groups_sum_and_errs_at_right_angles(x, bucket):
    x = x.astype(float)
    sent, scale = through(f"onebit(bucket={bucket})", x), np.abs(x).sum()
    sums = np.add.reduceat(x - sent, range(0, x.size, bucket))
    assert np.abs(sums).max() <= 1e-6 * scale
    assert abs((x - sent) @ sent) <= 1e-6 * (x @ x)


def test_sign_by_hand_with_a_short_last_bucket():
    x = [1.0, -3.0, 0.0, 4.0, -8.0]
    assert through("sign(bucket=2)", x).tolist() == [2, -2, -2, 2, -8]


@given(vectors)
def test_no_other_scale_gives_signs_less_error(x):
    x = x.astype(float)
    sent = through("sign", x)
    assert all(np.sum((x - sent) ** 2) <= np.sum((x - c * sent) ** 2) for c in (0.99, 1.01))
