"""Top-k sparsification."""

import numpy as np
from numpy.typing import NDArray
from pydantic.dataclasses import dataclass

from thinwire_link.codecs.codec import FloatCodec
from thinwire_link.codecs.options import Count, Fraction
from thinwire_link.codecs.uniform import EXACT_BITS, Bits, read_quantized, write_quantized
from thinwire_link.common.errors import InputError, PayloadError
from thinwire_link.entropy.symbols import read_symbols, write_symbols
from thinwire_link.entropy.wire import Reader, varint


@dataclass(frozen=True, kw_only=True)
class TopK(FloatCodec):
    """`topk(k=…)` or `topk(fraction=…)`: the k largest magnitudes over all tensors together.

    The kept values of each tensor go through `uniform(bits)`. Before that,
    ‖x − x̂‖² ≤ (1 − k/P)‖x‖² for P values in all.

    With `final_k`, round e + 1 of E keeps k + ⌊e(final_k − k)/E⌋. E is `rounds`, or the run's.

    >>> arrays = [np.array([1.0, -4.0]), np.array([3.0, 2.0])]
    >>> TopK(k=2).decode(TopK(k=2).encode(arrays, 0), arrays, 0)
    [array([ 0., -4.]), array([3., 0.])]
    """

    k: Count | None = None
    fraction: Fraction | None = None
    bits: Bits = EXACT_BITS
    final_k: Count | None = None
    rounds: Count | None = None

    def __post_init__(self) -> None:
        if (self.k is None) == (self.fraction is None):
            raise InputError("give either k or fraction")
        if (self.final_k and not self.k) or (self.rounds and not self.final_k):
            raise InputError("a schedule needs k and final_k")

    def count(self, size: int) -> int:
        """Return how many of `size` values this round keeps."""
        if self.k is None:
            return share(self.fraction or 0, size)
        done, rounds = self.context.server_round - 1, self.rounds or self.context.rounds
        if self.final_k is None or not done:
            return self.k
        if not rounds:
            raise InputError("topk: the number of rounds is not known; give it as rounds=…")
        return self.k + min(done, rounds) * (self.final_k - self.k) // rounds

    def write(self, vectors: list[NDArray], seed: int) -> bytes:
        count = self.count(sum(vector.size for vector in vectors))
        parts = []
        for vector, positions in zip(vectors, largest_positions(vectors, count), strict=True):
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


def share(fraction: float, size: int) -> int:
    """Return a fraction of `size` values, and at least one."""
    return max(1, round(fraction * size))


def largest_positions(vectors: list[NDArray], count: int) -> list[NDArray]:
    """Return, for each vector, where it has one of the `count` largest magnitudes of them all."""
    kept = largest(np.abs(np.concatenate(vectors)), count)
    ends = np.cumsum([vector.size for vector in vectors])
    return [np.flatnonzero(part) for part in np.split(kept, ends[:-1])]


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
    gaps = read_symbols(reader, count, size)
    positions = np.cumsum(gaps + 1) - 1
    if gaps.max() >= size or positions[-1] >= size:
        raise PayloadError("the payload holds a position outside its array")
    return positions
