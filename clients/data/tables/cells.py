"""Reads a column's text as numbers, truth values or categories, in any locale."""

import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from clients.data.tables.files import Table, matches

_MISSING = ("", "na", "n/a", "n.a.", "nan", "-nan", "nat", "<na>", "null", "none", "#n/a", "#nv")
_MISSING_SIGNS = ("-", "--", "–", "—", "?", ".", r"\n")
_LARGEST = float(np.finfo(np.float32).max)
_WITH_MARK = {
    mark: rf"[-+]?((\d+|[1-9]\d{{0,2}}([{other}]\d{{2,3}})*[{other}]\d{{3}})([{mark}]\d*)?"
    rf"|[{mark}]\d+)(e[-+]?\d+)?|[-+]?inf(inity)?"
    for mark, other in (".,", ",.")
}
"""For each decimal mark, the form of a number. The other mark may separate thousands."""
_DECORATIONS = (
    ("\N{MINUS SIGN}", "-"),
    (r"\pZ*[\p{Sc}%]\pZ*|^'", ""),
    (r"[\pZ'’](\d{3})", r"\1"),
    (r"^\((.*)\)$|^([\d.,]+)-$", r"-\1\2"),
)
"""How spreadsheets dress numbers up: units, gaps between thousands, and accountants' minus."""


def missing(cells: Any) -> NDArray[np.bool_]:
    """Mark the cells that are empty, or that say so as NA does."""
    return np.asarray(pc.is_in(pc.ascii_lower(cells), pa.array(_MISSING + _MISSING_SIGNS)))


def is_number(table: Table, name: str) -> NDArray[np.bool_]:
    """Mark the cells that are numbers with either decimal mark."""
    if (plain := _plain(table, name)) is not None:
        return ~np.isnan(plain)
    _, point, comma = _undecorated(table, name)
    return point | comma


def numbers(table: Table, name: str) -> NDArray[np.float64]:
    """Return a column's numbers, with NaN for a missing one. Any other cell is an error."""
    values = _plain(table, name)
    if values is None or table.separator == ";":
        values = _localized(table, name)
    if (huge := np.abs(values) > _LARGEST).any():
        raise table.error(name, huge, "is infinite or too large; correct it, or empty the cell")
    return values


def _plain(table: Table, name: str) -> NDArray[np.float64] | None:
    """Return the numbers of a column that is written as programs write them, which is quick."""
    if ("plain", name) not in table.parsed:
        cells = table.cells(name)
        try:
            values = np.asarray(pc.if_else(missing(cells), "nan", cells).cast(pa.float64()))
        except pa.ArrowInvalid:
            values = None
        table.parsed["plain", name] = values
    return table.parsed["plain", name]  # type: ignore[no-any-return]


def _undecorated(table: Table, name: str) -> tuple[Any, NDArray[np.bool_], NDArray[np.bool_]]:
    """Return the bare text, and which cells are numbers with a decimal point, and with a comma."""
    if ("undecorated", name) not in table.parsed:
        cells = table.cells(name)
        if not matches(cells, r"[-\d.,]*\d|").all():
            for pattern, replacement in _DECORATIONS:
                cells = pc.replace_substring_regex(cells, pattern, replacement)
        forms = (matches(cells, form) for form in _WITH_MARK.values())
        table.parsed["undecorated", name] = (cells, *forms)
    return table.parsed["undecorated", name]  # type: ignore[no-any-return]


def _localized(table: Table, name: str) -> NDArray[np.float64]:
    cells, point, comma = _undecorated(table, name)
    empty = missing(table.cells(name))
    if (words := ~(point | comma | empty)).any():
        raise table.error(name, words, "is not a number; correct it, or empty the cell")
    if (point & ~comma).any() or (comma & ~point).any():
        mark = "." if point.sum() >= comma.sum() else ","
    else:
        mark = _mark_of_file(table, name, cells, empty)
    if (other := ~((point if mark == "." else comma) | empty)).any():
        raise table.error(name, other, f"has another decimal mark than the column's {mark!r}")
    cells = pc.replace_substring(cells, "," if mark == "." else ".", "")
    values = pc.if_else(empty, "nan", pc.replace_substring(cells, ",", ".")).cast(pa.float64())
    percent = np.asarray(pc.match_substring(table.cells(name), "%"))
    return np.asarray(np.divide(values, np.where(percent, 100, 1)))


def _mark_of_file(table: Table, name: str, cells: Any, empty: NDArray[np.bool_]) -> str:
    """Return the decimal mark of a column that does not show it, as 1.234 and 1,234 do not."""
    points, commas = (np.asarray(pc.match_substring(cells, mark)) & ~empty for mark in ".,")
    if not (points | commas).any():
        return "."
    shown: set[str] = set()
    for other in (other for other, text in table.columns.items() if text is not None):
        _, point, comma = _undecorated(table, other)
        if 2 * (point | comma).sum() > (~missing(table.cells(other))).sum():
            only = {".": point & ~comma, ",": comma & ~point}
            shown |= {mark for mark in only if only[mark].any()}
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


def is_truth(cells: Any) -> NDArray[np.bool_]:
    """Mark the cells that say true or false."""
    return np.asarray(pc.is_in(pc.ascii_lower(cells), pa.array(["true", "false"])))


def truths(table: Table, name: str) -> NDArray[np.float64]:
    """Return 1 for true, 0 for false, and NaN for a missing value."""
    cells = table.cells(name)
    true, empty = matches(cells, r"true|1(\.0)?"), missing(cells)
    if (other := ~(true | empty | matches(cells, r"false|0(\.0)?"))).any():
        raise table.error(name, other, "is neither true nor false")
    return np.where(empty, np.nan, true)


def categories(table: Table, name: str) -> tuple[list[str], NDArray]:
    """Return a column's different texts, and each row's place among them.

    NA and None may be names, so only a spreadsheet's #N/A counts as an empty text.
    """
    cells = table.cells(name)
    encoded = pc.if_else(pc.equal(cells, "#N/A"), "", cells).dictionary_encode()
    places: dict[str, int] = {}
    texts = (unicodedata.normalize("NFC", text) for text in encoded.dictionary.to_pylist())
    merged = [places.setdefault(" ".join(text.split()), len(places)) for text in texts]
    return list(places), np.array(merged)[np.asarray(encoded.indices)]
