"""Lossless coding of a run of small non-negative integers whose count both ends know."""

import zlib
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from strategies.compression.wire import Reader, sized
from strategies.errors import PayloadError

MAX_WIDTH = 40
_WIDTH_BITS = 6
_RAW_DEFLATE = -15


class _Method(IntEnum):
    PACKED = 0
    DEFLATED = 1


def write_symbols(symbols: NDArray) -> bytes:
    """Write symbols bit-packed or Huffman-coded, whichever is shorter.

    >>> read_symbols(Reader(write_symbols(np.array([0, 2, 1, 2]))), 4)
    array([0, 2, 1, 2])
    """
    width = int(symbols.max(initial=0)).bit_length()
    planes = [(symbols >> shift).astype(np.uint8) for shift in range(0, width, 8)]
    method, body = _Method.DEFLATED, b"".join(sized(_deflate(plane)) for plane in planes)
    if len(body) >= (symbols.size * width + 7) // 8:
        method, body = _Method.PACKED, _pack(planes, width)
    return bytes([method << _WIDTH_BITS | width]) + body


def read_symbols(reader: Reader, count: int) -> NDArray[np.int64]:
    """Read `count` symbols. The memory taken depends on `count` alone."""
    method, width = divmod(reader.take(1)[0], 1 << _WIDTH_BITS)
    if width > MAX_WIDTH or method > max(_Method):
        raise PayloadError("the payload names an unknown symbol code")
    if method == _Method.PACKED:
        planes = _unpack(reader, count, width)
    else:
        planes = [_inflate(reader.sized(), count) for _ in range(0, width, 8)]
    symbols = np.zeros(count, np.int64)
    for plane in reversed(planes):
        symbols <<= 8
        symbols |= plane
    return symbols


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


def _deflate(plane: NDArray) -> bytes:
    # Run lengths and Huffman codes only: quantized values have no longer repeats to search for.
    coder = zlib.compressobj(wbits=_RAW_DEFLATE, memLevel=9, strategy=zlib.Z_RLE)
    return coder.compress(plane.tobytes()) + coder.flush()


def _inflate(data: memoryview, count: int) -> NDArray:
    decoder = zlib.decompressobj(wbits=_RAW_DEFLATE)
    try:
        plane = decoder.decompress(data, count + 1)
    except zlib.error:
        raise PayloadError("the payload's symbols are corrupt") from None
    if len(plane) != count or not decoder.eof or decoder.unused_data:
        raise PayloadError("the payload holds the wrong number of symbols")
    return np.frombuffer(plane, np.uint8)
