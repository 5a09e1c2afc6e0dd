import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from strategies.compression import PayloadError
from strategies.compression.symbols import read_symbols, write_symbols
from strategies.compression.wire import Reader, sized


@given(width=st.integers(0, 40), count=st.integers(0, 700), skewed=st.booleans())
def test_round_trip_in_no_more_than_the_fixed_width(width, count, skewed):
    rng = np.random.default_rng(count)
    symbols = rng.integers(2**width, size=count) * (rng.random(count) < (0.05 if skewed else 1))
    data = write_symbols(symbols)
    reader = Reader(data)
    assert np.array_equal(read_symbols(reader, count), symbols)
    reader.finish()
    assert len(data) <= 1 + (count * width + 7) // 8


def test_packed_by_hand():
    assert write_symbols(np.array([1, 2, 3, 0])) == bytes([2, 0b00_11_10_01])


def test_a_stream_that_inflates_past_the_count_is_refused():
    bomb = zlib.compress(bytes(10**7), wbits=-15)
    with pytest.raises(PayloadError, match="wrong number of symbols"):
        read_symbols(Reader(bytes([64 + 8]) + sized(bomb)), 100)
