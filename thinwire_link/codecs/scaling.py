"""Scales arrays by a power of two to within ±1, where a codec's sums cannot overflow."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.codec import saturate
from thinwire_link.entropy.wire import Reader, signed_varint

_MAX_EXPONENT = 1100


def exponent_of(arrays: Iterable[NDArray]) -> int | None:
    """Return the least e with every magnitude below 2ᵉ, or None if all are zero.

    >>> exponent_of([np.array([0.5, -5.0])])
    3
    """
    peak = max(max(float(array.max()), -float(array.min())) for array in arrays)
    return int(np.frexp(peak)[1]) if peak else None


def write_exponent(exponent: int | None) -> bytes:
    """Write an exponent as a signed varint: 0 stands for None, so those from 0 move up by one."""
    return signed_varint(0 if exponent is None else exponent + (exponent >= 0))


def read_exponent(reader: Reader) -> int | None:
    """Read what `write_exponent` wrote."""
    code = reader.signed_varint(_MAX_EXPONENT)
    return code - (code > 0) if code else None


def shifted(values: NDArray, exponent: int) -> NDArray:
    """Multiply by 2^`exponent` in place: what `np.ldexp` gives, in a tenth of its time."""
    limits = np.finfo(values.dtype)
    if limits.minexp <= exponent < limits.maxexp:
        values *= np.ldexp(values.dtype.type(1), exponent)
    else:
        np.ldexp(values, exponent, out=values)
    return values


def from_unit(values: NDArray, exponent: int, dtype: np.dtype) -> NDArray:
    """Return `values` · 2^`exponent` in `dtype`. This overwrites `values`."""
    with np.errstate(over="ignore"):
        return saturate(shifted(values, exponent), dtype)
