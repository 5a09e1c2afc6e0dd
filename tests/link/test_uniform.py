import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.link.roundtrip import through, vectors
from thinwire_link import parse

any_bits = st.integers(1, 31)


def test_by_hand_with_ties_to_even_and_five_levels_for_two_bits():
    x = np.array([-2, -1.5, -0.5, 0.4, 0.6, 1.5, 2], np.float32)  # Δ = 4 / 4
    assert through("uniform(bits=2)", x).tolist() == [-2, -2, 0, 0, 1, 2, 2]


def test_each_tensor_has_its_own_step():
    large, small = through("uniform(bits=1)", [-8.0, 3.0, 8.0], [0.0, 0.2, 0.3, 1.0])
    assert (large.tolist(), small.tolist()) == ([-8, 0, 8], [0, 0, 0.5, 1])


@given(vectors, any_bits)
def test_error_is_at_most_half_a_step_and_zeros_stay(x, bits):
    x = x.astype(np.float64)
    step = (abs(x.min()) + abs(x.max())) / 2**bits
    decoded = through(f"uniform(bits={bits})", x)
    assert np.abs(decoded - x).max() <= step / 2 * (1 + 1e-5)
    assert not decoded[x == 0].any()


@given(vectors, any_bits, st.integers(-20, 20))
def test_commutes_with_powers_of_two(x, bits, power):
    text, x = f"uniform(bits={bits})", x.astype(np.float64)
    assert np.array_equal(through(text, x * 2.0**power), through(text, x) * 2.0**power)


@given(vectors)
def test_32_bits_is_the_identity(x):
    assert through("uniform(bits=32)", x).tobytes() == x.tobytes()


@given(st.floats(-1e4, 1e4, width=32), any_bits)
def test_a_constant_is_exact(value, bits):
    assert through(f"uniform(bits={bits})", np.full(4, value, np.float32)).tolist() == [value] * 4


@pytest.mark.parametrize("bits", [1, 2, 4, 8, 12, 16, 24, 31])
def test_values_spread_evenly_cost_under_one_bit_more(bits, rng):
    x = rng.uniform(-1, 1, 50_000).astype(np.float32)
    assert len(parse(f"uniform(bits={bits})").encode([x], 0)) < x.size * (bits + 1) / 8
