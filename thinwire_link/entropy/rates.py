"""The ideal rates that papers report. They are not byte counts: nothing is sent at these rates."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


def entropy(counts: NDArray) -> float:
    """Return H = −Σ nₐ log₂(nₐ/n), the total bits of n symbols with the histogram `counts`.

    >>> entropy(np.array([2, 1, 1]))
    6.0
    """
    seen = counts[counts > 0]
    return float(np.sum(seen * np.log2(seen.sum() / seen)))


@dataclass
class Rates:
    """The ideal bits of one payload: fractions are allowed, and no table or header is counted.

    A symbol costs log₂ of its alphabet in `raw_bits`, and a tensor's symbols cost their `entropy`
    in `entropy_bits`. In both, a float beside the symbols costs 32 bits.
    """

    raw_bits: float = 0.0
    entropy_bits: float = 0.0

    def add_symbols(self, symbols: NDArray, alphabet: int) -> None:
        """Count the symbols of one tensor."""
        self.raw_bits += symbols.size * math.log2(alphabet)
        self.entropy_bits += entropy(np.unique(symbols, return_counts=True)[1])

    def add_floats(self, count: int, bits: int = 32) -> None:
        """Count floats that are sent as they are."""
        self.raw_bits += count * bits
        self.entropy_bits += count * bits
