"""The base of the dense quantizers, which cut each tensor into buckets with a scale for each."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import pydantic
from numpy.typing import NDArray

from thinwire_link.codecs.codec import Count, FloatCodec, Positive
from thinwire_link.codecs.scaling import exponent_of, from_unit, read_exponent, write_exponent
from thinwire_link.common.errors import PayloadError
from thinwire_link.entropy.wire import Reader, raw

_SCALE = np.dtype(np.float32)


class Noise:
    """Random numbers that both ends of a link draw alike, on any machine, from a shared seed.

    They come from PCG64's raw bits, which NumPy keeps stable, unlike its distributions.

    >>> Noise(seed=7, stream=0).signs(4)
    array([-1.,  1.,  1.,  1.])
    """

    def __init__(self, seed: int, stream: int) -> None:
        self._bits = np.random.PCG64([int(seed) % 2**64, stream])

    def _words(self, count: int) -> NDArray[np.uint32]:
        words = self._bits.random_raw((count + 1) // 2)
        return words.astype("<u8", copy=False).view("<u4")[:count]

    def dither(self, count: int) -> NDArray[np.float64]:
        """Return values that are uniform on (−½, ½)."""
        values: NDArray[np.float64] = np.subtract(self._words(count), 2**31 - 0.5, dtype=float)
        values *= 2.0**-32
        return values

    def signs(self, count: int) -> NDArray[np.float64]:
        """Return values that are +1 or −1."""
        bits = np.unpackbits(self._words((count + 31) // 32).view(np.uint8), count=count)
        return 1.0 - 2.0 * bits


@dataclass(frozen=True)
class Tensor:
    """What both ends know of array number `place`, which is flat and divided by 2^`exponent`."""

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
        """Repeat each bucket's scale for its values, in a shape that broadcasts."""
        return scales if self.buckets == 1 else np.repeat(scales, self.bucket)[: self.size]


def quotient(values: NDArray, divisors: NDArray) -> NDArray:
    """Divide, with 0 where the divisor is 0."""
    return np.asarray(values / np.where(divisors == 0, np.inf, divisors))


def rounded_up(scales: NDArray) -> NDArray:
    """Round scales up to single precision, in which they are sent."""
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
    """The base of codecs that quantize each tensor alone. All of them take these two options.

    Args:
        bucket: So many consecutive values share a scale. By default a whole tensor does.
        clip: First limit a tensor to so many standard deviations, unless it is constant.
    """

    flat: ClassVar[bool] = False
    bucket: Count | None = None
    clip: Positive | None = None

    @abstractmethod
    def write_tensor(self, x: NDArray, tensor: Tensor) -> bytes:
        """Encode a vector of float64 within ±1."""

    @abstractmethod
    def read_tensor(self, reader: Reader, tensor: Tensor) -> NDArray:
        """Decode what `write_tensor` wrote, by operations that give the same bits on any CPU."""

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
