"""Unbiased quantizers on a uniform grid: QSGD, and its dithered and nested forms."""

import math
import zlib
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic.dataclasses import dataclass

from thinwire_link.codecs.buckets import (
    BucketCodec,
    Tensor,
    quotient,
    read_scales,
    rounded_up,
    write_scales,
)
from thinwire_link.codecs.codec import Fraction, Levels
from thinwire_link.codecs.context import WrongDecodeError
from thinwire_link.common.errors import InputError
from thinwire_link.entropy.symbols import read_symbols, write_symbols
from thinwire_link.entropy.wire import Reader, raw, varint

_FARTHEST_GUESS = 2.0**20


@dataclass(frozen=True, kw_only=True)
class QSGD(BucketCodec):
    """`qsgd(levels=1)`: stochastic rounding, QSGD (Alistarh et al., 2017) with the max norm.

    A value is rounded at random to one of the two nearest multiples of Δ = ‖x‖∞/`levels`, so that
    E x̂ = x. Options of `BucketCodec` apply.

    >>> QSGD(levels=2).round_trip([4.0, -2.0, 1.9])
    [array([ 4., -2.,  2.])]
    """

    levels: Levels = 1

    def write_tensor(self, x: NDArray, tensor: Tensor) -> bytes:
        peaks, indices = self._quantize(x, tensor)
        return write_scales(peaks) + write_symbols(indices + self.levels)

    def read_tensor(self, reader: Reader, tensor: Tensor) -> NDArray:
        steps = self._read_steps(reader, tensor)
        indices = read_symbols(reader, tensor.size, 2 * self.levels + 1) - self.levels
        return np.asarray(steps * self._without_dither(indices, tensor))

    def _quantize(self, x: NDArray, tensor: Tensor, gain: float = 1) -> tuple[NDArray, NDArray]:
        """Return each bucket's ‖x‖∞, and round(gain·x/Δ + u) for a uniform u."""
        peaks = rounded_up(tensor.peaks(x))
        scaled = quotient(x, tensor.spread(peaks))
        scaled *= gain * self.levels
        scaled += tensor.noise.dither(x.size)
        return peaks, np.rint(scaled, out=scaled).astype(np.int32)

    def _read_steps(self, reader: Reader, tensor: Tensor) -> NDArray:
        return tensor.spread(read_scales(reader, tensor.buckets) / self.levels)

    def _without_dither(self, indices: NDArray, tensor: Tensor) -> NDArray:
        return indices


@dataclass(frozen=True, kw_only=True)
class Dithered(QSGD):
    """`dithered(levels=1)`: QSGD with a subtractive dither u, which both ends draw from the seed.

    It sends q = round(x/Δ + u) and decodes x̂ = Δ(q − u). The error is uniform on ±Δ/2 whatever the
    value, so exact zeros get noise too. Its options are those of `QSGD`.

    >>> Dithered(levels=400).round_trip([4.0, -2.0, 1.9])[0].round(1)
    array([ 4. , -2. ,  1.9])
    """

    def _without_dither(self, indices: NDArray, tensor: Tensor) -> NDArray:
        return np.asarray(indices - tensor.noise.dither(tensor.size))


@dataclass(frozen=True, kw_only=True)
class Nested(Dithered):
    """`nested(levels=3, coarse=1)`: nested dithered quantization (Abdi and Fekri, 2019).

    It sends round(αx/Δ + u) modulo ρ, and the receiver takes the index nearest to its side
    information y. That is right if α|x − y| < (ρ − 1)Δ/2; a checksum shows when it is not.

    Args:
        levels, coarse: Δ = ‖x‖∞/`levels`, and ρ = `levels`/`coarse`, a whole number from 2 on.
        shrink: α. Below 1 it reaches further from y, and is biased.
        plain: The share of a round's senders that code as `dithered` does, and so make up y.

    >>> from thinwire_link.codecs.context import CodecContext
    >>> context = CodecContext(assisted=True, side=[np.array([3.9, -2.1])])
    >>> Nested(levels=400, coarse=10).given(context).round_trip([4.0, -2.0])[0].round(1)
    array([ 4., -2.])
    """

    levels: Levels = 3
    coarse: Levels = 1
    shrink: Fraction = 1.0
    plain: Fraction = 0.5

    def __post_init__(self) -> None:
        if self.levels % self.coarse or self.levels == self.coarse:
            raise InputError("levels must be 2 or more times coarse, with no remainder")

    @property
    def modulus(self) -> int:
        """The ratio ρ of the coarse step to the fine one."""
        return self.levels // self.coarse

    sends_ties_once: ClassVar[bool] = False
    """Zeros would be far from the side information."""

    def unassisted_senders(self, senders: int) -> int:
        """Return how many senders code as `dithered` does."""
        return max(1, math.ceil(round(senders * self.plain, 9)))

    def write_tensor(self, x: NDArray, tensor: Tensor) -> bytes:
        if not self.context.assisted:
            return varint(0) + super().write_tensor(x, tensor)
        peaks, indices = self._quantize(x, tensor, self.shrink)
        residues = (indices + self.modulus // 2) % self.modulus
        return varint(1) + write_scales(peaks) + write_symbols(residues) + _checksum(indices)

    def read_tensor(self, reader: Reader, tensor: Tensor) -> NDArray:
        if not reader.varint(1):
            return super().read_tensor(reader, tensor)
        steps = self._read_steps(reader, tensor)
        residues = read_symbols(reader, tensor.size, self.modulus) - self.modulus // 2
        if self.context.side is None:
            raise WrongDecodeError("a nested payload needs side information, and there is none")
        side = self.floats(self.context.side)[tensor.place].reshape(-1)
        with np.errstate(over="ignore"):
            y = quotient(np.ldexp(side, -tensor.exponent, dtype=np.float64).clip(-4, 4), steps)
        y = y.clip(-_FARTHEST_GUESS, _FARTHEST_GUESS)
        dither, gain = tensor.noise.dither(tensor.size), self.shrink
        wraps = np.rint((gain * y + dither - residues) / self.modulus).astype(np.int64)
        indices = residues + self.modulus * wraps
        if _checksum(indices) != reader.take(4):
            raise WrongDecodeError("the side information is too far from the nested payload")
        return np.asarray(steps * (y + gain * (indices - dither - gain * y)))


def _checksum(indices: NDArray) -> bytes:
    return zlib.crc32(raw(indices.astype(np.int32))).to_bytes(4, "little")
