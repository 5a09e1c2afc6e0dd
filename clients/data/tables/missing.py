"""Tells readings from what loggers write for "no reading": words, codes, and wild values."""

import re
from collections.abc import Collection, Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray

EMPTY = (
    *("", "na", "n/a", "n.a.", "nan", "-nan", "nat", "<na>", "null", "none", "#n/a", "#nv"),
    *("-", "--", "–", "—", "?", ".", r"\n"),
)
"""How programs write an empty cell among numbers, whatever the setting `missing` is."""
WORDS = (
    *("unavailable", "unknown", "undefined", "missing", "invalid", "no data", "nodata", "nil"),
    *("err", "error", "fault", "fail", "failed", "timeout", "offline", "disconnected"),
    *("inf", "+inf", "-inf", "infinity", "-infinity", "ovf", "---", "----", "--.-", "***", "****"),
)
"""What `missing=auto` adds to those."""
_CODE_DIGITS = re.compile(r"9{3,}|[67]999|8888|3276[78]|6553[45]|214748364[78]|4294967295")
"""The digits of the usual codes, wherever the point is: nines, and the ends of integer types."""
_SMALL_CODES = (-127, -128, -99, 85, 99, 99.9, 127, 255)
"""Each is as often a reading. A DS18B20 thermometer gives 85 when it has been reset."""
_MANY_VALUES = 10
"""A column with more different values is a measurement, and no flag or setting."""
_FAR, _VERY_FAR = 10, 1000


def words(setting: Sequence[str]) -> list[str]:
    """Return the words that the entries of the setting `missing` stand for."""
    given = [entry.lower() for entry in setting if entry != "auto" and not _is_number(entry)]
    return [*given, *WORDS] if "auto" in setting else given


def numbers(setting: Sequence[str]) -> list[float]:
    """Return the numbers among the entries of the setting `missing`."""
    return [float(entry) for entry in setting if _is_number(entry)]


def _is_number(entry: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d+\.?\d*([eE][-+]?\d+)?", entry))


def codes(
    values: NDArray, span: Sequence[float] = (), known: Collection[float] = ()
) -> list[float]:
    """Return the values at a column's ends that stand apart as codes do.

    Args:
        values: The column's numbers.
        span: Readings from another table of this column, among which no value is a code.
        known: Codes of other columns.

    >>> codes(np.array([20.5, -999, 21, 65535, 19])), codes(np.array([998, 999, 1001.5]))
    ([-999.0, 65535.0], [])
    """
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    # Several codes may lie beyond each other, so each end's are judged together.
    for below, above in sorted(product(range(4), repeat=2), key=sum, reverse=True):
        if below + above > len(distinct):
            continue
        rest = distinct[below : len(distinct) - above]
        ends = [*range(below), *range(len(distinct) - above, len(distinct))]
        if all(_is_code(distinct[n], counts[n], rest, span, known) for n in ends):
            return [float(distinct[n]) for n in ends]
    return []


def lone_codes(values: NDArray, span: Sequence[float]) -> list[float]:
    """Return the values that stand apart from a `span` as codes do, each judged on its own.

    >>> lone_codes(np.array([20.5, -999, 140, 9999]), [10, 30])
    [-999.0, 9999.0]
    """
    outside = np.unique(values[(values < span[0]) | (values > span[-1])]).tolist()
    return [value for value in outside if _is_code(value, 1, np.zeros(0), span, ())]


def _is_code(
    value: float, count: int, rest: NDArray, span: Sequence[float], known: Collection[float]
) -> bool:
    digits = f"{abs(value):.12g}".replace(".", "")
    is_usual = abs(value) > 99 and (value in known or bool(_CODE_DIGITS.fullmatch(digits)))
    is_usual = is_usual or abs(value) >= 1e30
    if not (bounds := [*rest[:1], *rest[-1:], *span]):
        return is_usual and value < 0
    low, high = min(bounds), max(bounds)
    is_repeated = count > 1 and len(rest) > _MANY_VALUES
    if value < 0:
        # Below readings that are never negative, a small step is enough.
        is_apart = low - value > (high - low) * (0.1 if low >= 0 else 1)
        is_apart = is_apart and value < 1.5 * low
        if is_usual:
            return is_apart or low >= 0
        return is_apart and ((is_repeated and value <= -1) or value in _SMALL_CODES)
    is_apart = value - high > high - low and value > 1.5 * high
    if is_usual:
        return is_apart and (len(rest) > 1 or low < high)
    return is_apart and is_repeated and value in _SMALL_CODES


def wild(values: NDArray, span: Sequence[float] = ()) -> NDArray[np.bool_]:
    """Mark a value that lies far beyond all others, or a few that lie very far beyond them.

    Distances are in ranges of the other values, which include the `span`.

    >>> np.flatnonzero(wild(np.array([*range(30), 1048.0]))).tolist()
    [30]
    """
    marked = np.zeros(len(values), bool)
    for most, ranges in ((max(3, len(values) // 1000), _VERY_FAR), (1, _FAR)):
        rest = np.sort(values[~(marked | np.isnan(values))])[most:-most]
        is_judged = np.count_nonzero(np.diff(rest)) > (_MANY_VALUES if most == 1 else 0)
        if is_judged and len(rest) > _MANY_VALUES:
            low, high = min([rest[0], *span]), max([rest[-1], *span])
            reach = ranges * (high - low)
            marked |= (values < low - reach) | (values > high + reach)
    return marked


def span_of(values: NDArray) -> list[float]:
    """Return the range of the readings, rounded outwards so that it shows none of them.

    >>> span_of(np.array([-1.9, 44.6, np.nan]))
    [-10.0, 50.0]
    """
    if np.isnan(values).all():
        return []
    low, high = np.nanmin(values), np.nanmax(values)
    step = 10.0 ** np.floor(np.log10(high - low or abs(high) or 1))
    return [float(np.floor(low / step) * step), float(np.ceil(high / step) * step)]
