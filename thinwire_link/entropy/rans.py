"""A range ANS coder with a fixed table, for long arrays: ten times the arithmetic coder's speed."""

import numpy as np
from numpy.typing import NDArray

from thinwire_link.common.errors import PayloadError
from thinwire_link.entropy.compiler import compiled

_PRECISION = 16
TOTAL = 1 << _PRECISION
"""What a table's frequencies sum to."""
_LOWEST = 1 << 31
_STATE_BYTES = 5


def table_for(counts: NDArray) -> NDArray[np.int64] | None:
    """Return frequencies in proportion to `counts`, or None if too many symbols are rare."""
    table: NDArray[np.int64] = np.maximum(counts * TOTAL // counts.sum(), counts > 0)
    table[counts.argmax()] += TOTAL - table.sum()
    return table if table[counts.argmax()] > 0 else None


def encode(symbols: NDArray[np.int64], table: NDArray[np.int64]) -> bytes:
    """Return the stream for `symbols`, whose frequencies are `table`."""
    buffer = np.empty(2 * symbols.size + _STATE_BYTES + 1, np.uint8)
    return buffer[_encode(symbols, table, np.cumsum(table) - table, buffer) :].tobytes()


def decode(stream: memoryview, table: NDArray[np.int64], symbols: NDArray[np.int64]) -> None:
    """Fill `symbols` from an untrusted stream and table."""
    if table.sum() != TOTAL:
        raise PayloadError("the payload's table of symbols is corrupt")
    slot_symbols = np.repeat(np.arange(table.size, dtype=np.uint16), table)
    buffer = np.frombuffer(stream, np.uint8).copy()
    if not _decode(buffer, table, np.cumsum(table) - table, slot_symbols, symbols):
        raise PayloadError("the payload holds the wrong number of symbols")


@compiled
def _encode(symbols: NDArray, table: NDArray, starts: NDArray, buffer: NDArray) -> int:
    """Write backwards from the buffer's end, and return where the stream begins."""
    state, place = np.uint64(_LOWEST), buffer.size
    for index in range(symbols.size - 1, -1, -1):
        frequency, start = np.uint64(table[symbols[index]]), np.uint64(starts[symbols[index]])
        while state >= frequency * np.uint64(_LOWEST >> _PRECISION << 8):
            place -= 1
            buffer[place] = state & np.uint64(0xFF)
            state >>= np.uint64(8)
        state += state // frequency * (np.uint64(TOTAL) - frequency) + start
    for shift in range(0, 8 * _STATE_BYTES, 8):
        place -= 1
        buffer[place] = state >> np.uint64(shift) & np.uint64(0xFF)
    return place


@compiled
def _decode(
    buffer: NDArray, table: NDArray, starts: NDArray, slot_symbols: NDArray, symbols: NDArray
) -> bool:
    """Return whether the stream ends with the last symbol, in the state that it began with."""
    state = place = 0
    for index in range(symbols.size + 1):
        while state < _LOWEST:
            if place == buffer.size:
                return False
            state = state << 8 | buffer[place]
            place += 1
        if index < symbols.size:
            slot = state & TOTAL - 1
            symbols[index] = symbol = slot_symbols[slot]
            state = table[symbol] * (state >> _PRECISION) + slot - starts[symbol]
    return state == _LOWEST and place == buffer.size
