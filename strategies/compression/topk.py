"""Top-k sparsification."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from pydantic.dataclasses import dataclass

from strategies.compression.codec import FloatCodec
from strategies.compression.symbols import read_symbols, write_symbols
from strategies.compression.uniform import EXACT_BITS, Bits, read_quantized, write_quantized
from strategies.compression.wire import Reader, varint
from strategies.errors import InputError, PayloadError


@dataclass(frozen=True, kw_only=True)
class TopK(FloatCodec):
    """`topk(k=…)` or `topk(fraction=…)`: the k largest magnitudes over all tensors together.

    The kept values of each tensor go through `uniform(bits)`. Before that,
    ‖x − x̂‖² ≤ (1 − k/P)‖x‖² for P values in all.

    >>> arrays = [np.array([1.0, -4.0]), np.array([3.0, 2.0])]
    >>> TopK(k=2).decode(TopK(k=2).encode(arrays, 0), arrays, 0)
    [array([ 0., -4.]), array([3., 0.])]
    """

    k: Annotated[int, Field(ge=1, strict=True)] | None = None
    fraction: Annotated[float, Field(gt=0, le=1, strict=True)] | None = None
    bits: Bits = EXACT_BITS

    def __post_init__(self) -> None:
        if (self.k is None) == (self.fraction is None):
            raise InputError("give either k or fraction")

    def write(self, vectors: list[NDArray], seed: int) -> bytes:
        magnitudes = np.abs(np.concatenate(vectors))
        count = self.k or max(1, round((self.fraction or 0) * magnitudes.size))
        ends = np.cumsum([vector.size for vector in vectors])
        parts = []
        for vector, kept in zip(vectors, np.split(largest(magnitudes, count), ends), strict=False):
            positions = np.flatnonzero(kept)
            parts.append(write_positions(positions))
            if positions.size:
                sparse = positions.size < vector.size
                parts.append(write_quantized(vector[positions], self.bits, among_zeros=sparse))
        return b"".join(parts)

    def read(self, reader: Reader, like: list[NDArray], seed: int) -> list[NDArray]:
        vectors = [np.zeros_like(vector) for vector in like]
        for vector in vectors:
            positions = read_positions(reader, vector.size)
            if positions.size:
                vector[positions] = read_quantized(reader, positions.size, vector.dtype, self.bits)
        return vectors


def largest(magnitudes: NDArray, count: int) -> NDArray[np.bool_]:
    """Mark the `count` largest, leaving out zeros. Among equals, the earliest win."""
    cut = max(magnitudes.size - count, 0)
    threshold = np.partition(magnitudes, cut)[cut]
    kept: NDArray[np.bool_] = magnitudes > threshold
    if threshold > 0:
        kept[np.flatnonzero(magnitudes == threshold)[: count - np.count_nonzero(kept)]] = True
    return kept


def write_positions(positions: NDArray) -> bytes:
    """Write rising positions as their count and the gaps between them."""
    if not positions.size:
        return varint(0)
    return varint(positions.size) + write_symbols(np.diff(positions, prepend=-1) - 1)


def read_positions(reader: Reader, size: int) -> NDArray[np.int64]:
    """Read rising positions in a vector of `size` values."""
    count = reader.varint(size)
    if not count:
        return np.zeros(0, np.int64)
    gaps = read_symbols(reader, count)
    positions = np.cumsum(gaps + 1) - 1
    if gaps.max() >= size or positions[-1] >= size:
        raise PayloadError("the payload holds a position outside its array")
    return positions
