"""Codecs of one bit a value."""

import numpy as np
from numpy.typing import NDArray
from pydantic.dataclasses import dataclass

from thinwire_link.codecs.buckets import BucketCodec, Tensor, quotient, read_scales, write_scales
from thinwire_link.entropy.symbols import read_symbols, write_symbols
from thinwire_link.entropy.wire import Reader


@dataclass(frozen=True, kw_only=True)
class OneBit(BucketCodec):
    """`onebit`: 1-bit SGD (Seide et al., 2014). A value becomes the mean of those on its side of 0.

    The means are taken in groups: one for each index of a tensor's first axis, and one for a
    vector. Each group's sum is kept, and the error is orthogonal to the result.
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
    """`sign`: x̂ = ±mean|x|, the scale of least squared error. A zero counts as negative."""

    def write_tensor(self, x: NDArray, tensor: Tensor) -> bytes:
        means = tensor.sums(np.abs(x)) / tensor.sums(np.ones(x.size, bool))
        return write_scales(means) + write_symbols(x > 0)

    def read_tensor(self, reader: Reader, tensor: Tensor) -> NDArray:
        scales = tensor.spread(read_scales(reader, tensor.buckets))
        return np.where(read_symbols(reader, tensor.size, 2), scales, -scales)
