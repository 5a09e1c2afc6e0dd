"""Noise that both ends of a link can draw, the same on any machine."""

import numpy as np
from numpy.typing import NDArray


class Noise:
    """Draws from PCG64's raw bits, which NumPy keeps stable, unlike its distributions.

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
