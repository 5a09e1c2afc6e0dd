import numpy as np
from hypothesis import given

from tests.link.roundtrip import through, vectors
from thinwire_link import parse


@given(vectors)
def test_none_returns_every_bit_for_five_bytes_more(x):
    assert through("none", x).tobytes() == x.tobytes()
    assert len(parse("none").encode([x], 0)) == x.nbytes + 5


@given(vectors)
def test_float16_is_the_cast_in_two_bytes_a_value(x):
    assert np.array_equal(through("float16", x), x.astype(np.float16))
    assert len(parse("float16").encode([x], 0)) == 2 * x.size + 6


def test_float16_keeps_values_above_its_range():
    x = np.array([65505, -1e9, 3e6], np.float32)
    np.testing.assert_allclose(through("float16", x), x, rtol=2**-11)
