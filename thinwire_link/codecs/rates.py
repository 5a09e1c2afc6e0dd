"""The ideal rates that papers report. Nothing is sent at these rates: they are not byte counts."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


def entropy(symbols: NDArray) -> float:
    """Return H = −Σ nₐ log₂(nₐ/n), the total bits of symbols under their own histogram.

    >>> entropy(np.array([0, 0, 1, 2]))
    6.0
    """
    return entropy_of_counts(np.unique(symbols, return_counts=True)[1])


def entropy_of_counts(counts: NDArray) -> float:
    """Return H for a histogram."""
    seen = counts[counts > 0]
    return float(np.sum(seen * np.log2(seen.sum() / seen)))


@dataclass
class Rates:
    """The bits of one payload, with fractional bits allowed and no tables, headers or checksums.

    Raw, a symbol costs log₂ of its alphabet. By entropy, a tensor's symbols cost `entropy`. In
    both, a float beside the symbols costs 32 bits.
    """

    raw_bits: float = 0.0
    entropy_bits: float = 0.0

    def add_symbols(self, symbols: NDArray, alphabet: int) -> None:
        """Count the symbols of one tensor."""
        self.raw_bits += symbols.size * math.log2(alphabet)
        self.entropy_bits += entropy(symbols)

    def add_floats(self, count: int, bits: int = 32) -> None:
        """Count floats that are sent as they are."""
        self.raw_bits += count * bits
        self.entropy_bits += count * bits
