"""What the dense quantizers share: each tensor on its own, clipped, and cut into buckets."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import pydantic
from numpy.typing import NDArray

from thinwire_link.codecs.codec import FloatCodec
from thinwire_link.codecs.noise import Noise
from thinwire_link.codecs.options import Count, Positive
from thinwire_link.codecs.scaling import exponent_of, from_unit, read_exponent, write_exponent
from thinwire_link.common.errors import PayloadError
from thinwire_link.entropy.wire import Reader, raw

_SCALE = np.dtype(np.float32)


@dataclass(frozen=True)
class Tensor:
    """A tensor as both ends know it. Its values are flat, and divided by 2^`exponent`."""

    place: int
    size: int
    bucket: int
    exponent: int
    noise: Noise

    @cached_property
    def _starts(self) -> NDArray:
        return np.arange(0, self.size, self.bucket)

    @property
    def buckets(self) -> int:
        """The number of buckets. The last may be short."""
        return self._starts.size

    def sums(self, values: NDArray) -> NDArray:
        """Return the sum of each bucket."""
        return np.add.reduceat(values, self._starts, dtype=np.float64)

    def peaks(self, values: NDArray) -> NDArray:
        """Return each bucket's largest magnitude."""
        return np.maximum.reduceat(np.abs(values), self._starts)

    def spread(self, scales: NDArray) -> NDArray:
        """Return each value's bucket's scale, in a shape that broadcasts."""
        return scales if self.buckets == 1 else np.repeat(scales, self.bucket)[: self.size]


def quotient(values: NDArray, divisors: NDArray) -> NDArray:
    """Divide, with 0 where the divisor is 0."""
    return np.asarray(values / np.where(divisors == 0, np.inf, divisors))


def rounded_up(scales: NDArray) -> NDArray:
    """Return the least scales that can be sent and are no smaller than `scales`."""
    near = scales.astype(_SCALE)
    return np.where(near < scales, np.nextafter(near, np.float32(np.inf)), near).astype(np.float64)


def write_scales(scales: NDArray) -> bytes:
    """Write scales in single precision."""
    return raw(scales.astype(_SCALE))


def read_scales(reader: Reader, count: int) -> NDArray:
    """Read finite scales."""
    scales = reader.raw(count, _SCALE)
    if not np.isfinite(scales).all():
        raise PayloadError("the payload holds NaN or infinity")
    return scales.astype(np.float64)


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True)
class BucketCodec(FloatCodec):
    """A codec with scales for every `bucket` consecutive values, by default for each tensor.

    `clip=c` first limits a tensor to ±c standard deviations, unless it is constant.
    """

    flat: ClassVar[bool] = False
    bucket: Count | None = None
    clip: Positive | None = None

    @abstractmethod
    def write_tensor(self, x: NDArray, tensor: Tensor) -> bytes:
        """Encode a vector of float64 within ±1."""

    @abstractmethod
    def read_tensor(self, reader: Reader, tensor: Tensor) -> NDArray:
        """Decode it, by operations that give the same bits on any CPU."""

    def default_bucket(self, array: NDArray) -> int:
        """Return the length of a bucket when none is set."""
        return array.size

    def write(self, vectors: list[NDArray], seed: int) -> bytes:
        parts = []
        for place, array in enumerate(vectors):
            exponent = exponent_of([array])
            parts.append(write_exponent(exponent))
            if exponent is not None:
                x = np.ldexp(array.reshape(-1), -exponent, dtype=np.float64)
                if self.clip and x.min() < x.max():
                    limit = self.clip * x.std()
                    np.clip(x, -limit, limit, out=x)
                parts.append(self.write_tensor(x, self._tensor(place, array, exponent, seed)))
        return b"".join(parts)

    def read(self, reader: Reader, like: list[NDArray], seed: int) -> list[NDArray]:
        arrays = []
        for place, array in enumerate(like):
            if (exponent := read_exponent(reader)) is None:
                arrays.append(np.zeros(array.shape, array.dtype))
            else:
                x = self.read_tensor(reader, self._tensor(place, array, exponent, seed))
                arrays.append(from_unit(x, exponent, array.dtype))
        return arrays

    def _tensor(self, place: int, array: NDArray, exponent: int, seed: int) -> Tensor:
        bucket = min(self.bucket or self.default_bucket(array), array.size)
        return Tensor(place, array.size, bucket, exponent, Noise(seed, place))
