"""The training files side by side: what kind each column is, and what its name and values show."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from clients.data.tables import cells, dates, order
from clients.data.tables.dates import DateOrder
from clients.data.tables.schema import Kind
from clients.data.tables.table import Table
from strategies.sheet import matches
from thinwire_link.common.errors import InputError

FEW_ROWS = 20
"""Fewer rows show no pattern."""
_TIME_WORD = r"(date|time)+(stamp)?|ts|epoch|unix|utc|datum|zeit"


def is_named(name: str, pattern: str) -> bool:
    """Whether a pattern matches the words of a name, in lower case and with spaces between.

    >>> is_named("deviceID", "device id"), is_named("_Time (s)", "time s")
    (True, True)
    """
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    return bool(re.fullmatch(pattern, " ".join(words)))


def is_plainly_time(name: str) -> bool:
    """Whether a name says "time" and nothing else, unlike `due date`."""
    word = rf"{_TIME_WORD}|stamp|t|index|local|gmt|iso|hour|day|[mun]?s|sec(onds)?|\d+"
    return is_named(name, rf"(({word}) ?)+")


def is_regular(times: NDArray) -> bool:
    """Whether most of the different times lie equally far apart, in whatever order they come."""
    steps = np.diff(np.unique(times[~np.isnan(times)]))
    return len(steps) > FEW_ROWS and np.isclose(steps, np.median(steps), 0.1, 0).mean() > 0.5


class Survey:
    """The columns of the training files, with the rows of one file after those of the other."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables = tables
        self.files = np.repeat(np.arange(len(tables)), list(map(len, tables)))
        self._kinds: dict[str, Kind] = {}

    def __len__(self) -> int:
        return len(self.files)

    @cached_property
    def names(self) -> list[str]:
        """The columns that every file has, and that hold numbers, dates or text."""
        usable = []
        for name in self.tables[0].columns:
            with suppress(InputError):
                self.kind(name)
                usable.append(name)
        return usable

    def kind(self, name: str) -> Kind:
        """Return what most of a column's cells are. Its other cells are then errors."""
        if name not in self._kinds:
            self._kinds[name] = self._written_kind(name)
            if self._kinds[name] == "number" and self._is_epoch(name):
                self._kinds[name] = "date"
        return self._kinds[name]

    def take_as_reading(self, name: str) -> Kind:
        """Return the kind of a target, whose numbers are never taken for dates."""
        self._kinds[name] = self._written_kind(name)
        return self._kinds[name]

    def _written_kind(self, name: str) -> Kind:
        if any(table.name(name) in table.categorical for table in self.tables):
            return "category"
        half = sum((~cells.empty(table, name)).sum() for table in self.tables) / 2
        texts = [table.cells(name) for table in self.tables]
        if sum(matches(text, "true|false").sum() for text in texts) > half:
            return "bool"
        if half and sum(matches(text, r"(?s).*\d.*").sum() for text in texts) < half:
            return "category"
        if not half or sum(cells.is_number(table, name).sum() for table in self.tables) > half:
            return "number"
        return "date" if sum(dates.is_date(text).sum() for text in texts) > half else "category"

    def _is_epoch(self, name: str) -> bool:
        """Whether numbers are dates. A meter's total may be as large, but does not tick evenly."""
        values = self.numbers(name)
        if not (values > 30_000).any():
            return False
        known = values[~np.isnan(values)]
        low, high = np.quantile(known, [0.05, 0.95])
        is_time = is_named(name, rf"(.* )?({_TIME_WORD})( .*)?|.* at|t|last (changed|updated|seen)")
        is_likely = high < 2 * low and (is_time or (low > dates.FIRST_EPOCH and is_regular(known)))
        return bool(is_likely) and all(dates.has_days(table, name) for table in self.tables)

    def numbers(self, name: str) -> NDArray[np.float64]:
        """Return a column's numbers. They are all NaN if any cell is none."""
        with suppress(InputError):  # It is raised again if the column is used.
            return np.concatenate([cells.numbers(table, name) for table in self.tables])
        return np.full(len(self), np.nan)

    def is_whole(self, name: str) -> bool:
        """Whether a column has only whole numbers, and no empty cell."""
        return self.kind(name) == "number" and bool((self.numbers(name) % 1 == 0).all())

    def labels(self, name: str) -> NDArray:
        """Return a number from 0 for each row, which is the same where the cells are."""
        if self.kind(name) == "number":
            return np.asarray(pd.factorize(self.numbers(name), use_na_sentinel=False)[0])
        numbers: dict[str, int] = {}
        parts = []
        for table in self.tables:
            texts, places = cells.categories(table, name)
            parts.append(np.array([numbers.setdefault(t, len(numbers)) for t in texts])[places])
        return np.concatenate(parts)

    def times(self, names: Sequence[str]) -> NDArray[np.float64]:
        """Return the time that these columns give to each row. All are NaN if any cell is none."""
        with suppress(InputError):  # It is raised again if the column is a feature.
            if names:
                days = self.date_order(names)
                return np.concatenate([order.times(table, names, days) for table in self.tables])
        return np.full(len(self), np.nan)

    def date_order(self, names: Sequence[str]) -> DateOrder:
        """Return whether the day or the month comes first in the first column, if that shows."""
        is_date = names and self.kind(names[0]) == "date"
        return dates.shown_order(self.tables, names[0]) if is_date else ""

    def by_file(self, values: NDArray) -> list[NDArray]:
        """Return each file's part of the values."""
        return np.split(values, np.flatnonzero(np.diff(self.files)) + 1)

    def steps(self, values: NDArray) -> NDArray:
        """Return the change from each row to the next one of its file."""
        return np.asarray(np.diff(values)[np.diff(self.files) == 0])

    def is_monotone(self, values: NDArray) -> bool:
        """Whether values nearly only rise, or nearly only fall."""
        steps = self.steps(values)
        fewer, more = sorted([np.sum(steps > 0), np.sum(steps < 0)])
        return bool(more > 10 * fewer)
