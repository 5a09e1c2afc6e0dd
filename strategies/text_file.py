"""Readers of TOML, JSON and delimited tables, whose errors are one line that names the file."""

import csv
import json
import math
import re
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from thinwire_link.common.errors import InputError, one_line

COMMENT = r"#(?!N/A|[A-Z/0]+[!?]).*"
"""A spreadsheet's error, such as #REF!, is no comment: it would hide the rest of its line."""
_MAX_DOCUMENT_BYTES, _MAX_DEPTH = 1 << 24, 32
_EXCEL_SEPARATOR = re.compile(r'"?sep=(.)\W*', re.IGNORECASE)
_DATA_LINE = re.compile(r"\W*\d|\W*[;\t,] *$")
"""It begins with a number, or has only separators."""
_STANDS_FOR_VALUE = re.compile(r"#.*|[-+]?(inf|nan)|n/?a|null|none|all|true|false", re.IGNORECASE)


def read_bytes(path: Path, limit: int | None = None) -> bytes:
    """Return a file's content, which may have at most `limit` bytes."""
    try:
        with path.open("rb") as file:
            data = file.read(limit and limit + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if limit and len(data) > limit:
        raise InputError(f"{path} is too large: such a file has at most {limit >> 20} MB")
    return data


def decode(data: bytes, path: Path) -> str:
    """Return the content of the file `path` as text."""
    try:
        if b"\0" not in data:
            return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        pass
    raise InputError(f"{path} is not UTF-8 text; save it as UTF-8")


def read_toml(path: Path) -> dict[str, Any]:
    """Read a TOML file."""
    text = re.sub(r"\r\n?", "\n", decode(read_bytes(path, _MAX_DOCUMENT_BYTES), path))
    hint = 'lines are key = value, with text in straight quotes: dataset = "digits"'
    return _document(path, lambda: tomllib.loads(text), f": {{}}; {hint}")


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object. The caller checks its keys."""
    data = read_bytes(path, _MAX_DOCUMENT_BYTES)
    return _document(path, lambda: json.loads(data), " is damaged: {}")


def _document(path: Path, parse: Callable[[], Any], message: str) -> dict[str, Any]:
    try:
        document = parse()
        _check_depth(document)
    except RecursionError:
        raise InputError(f"{path} is nested more than {_MAX_DEPTH} levels deep") from None
    except ValueError as error:
        raise InputError(f"{path}{message.format(one_line(str(error), 200))}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path}{message.format('it holds no keys with values')}")
    return document


def _check_depth(value: Any, depth: int = 0) -> None:
    if depth > _MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            _check_depth(part, depth + 1)


@dataclass(frozen=True)
class Table:
    """The cells of a delimited text file, as `read_table` returns them."""

    path: Path
    separator: str
    titles: list[int]
    """The numbers of the lines of text above the table. A header is no title, but a row."""
    rows: dict[int, list[str]]
    """By line number, without the empty rows, and the empty cells at their ends."""
    margin: int
    """The number of empty columns that were removed on the left."""

    def cell(self, line: int, column: int) -> str:
        """Return a cell, which is empty beyond the end of its row. `column` counts from 0."""
        return "".join(self.rows[line][column : column + 1])

    def error(self, line: int, column: int, problem: str) -> InputError:
        """Return an error that names the file, the line and the cell."""
        place = f"line {line}, column {self.margin + column + 1}"
        return InputError(f"{self.path}, {place}: {self.cell(line, column)[:30]!r} {problem}")


def read_table(path: Path, ignore: str = COMMENT) -> Table:
    """Read a UTF-8 table, with commas, semicolons, tabs or spaces between its cells.

    A first line such as Excel's `sep=;` names the separator. `ignore` is a regular expression for
    what is removed from each line first.
    """
    text = decode(read_bytes(path), path).replace("\N{MINUS SIGN}", "-")
    lines = [re.sub(ignore, "", line) for line in text.splitlines()]
    if named := named_separator(lines):
        lines[0] = ""
    separator = named or find_separator(lines)
    rows = {}
    for number, line in enumerate(lines, 1):
        try:  # Line by line, so that a stray quote cannot join two rows.
            [cells] = csv.reader([line], delimiter=separator, skipinitialspace=True)
        except (csv.Error, ValueError) as error:
            raise InputError(f"{path}, line {number} is not a row of a table: {error}") from None
        row = list(map(str.strip, cells))
        while row and not row[-1]:
            row.pop()
        if row:
            rows[number] = row
    titles = _titles(rows, separator)
    rows = {number: row for number, row in rows.items() if number not in titles}
    margin = min((row.index(next(filter(None, row))) for row in rows.values()), default=0)
    return Table(path, separator, titles, {n: row[margin:] for n, row in rows.items()}, margin)


def named_separator(lines: Sequence[str]) -> str | None:
    """Return the separator that a first line such as Excel's `sep=;` names."""
    named = _EXCEL_SEPARATOR.fullmatch(lines[0] if lines else "")
    return named[1] if named else None


def find_separator(lines: Sequence[str], *, numeric: bool = True, marks: str = ";\t,") -> str:
    """Return the one of `marks` that most lines have: if `numeric`, most lines of numbers.

    >>> find_separator(["Weights, by node", "0,5;1,5"]), find_separator(["0 1"])
    (';', ' ')
    """
    data = [line for line in lines if numeric and _DATA_LINE.match(line)] or lines
    found = {mark: sum(mark in line for line in data) for mark in marks}
    return max(found, key=found.__getitem__) if any(found.values()) else " "


def _titles(rows: dict[int, list[str]], separator: str) -> list[int]:
    """Return the leading lines of words, except a last one that may name the columns."""
    leading = list(takewhile(lambda line: _is_text(rows[line]), rows))
    if len(leading) in (0, len(rows)):
        return []
    last, below = rows[leading[-1]], rows[list(rows)[len(leading)]]
    title = not any(last[:-1]) or (separator == " " and len(last) != len(below))
    return leading if title else leading[:-1]


def _is_text(row: list[str]) -> bool:
    cells = list(filter(None, row))
    return is_word(cells[0]) and 2 * sum(map(is_word, cells)) > len(cells)


def is_word(cell: str) -> bool:
    """Whether a cell begins with a letter, and does not stand for a value as `NaN` does."""
    return bool(re.match(r"\W*[^\W\d]", cell)) and not _STANDS_FOR_VALUE.fullmatch(cell)


def to_number(cell: str, *, decimal_comma: bool = True) -> float | None:
    """Return the finite number in a cell, or None.

    >>> to_number("1,5"), to_number("1,5", decimal_comma=False), to_number("nan")
    (1.5, None, None)
    """
    try:
        value = float(cell.replace(",", ".") if decimal_comma else cell)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def is_numbering(values: Sequence[float | None]) -> bool:
    """Whether the values count up from 0 or from 1, as the labels of rows or columns do."""
    return any(list(values) == [*range(first, first + len(values))] for first in (0, 1))
