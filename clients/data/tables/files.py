"""Reads the header and the cells of a CSV file, a Parquet file or a DataFrame, as text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from clients.data.listing import listed
from clients.data.tables import PARQUET
from strategies.text_file import decode, find_separator, named_separator, read_bytes, to_number
from thinwire_link.common.errors import InputError, describe, one_line

MOST_VALUES = 100_000_000
_MOST_TEXT_BYTES = 1 << 28
_MOST_COLUMNS = 10_000
_HEAD_LINES, _HEAD_CHARACTERS = 100, 1 << 22
_PANDAS_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")
_COMMENT_SIGN = re.compile(r"\A# +")
"""numpy.savetxt writes it before the header."""
_SUMMARY = re.compile(r"(grand )?totals?|sum(me)?|gesamt|average|mean", re.IGNORECASE)


def key(name: str) -> str:
    """Return the form in which names of columns are compared: without case and extra spaces."""
    return " ".join(name.split()).casefold()


def matches(cells: Any, pattern: str) -> NDArray[np.bool_]:
    """Mark the cells that a regular expression matches as a whole, in either case."""
    return np.asarray(pc.match_substring_regex(cells, f"^(?:{pattern})$", ignore_case=True))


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
    parsed: dict[tuple[str, str], Any] = field(default_factory=dict)
    """What has been made of the text already, by kind and column."""

    def __len__(self) -> int:
        return len(self.rows)

    def has(self, name: str) -> bool:
        """Whether there is such a column."""
        return name in self.columns or key(name) in map(key, self.columns)

    def name(self, name: str, setting: str = "") -> str:
        """Return a column's name as this table spells it. `setting` is where it was given."""
        if name in self.columns:
            return name
        if len(alike := [own for own in self.columns if key(own) == key(name)]) == 1:
            return alike[0]
        names = {key(own): own for own in self.columns}
        near = get_close_matches(key(name), names, n=1)
        hint = f"did you mean {names[near[0]]!r}? It" if near else "it"
        raise InputError(
            f"{setting}{': ' * bool(setting)}{self.origin} has no column {name!r}; "
            f"{hint} has {listed(list(self.columns), 30)}"
        )

    def cells(self, name: str) -> Any:
        """Return a column's text."""
        if (cells := self.columns[self.name(name)]) is None:
            raise InputError(
                f"{self.origin}, column {name!r} holds neither numbers, text nor dates; "
                "leave it out with ignore"
            )
        return cells

    def error(self, name: str, marked: NDArray[np.bool_], problem: str) -> InputError:
        """Return an error that names the file, the column, and the first marked row and cell."""
        place = int(np.argmax(marked))
        cell = self.cells(name)[place].as_py()[:40]
        return InputError(
            f"{self.origin}, column {name!r}, row {self.rows[place]}: {cell!r} {problem}"
        )


def read_files(paths: Sequence[Path], names: Sequence[str]) -> list[Table]:
    """Read tables. `names` are columns that they should have, and tell a header from titles."""
    tables, count = [], 0
    for path in paths:
        table = _read_parquet(path) if path.suffix.lower() in PARQUET else _read_text(path, names)
        if (count := count + len(table) * len(table.columns)) > MOST_VALUES:
            raise InputError(f"the tables up to {path.name} have more than {MOST_VALUES:,} cells")
        tables.append(table)
    return tables


def from_frame(frame: Any, origin: str) -> Table:
    """Return a DataFrame's cells. A named index is a column, and rows count from 1."""
    if not isinstance(frame, pd.DataFrame):
        raise InputError(f"a table is a DataFrame or a path, not {type(frame).__name__}")
    if index := [name for name in frame.index.names if name is not None and name not in frame]:
        frame = frame.reset_index(index)
    named = [(str(name).strip(), column) for name, column in frame.items()]
    named = [(name, column) for name, column in named if not _PANDAS_INDEX.fullmatch(name)]
    _check_shape(origin, [name for name, _ in named], len(frame))
    categorical = frozenset(name for name, column in named if column.dtype == "category")
    columns = {name: _text(column) for name, column in named}
    return Table(origin, columns, np.arange(1, len(frame) + 1), categorical=categorical)


def _text(column: Any) -> Any:
    """Return a column of any type as text. Numbers keep all their digits."""
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    try:
        array = pa.array(column, from_pandas=True)
    except pa.ArrowException:  # Python objects of mixed types.
        array = pa.array(column.astype("string"), from_pandas=True)
    try:
        text = pc.utf8_trim_whitespace(array.cast(pa.string()).fill_null(""))
    except pa.ArrowException:
        return None
    return text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text


def _check_shape(origin: str, names: Sequence[str], rows: int) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{origin} has several columns named {twice[0]!r}; rename one")
    if not rows or not names:
        raise InputError(f"{origin} has no rows of data")
    _check_size(origin, rows, len(names))


def _check_size(origin: str, rows: int, columns: int) -> None:
    if columns > _MOST_COLUMNS or rows * columns > MOST_VALUES:
        raise InputError(
            f"{origin} has {rows:,} rows of {columns:,} columns; "
            f"a table may have {_MOST_COLUMNS:,} columns and {MOST_VALUES:,} cells"
        )


def _read_parquet(path: Path) -> Table:
    try:
        with pq.ParquetFile(path) as file:
            _check_size(path.name, file.metadata.num_rows, file.metadata.num_columns)
            frame = file.read().to_pandas()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path.name} is no whole Parquet file: {describe(error)}") from None
    return from_frame(frame, path.name)


def _read_text(path: Path, names: Sequence[str]) -> Table:
    if path.stat().st_size > _MOST_TEXT_BYTES:
        raise InputError(
            f"{path.name} is larger than {_MOST_TEXT_BYTES >> 20} MB; split it, or use Parquet"
        )
    text = decode(read_bytes(path), path).replace("\r\n", "\n").replace("\r", "\n")
    lines = text[:_HEAD_CHARACTERS].split("\n")[:_HEAD_LINES]
    try:
        separator, above, width = _layout(lines, names)
        _check_size(path.name, text.count("\n"), width)
        frame = pd.read_csv(
            io.BytesIO(_COMMENT_SIGN.sub("", text.split("\n", above)[-1]).encode()),
            sep=r"\s+" if separator == " " else separator,
            names=range(width + 1),  # The last takes any cell that lies beyond the header.
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except (pd.errors.ParserError, pd.errors.EmptyDataError, csv.Error) as error:
        problem = re.sub(r"(?<=line )\d+", lambda n: str(int(n[0]) + above), str(error))
        problem = problem.split("C error: ")[-1].replace("EOF inside string", "unclosed quote")
        raise InputError(f"{path.name} is not a table: {one_line(problem, 200)}") from None
    if frame.empty:
        raise InputError(f"{path.name} has no rows of data")
    columns = [_text(frame.pop(place)) for place in range(width + 1)]
    table = _below_header(path.name, columns, above + 1, separator)
    if '"' in text:
        for name, cells in table.columns.items():
            if (joined := matches(cells, rf"(?s).*\n(.*{re.escape(separator)}){{2}}.*")).any():
                raise table.error(name, joined, "has a stray quote, which joins it to later rows")
    return table


def _layout(lines: list[str], names: Sequence[str]) -> tuple[str, int, int]:
    """Return the separator, the number of lines above the header, and the most cells in a line."""
    if named := named_separator(lines):
        lines = ["", *lines[1:]]
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in lines]
    separator = named or find_separator(unquoted, numeric=False, marks=";\t|,")
    wanted = {key(name) for name in names if name}
    filled = [line for line in lines if line.strip()]
    if not named and filled and {key(filled[0].strip('"'))} == wanted:
        separator = ";"  # One column, whose spaces and commas separate nothing.
    if separator == " ":
        lines = [line.strip() for line in lines]
    rows = [next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in lines]
    counts = [sum(bool(cell.strip()) for cell in row) for row in rows]
    usual = np.median([count for count in counts if count] or [0])

    def likeness_to_header(line: int) -> tuple[int, bool]:
        found = wanted & {key(cell.lstrip("# ")) for cell in rows[line]}
        return len(found), counts[line] >= max(usual - 1, min(usual, 2))

    return separator, max(range(len(rows)), key=likeness_to_header), max(map(len, rows))


def _below_header(origin: str, columns: list[Any], header_row: int, separator: str) -> Table:
    """Return the named columns without their empty rows. The first cell of each is its name."""
    names = [" ".join(cells[0].as_py().split()) for cells in columns]
    filled = [np.asarray(pc.not_equal(cells, "")) for cells in columns]
    first = next((place for place, name in enumerate(names) if name), 0)
    for place in range(first, len(names)):
        if not names[place] and filled[place].any():
            row = int(np.argmax(filled[place]))
            raise InputError(
                f"{origin}, column {place + 1}, row {header_row + row}: "
                f"{columns[place][row].as_py()[:40]!r} lies in a column without a name"
            )
    kept = np.flatnonzero(np.logical_or.reduce(filled[first:])[1:]) + 1
    places = [n for n, name in enumerate(names) if name and not _PANDAS_INDEX.fullmatch(name)]
    header = [names[place] for place in places]
    numbers = [to_number(name) for name in header]
    if header and None not in numbers and len(set(np.diff(np.array(numbers, float)))) > 1:
        raise InputError(f"{origin} has no header; its first row must name the columns")
    _check_shape(origin, header, len(kept))
    cells = {names[place]: columns[place].take(kept) for place in places}
    table = Table(origin, cells, kept + header_row, separator)
    _check_edge_rows(table)
    return table


def _check_edge_rows(table: Table) -> None:
    """Refuse a row of units below the header, and a total or a remark below the data."""
    name, cells = next(iter(table.columns.items()))
    first, last = ([column[row].as_py() for column in table.columns.values()] for row in (0, -1))
    is_remark = len(last) > 2 and not any(last[1:]) and not re.match(r"\W?\d", last[0])
    same = np.asarray(pc.equal(cells, last[0]))
    if (is_remark or _SUMMARY.fullmatch(last[0])) and same.sum() == 1:
        raise table.error(name, same, "begins a row that is a total or a remark; delete it")
    if len(table) > 1 and all(re.fullmatch(r"-?|[(\[]\D*[)\]]", cell) for cell in first):
        raise InputError(f"{table.origin}, row {table.rows[0]} holds units, not values; delete it")
