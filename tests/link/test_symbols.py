import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.link.roundtrip import entropy
from thinwire_link import PayloadError
from thinwire_link.entropy.symbols import read_symbols, write_symbols
from thinwire_link.entropy.wire import Reader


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


def test_an_unknown_method_is_refused():
    with pytest.raises(PayloadError, match="unknown symbol code"):
        read_symbols(Reader(bytes([64 + 8, 0])), 100)


SOURCES = {
    "rare ones": lambda rng, count: rng.random(count) < 0.01,
    "coin": lambda rng, count: rng.random(count) < 0.5,
    "ternary": lambda rng, count: rng.choice(3, count, p=[0.05, 0.9, 0.05]),
    "even ternary": lambda rng, count: rng.integers(3, size=count),
    "seven levels": lambda rng, count: np.rint(rng.normal(3, 0.9, count)).clip(0, 6),
    "constant": lambda rng, count: np.full(count, 5),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("count", [1, 8, 30, 200, 3000, 100_000])
def test_within_five_percent_of_the_entropy_and_a_few_bytes(source, count, rng):
    symbols = SOURCES[source](rng, count).astype(np.int64)
    data = write_symbols(symbols)
    assert len(data) <= 1.05 * entropy(symbols) / 8 + 8
    assert np.array_equal(read_symbols(Reader(data), count), symbols)


@pytest.mark.parametrize("count", [3000, 100_000])
def test_long_arrays_of_a_wide_alphabet_are_as_near_to_the_entropy(count, rng):
    for symbols in (np.rint(rng.normal(128, 30, count)).clip(0, 256), rng.geometric(0.02, count)):
        assert len(write_symbols(symbols)) <= 1.05 * entropy(symbols) / 8 + 8


def test_the_rans_code_of_long_arrays_is_pinned():
    symbols = np.arange(5000) ** 2 % 97 // 40
    data = write_symbols(symbols)
    assert (data[0] >> 6, len(data), zlib.crc32(data)) == (3, 969, 1659974940)
    assert np.array_equal(read_symbols(Reader(data), 5000), symbols)
