"""Reads a column of dates, times of day or epoch numbers as seconds since 1970."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from clients.data.tables import cells
from clients.data.tables.table import Table
from strategies.sheet import as_numbers, matches

DAY = 86_400.0
DateOrder = Literal["", "day first", "month first"]
Form = Literal["", "with a zone", "without a zone"]
ORDERS: tuple[DateOrder, ...] = ("day first", "month first")
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d{4}-\d\d|\d\d?[-/.] ?\d\d?[-/.] ?(?:\d{4}|\d\d)"
    rf"|\d\d?\.?[- ]{_MONTH}\.?[- ](?:\d{{4}}|\d\d)|{_MONTH}\.? \d\d?,? \d{{4}}"
)
_TIME = (
    r"(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]?\d(?:[.,]\d+)?))?\pZ?(?P<half>[ap]m)?"
    r" ?(?:z|utc|gmt)?(?:(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?"
)
_MOMENT = rf"(?:[a-z]{{3,9}}, )?(?P<date>{DATE})?(?:(?:^|[t_]|,? +){_TIME})?"
_RESPELLINGS = (
    (r"(\d,?[ T_]\d\d?)\.(\d\d)\.(\d\d)$", r"\1:\2:\3"),
    (r"(\d):(\d):", r"\1:0\2:"),
    (r"^(\d{4})(\d\d)(\d\d)[T_ ](\d\d)(\d\d)(\d\d)", r"\1-\2-\3 \4:\5:\6"),
    (r"^[^\d ]{3} ([^\d ]{3}) +(\d\d?) ([\d:]+)( [^\d ]+)? (\d{4})$", r"\1 \2 \5 \3"),
)
"""Times with dots, minutes of one digit, 20241231T235900, and what the command `date` prints.

Arrow compiles a pattern at each call, and the class of all letters would take most of that time.
"""
_NO_DAY = r"00\..*|\d+\.(00|1[3-9]|[2-5]\d)\..*"
"""It shows that 18.10.00 and the other cells of its column are times of day."""
_FORMATS = ("%Y-%m-%d", "%Y-%m", "%d-%b-%Y", "%d-%b-%y", "%b-%d-%Y", "%d-%B-%Y", "%B-%d-%Y")
FIRST_EPOCH, _LAST_EPOCH = 6e8, 4.2e9
"""Numbers may be the seconds since 1970 if they lie between 1989 and 2103."""
_EXCEL_1970 = 25_569


def is_date(texts: Any) -> NDArray[np.bool_]:
    """Mark the cells that have the form of a date, a time of day, or both."""
    return matches(_respelt(texts), _MOMENT) & ~matches(texts, "")


def _respelt(texts: Any) -> Any:
    for pattern, replacement in _RESPELLINGS:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def has_days(table: Table, name: str) -> bool:
    """Whether a column holds dates, and not only times of day or numbers."""
    if _evident(table, name) is not None:
        return True
    return cells.is_number(table, name).mean() <= 0.5 and any(_days(table, name)[0])


def shown_order(tables: Sequence[Table], name: str) -> DateOrder:
    """Return the one of `ORDERS` that alone fits a column in all the tables, or else "".

    Where both give dates, a log with many rows a day fits the one by which it skips no month.
    """
    unclear = [table for table in tables if _evident(table, name) is None]
    if not (texts := list({text for table in unclear for text in _days(table, name)[0] if text})):
        return ""
    days = {order: np.sort(_midnights(texts, order)) for order in ORDERS}
    fitting = [order for order in ORDERS if not np.isnan(days[order]).any()]
    if len(fitting) > 1 and sum(map(len, tables)) > 4 * len(texts):
        fitting = [order for order in fitting if (np.diff(days[order]) < 7 * DAY).all()]
    return fitting[0] if len(fitting) == 1 else ""


def seconds(table: Table, name: str, order: str = "", *, exact: bool = True) -> NDArray[np.float64]:
    """Return the seconds since 1970, in UTC where a cell has a zone, and NaN for an empty cell.

    `order` decides what 01/02/2024 is, unless other cells of the column do. Without `exact`, it
    does not matter in a table of one day.
    """
    if (evident := _evident(table, name)) is not None:
        return evident
    empty = cells.empty(table, name)
    texts, places, clock = _days(table, name)
    readings = {each: _midnights(texts, each)[places] for each in ORDERS}
    order = order or shown_order([table], name)
    fewest = min(readings, key=lambda each: (np.isnan(readings[each]).sum(), each != order))
    days = readings[fewest] if any(texts) else np.zeros(len(table))
    if (bad := np.isnan(days + clock) & ~empty).any():
        raise table.error(name, bad, "is not a date like the others; write it as 2024-12-31 23:59")
    two = abs(readings[ORDERS[0]] - readings[ORDERS[1]]) > 0
    if not order and two.any() and (exact or sum(map(bool, texts)) > 1):
        problem = "may have the day or the month first; save dates as 2024-12-31"
        raise table.error(name, two, problem)
    return np.where(empty, np.nan, days + clock)


def form(table: Table, name: str) -> Form:
    """Return whether a column's first time names its zone. UTC and numbers give an empty text."""
    first = table.cells(name).filter(~cells.empty(table, name))[:1]
    if matches(first, r".*:\d\d.*[-+](?:0[1-9]|1\d)(?::?\d\d)?").any():
        return "with a zone"
    return "without a zone" if matches(first, r"[^:]*:[\d:.,]+(?:\pZ?[ap]m)?").any() else ""


def since_1970(moments: Any) -> NDArray[np.float64]:
    """Return NumPy's or pandas' moments in seconds."""
    return np.asarray((np.asarray(moments) - np.datetime64(0, "s")) / np.timedelta64(1, "s"))


@cells.remembered
def _evident(table: Table, name: str) -> NDArray[np.float64] | None:
    """Return the seconds of ISO 8601, and of numbers that may be dates. Other text gives None."""
    for zone in (None, "UTC"):
        if (moments := cells.cast(table, name, pa.timestamp("us", zone))) is not None:
            return since_1970(moments)
    empty = cells.empty(table, name)
    if not (cells.is_number(table, name) | empty).all():
        return None
    values = cells.numbers(table, name)
    usual = np.nanmedian(values)
    digits = len(f"{usual:.0f}")
    if digits in (8, 10, 12, 14) and 19 <= usual / 10 ** (digits - 2) < 21:  # As 202412312359.
        texts = np.nan_to_num(values).astype(np.int64).astype(str)
        found = pd.to_datetime(texts, format="%Y%m%d%H%M%S"[: digits - 2], errors="coerce")
        if (found.notna() | empty).all():
            return since_1970(found)
    for per_second in (1, 1e3, 1e6, 1e9):
        if FIRST_EPOCH < usual / per_second < _LAST_EPOCH:
            return values / per_second
    # Spreadsheets count days. Seconds since a start are as large, but have fewer decimals.
    if 30_000 < usual < 60_000 and ("date" in name.casefold() or (values.round(3) < values).any()):
        return np.round((values - _EXCEL_1970) * DAY)
    return None


@cells.remembered
def _days(table: Table, name: str) -> tuple[list[str], NDArray, NDArray[np.float64]]:
    """Return the different dates, each row's place among them, and its seconds since midnight."""
    texts = _respelt(table.cells(name))
    if matches(texts, _NO_DAY).any() and not matches(texts, r"(2[5-9]|3\d)\..*").any():
        texts = pc.replace_substring_regex(texts, r"^(\d\d?)\.(\d\d)\.(\d\d)$", r"\1:\2:\3")
    parts = pc.extract_regex(texts, f"(?i)^{_MOMENT}$")

    def number(part: str) -> NDArray[np.float64]:
        return np.nan_to_num(as_numbers(parts.field(part), ","))

    hour, half = number("hour"), parts.field("half")
    hour = np.where(matches(half, ""), hour, hour % 12 + 12 * matches(half, "pm"))
    zone = 60 * number("zone_hour") + number("zone_minute")
    zone = np.where(matches(parts.field("sign"), "-"), -zone, zone)
    clock = 60 * (60 * hour + number("minute") - zone) + number("second")
    clock[np.asarray(parts.is_null()) | (hour > 24)] = np.nan
    encoded = parts.field("date").fill_null("").dictionary_encode()
    return encoded.dictionary.to_pylist(), np.asarray(encoded.indices), clock


def _midnights(texts: list[str], order: str) -> NDArray[np.float64]:
    """Return the start of each day in seconds, or NaN. With dots, the day always comes first."""
    written = pd.Series(texts, dtype=object)
    dashed, found = written.str.replace(r"\W+", "-", regex=True), np.full(len(texts), np.nan)
    day_first = np.array(["." in text for text in texts], bool) | (order == ORDERS[0])
    short_year = ~written.str.contains(r"\d{4}").to_numpy(bool)
    forms = [(form, ~short_year | ("%y" in form)) for form in _FORMATS]
    for year, has_it in (("%Y", ~short_year), ("%y", short_year)):
        forms += [(f"%d-%m-{year}", has_it & day_first), (f"%m-%d-{year}", has_it & ~day_first)]
    for form, applies in forms:
        if (open_ := applies & np.isnan(found)).any():
            found[open_] = since_1970(pd.to_datetime(dashed[open_], format=form, errors="coerce"))
    return found
