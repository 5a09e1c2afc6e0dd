"""Reads a column's text as dates, and turns dates into the phases of the day, week and year."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import NDArray

from clients.data.tables.cells import missing
from clients.data.tables.files import Table, matches

DAY = 86_400.0
CYCLES = {"day": DAY, "week": 7 * DAY, "year": 365.2425 * DAY}
"""The length of each cycle, in seconds."""
ORDERS = ("day first", "month first")
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d{4}-\d\d|\d\d?[-/.] ?\d\d?[-/.] ?(?:\d{4}|\d\d)"
    rf"|\d\d?\.?[- ]{_MONTH}\.?[- ](?:\d{{4}}|\d\d)|{_MONTH}\.? \d\d?,? \d{{4}}"
)
_TIME = (
    r"(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?\pZ?(?P<half>[ap]m)?"
    r" ?(?:z|utc|gmt)?(?:(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?"
)
_MOMENT = rf"(?:[a-z]{{3,9}}, )?(?P<date>{_DATE})?(?:(?:^|t|,? +){_TIME})?"
_CLEAR_FORMATS = ("%Y-%m-%d", "%Y-%m", "%d-%b-%Y", "%d-%b-%y", "%b-%d-%Y", "%d-%B-%Y", "%B-%d-%Y")


def is_date(cells: Any) -> NDArray[np.bool_]:
    """Mark the cells that have the form of a date, a time of day, or both."""
    return matches(cells, _MOMENT) & ~missing(cells)


def has_days(table: Table, name: str) -> bool:
    """Whether a column holds dates, and not only times of day."""
    return bool(pc.any(pc.not_equal(_parts(table, name).field("date"), "")).as_py())


def shown_order(tables: Sequence[Table], name: str) -> str:
    """Return the one of `ORDERS` that alone fits a column in all the tables, or else ""."""
    texts = [text for table in tables for text in _date_texts(table, name)[0] if text]
    fitting = [order for order in ORDERS if not np.isnan(_midnights(texts, order)).any()]
    return fitting[0] if len(fitting) == 1 else ""


def seconds(table: Table, name: str, order: str = "") -> NDArray[np.float64]:
    """Return the seconds since 1970, in UTC where a cell has a zone, and NaN for a missing date.

    `order` decides what 01/02/2024 is, unless other cells of the column do.
    """
    parts, empty = _parts(table, name), missing(table.cells(name))
    texts, places = _date_texts(table, name)
    readings = [_midnights(texts, each)[places] for each in ORDERS]
    errors = [np.isnan(reading).sum() for reading in readings]
    days = readings[ORDERS.index(order) if order and errors[0] == errors[1] else np.argmin(errors)]
    if not has_days(table, name):
        days = np.zeros(len(table))

    def number(part: str) -> NDArray[np.float64]:
        text = pc.replace_substring(parts.field(part), ",", ".")
        return np.asarray(pc.if_else(pc.equal(text, ""), "0", text).cast("float64"))

    hour, half = number("hour"), parts.field("half")
    hour = np.where(matches(half, ""), hour, hour % 12 + 12 * matches(half, "pm"))
    if (bad := (np.isnan(days) | np.asarray(parts.is_null()) | (hour > 24)) & ~empty).any():
        raise table.error(name, bad, "is not a date like the others; write it as 2024-12-31 23:59")
    if errors[0] == errors[1] and not order and (two := abs(readings[0] - readings[1]) > 0).any():
        raise table.error(
            name, two, "may have the day or the month first; save dates as 2024-12-31"
        )
    zone = 60 * number("zone_hour") + number("zone_minute")
    minutes = (
        60 * hour + number("minute") - np.where(matches(parts.field("sign"), "-"), -zone, zone)
    )
    return np.where(empty, np.nan, days + 60 * minutes + number("second"))


def _parts(table: Table, name: str) -> Any:
    if ("date", name) not in table.parsed:
        table.parsed["date", name] = pc.extract_regex(table.cells(name), f"(?i)^{_MOMENT}$")
    return table.parsed["date", name]


def _date_texts(table: Table, name: str) -> tuple[list[str], NDArray]:
    """Return the different dates without their times, and each row's place among them."""
    encoded = _parts(table, name).field("date").fill_null("").dictionary_encode()
    return encoded.dictionary.to_pylist(), np.asarray(encoded.indices)


def _midnights(texts: list[str], order: str) -> NDArray[np.float64]:
    """Return the start of each day in seconds, or NaN. With dots, the day always comes first."""
    written = pd.Series(texts, dtype=object)
    dashed, found = written.str.replace(r"\W+", "-", regex=True), np.full(len(texts), np.nan)
    dotted = np.array(["." in text for text in texts], bool)
    day_first = dotted | (order == ORDERS[0])
    short_year = ~written.str.contains(r"\d{4}").to_numpy(bool)
    forms = [(form, ~short_year | ("%y" in form)) for form in _CLEAR_FORMATS]
    for year, has_it in (("%Y", ~short_year), ("%y", short_year)):
        forms += [(f"%d-%m-{year}", has_it & day_first), (f"%m-%d-{year}", has_it & ~day_first)]
    for form, applies in forms:
        if (open_ := applies & np.isnan(found)).any():
            days = pd.to_datetime(dashed[open_], format=form, errors="coerce").to_numpy()
            found[open_] = (days - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    return found


def learnable_cycles(times: NDArray[np.float64], repeats: float) -> list[str]:
    """Return the cycles in which the times differ, and which they span `repeats` times.

    >>> learnable_cycles(np.arange(30) * DAY, repeats=2)
    ['week']
    """
    if not (times := times[~np.isnan(times)]).size:
        return []
    steps = {
        "day": times % DAY,
        "week": times // DAY % 7,
        "year": times % CYCLES["year"] // (7 * DAY),
    }
    return [
        cycle
        for cycle, length in CYCLES.items()
        if np.ptp(times) >= repeats * length and np.ptp(steps[cycle]) > 0
    ]


def phases(times: NDArray[np.float64], cycles: Sequence[str]) -> NDArray[np.float64]:
    """Return the sine and the cosine of each cycle, with a row for each time.

    >>> phases(np.array([DAY / 12]), ["day"]).round(3).tolist()
    [[0.5, 0.866]]
    """
    angles = [2 * np.pi * (times % CYCLES[cycle]) / CYCLES[cycle] for cycle in cycles]
    return np.column_stack([wave(angle) for angle in angles for wave in (np.sin, np.cos)])
