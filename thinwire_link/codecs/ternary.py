"""Sparse ternary compression."""

import numpy as np
from numpy.typing import NDArray
from pydantic.dataclasses import dataclass

from thinwire_link.codecs.buckets import read_scales, write_scales
from thinwire_link.codecs.codec import FloatCodec
from thinwire_link.codecs.options import Fraction
from thinwire_link.codecs.scaling import exponent_of, from_unit, read_exponent, write_exponent
from thinwire_link.codecs.topk import largest_positions, read_positions, share, write_positions
from thinwire_link.entropy.symbols import read_symbols, write_symbols
from thinwire_link.entropy.wire import Reader


@dataclass(frozen=True, kw_only=True)
class Ternary(FloatCodec):
    """`ternary(fraction=0.01)`: sparse ternary compression (Sattler et al., 2019).

    Of the largest magnitudes over all tensors it sends the signs, and each tensor's mean.

    >>> arrays = [np.array([1.0, -4.0, 0.5, 2.0])]
    >>> Ternary(fraction=0.5).decode(Ternary(fraction=0.5).encode(arrays, 0), arrays, 0)
    [array([ 0., -3.,  0.,  3.])]
    """

    fraction: Fraction = 0.01

    def write(self, vectors: list[NDArray], seed: int) -> bytes:
        count = share(self.fraction, sum(vector.size for vector in vectors))
        parts = []
        for vector, positions in zip(vectors, largest_positions(vectors, count), strict=True):
            parts.append(write_positions(positions))
            if positions.size:
                kept = vector[positions]
                exponent = exponent_of([kept]) or 0
                mean = np.ldexp(np.abs(kept), -exponent, dtype=np.float64).mean(keepdims=True)
                parts += [write_exponent(exponent), write_scales(mean), write_symbols(kept > 0)]
        return b"".join(parts)

    def read(self, reader: Reader, like: list[NDArray], seed: int) -> list[NDArray]:
        vectors = [np.zeros_like(vector) for vector in like]
        for vector in vectors:
            positions = read_positions(reader, vector.size)
            if positions.size:
                exponent = read_exponent(reader) or 0
                mean = from_unit(read_scales(reader, 1), exponent, vector.dtype)
                vector[positions] = np.where(read_symbols(reader, positions.size, 2), mean, -mean)
        return vectors
