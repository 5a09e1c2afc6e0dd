"""Reads the newest rows of a device's log, and leaves out those that cannot be used."""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import NDArray

from clients.data.source import History
from clients.data.tables import PARQUET, dates, files, find, log_files, missing, order
from clients.data.tables.schema import Schema
from clients.data.tables.table import BadCells, Table
from clients.natural import children, natural_key
from thinwire_link.common.errors import InputError

USUAL_BYTES = 1 << 25
"""Without a `History`, so much of a log's end is read."""
_MOST_BYTES = 1 << 28
_FIRST_BYTES = 1 << 16
_LEAST_FILE_BYTES = 1 << 20
_YEAR = 365 * dates.DAY
_MOST_KINDS_OF_FAULT = 100


def read(path: Path, schema: Schema, history: History, *, is_private: bool = False) -> list[Table]:
    """Return the newest rows of a log with its rotated files, or of each log in a folder."""
    logs = _logs(path)
    grows = history.is_bounded and len(logs) == 1 and not schema.series
    size = _FIRST_BYTES if grows else USUAL_BYTES
    while True:
        found, is_whole = _ends(logs, schema, size, is_private)
        tables = [_usable(replace(table, is_private=is_private), schema) for table in found]
        times = np.concatenate([_dates(table, schema) for table in tables] or [np.zeros(0)])
        goes_back = (np.diff(times) < 0).sum() > (np.diff(times) > 0).sum()
        older = _older(times, history)
        if is_whole or not grows or size >= _MOST_BYTES or (older.any() and not goes_back):
            break
        size *= 4
    if not tables:
        raise InputError(f"{path.name} has no rows of data")
    if not is_whole and (goes_back or not older.any()):
        if goes_back:
            raise InputError(f"{path.name} has over {size >> 20} MB, with its newest rows first")
        tables[-1].notes.append(f"only the newest {size >> 20} MB of {path.name} are read")
    parts = np.split(~older, np.cumsum(list(map(len, tables)))[:-1])
    return [_part(table, kept) for table, kept in zip(tables, parts, strict=True) if kept.any()]


def _logs(path: Path) -> list[Path]:
    """Return the path of each log, though it may have only rotated files at the moment."""
    if not path.is_dir():
        if not (path.parent.is_dir() and log_files.rotations(path)):
            raise InputError(f"{path}: no such file or folder")
        return [path]
    matches = filter(None, (log_files.ROTATED.fullmatch(file.name) for file in children(path)))
    rotated = [log for match in matches for log in find(path / match["log"])]
    return sorted({*find(path), *rotated}, key=lambda log: natural_key(log.name))


def _ends(
    logs: list[Path], schema: Schema, size: int, is_private: bool
) -> tuple[list[Table], bool]:
    """Read about `size` bytes, from the last log backwards. Say whether that was all."""
    share = size if len(logs) < 2 else max(size // len(logs), _LEAST_FILE_BYTES)
    tables = []
    is_whole = True
    for log in reversed(logs):
        if size <= 0:
            is_whole = False
        elif log.suffix.lower() in PARQUET:
            tables += files.read_all([log], schema.names)
            size -= log.stat().st_size
        else:
            table, spare = log_files.read_end(log, schema.names, share, is_private=is_private)
            tables += [table] if table else []
            is_whole &= spare > 0
            size -= share - spare
    words = missing.words(schema.missing)
    return [replace(table, no_reading=words) for table in reversed(tables)], is_whole


def _usable(table: Table, schema: Schema) -> Table:
    """Return a table without its rows that cannot be read, unless those are most.

    In a private table such a row keeps its place, and loses only the cell.
    """
    count = len(table)
    faults = 0
    for _ in range(_MOST_KINDS_OF_FAULT):
        try:
            _parse(replace(table, notes=[], emptied={}), schema)
            break
        except BadCells as error:
            faults += int(error.marked.sum())
            if 2 * faults > count:
                raise
            if table.is_private:
                blanked = pc.if_else(error.marked, "", table.cells(error.column))
                columns = table.columns | {table.name(error.column): blanked}
                table = replace(table, columns=columns, parsed={})
            else:
                table = _part(table, ~error.marked)
    if not table.is_private:
        table = _part(table, ~_is_stray(_dates(table, schema)))
    table.left_out += count - len(table)
    if table.left_out:
        table.notes.append(f"{table.origin}: {table.left_out:,} damaged rows are left out")
    return table


def _parse(table: Table, schema: Schema) -> None:
    schema.feature_rows([table])
    if schema.targets and all(table.has(target.name) for target in schema.targets):
        schema.target_rows(table)
    if all(map(table.has, schema.series)):
        order.arranged([table], schema)


def _part(table: Table, kept: NDArray[np.bool_]) -> Table:
    return table if kept.all() else replace(table.part(kept), notes=table.notes)


def _dates(table: Table, schema: Schema) -> NDArray[np.float64]:
    """Return each row's seconds since 1970, or NaN."""
    if all(map(table.has, schema.time)) and order.is_dated(table, schema.time):
        return order.times(table, schema.time, schema.date_order)
    return np.full(len(table), np.nan)


def _is_stray(times: NDArray) -> NDArray[np.bool_]:
    """Mark the rows of a clock that was wrong: a year off the others, and out of their order.

    >>> _is_stray(np.array([0, 1.7e9, 1.7e9, 9.5e8, 1.7e9, 4e9])).nonzero()[0].tolist()
    [0, 3, 5]
    """
    known = np.sort(times[~np.isnan(times)])
    periods = np.split(known, 1 + np.flatnonzero(np.diff(known) > _YEAR))
    stray = np.zeros(len(times), bool)
    if len(periods) < 2:
        return stray

    def is_possible(period: NDArray) -> bool:
        return bool(dates.FIRST_EPOCH < period[0] < time.time() + _YEAR)

    main = max(periods, key=lambda period: (is_possible(period), len(period)))
    inside = np.flatnonzero((times >= main[0]) & (times <= main[-1]))
    for period in periods:
        rows = np.flatnonzero((times >= period[0]) & (times <= period[-1]))
        is_among = ((rows > inside[0]) & (rows < inside[-1])).any()
        is_early = period[0] < main[0]
        is_misplaced = is_early == (rows[-1] > inside[0]) and times[inside[0]] <= times[inside[-1]]
        stray[rows] = period is not main and (is_among or is_misplaced or not is_possible(period))
    return stray


def _older(times: NDArray, history: History) -> NDArray[np.bool_]:
    """Mark the rows that lie before the `history`."""
    is_dated = not np.isnan(times).all()
    if history.seconds and len(times):
        if not is_dated:
            raise InputError("history: the log has no dates, so give a number of rows")
        return np.asarray(times <= np.nanmax(times) - history.seconds)
    older = np.zeros(len(times), bool)
    if history.rows:
        by_time = np.argsort(pd.Series(times).ffill().bfill().to_numpy(), kind="stable")
        older[by_time[: -history.rows]] = True
    return older
