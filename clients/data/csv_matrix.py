"""A matrix of numbers in a headerless CSV file."""

import csv
import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from thinwire_link.common.errors import InputError


def read_matrix(path: Path) -> NDArray[np.float32]:
    """Read rows of numbers. Empty rows and columns around them are passed over.

    Commas, semicolons, tabs or spaces separate the cells. With any but commas, a comma in a cell
    is a decimal comma.
    """
    try:
        text = path.read_text(encoding="utf-8-sig").replace("\N{MINUS SIGN}", "-")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    separator = next((mark for mark in ";\t," if mark in text), " ")
    lines = text.splitlines()
    try:
        cells = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file: {error}") from None
    rows = {line: row for line, row in enumerate(cells, 1) if "".join(row).strip()}
    if not rows:
        raise InputError(f"{path} is empty")
    used = [place for row in rows.values() for place, cell in enumerate(row) if cell.strip()]
    columns = range(min(used), max(used) + 1)
    matrix = np.array(
        [
            [_number(row, column, separator, path, line) for column in columns]
            for line, row in rows.items()
        ],
        np.float32,
    )
    for kind, edge in (("row", matrix[0]), ("column", matrix[:, 0])):
        if len(edge) > 4 and any(np.array_equal(edge, np.arange(len(edge)) + n) for n in (0, 1)):
            raise InputError(f"the first {kind} of {path} only counts; save it without the header")
    return matrix


def _number(row: list[str], column: int, separator: str, path: Path, line: int) -> float:
    cell = row[column].strip() if column < len(row) else ""
    try:
        value = float(cell if separator == "," else cell.replace(",", "."))
    except ValueError:
        value = math.nan
    if not abs(value) < 3.4e38:
        raise InputError(
            f"{path}, line {line}, column {column + 1}: {cell[:30]!r} is not a number; "
            "the file must hold only numbers, with no header"
        )
    return value
