"""Quantizers that fit a scale a to fixed levels b by least squares, and send x̂ = a·b."""

from functools import cached_property
from typing import Annotated, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from pydantic.dataclasses import dataclass

from thinwire_link.codecs.buckets import BucketCodec, Tensor, quotient, read_scales, write_scales
from thinwire_link.entropy.symbols import read_symbols, write_symbols
from thinwire_link.entropy.wire import Reader

Refits = Annotated[int, Field(ge=0, le=100, strict=True)]
_TOLERANCE = 1e-4
_CURVATURE_FLOOR = 1e-3
"""The least weight of a value, as a share of the largest in its tensor."""


@dataclass(frozen=True, kw_only=True)
class OneBit(BucketCodec):
    """`onebit`: 1-bit SGD (Seide et al., 2014). A value becomes the mean of those on its side of 0.

    By default a bucket is one index of a tensor's first axis, or a whole vector. Each bucket's sum
    is kept, and the error is orthogonal to the result. Options of `BucketCodec` apply.

    >>> OneBit().round_trip([1.0, 3.0, -2.0, 0.0])
    [array([ 2.,  2., -1., -1.])]
    """

    def default_bucket(self, array: NDArray) -> int:
        return array.size // len(array) if array.ndim > 1 else array.size

    def write_tensor(self, x: NDArray, tensor: Tensor) -> bytes:
        above = x > 0
        means = [quotient(tensor.sums(x * side), tensor.sums(side)) for side in (~above, above)]
        return b"".join(map(write_scales, means)) + write_symbols(above)

    def read_tensor(self, reader: Reader, tensor: Tensor) -> NDArray:
        low, high = (tensor.spread(read_scales(reader, tensor.buckets)) for _ in range(2))
        return np.where(read_symbols(reader, tensor.size, 2), high, low)


@dataclass(frozen=True, kw_only=True)
class Sign(BucketCodec):
    """`sign`: one bit a value, x̂ = ±mean|x|. Zero is negative. Options of `BucketCodec` apply.

    >>> Sign().round_trip([1.0, -3.0])
    [array([ 2., -2.])]
    """

    def write_tensor(self, x: NDArray, tensor: Tensor) -> bytes:
        means = tensor.sums(np.abs(x)) / tensor.sums(np.ones(x.size, bool))
        return write_scales(means) + write_symbols(x > 0)

    def read_tensor(self, reader: Reader, tensor: Tensor) -> NDArray:
        scales = tensor.spread(read_scales(reader, tensor.buckets))
        return np.where(read_symbols(reader, tensor.size, 2), scales, -scales)


@dataclass(frozen=True, kw_only=True)
class _FixedLevels(BucketCodec):
    """The levels are the integers −M to M, with M = 2^(bits − 1) − 1."""

    bits: Annotated[int, Field(ge=2, le=16, strict=True)] = 2

    @property
    def _top(self) -> int:
        return (1 << self.bits - 1) - 1

    @cached_property
    def levels(self) -> NDArray:
        """The levels, rising."""
        return np.arange(-self._top, self._top + 1.0)

    def _position(self, y: NDArray) -> NDArray:
        """Return where values lie among the levels, as fractional indices. This clips."""
        y += self._top
        return np.clip(y, 0, 2 * self._top, out=y)

    def _project(self, x: NDArray, scales: NDArray, tensor: Tensor, at_random: bool) -> NDArray:
        """Return the index of the nearest level, or of one of the two nearest without bias."""
        position = self._position(quotient(x, tensor.spread(scales)))
        if at_random:
            position += tensor.noise.dither(x.size)
        return np.asarray(np.rint(position, out=position), np.int64)

    def read_tensor(self, reader: Reader, tensor: Tensor) -> NDArray:
        scales = tensor.spread(read_scales(reader, tensor.buckets))
        return np.asarray(scales * self.levels[read_symbols(reader, tensor.size, self.levels.size)])


@dataclass(frozen=True, kw_only=True)
class ScaleFit(_FixedLevels):
    """`scalefit(bits=2)`: rounds to integer levels b, and refits their scale as a = ⟨b,x⟩/⟨b,b⟩.

    Args:
        bits: The levels are −M to M, with M = 2^(`bits` − 1) − 1.
        refits: How often it refits and rounds again, from a = ‖x‖∞/M. With 0 this is QSGD.
        rounding: `stochastic`, or `nearest`, with which no refit raises the error.

    >>> ScaleFit(rounding="nearest").round_trip([4.0, -3.0, 0.5])
    [array([ 3.5, -3.5,  0. ])]
    """

    refits: Refits = 3
    rounding: Literal["stochastic", "nearest"] = "stochastic"

    def write_tensor(self, x: NDArray, tensor: Tensor) -> bytes:
        at_random = self.rounding == "stochastic"
        scales = tensor.peaks(x) / self.levels[-1]
        indices = self._project(x, scales, tensor, at_random)
        for _ in range(self.refits):
            b = self.levels[indices]
            scales = quotient(tensor.sums(b * x), tensor.sums(b * b))
            indices = self._project(x, scales, tensor, at_random)
        return write_scales(scales) + write_symbols(indices)


@dataclass(frozen=True, kw_only=True)
class SGQ(ScaleFit):
    """`sgq(bits=2)`: `ScaleFit`, with its options, on the levels 0 and ±cot(πk/4M), k = 1 … M.

    >>> SGQ(bits=3).levels[3:].tolist()
    [0.0, 1.0, 1.7321, 3.7321]
    """

    bits: Annotated[int, Field(ge=2, le=12, strict=True)] = 2

    @cached_property
    def levels(self) -> NDArray:
        falling = np.round(1 / np.tan(np.pi * np.arange(1, self._top + 1) / (4 * self._top)), 4)
        return np.concatenate([-falling, [0], falling[::-1]])

    def _position(self, y: NDArray) -> NDArray:
        return np.asarray(np.interp(y, self.levels, np.arange(self.levels.size)))


@dataclass(frozen=True, kw_only=True)
class LossAware(_FixedLevels):
    """`lossaware(bits=2)`: loss-aware quantization (Hou and Kwok, 2018), on `ScaleFit`'s levels.

    It lowers J = Σ d(a·b − x)² in b and in a by turns, `refits` times or until no scale moves by
    10⁻⁴ of itself. The weights d are the curvature that the link estimates, or else equal.

    >>> LossAware().round_trip([4.0, -3.0, 0.5])
    [array([ 3.5, -3.5,  0. ])]
    """

    uses_curvature: ClassVar[bool] = True
    refits: Refits = 10

    def write_tensor(self, x: NDArray, tensor: Tensor) -> bytes:
        weights = self._weights(tensor)
        scales = tensor.peaks(x) / self._top
        for _ in range(self.refits + 1):
            indices = self._project(x, scales, tensor, at_random=False)
            b = self.levels[indices]
            weighted = weights * b
            last, scales = scales, quotient(tensor.sums(weighted * x), tensor.sums(weighted * b))
            if np.allclose(scales, last, rtol=_TOLERANCE, atol=0):
                break
        return write_scales(scales) + write_symbols(indices)

    def _weights(self, tensor: Tensor) -> NDArray | float:
        if self.context.curvature is None:
            return 1.0
        curvature = self.floats(self.context.curvature)[tensor.place].reshape(-1)
        return quotient(curvature, curvature.max()).clip(min=_CURVATURE_FLOOR)
