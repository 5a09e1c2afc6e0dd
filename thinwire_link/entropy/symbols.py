"""Lossless coding of an array of small non-negative integers whose length both ends know."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from thinwire_link.common.errors import PayloadError
from thinwire_link.entropy import arithmetic, rans
from thinwire_link.entropy.arithmetic import Coder, code_bit, exhausted
from thinwire_link.entropy.compiler import compiled
from thinwire_link.entropy.rates import entropy
from thinwire_link.entropy.wire import Reader, sized, varint

MAX_WIDTH = 40
_WIDTH_BITS = 6
_RANS_MIN_COUNT = 4096
_RANS_MAX_WIDTH = 16
_RANS_MAX_EXCESS = 1.02
"""rANS is used where it comes this near to the entropy, its table included."""

# The contexts: equal to the centre; below it; then for each side, the length of the distance in
# bits, and for each length a tree of the distance's leading bits.
_TREE_BITS = 7
_LENGTHS = 2
_TREES = _LENGTHS + 2 * MAX_WIDTH
_TREE_PRIOR = 12  # Neighbouring symbols are about equally likely until many have shown otherwise.


class _Method(IntEnum):
    PACKED = 0
    ARITHMETIC = 2
    RANS = 3


def write_symbols(symbols: NDArray) -> bytes:
    """Write symbols entropy-coded, or bit-packed where that is no longer.

    >>> read_symbols(Reader(write_symbols(np.array([0, 2, 1, 2]))), 4)
    array([0, 2, 1, 2])
    """
    return _write(np.require(symbols, np.int64, ["C", "W"]), symbols.size >= _RANS_MIN_COUNT)


def _write(symbols: NDArray[np.int64], try_rans: bool) -> bytes:
    width = int(symbols.max(initial=0)).bit_length()
    packed_size = (symbols.size * width + 7) // 8
    method, body = _Method.RANS, None
    if try_rans and 0 < width <= _RANS_MAX_WIDTH:
        body = _rans_coded(symbols)
    if width and body is None:
        method, body = _Method.ARITHMETIC, _arithmetic_coded(symbols, width, packed_size)
    if body is None or len(body) >= packed_size:
        planes = [(symbols >> shift).astype(np.uint8) for shift in range(0, width, 8)]
        method, body = _Method.PACKED, _pack(planes, width)
    return bytes([method << _WIDTH_BITS | width]) + body


def _rans_coded(symbols: NDArray[np.int64]) -> bytes | None:
    counts = np.bincount(symbols)
    if (table := rans.table_for(counts)) is None:
        return None
    body = varint(table.size) + _write(table, False) + sized(rans.encode(symbols, table))
    return body if 8 * len(body) <= _RANS_MAX_EXCESS * entropy(counts) else None


def _arithmetic_coded(symbols: NDArray[np.int64], width: int, capacity: int) -> bytes | None:
    sample = np.sort(symbols[:: symbols.size // _RANS_MIN_COUNT | 1])
    centre = int(sample[sample.size // 2])
    coder, buffer = arithmetic.start_writing(capacity)
    _code(coder, buffer, _new_counts(width), symbols, centre, width, False)
    stream = arithmetic.finish_writing(coder, buffer)
    return stream and varint(centre) + sized(stream)


def read_symbols(reader: Reader, count: int, alphabet: int | None = None) -> NDArray[np.int64]:
    """Read `count` symbols, all below `alphabet`. The memory taken depends on `count` alone."""
    symbols = _read(reader, count, alphabet, max(_Method))
    if reader.rates:
        reader.rates.add_symbols(symbols, alphabet or int(symbols.max(initial=0)) + 1)
    return symbols


def _read(reader: Reader, count: int, alphabet: int | None, last: _Method) -> NDArray[np.int64]:
    method, width = divmod(reader.take(1)[0], 1 << _WIDTH_BITS)
    if width > MAX_WIDTH or method > last or method not in list(_Method):
        raise PayloadError("the payload names an unknown symbol code")
    symbols = np.zeros(count, np.int64)
    if method == _Method.RANS:
        table = _read(reader, reader.varint(2**_RANS_MAX_WIDTH), None, _Method.ARITHMETIC)
        rans.decode(reader.sized(), table, symbols)
    elif method == _Method.ARITHMETIC:
        centre = reader.varint(2**width - 1)
        coder, buffer = arithmetic.start_reading(reader.sized())
        _code(coder, buffer, _new_counts(width), symbols, centre, width, True)
        arithmetic.finish_reading(coder, buffer)
    else:
        for plane in reversed(_unpack(reader, count, width)):
            symbols <<= 8
            symbols |= plane
    if symbols.min(initial=0) < 0 or symbols.max(initial=0) >= (alphabet or 2**width):
        raise PayloadError("the payload holds a symbol outside its alphabet")
    return symbols


def _new_counts(width: int) -> NDArray[np.int32]:
    counts = np.full((_TREES + (2 * (width + 1) << _TREE_BITS), 2), _TREE_PRIOR, np.int32)
    counts[:_TREES] = arithmetic.PRIOR_COUNT
    return counts


@compiled
def _code(
    coder: Coder,
    buffer: NDArray[np.uint8],
    counts: NDArray[np.int32],
    symbols: NDArray[np.int64],
    centre: int,
    width: int,
    reading: bool,
) -> None:
    """Write `symbols`, or read into them, each as its side of the centre and its distance."""
    for place in range(symbols.size):
        offset = symbols[place] - centre
        wanted, found = abs(offset), 0
        if code_bit(coder, buffer, counts, 0, int(wanted > 0)):
            below = code_bit(coder, buffer, counts, 1, int(offset < 0)) if centre else 0
            length = 1
            while length < width and code_bit(
                coder, buffer, counts, _LENGTHS + 2 * length + below, int(wanted >> length > 0)
            ):
                length += 1
            tree, found = _TREES + (2 * length + below << _TREE_BITS), 1
            for shift in range(length - 2, -1, -1):
                node = found if found < 1 << _TREE_BITS else 0
                found += found + code_bit(coder, buffer, counts, tree + node, wanted >> shift & 1)
            found = -found if below else found
        if reading:
            symbols[place] = centre + found
        if exhausted(coder, buffer):
            return


def _pack(planes: list[NDArray], width: int) -> bytes:
    """Write whole byte planes as they are, then the bits of the last, partial one."""
    whole, spare = divmod(width, 8)
    parts = [plane.tobytes() for plane in planes[:whole]]
    if spare:
        bits = np.unpackbits(planes[-1][:, None], axis=1, count=spare, bitorder="little")
        parts.append(np.packbits(bits, bitorder="little").tobytes())
    return b"".join(parts)


def _unpack(reader: Reader, count: int, width: int) -> list[NDArray]:
    whole, spare = divmod(width, 8)
    planes = [np.frombuffer(reader.take(count), np.uint8) for _ in range(whole)]
    if spare:
        packed = np.frombuffer(reader.take((count * spare + 7) // 8), np.uint8)
        bits = np.unpackbits(packed, count=count * spare, bitorder="little")
        planes.append(np.packbits(bits.reshape(count, spare), axis=1, bitorder="little")[:, 0])
    return planes
