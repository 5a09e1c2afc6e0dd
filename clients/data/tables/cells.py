"""Reads a column's text as numbers, truth values or categories, in any locale."""

import unicodedata
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from clients.data.tables.missing import EMPTY
from clients.data.tables.table import Table
from strategies.sheet import as_numbers, matches

_Result = TypeVar("_Result")
_LARGEST = float(np.finfo(np.float32).max) * (1 + 1e-7)
_WITH_MARK = {
    mark: rf"[-+]?((\d+|[1-9]\d{{0,2}}([{other}]\d{{2,3}})*[{other}]\d{{3}})([{mark}]\d*)?"
    rf"|[{mark}]\d+)(e[-+]?\d+)?"
    for mark, other in (".,", ",.")
}
"""For each decimal mark, the form of a number. The other mark may separate thousands."""
_DECORATIONS = (
    ("\N{MINUS SIGN}", "-"),
    (r"\pZ*[\p{Sc}%]\pZ*|^'", ""),
    (r"[\pZ'’](\d{3})", r"\1"),
    (r"^\((.*)\)$|^([\d.,]+)-$", r"-\1\2"),
)
"""How spreadsheets dress numbers up: currencies, gaps between thousands, and accountants' minus."""
_UNIT = r"^(?P<number>[^\pL]*\d)\pZ*(?P<unit>(?:°|\pZ\pL)\S*)$"


def remembered(parse: Callable[[Table, str], _Result]) -> Callable[[Table, str], _Result]:
    """Keep what a function makes of a column in the column's table."""

    @wraps(parse)
    def kept(table: Table, name: str) -> _Result:
        if (parse.__name__, name) not in table.parsed:
            table.parsed[parse.__name__, name] = parse(table, name)
        return table.parsed[parse.__name__, name]  # type: ignore[no-any-return]

    return kept


@remembered
def empty(table: Table, name: str) -> NDArray[np.bool_]:
    """Mark the cells that are empty, or that say so as NA and `unavailable` do."""
    lower = pc.utf8_lower(table.cells(name))
    return np.asarray(pc.is_in(lower, pa.array([*EMPTY, *table.no_reading])))


def is_number(table: Table, name: str) -> NDArray[np.bool_]:
    """Mark the cells that are numbers with either decimal mark."""
    if (plain := _plain(table, name)) is not None:
        return ~np.isnan(plain)
    _, point, comma = _undecorated(table, name)
    return point | comma


def numbers(table: Table, name: str) -> NDArray[np.float64]:
    """Return a column's numbers, with NaN for an empty cell. Any other cell is an error."""
    values = _plain(table, name)
    if values is None or table.separator == ";":
        values = _localized(table, name)
    if (huge := np.abs(values) > _LARGEST).any():
        raise table.error(name, huge, "is infinite or too large; correct it, or empty the cell")
    return values


@remembered
def _plain(table: Table, name: str) -> NDArray[np.float64] | None:
    """Return the numbers of a column that is written as programs write them, which is quick."""
    return cast(table, name, pa.float64())


def cast(table: Table, name: str, kind: Any) -> NDArray | None:
    """Return a column as Arrow reads it in one of its types, or None if some cell does not fit."""
    cells = pc.if_else(empty(table, name), None, table.cells(name))
    try:
        cells[:100].cast(kind)  # Arrow is slow to fail on many cells.
        return np.asarray(cells.cast(kind))
    except pa.ArrowInvalid:
        return None


@remembered
def _undecorated(table: Table, name: str) -> tuple[Any, NDArray[np.bool_], NDArray[np.bool_]]:
    """Return the bare text, and which cells are numbers with a decimal point, and with a comma."""
    cells = pc.if_else(empty(table, name), "", table.cells(name))
    if not matches(cells, r"[-\d.,]*\d|").all():
        if len(pc.extract_regex(cells, _UNIT).drop_null().field("unit").unique()) == 1:
            cells = pc.replace_substring_regex(cells, _UNIT, r"\1")
        for pattern, replacement in _DECORATIONS:
            cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells, matches(cells, _WITH_MARK["."]), matches(cells, _WITH_MARK[","])


@remembered
def _localized(table: Table, name: str) -> NDArray[np.float64]:
    cells, point, comma = _undecorated(table, name)
    if (words := ~(point | comma | empty(table, name))).any():
        problem = "is not a number; correct it, or if it means no reading, name it in missing"
        raise table.error(name, words, problem)
    if (point != comma).any():
        mark = "." if point.sum() >= comma.sum() else ","
    else:
        mark = _mark_of_file(table, name, cells)
    if (other := ~((point if mark == "." else comma) | empty(table, name))).any():
        raise table.error(name, other, f"has another decimal mark than the column's {mark!r}")
    values = as_numbers(pc.replace_substring(cells, "," if mark == "." else ".", ""), mark)
    percent = np.asarray(pc.match_substring(table.cells(name), "%"))
    return np.asarray(values / np.where(percent, 100, 1))


def _mark_of_file(table: Table, name: str, cells: Any) -> str:
    """Return the decimal mark of a column that does not show it, as 1.234 and 1,234 do not."""
    points, commas = (np.asarray(pc.match_substring(cells, mark)) for mark in ".,")
    if not (points | commas).any():
        return "."
    shown = _shown_marks(table, "")
    if shown == {"."} or (not shown and table.separator != ";" and not commas.any()):
        return "."
    if shown == {","} and not points.any():
        return ","
    raise table.error(
        name,
        points if points.any() else commas,
        "may have decimals or thousands; save the column without thousands separators, "
        "or with another number of decimals than three",
    )


@remembered
def _shown_marks(table: Table, _: str) -> set[str]:
    """Return the decimal marks that any of a table's columns of numbers shows."""
    shown: set[str] = set()
    for name in (name for name, text in table.columns.items() if text is not None):
        _text, point, comma = _undecorated(table, name)
        if 2 * (point | comma).sum() > (~empty(table, name)).sum():
            only = {".": point & ~comma, ",": comma & ~point}
            shown |= {mark for mark in only if only[mark].any()}
    return shown


def truths(table: Table, name: str) -> NDArray[np.float64]:
    """Return 1 for true, 0 for false, and NaN for an empty cell."""
    true, false = (matches(table.cells(name), form) for form in (r"true|1(\.0)?", r"false|0(\.0)?"))
    if (other := ~(true | false | empty(table, name))).any():
        raise table.error(name, other, "is neither true nor false")
    return np.where(empty(table, name), np.nan, true)


@remembered
def categories(table: Table, name: str) -> tuple[list[str], NDArray]:
    """Return a column's different texts, and each row's place among them.

    NA and None may be names, so only a spreadsheet's #N/A counts as an empty text.
    """
    cells = table.cells(name)
    encoded = pc.if_else(pc.equal(cells, "#N/A"), "", cells).dictionary_encode()
    places: dict[str, int] = {}
    texts = (unicodedata.normalize("NFC", text) for text in encoded.dictionary.to_pylist())
    merged = [places.setdefault(" ".join(text.split()), len(places)) for text in texts]
    return list(places), np.array(merged, np.int32)[np.asarray(encoded.indices)]
