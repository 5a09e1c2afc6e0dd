"""Codecs that send only the values of largest magnitude, and their positions."""

from abc import abstractmethod

import numpy as np
from numpy.typing import NDArray
from pydantic.dataclasses import dataclass

from thinwire_link.codecs.buckets import read_scales, write_scales
from thinwire_link.codecs.codec import Count, FloatCodec, Fraction
from thinwire_link.codecs.scaling import exponent_of, from_unit, read_exponent, write_exponent
from thinwire_link.codecs.uniform import EXACT_BITS, Bits, read_quantized, write_quantized
from thinwire_link.common.errors import InputError, PayloadError
from thinwire_link.entropy.symbols import read_symbols, write_symbols
from thinwire_link.entropy.wire import Reader, varint


class _SparseCodec(FloatCodec):
    """For each tensor: how many values are kept, the gaps between their positions, the values."""

    fraction: float | None

    @abstractmethod
    def _write_values(self, kept: NDArray, among_zeros: bool) -> bytes: ...

    @abstractmethod
    def _read_values(self, reader: Reader, count: int, dtype: np.dtype) -> NDArray: ...

    def count(self, size: int) -> int:
        """Return how many of `size` values this round keeps."""
        return max(1, round((self.fraction or 0) * size))

    def write(self, vectors: list[NDArray], seed: int) -> bytes:
        ends, parts = np.cumsum([vector.size for vector in vectors]), []
        kept = largest(np.abs(np.concatenate(vectors)), self.count(int(ends[-1])))
        for vector, mask in zip(vectors, np.split(kept, ends[:-1]), strict=True):
            positions = np.flatnonzero(mask)
            parts.append(varint(positions.size))
            if positions.size:
                parts.append(write_symbols(np.diff(positions, prepend=-1) - 1))
                parts.append(self._write_values(vector[positions], positions.size < vector.size))
        return b"".join(parts)

    def read(self, reader: Reader, like: list[NDArray], seed: int) -> list[NDArray]:
        vectors = [np.zeros_like(vector) for vector in like]
        for vector in vectors:
            if count := reader.varint(vector.size):
                positions = np.cumsum(read_symbols(reader, count, vector.size) + 1) - 1
                if positions[-1] >= vector.size:
                    raise PayloadError("the payload holds a position outside its array")
                vector[positions] = self._read_values(reader, count, vector.dtype)
        return vectors


@dataclass(frozen=True, kw_only=True)
class TopK(_SparseCodec):
    """`topk(k=600)`: top-k sparsification, over all tensors together.

    For P values in all, ‖x − x̂‖² ≤ (1 − k/P)‖x‖² before the kept ones are rounded.

    Args:
        k, fraction: How many values are kept, as a number or as a share of all. Give one.
        bits: The kept values are rounded as by `uniform(bits)`.
        final_k, rounds: Round e + 1 keeps k + ⌊e(final_k − k)/rounds⌋, by default over the run.

    >>> TopK(k=2).round_trip([1.0, -4.0], [3.0, 2.0])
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
        if self.k is None:
            return super().count(size)
        done, rounds = self.context.server_round - 1, self.rounds or self.context.rounds
        if self.final_k is None or not done:
            return self.k
        if not rounds:
            raise InputError("topk: the number of rounds is not known; give it as rounds=…")
        return self.k + min(done, rounds) * (self.final_k - self.k) // rounds

    def _write_values(self, kept: NDArray, among_zeros: bool) -> bytes:
        return write_quantized(kept, self.bits, among_zeros=among_zeros)

    def _read_values(self, reader: Reader, count: int, dtype: np.dtype) -> NDArray:
        return read_quantized(reader, count, dtype, self.bits)


@dataclass(frozen=True, kw_only=True)
class Ternary(_SparseCodec):
    """`ternary(fraction=0.01)`: sparse ternary compression (Sattler et al., 2019).

    It keeps the largest `fraction` of all values, as x̂ = sign(x)·(the tensor's mean kept |x|).

    >>> Ternary(fraction=0.5).round_trip([1.0, -4.0, 0.5, 2.0])
    [array([ 0., -3.,  0.,  3.])]
    """

    fraction: Fraction = 0.01

    def _write_values(self, kept: NDArray, among_zeros: bool) -> bytes:
        exponent = exponent_of([kept]) or 0
        mean = np.ldexp(np.abs(kept), -exponent, dtype=np.float64).mean(keepdims=True)
        return write_exponent(exponent) + write_scales(mean) + write_symbols(kept > 0)

    def _read_values(self, reader: Reader, count: int, dtype: np.dtype) -> NDArray:
        exponent = read_exponent(reader) or 0
        mean = from_unit(read_scales(reader, 1), exponent, dtype)
        return np.where(read_symbols(reader, count, 2), mean, -mean)


def largest(magnitudes: NDArray, count: int) -> NDArray[np.bool_]:
    """Mark the `count` largest, leaving out zeros. Among equals, the earliest win."""
    cut = max(magnitudes.size - count, 0)
    threshold = np.partition(magnitudes, cut)[cut]
    kept: NDArray[np.bool_] = magnitudes > threshold
    if threshold > 0:
        kept[np.flatnonzero(magnitudes == threshold)[: count - np.count_nonzero(kept)]] = True
    return kept
