"""Codecs that send every value as a float."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.codec import FloatCodec, saturate
from thinwire_link.entropy.wire import Reader, raw, varint

_HALF = np.dtype(np.float16)
_MAX_SHIFT = 1024


@dataclass(frozen=True)
class Uncompressed(FloatCodec):
    """`none`: sends every value as it is.

    >>> Uncompressed().round_trip([0.1, -2.0])
    [array([ 0.1, -2. ])]
    """

    payload_format: ClassVar[int] = 1

    @property
    def is_identity(self) -> bool:
        return True

    def write(self, vectors: list[NDArray], seed: int) -> bytes:
        return b"".join(map(raw, vectors))

    def read(self, reader: Reader, like: list[NDArray], seed: int) -> list[NDArray]:
        return [reader.raw(vector.size, vector.dtype) for vector in like]


@dataclass(frozen=True)
class Float16(FloatCodec):
    """`float16`: sends half precision, with a relative error of at most 2⁻¹¹ in its normal range.

    A tensor with values above 65504 is first divided by a power of two, which is sent with it.

    >>> Float16().round_trip([100.0, 2049.0])
    [array([ 100., 2048.])]
    """

    payload_format: ClassVar[int] = 1

    def write(self, vectors: list[NDArray], seed: int) -> bytes:
        parts = []
        for vector in vectors:
            largest = np.abs(vector).max()
            shift = int(np.frexp(largest)[1]) - 15 if largest > np.finfo(_HALF).max else 0
            parts += [varint(shift), raw(np.ldexp(vector, -shift).astype(_HALF))]
        return b"".join(parts)

    def read(self, reader: Reader, like: list[NDArray], seed: int) -> list[NDArray]:
        vectors = []
        for vector in like:
            shift = reader.varint(_MAX_SHIFT)
            values = reader.raw(vector.size, _HALF).astype(vector.dtype)
            with np.errstate(over="ignore", invalid="ignore"):
                vectors.append(saturate(np.ldexp(values, shift), vector.dtype) if shift else values)
        return vectors
