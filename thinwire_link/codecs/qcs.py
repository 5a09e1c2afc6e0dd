"""Quantized compressive sampling."""

import math
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, StrictBool
from pydantic.dataclasses import dataclass

from thinwire_link.codecs.buckets import BucketCodec, Tensor, quotient, read_scales, write_scales
from thinwire_link.codecs.codec import Levels
from thinwire_link.common.errors import InputError
from thinwire_link.entropy.symbols import read_symbols, write_symbols
from thinwire_link.entropy.wire import Reader

Length = Annotated[int, Field(ge=2, le=2**24, strict=True)]


@dataclass(frozen=True, kw_only=True)
class QCS(BucketCodec):
    """`qcs(k=128, bucket=512, levels=1)`: quantized compressive sampling (Abdi and Fekri, 2020).

    Each bucket g gets random signs σ, and k of its Hadamard coefficients v = H(σ⊙g)/√k are sent
    with a dither. Then E ĝ = g and E‖ĝ − g‖² ≤ γ‖g‖², with γ from `gamma`.

    Args:
        bucket: The length of g, which is padded to a power of two.
        k: By default a quarter of `bucket`. A shorter tensor gets fewer in proportion.
        levels, onebit: v is rounded to ±`levels` steps, or with `onebit` to ±½.
        variant: `mmse` shrinks ĝ by α = 1/(1 + γ), and has E‖ĝ − g‖² ≤ (1 − α)‖g‖².

    >>> QCS(bucket=4, k=4, levels=1000).round_trip([4.0, -2.0, 1.0, 3.0])[0].round(1)
    array([ 4., -2.,  1.,  3.])
    """

    bucket: Length = 512
    k: Length | None = None
    levels: Levels = 1
    onebit: StrictBool = False
    variant: Literal["unbiased", "mmse"] = "unbiased"

    def __post_init__(self) -> None:
        if (self.k or 0) > self.bucket:
            raise InputError(f"k must be at most the bucket's {self.bucket}")
        if self.onebit and self.levels > 1:
            raise InputError("give either levels or onebit")

    @property
    def _top(self) -> float:
        return 0.5 if self.onebit else self.levels

    def gamma(self, n: int, k: int) -> float:
        """Return γ = n/k − 1 + n·log k / (4Q²(k − 1)), for k of n coefficients in ±Q steps."""
        return n / k - 1 + n * math.log(k) / (4 * self._top**2 * (k - 1))

    def _orders(self, tensor: Tensor) -> tuple[int, int, int]:
        """Return n, k, and the order of the Hadamard matrix that those k rows repeat."""
        k = max(2, math.ceil((self.k or self.bucket / 4) * tensor.bucket / self.bucket))
        return _power_of_two(max(tensor.bucket, 2)), k, _power_of_two(k)

    def write_tensor(self, x: NDArray, tensor: Tensor) -> bytes:
        n, k, order = self._orders(tensor)
        rows = np.pad(x * tensor.noise.signs(x.size), (0, -x.size % tensor.bucket))
        rows = np.pad(rows.reshape(-1, tensor.bucket), ((0, 0), (0, n - tensor.bucket)))
        sums = hadamard(rows.reshape(len(rows), -1, order).sum(axis=1))[:, :k]
        peaks = np.abs(sums).max(axis=1, keepdims=True)
        shifted = (quotient(sums, peaks) + 1) * self._top
        symbols = np.rint(shifted.ravel() + tensor.noise.dither(sums.size))
        alpha = 1 / (1 + self.gamma(n, k)) if self.variant == "mmse" else 1
        return write_scales(alpha * peaks / (self._top * k)) + write_symbols(symbols)

    def read_tensor(self, reader: Reader, tensor: Tensor) -> NDArray:
        n, k, order = self._orders(tensor)
        scales, count = read_scales(reader, tensor.buckets), tensor.buckets * k
        symbols = read_symbols(reader, count, int(2 * self._top) + 1)
        signs = tensor.noise.signs(tensor.size)
        sums = (symbols - self._top - tensor.noise.dither(count)).reshape(-1, k) * scales[:, None]
        rows = np.tile(hadamard(np.pad(sums, ((0, 0), (0, order - k)))), n // order)
        return np.asarray(rows[:, : tensor.bucket].reshape(-1)[: tensor.size] * signs)


def hadamard(rows: NDArray) -> NDArray:
    """Multiply each row by Sylvester's ±1 matrix, whose order is a power of two.

    >>> hadamard(np.array([[1.0, 2.0, 3.0, 5.0]]))
    array([[11., -3., -5.,  1.]])
    """
    for _ in range(rows.shape[1].bit_length() - 1):
        even, odd = rows[:, ::2], rows[:, 1::2]
        rows = np.hstack([even + odd, even - odd])
    return rows


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
