"""Finds the names and the rows of data in a text file, among what else loggers and people write."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from clients.data.listing import listed
from clients.data.tables import dates, missing
from clients.data.tables.table import PANDAS_INDEX, Table, check_shape, key, short_key
from strategies.sheet import Sheet, as_numbers, matches, read_sheet
from thinwire_link.common.errors import InputError

_MOST_BYTES = 1 << 28
_HEAD_ROWS = 200
_SERIAL_MONITOR = r"\A\d\d:\d\d:\d\d\.\d{3} -> "
"""Arduino's serial monitor writes this before each line."""
_LABELLED = r"([A-Za-z_][\w ]*?) ?[:=] ?([-+]?[\d.]+|nan)"
"""A reading as Arduino's serial plotter takes it: temp:20.5."""
_VALUE = rf"[^\pL#]*\d[^\pL]*|[-+]?[\d.,]+e[-+]?\d+|({dates.DATE}|\d\d?:\d\d).*"
_UNIT = r"-?|[(\[]\D*[)\]]"
_TOTAL = re.compile(r"(grand )?totals?|sum(me)?|gesamt|average|mean", re.IGNORECASE)


def read_text(path: Path, names: Sequence[str]) -> Table:
    """Read a text file. `names` are columns that it should have, and tell a header from titles."""
    if path.stat().st_size > _MOST_BYTES:
        raise InputError(
            f"{path.name} is larger than {_MOST_BYTES >> 20} MB; split it, or use Parquet"
        )
    sheet, wanted = read_sheet(path, _SERIAL_MONITOR, origin=path.name), set(map(key, names))
    if not len(sheet):
        raise InputError(f"{path.name} has no rows of data")
    if {key(sheet.separator.join(filter(None, sheet[:1].rows()[0])))} == wanted:
        # It has one column, so its spaces and commas separate nothing.
        sheet = read_sheet(path, _SERIAL_MONITOR, origin=path.name, separator=";")
    head, notes = sheet[:_HEAD_ROWS], []
    labels = [re.fullmatch(_LABELLED, cell) for cell in head.rows()[len(head) // 2]]
    if len(head) > 2 and all(labels[:2]):
        header, top = [label[1] if label else "" for label in labels], 0
        bare = pc.replace_substring_regex(sheet.cells, f"^{_LABELLED}$", r"\2")
        sheet = replace(sheet, cells=bare)
    else:
        header, top = _header(head, wanted)
    remarks = _remarks(sheet[top:], header, sheet[:top])
    body = sheet[top:][~remarks]
    if not header:
        used = body.filled().sum(axis=0)
        header = [f"column{n + 1}" if used[n] else "" for n in range(len(used))]
        notes.append(f"{path.name} has no header, so its columns are called column1, column2, ...")
    if remarks.any():
        rows = listed([str(line) for line in sheet.lines[top:][remarks]])
        notes.append(f"{path.name}: rows of units, names or remarks are left out: {rows}")
    return replace(_table(body, _with_index(header, body)), notes=notes)


def _header(head: Sheet, wanted: set[str]) -> tuple[list[str], int]:
    """Return the names of the columns, if a row has them, and the first row that may be data."""
    texts = head.rows()
    rows = [_names(cells, head.separator) for cells in texts]
    filled, words = head.filled(), head.words()
    counts = np.array([sum(map(bool, names)) for names in rows])
    lengths = np.count_nonzero(head.places, axis=1)
    usual, usual_length = (np.median(each[len(head) // 2 :]) for each in (counts, lengths))

    def found(row: int) -> int:
        return len(wanted & {*map(key, rows[row]), *map(short_key, rows[row])})

    def likeness(row: int) -> tuple[int, ...]:
        """Rank a row by the wanted names in it, and then by its width and its words."""
        first = texts[row][0]
        is_comment = first != rows[row][0] or bool(re.match("#.", first))
        is_wide = counts[row] >= max(usual - 1, min(usual, 2))
        is_wide &= counts[row] == usual or not is_comment
        is_text = words[row].any() and (words[row] == filled[row])[1:].all()
        is_whole = is_text and counts[row] >= usual and lengths[row] == usual_length
        return found(row), is_wide, is_text, not is_comment, is_whole, row if is_comment else -row

    row = max(range(len(head)), key=likeness)
    names, below = rows[row], head[row + 1 :]
    numbers = as_numbers(pa.array([name for name in names if name], pa.string()), ",")
    if not np.isnan(numbers).any():  # pandas numbers its columns, and a spectrum has wavelengths.
        steps = set(np.diff(numbers))
        is_header = len(steps) <= 1 and 0 not in steps and (found(row) or len(numbers) > 2)
    else:
        is_word = words[row] & ~dates.is_date(pa.array(texts[row]))
        is_header = found(row) or any(
            2 * words[row + 1 :, column].sum() <= len(below)
            or names[column] not in below.column(column).to_pylist()
            for column in np.flatnonzero(is_word).tolist()
        )
    return (names, row + 1) if is_header else ([], row)


def _names(cells: list[str], separator: str) -> list[str]:
    """Return a row as names of columns, without the `# ` that numpy.savetxt writes before them."""
    first, *others = (" ".join(cell.split()) for cell in cells)
    if first == "#" and separator == " ":
        return [*others, ""]
    return [first.removeprefix("# "), *others]


def _remarks(body: Sheet, header: list[str], above: Sheet) -> NDArray[np.bool_]:
    """Mark the rows of units, the comments, and what a logger writes anew when it restarts."""
    sample = body[:: 1 + len(body) // _HEAD_ROWS]
    values = sample.marked(_VALUE).sum(axis=0)
    valued = np.flatnonzero(2 * values >= np.maximum(sample.filled().sum(axis=0), 1))
    remarks = np.zeros(len(body), bool)
    suspects = np.arange(len(body))
    if valued.size:
        suspects = suspects[~matches(body.column(valued[0]), _VALUE)]
    rows = body[suspects]
    filled = rows.filled() & ~rows.marked("|".join(map(re.escape, missing.EMPTY + missing.WORDS)))
    is_lone = filled[:, 0] & (filled.sum(axis=1) == 1)
    is_short = np.count_nonzero(rows.places, axis=1) == 1
    has_words = filled[:, valued].any(axis=1) & ~rows.marked(_VALUE)[:, valued].any(axis=1)
    found = has_words & (is_lone | (valued.size > 1))
    found |= is_lone & is_short & (valued.size > 0)
    found |= matches(rows.column(0), "#( .*)?") & (is_short | (0 in valued))
    if len(above):
        same = [pc.equal(rows.column(n), name) for n, name in enumerate(above.rows()[-1])]
        found |= np.all(same, axis=0)
        if 0 in valued or not (header or [""])[0]:
            found |= filled[:, 0] & np.asarray(pc.is_in(rows.column(0), above.column(0)))
    remarks[suspects[found]] = True
    remarks[:1] |= body[:1].marked(_UNIT).all(axis=1) & bool(header)
    return remarks


def _with_index(header: list[str], body: Sheet) -> list[str]:
    """Return the names without those of an index. An index of dates is called `index`."""
    if not len(body):
        return header
    first = body.column(0)
    last = max((place for place, name in enumerate(header) if name), default=0)
    is_longer = last + 1 < len(header) and body.filled()[:, last + 1].all()
    if is_longer and len(first.unique()) == len(body):  # R names no column for its rows' names.
        are_row_numbers = np.ptp(as_numbers(first)) < 5 * len(body)
        if are_row_numbers or not matches(first, _VALUE).any():
            header = ["", *header[:-1]]
    is_unnamed = not header[0] or PANDAS_INDEX.fullmatch(header[0])
    if is_unnamed and "index" not in header and dates.is_date(first[:_HEAD_ROWS]).all():
        return ["index", *header[1:]]
    return header


def _table(body: Sheet, header: list[str]) -> Table:
    """Return the named columns. Those without a name must be empty, unless they come first."""
    named = np.array([bool(name) for name in header], bool)
    inside, filled = np.cumsum(named) > 0, body.filled()
    if (stray := filled & inside & ~named).any():
        raise body.error(stray, "lies in a column without a name")
    inside[0] &= header[0] != "index"
    body = body[(filled & inside).any(axis=1)]
    places = [n for n, name in enumerate(header) if name and not PANDAS_INDEX.fullmatch(name)]
    check_shape(body.origin, [header[place] for place in places], len(body))
    columns = {header[place]: body.column(place) for place in places}
    table = Table(body.origin, columns, body.lines, body.separator)
    if pc.any(pc.match_substring(body.cells, "\n")).as_py():
        joined = body.marked(rf"(?s).*\n(.*{re.escape(body.separator)}){{2}}.*")
        if joined.any():
            raise body.error(joined, "has a stray quote, which joins it to later rows")
    name, cells = next(iter(columns.items()))
    last = [column[-1].as_py() for column in columns.values()]
    is_remark = len(last) > 2 and not any(last[1:]) and not re.match(r"\W?\d", last[0])
    same = np.asarray(pc.equal(cells, last[0]))
    if (is_remark or _TOTAL.fullmatch(last[0])) and same.sum() == 1:
        raise table.error(name, same, "begins a row that is a total or a remark; delete it")
    return table
