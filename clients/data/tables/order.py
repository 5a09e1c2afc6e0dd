"""Puts the rows of tables into series, each in the order of its time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from clients.data.tables import cells, dates
from clients.data.tables.schema import Schema
from clients.data.tables.table import Table, key
from clients.natural import natural_key
from thinwire_link.common.errors import InputError

PARTS = ("year", "month", "day", "hour", "minute", "second")
_HOUR = 3600
_UNITS = {"hour": _HOUR, "minute": 60}
_GLANCE = 100
_STEPS_BETWEEN_FILES = 10
"""A file goes on from another if it begins within so many steps of that one's end."""


@dataclass
class Series:
    """The rows of one device or recording, oldest first. They count through all tables."""

    rows: NDArray
    label: tuple[str, ...]
    """Its cell in each of the columns that name series."""
    is_dated: bool


def part(name: str) -> str:
    """Return the one of `PARTS` that a column is named as, or else ""."""
    word = {"yr": "year", "hr": "hour", "min": "minute", "sec": "second"}.get(key(name), key(name))
    return word if word in PARTS else ""


def is_dated(table: Table, names: Sequence[str]) -> bool:
    """Whether these columns give dates, and not the time since some start."""
    return bool(names) and (len(names) > 1 or dates.has_days(table, names[0]))


def times(table: Table, names: Sequence[str], date_order: str) -> NDArray[np.float64]:
    """Return each row's time: the seconds since 1970 if it `is_dated`, or else any rising scale."""
    first, *others = names
    if set(PARTS[:3]) <= set(map(part, names)):
        parts = {part(name): cells.numbers(table, name) for name in names}
        return dates.since_1970(pd.to_datetime(pd.DataFrame(parts), errors="coerce"))
    if not is_dated(table, names) and cells.is_number(table, first).any():
        return cells.numbers(table, first)
    found = dates.seconds(table, first, date_order, exact=False).copy()
    for name in others:
        if cells.is_number(table, name).any():
            found += _UNITS.get(part(name), 1) * cells.numbers(table, name)
        else:
            found += dates.seconds(table, name, date_order, exact=False)
    if not is_dated(table, names):  # Times of day begin anew at midnight.
        found[~np.isnan(found)] = np.unwrap(found[~np.isnan(found)], period=dates.DAY)
    return found


def alternate(labels: NDArray) -> bool:
    """Whether labels take turns, and do not come in long runs."""
    runs = np.diff(np.flatnonzero(np.diff(labels, prepend=-1, append=-1)))
    return len(runs) > labels.max() + 1 and bool(np.quantile(runs, 0.4) <= 2)


def arranged(tables: Sequence[Table], schema: Schema) -> tuple[list[Series], NDArray[np.float64]]:
    """Return the series of each table, and each row's time, which is NaN if its table has none."""
    found: list[Series] = []
    all_times, top = [], 0
    for table in tables:
        has_time = bool(schema.time) and all(map(table.has, schema.time))
        own = times(table, schema.time, schema.date_order) if has_time else np.nan
        # A row without a time stays behind the one above it.
        own = pd.Series(own, range(len(table)), float).ffill().bfill().to_numpy(copy=True)
        dated = has_time and not np.isnan(own[0]) and is_dated(table, schema.time)
        members = list(_members(table, schema, own if dated else None))
        if not has_time and schema.dates_must_rise and (schema.window > 1 or schema.horizons):
            _check_dates(table, [rows for rows, _ in members], schema)
        for rows, label in members:
            found += [Series(top + run, label, dated) for run in _in_order(rows, own, dated)]
        all_times.append(own)
        top += len(table)
    return found, np.concatenate(all_times)


def _members(
    table: Table, schema: Schema, dated: NDArray | None
) -> Iterator[tuple[NDArray, tuple[str, ...]]]:
    """Yield the rows and the label of each series of a table."""
    names = [name for name in schema.series if schema.sequence or table.has(name)]
    labels, columns = np.zeros(len(table), np.int64), []
    for name in names:
        texts, places = cells.categories(table, name)
        if schema.sequence and "" in texts and len(texts) > 1:
            raise table.error(name, places == texts.index(""), "names no sequence")
        labels = np.unique(labels * len(texts) + ranks(texts)[places], return_inverse=True)[1]
        columns.append((texts, places))
    # A recording whose name comes back after a long run of another is a new recording.
    goes_back = dated is not None and (np.diff(dated) < 0).any() and (np.diff(dated) > 0).any()
    rows = np.arange(len(table))
    if schema.interleaved and (not schema.sequence or goes_back or alternate(labels)):
        rows = np.argsort(labels, kind="stable")
    for run in np.split(rows, np.flatnonzero(np.diff(labels[rows])) + 1):
        yield run, tuple(texts[places[run[0]]] for texts, places in columns)


def ranks(texts: Sequence[str]) -> NDArray:
    """Return each text's place in the natural order of the different ones."""
    ordered = sorted(set(texts), key=lambda text: (natural_key(text), text))
    places = {text: place for place, text in enumerate(ordered)}
    return np.array([places[text] for text in texts])


def _in_order(rows: NDArray, times: NDArray, dated: bool) -> list[NDArray]:
    """Return the rows oldest first. A time without a date that starts anew begins a new series."""
    steps = np.diff(times[rows])
    if (steps < 0).sum() > (steps > 0).sum():
        rows, steps = rows[::-1], -steps[::-1]
    if not (back := np.flatnonzero(steps < 0)).size:
        return [rows]
    is_shuffled = 10 * len(back) > len(rows)
    if not (dated or is_shuffled):
        return np.split(rows, back + 1)
    own = _without_summer_time(times[rows]) if dated else times[rows]
    return [rows[np.argsort(own, kind="stable")]]


def _without_summer_time(times: NDArray) -> NDArray:
    """Hold the time still in the hour that a clock repeats, once, early on a Sunday."""
    days, hours = times // dates.DAY, times % dates.DAY // _HOUR
    is_sunday = days % 7 == 3  # 1970 began on a Thursday.
    latest, back = np.fmax.accumulate(times), np.diff(times, prepend=times[0]) < 0
    repeated = is_sunday & (hours >= 1) & (hours <= 3) & (latest - times <= _HOUR)
    is_once = len(np.unique(days[repeated & back])) == (repeated & back).sum()
    return np.where(repeated & is_once & (10 * back.sum() < len(times) + 10), latest, times)


def _check_dates(table: Table, members: Sequence[NDArray], schema: Schema) -> None:
    """Refuse a table that has dates, unless one of its columns of dates never goes back."""
    orders = {key(column.name): column.date_order for column in schema.inputs}
    errors, rises = [], False
    for name, text in table.columns.items():
        if text is None or not dates.is_date(text[:_GLANCE]).any():
            continue
        try:
            own, back = times(table, [name], orders.get(key(name), "")), np.zeros(len(table), bool)
        except InputError:  # The column is no feature, so its cells need not be dates.
            continue
        for rows in members:
            back[rows[1:]] = np.diff(_without_summer_time(own[rows])) < 0
        if back.any():
            problem = "is earlier than the row above; sort the rows by time, oldest first"
            errors.append(table.error(name, back, problem))
        rises |= not back.any() and bool((np.diff(own) > 0).any())
    if errors and not rises:
        raise errors[0]


def joined(series: Sequence[Series], times: NDArray, features: NDArray) -> list[Series]:
    """Return the series, with those as one that go on from each other, as rotated files do."""
    by_label: dict[tuple[str, ...], list[Series]] = {}
    for one in series:
        by_label.setdefault(one.label, []).append(one)
    chains = []
    for own in by_label.values():
        in_time = sorted(own, key=lambda one: times[one.rows[0]])
        # Where devices log side by side, only the order of the files tells which belong together.
        if not any(_gap(*pair, times, features) is None for pair in pairwise(in_time)):
            own = in_time
        chains.append([own[0]])
        for before, after in pairwise(own):
            gap = _gap(before, after, times, features)
            if gap is None or gap > _STEPS_BETWEEN_FILES:
                chains.append([])
            chains[-1].append(after)
    return list(series) if len(chains) == len(series) else [_chained(c, times) for c in chains]


def _gap(one: Series, other: Series, times: NDArray, features: NDArray) -> float | None:
    """Return the usual steps from one series to another, or None if that cannot go on from it."""
    early, late = one.rows, other.rows
    if not (one.is_dated and other.is_dated):
        return None
    both = late[times[late] <= times[early[-1]]]
    same = early[np.searchsorted(times[early], times[both]).clip(max=len(early) - 1)]
    if not _are_equal(both, same, times, features).all():
        return None
    steps = np.concatenate([np.diff(times[early]), np.diff(times[late])])
    usual = np.median(steps[steps > 0]) if (steps > 0).any() else dates.DAY
    return float((times[late[0]] - times[early[-1]]) / usual)


def _chained(chain: list[Series], times: NDArray) -> Series:
    parts, end = [], -np.inf
    for one in chain:
        parts.append(one.rows[~(times[one.rows] <= end)])
        end = max(end, times[one.rows[-1]])
    return Series(np.concatenate(parts), chain[0].label, chain[0].is_dated)


def without_copies(one: Series, times: NDArray, features: NDArray) -> Series:
    """Return a series without the rows that repeat the last, unless rows often share a time."""
    later = 1 + np.flatnonzero(np.diff(times[one.rows]) == 0)
    copies = later[_are_equal(one.rows[later - 1], one.rows[later], times, features)]
    if len(copies) < 0.9 * len(later):
        return one
    return Series(np.delete(one.rows, copies), one.label, one.is_dated)


def _are_equal(rows: NDArray, others: NDArray, times: NDArray, features: NDArray) -> NDArray:
    ours, theirs = features[rows], features[others]
    is_same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    return np.asarray(is_same.all(axis=1) & (times[rows] == times[others]))
