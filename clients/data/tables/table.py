"""A table's cells as text, whatever file they came from, and the names of its columns."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clients.data.listing import listed
from strategies.sheet import MOST_CELLS
from thinwire_link.common.errors import InputError

PANDAS_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")
_MOST_COLUMNS = 10_000
_SERIAL_NUMBERS = re.compile(r" \(lgr s/n: .*")
"""HOBO loggers add them to each name."""


def key(name: str) -> str:
    """Return the form in which names of columns are compared: without case and extra spaces."""
    return _SERIAL_NUMBERS.sub("", " ".join(name.split()).casefold())


def short_key(name: str) -> str:
    """Return the `key` of a name without its unit.

    >>> short_key("Temp, °F"), short_key("Wind speed [m/s]")
    ('temp', 'wind speed')
    """
    return key(re.split(r"[,(\[]", name.lstrip("#"))[0])


class BadCells(InputError):
    """The `marked` cells of a `column` cannot be read."""

    column: str
    marked: NDArray[np.bool_]


@dataclass
class Table:
    """The cells of one file or DataFrame."""

    origin: str
    """The name for messages."""
    columns: dict[str, Any]
    """By name, Arrow arrays of text without spaces around it. None if cells hold lists or such."""
    rows: NDArray
    """Each row's number for messages. In a CSV file it is the one that a spreadsheet shows."""
    separator: str = ","
    categorical: frozenset[str] = frozenset()
    """The columns whose type in pandas says that they hold categories."""
    ordinals: dict[str, NDArray] = field(default_factory=dict)
    """For each column of pandas periods, their numbers, which a stored run may have learnt from."""
    notes: list[str] = field(default_factory=list)
    no_reading: Sequence[str] = ()
    """Words in lower case that count as empty among numbers, dates and truth values."""
    emptied: dict[tuple[str, str], int] = field(default_factory=dict)
    """By column and content, how many cells have been counted as empty."""
    parsed: dict[tuple[str, str], Any] = field(default_factory=dict)
    """What has been made of the text already, by kind and column."""
    is_private: bool = False
    """Whether no row's readings may change how another row is read, or show in a note."""
    left_out: int = 0
    """How many damaged rows of a device's log are not in it."""

    def __len__(self) -> int:
        return len(self.rows)

    def part(self, marked: NDArray[np.bool_]) -> "Table":
        """Return the marked rows, without what has been found in the whole."""
        columns = {name: text and text.filter(marked) for name, text in self.columns.items()}
        ordinals = {name: values[marked] for name, values in self.ordinals.items()}
        rows = self.rows[marked]
        return replace(
            self, columns=columns, rows=rows, ordinals=ordinals, notes=[], emptied={}, parsed={}
        )

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for name in self.columns:
            spellings.setdefault(key(name), []).append(name)
        return spellings

    def has(self, name: str) -> bool:
        """Whether there is such a column."""
        return key(name) in self._spellings

    def name(self, name: str, setting: str = "") -> str:
        """Return a column's name as this table spells it. A `setting` may leave out its unit."""
        if name in self.columns:
            return name
        alike = self._spellings.get(key(name), [])
        if setting and not alike:
            alike = [own for own in self.columns if short_key(own) == key(name)]
        if len(alike) == 1:
            return alike[0]
        near = get_close_matches(key(name), self._spellings, n=1)
        hint = f"did you mean {self._spellings[near[0]][0]!r}? It" if near else "it"
        problem = f"{self.origin} has no column {name!r}; {hint} has {listed([*self.columns], 30)}"
        raise InputError(f"{setting}: {problem}" if setting else problem)

    def cells(self, name: str) -> Any:
        """Return a column's text."""
        if (cells := self.columns[self.name(name)]) is None:
            raise InputError(
                f"{self.origin}, column {name!r} holds neither numbers, text nor dates; "
                "leave it out with ignore"
            )
        return cells

    def error(self, name: str, marked: NDArray[np.bool_], problem: str) -> BadCells:
        """Return an error that names the file, the column, and the first marked row and cell."""
        place = int(np.argmax(marked))
        cell = self.cells(name)[place].as_py()[:40]
        error = BadCells(
            f"{self.origin}, column {name!r}, row {self.rows[place]}: {cell!r} {problem}"
        )
        error.column = name
        error.marked = marked
        return error


def check_shape(origin: str, names: Sequence[str], rows: int) -> None:
    """Refuse a table that is empty or too large, or has two columns of one name."""
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{origin} has several columns named {twice[0]!r}; rename one")
    if not rows or not names:
        raise InputError(f"{origin} has no rows of data")
    check_size(origin, rows, len(names))


def check_size(origin: str, rows: int, columns: int) -> None:
    """Refuse a table that is too large."""
    if columns > _MOST_COLUMNS or rows * columns > MOST_CELLS:
        raise InputError(
            f"{origin} has {rows:,} rows of {columns:,} columns; "
            f"a table may have {_MOST_COLUMNS:,} columns and {MOST_CELLS:,} cells"
        )
