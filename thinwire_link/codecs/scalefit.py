"""Quantizers that fit a scale a to fixed levels b, and send x̂ = a·b."""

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
class _Levelled(BucketCodec):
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
class ScaleFit(_Levelled):
    """`scalefit(bits=2)`: from a = ‖x‖∞/M, it sets a = ⟨b,x⟩/⟨b,b⟩ and projects, `refits` times.

    With no refits, stochastic rounding is unbiased. With `rounding=nearest`, no refit raises the
    error.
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
    """`sgq(bits=2)`: `scalefit` on the levels 0 and ±cot(πk/4M), k = 1 … M, to four decimals.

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
class LossAware(_Levelled):
    """`lossaware(bits=2)`: lowers J = Σ d(a·b − x)² by turns in b and in a (Hou and Kwok, 2018).

    The weights d are the curvature that the link estimates for the sender; without one they are
    equal. It stops after `refits` turns, or when no scale moves by more than 10⁻⁴ of itself.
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
