import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.link.roundtrip import through, vectors
from thinwire_link import parse


def test_selects_over_all_tensors_and_takes_each_ones_mean():
    first, second = through("ternary(fraction=0.5)", [5.0, -7.0, 1.0], [2.0, -9.0, 0.0])
    assert (first.tolist(), second.tolist()) == ([6, -6, 0], [0, -9, 0])


@given(vectors, st.floats(0.01, 1))
def test_keeps_the_places_of_top_k_and_errs_at_right_angles(x, fraction):
    x = x.astype(float)
    sent = through(f"ternary(fraction={fraction})", x)
    assert np.array_equal(np.sign(sent), np.sign(through(f"topk(fraction={fraction})", x)))
    assert abs((x - sent) @ sent) <= 1e-6 * (x @ x)


def test_a_value_costs_its_position_and_a_sign(rng):
    ideal = 2000 * (np.log2(100) + np.log2(np.e) + 1) / 8
    assert len(parse("ternary").encode([rng.normal(size=200_000)], 0)) < 1.05 * ideal
