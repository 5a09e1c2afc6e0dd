"""A layer's coefficients as integers times a step, in which form they can be added exactly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from thinwire_link.entropy.wire import Reader, signed_varint, varint
from thinwire_link.entropy.words import read_words, write_words

_MAX_BITS, _MAX_OCTAVE = 60, 1300
_KEPT_OCTAVES = 40
"""A sum is rounded to so many octaves below its largest term."""


@dataclass(frozen=True)
class Integers:
    """The values `counts` · `mantissa` · 2^`octave`, with a mantissa from 4 to 7."""

    counts: NDArray[np.int64]
    mantissa: int = 4
    octave: int = 0

    @classmethod
    def of(cls, values: NDArray, bits: int, exponent: int) -> "Integers":
        """Round `values` · 2^`exponent` to the odd counts below 2^`bits`.

        Their range is the one with the least squared error for Gaussian values, or the peak.
        """
        peak, most = float(np.abs(values).max()), 2**bits - 1
        if not peak:
            return cls(np.zeros(values.size, np.int64))
        spread = math.sqrt(np.mean(np.square(values)))
        fraction, octave = math.frexp(min(peak / most, (1.3 + bits / 3) * spread / 2**bits))
        mantissa, octave = round(8 * fraction), octave - 3
        mantissa, octave = (4, octave + 1) if mantissa == 8 else (mantissa, octave)
        counts = 2 * np.floor(values / math.ldexp(2 * mantissa, octave)) + 1
        return cls(np.clip(counts, -most, most).astype(np.int64), mantissa, octave + exponent)

    @classmethod
    def total(cls, terms: Sequence["Integers"]) -> "Integers":
        """Return the sum."""
        if not (live := [term for term in terms if term.counts.any()]):
            return terms[0]
        least = max(min(t.octave for t in live), max(t.top for t in live) - _KEPT_OCTAVES)
        shifted = (np.ldexp(t.counts * float(t.mantissa), t.octave - least) for t in live)
        return cls(
            np.sum([np.rint(each).astype(np.int64) for each in shifted], axis=0), 4, least - 2
        )

    @property
    def top(self) -> int:
        """An exponent e with all values below 2ᵉ."""
        return int(np.abs(self.counts).max()).bit_length() + 3 + self.octave

    def values(self, exponent: int) -> NDArray:
        """Return the values divided by 2^`exponent`."""
        if not self.counts.any():
            return np.zeros(self.counts.size)
        return self.counts * math.ldexp(self.mantissa, self.octave - exponent)

    def to_bytes(self) -> bytes:
        """Return the words' width with a flag for odd counts, the step, and the words."""
        if not self.counts.any():
            return varint(0)
        odd = int((self.counts & 1).all())
        words = self.counts >> odd
        bits = int(max(words.max(), ~words.min())).bit_length() + 1
        step = signed_varint(4 * self.octave + self.mantissa - 4)
        return varint(2 * bits + odd) + step + write_words(words, bits)

    @classmethod
    def read(cls, reader: Reader, size: int) -> "Integers":
        """Read what `to_bytes` wrote."""
        bits, odd = divmod(reader.varint(2 * _MAX_BITS + 1), 2)
        if not bits:
            return cls(np.zeros(size, np.int64))
        octave, mantissa = divmod(reader.signed_varint(4 * _MAX_OCTAVE), 4)
        return cls((read_words(reader, size, bits) << odd) + odd, mantissa + 4, octave)
