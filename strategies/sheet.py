"""The one reader of delimited text: tables of data, matrices, graphs and schedules.

It imports pyarrow, so import it only where such a file is read.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from strategies.text_file import opened
from thinwire_link.common.errors import InputError

MOST_CELLS = 100_000_000
COMMENT = r"#(?!N/A|[A-Z/0]+[!?]).*"
"""A spreadsheet's error, such as #REF!, is no comment: it would hide the rest of its line."""
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?"
_STANDS_FOR_VALUE = r"#.*|[-+]?(inf|nan)|n/?a|null|none|all|true|false"
_EXCEL_SEPARATOR = re.compile(r'"?sep=(.)\W*', re.IGNORECASE)
_BATCH_ROWS = 500


def matches(cells: Any, pattern: str) -> NDArray[np.bool_]:
    """Mark the cells of an Arrow array that a regular expression matches whole, in either case."""
    return np.asarray(pc.match_substring_regex(cells, f"^(?:{pattern})$", ignore_case=True))


def as_numbers(cells: Any, decimal_mark: str = ".") -> NDArray[np.float64]:
    """Return the number in each cell of an Arrow array, or NaN.

    >>> as_numbers(pa.array(["1,5", "\N{MINUS SIGN}2e1", "inf"]), ",").tolist()
    [1.5, -20.0, nan]
    """
    if not pc.all(pc.string_is_ascii(cells)).as_py():
        cells = pc.replace_substring(cells, "\N{MINUS SIGN}", "-")
        is_full_width = matches(cells, r"[[:ascii:]\x{ff00}-\x{ff5e}]*")
        cells = pc.if_else(is_full_width, pc.utf8_normalize(cells, "NFKC"), cells)
    cells = pc.replace_substring(cells, decimal_mark, ".")
    return np.asarray(pc.if_else(matches(cells, _NUMBER), cells, "nan").cast(pa.float64()))


def is_numbering(values: Sequence[float] | NDArray) -> bool:
    """Whether the values count up from 0 or from 1, as the labels of rows or columns do."""
    return any(np.array_equal(values, first + np.arange(len(values))) for first in (0, 1))


@dataclass(frozen=True)
class Sheet:
    """The cells of a text file, without its empty rows and its empty columns on either side."""

    origin: str
    """The name for messages."""
    separator: str
    cells: Any
    """An Arrow array of all texts, without spaces around them. The first is empty."""
    places: NDArray
    """For each row and column, its place in `cells`. Beyond the end of a row it is 0."""
    lines: NDArray
    """Each row's number, as a spreadsheet shows it."""
    margin: int = 0
    """The number of columns that were removed on the left."""

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, rows: Any) -> "Sheet":
        return replace(self, places=self.places[rows], lines=self.lines[rows])

    def rows(self) -> list[list[str]]:
        """Return the texts of each row."""
        texts = self._flat().to_numpy(zero_copy_only=False)
        return list(texts.reshape(self.places.shape).tolist())

    def column(self, column: int) -> Any:
        """Return the texts of one column, as an Arrow array."""
        return self.cells.take(self.places[:, column])

    def _flat(self) -> Any:
        return self.cells.take(self.places.ravel())

    def filled(self) -> NDArray[np.bool_]:
        """Mark the cells that are not empty."""
        return np.asarray(np.asarray(pc.not_equal(self.cells, ""))[self.places])

    def marked(self, pattern: str) -> NDArray[np.bool_]:
        """Mark the cells that a regular expression matches."""
        return matches(self._flat(), pattern).reshape(self.places.shape)

    def words(self) -> NDArray[np.bool_]:
        """Mark the cells that begin with a letter, and do not stand for a value as `NaN` does."""
        return self.marked(r"[^\pL\d]*\pL.*") & ~self.marked(_STANDS_FOR_VALUE)

    def numbers(self, decimal_mark: str = ",") -> NDArray[np.float64]:
        """Return each cell's number, or NaN. A point is always a decimal mark too."""
        return as_numbers(self._flat(), decimal_mark).reshape(self.places.shape)

    def trimmed(self) -> "Sheet":
        """Return the sheet without its empty rows, and its empty columns on either side."""
        filled = self.filled()
        used = np.flatnonzero(filled.any(axis=0))
        left, right = (used[0], used[-1] + 1) if used.size else (0, 0)
        narrow = replace(self, places=self.places[:, left:right], margin=self.margin + int(left))
        return narrow[filled.any(axis=1)]

    def without_titles(self) -> "Sheet":
        """Return a sheet of numbers without its leading lines of words, but for a header."""
        if not len(self) or re.match(r"\W*\d", self[:1].rows()[0][0]):
            return self
        words, filled = self.words(), self.filled()
        counts = filled.sum(axis=1)
        begins_with_word = words[np.arange(len(self)), filled.argmax(axis=1)]
        first = int(np.argmin(begins_with_word & (2 * words.sum(axis=1) > counts)))
        above = counts[first - 1]
        is_header = first > 0 and above > 1 and (self.separator != " " or above == counts[first])
        return self[first - is_header :].trimmed()

    def error(self, marked: NDArray[np.bool_], problem: str) -> InputError:
        """Return an error that names the file, and the first of the marked cells."""
        row, column = np.argwhere(marked)[0]
        place = f"line {self.lines[row]}, column {self.margin + column + 1}"
        cell = self.cells[self.places[row, column]].as_py()
        return InputError(f"{self.origin}, {place}: {cell[:40]!r} {problem}")


def read_sheet(
    path: Path, ignore: str = COMMENT, *, origin: str = "", separator: str = ""
) -> Sheet:
    """Read a UTF-8 file with commas, semicolons, tabs, bars or spaces between its cells.

    A first line such as Excel's `sep=;` names the separator. `ignore` is a regular expression for
    what is removed from each line first.
    """
    pattern = re.compile(ignore)
    with opened(path) as file:
        lines = (pattern.sub("", line) for line in file)
        head = list(islice(lines, _BATCH_ROWS))
        if head and (named := _EXCEL_SEPARATOR.fullmatch(head[0])):
            separator = named[1]
            head[0] = ""
        return _split(chain(head, lines), separator or separator_of(head), origin or str(path))


def separator_of(lines: Sequence[str]) -> str:
    """Return the mark that most lines have outside of quotes, or else a space.

    >>> separator_of(["Weights", "0,5;1,5"]), separator_of(["A line, of nodes", "0 1"])
    (';', ' ')
    """
    bare = [re.sub(r'"[^"]*"', '""', line).strip(" \n") for line in lines]
    bare = [line for line in bare if line and not line.startswith("#")] or [""]
    found = {mark: sum(mark in line for line in bare) for mark in ";\t|,"}
    mark = max(found, key=found.__getitem__)
    spaced = sum(" " in line for line in bare)
    return mark if 2 * found[mark] > spaced or mark in bare[-1] else " "


def _split(lines: Iterator[str], separator: str, origin: str) -> Sheet:
    """Split lines into cells. Unlike pandas' and Arrow's, `csv`'s rows may have any length."""
    reader = csv.reader(chain(lines, ["\n"]), delimiter=separator, skipinitialspace=True)
    batches = [pa.array([""])]
    lengths: list[int] = []
    width = 0
    try:
        while rows := list(islice(reader, _BATCH_ROWS)):
            batches.append(pc.utf8_trim_whitespace(pa.array(chain(*rows), pa.string())))
            lengths += map(len, rows)
            width = max(width, *map(len, rows))
            if len(lengths) * width > MOST_CELLS:
                raise csv.Error(f"a table may have {MOST_CELLS:,} cells")
    except csv.Error as error:
        raise InputError(f"{origin}, line {reader.line_num} is not a row: {error}") from None
    if lengths[-1]:  # The empty line that was added has become part of a cell.
        raise InputError(f"{origin}, row {len(lengths)} has a stray quote, which is never closed")
    cells = pa.concat_arrays(batches)
    if pc.any(pc.match_substring(cells, "\0")).as_py():
        raise InputError(f"{origin} has NUL bytes, so it is not UTF-8 text; save it as UTF-8")
    places = np.zeros((len(lengths), width), np.int32)
    places[np.arange(width) < np.array(lengths)[:, None]] = np.arange(1, len(cells), dtype=np.int32)
    return Sheet(origin, separator, cells, places, np.arange(1, len(lengths) + 1)).trimmed()
