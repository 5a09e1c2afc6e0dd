"""Writes numbers and arrays as little-endian bytes, and reads them from untrusted bytes."""

import math
import struct

import numpy as np
from numpy.typing import NDArray

from thinwire_link.common.errors import PayloadError
from thinwire_link.entropy.rates import Rates

_VARINT_BYTES = 10


def varint(value: int) -> bytes:
    """Write a non-negative integer, seven bits to a byte, lowest first.

    >>> varint(300).hex()
    'ac02'
    """
    out = bytearray()
    while value >= 0x80:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)
    return bytes(out)


def signed_varint(value: int) -> bytes:
    """Write 0, −1, 1, −2, … as the varints 0, 1, 2, 3, …"""
    return varint(2 * value if value >= 0 else -2 * value - 1)


def float64(value: float) -> bytes:
    """Write a float in eight bytes."""
    return struct.pack("<d", value)


def sized(data: bytes) -> bytes:
    """Write the length of `data`, and then `data`."""
    return varint(len(data)) + data


def raw(array: NDArray) -> bytes:
    """Write an array's values as they are, in row-major order."""
    return array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()


class Reader:
    """Reads what the functions above wrote. Running out of bytes is a `PayloadError`."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._rest = memoryview(data)
        self.format = 0
        """The format of the payload that is being read."""
        self.rates: Rates | None = None
        """If set, all symbols and floats that are read are counted in it."""

    def take(self, size: int) -> memoryview:
        """Read `size` bytes."""
        if size > len(self._rest):
            raise PayloadError("the payload is cut short")
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def rest(self) -> memoryview:
        """Read all that is left."""
        return self.take(len(self._rest))

    def varint(self, limit: int = 2**62) -> int:
        """Read an integer from 0 to `limit`."""
        value = 0
        for place in range(_VARINT_BYTES):
            byte = self.take(1)[0]
            value |= (byte & 0x7F) << 7 * place
            if value > limit:
                break
            if byte < 0x80:
                return value
        raise PayloadError(f"the payload holds a number above its limit of {limit}")

    def signed_varint(self, limit: int) -> int:
        """Read an integer from −`limit` to `limit`."""
        half, negative = divmod(self.varint(2 * limit), 2)
        return -half - 1 if negative else half

    def float64(self) -> float:
        """Read a finite float."""
        value: float = struct.unpack("<d", self.take(8))[0]
        if not math.isfinite(value):
            raise PayloadError("the payload holds NaN or infinity")
        if self.rates:
            self.rates.add_floats(1)
        return value

    def sized(self, limit: int = 2**62) -> memoryview:
        """Read a length of at most `limit`, and then so many bytes."""
        return self.take(self.varint(limit))

    def raw(self, count: int, dtype: np.dtype) -> NDArray:
        """Read `count` values as a new flat array."""
        if self.rates:
            self.rates.add_floats(count, min(8 * dtype.itemsize, 32))
        stored = np.dtype(np.uint8) if dtype.kind == "b" else dtype.newbyteorder("<")
        return np.frombuffer(self.take(count * dtype.itemsize), stored).astype(dtype)

    def finish(self) -> None:
        """Refuse bytes that nothing has read."""
        if self._rest:
            raise PayloadError(f"the payload has {len(self._rest)} bytes too many")
