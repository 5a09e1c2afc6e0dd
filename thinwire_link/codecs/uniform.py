"""The uniform quantizer."""

import math
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from pydantic.dataclasses import dataclass

from thinwire_link.codecs.codec import FloatCodec, saturate
from thinwire_link.entropy.symbols import read_symbols, write_symbols
from thinwire_link.entropy.wire import Reader, float64, raw, signed_varint

EXACT_BITS = 32
Bits = Annotated[int, Field(ge=1, le=EXACT_BITS, strict=True)]


@dataclass(frozen=True, kw_only=True)
class Uniform(FloatCodec):
    """`uniform(bits=8)`: rounds each value to the nearest point of an even grid.

    x̂ = Δ·round(x/Δ), with Δ = (|min x| + |max x|) / 2^`bits` for each tensor. The error is at most
    Δ/2, zeros stay zero, and nothing is clipped. `bits` is 1 to 32, and 32 sends the values whole.

    >>> Uniform(bits=2).round_trip([-1.0, 0.0, 0.9, 3.0])
    [array([-1.,  0.,  1.,  3.])]
    """

    bits: Bits = 8

    @property
    def is_identity(self) -> bool:
        return self.bits == EXACT_BITS

    def write(self, vectors: list[NDArray], seed: int) -> bytes:
        return b"".join(write_quantized(vector, self.bits) for vector in vectors)

    def read(self, reader: Reader, like: list[NDArray], seed: int) -> list[NDArray]:
        return [read_quantized(reader, vector.size, vector.dtype, self.bits) for vector in like]


def write_quantized(values: NDArray, bits: int, *, among_zeros: bool = False) -> bytes:
    """Write Δ, the lowest level and each value's offset from it.

    With `among_zeros`, Δ is that of a tensor that holds zeros beside `values`.
    """
    if bits == EXACT_BITS:
        return raw(values)
    low, high = float(values.min()), float(values.max())
    ends = (min(low, 0.0), max(high, 0.0)) if among_zeros else (low, high)
    step = max(sum(abs(end) / 2**bits for end in ends), math.ulp(0.0))
    levels = np.divide(values, step, dtype=np.float64)
    np.rint(levels, out=levels)
    lowest = round(low / step)
    levels -= lowest
    return float64(step) + signed_varint(lowest) + write_symbols(levels.astype(np.uint32))


def read_quantized(reader: Reader, count: int, dtype: np.dtype, bits: int) -> NDArray:
    """Read `count` values that `write_quantized` wrote."""
    if bits == EXACT_BITS:
        return reader.raw(count, dtype)
    step = reader.float64()
    lowest = reader.signed_varint(2 ** (bits + 1))
    levels = read_symbols(reader, count, 2**bits + 1)
    levels += lowest
    with np.errstate(over="ignore"):
        return saturate(levels * step, dtype)
