"""Cuts the rows of tables into sequences, a training and a test part, and samples."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
from numpy.typing import NDArray

from clients.data.listing import listed
from clients.data.source import Source
from clients.data.tables import cells, dates
from clients.data.tables.files import Table
from clients.data.tables.schema import Schema
from clients.data.windows import Samples, Windows, subset
from clients.natural import natural_key
from thinwire_link.common.errors import InputError

_HOUR = 3600
_GAP = 1.5
"""A step in time is a gap if it is so many times the usual one."""
_GLANCE = 100


@dataclass(frozen=True)
class _Sequences:
    """Runs of rows that belong together. Rows count through all tables, and `stops` exclude."""

    starts: NDArray
    stops: NDArray
    files: NDArray
    labels: list[str]
    """Each one's cell in the `sequence` column."""


def source(
    tables: Sequence[Table], test_tables: Sequence[Table], schema: Schema, notes: list[str]
) -> Source:
    """Return the samples of the training files, and of the test files or the held-out rows."""
    everything = [*tables, *test_tables]
    rows, sequences = schema.feature_rows(everything, notes), _sequences(everything, schema, notes)
    lengths = sequences.stops - sequences.starts
    if test_tables:
        cuts = np.where(sequences.files < len(tables), sequences.stops, sequences.starts)
    else:
        held = schema.test_fraction if schema.ordered else 0
        cuts = sequences.stops - np.rint(held * lengths).astype(np.int64)
    span, has_test = schema.window + schema.horizon, bool(test_tables) or schema.ordered
    if span > lengths.max():
        raise _too_short(span, lengths.max(), "the longest sequence", schema)
    bounds = {"training": (sequences.starts, cuts)} | {"test": (cuts, sequences.stops)}
    y, known = _targets(everything, schema)
    ahead = schema.window - 1 + np.array(schema.horizons or [0])
    parts, dropped = {}, 0
    for part, (first, stop) in list(bounds.items())[: 1 + has_test]:
        starts, owners = _window_starts(first, stop, span, schema.stride)
        if not len(starts):
            raise _too_short(span, (stop - first).max(), f"the longest {part} part", schema)
        if short := ((stop - first < span) & ((stop > first) | (not test_tables))).sum():
            notes.append(f"{short} sequences give no {part} sample, which needs {span} rows")
        usable = known[starts[:, None] + ahead].all(axis=1)
        if not usable.any():
            raise InputError(f"target: it is empty in all {part} samples")
        parts[part], dropped = (starts[usable], owners[usable]), dropped + (~usable).sum()
    if dropped:
        notes.append(f"{dropped} samples are left out, since their target is empty")
    starts, owners = parts["training"]
    if (idle := np.setdiff1d(np.arange(len(tables)), sequences.files[owners])).size:
        raise InputError(
            f"no training sample comes from {listed([tables[n].origin for n in idle])}: "
            f"a sample needs {span} rows of one sequence, and a target that is not empty"
        )
    if not test_tables and has_test:
        notes.append(f"the last {100 * schema.test_fraction:g}% of each sequence is the test set")
    x = {part: _samples(rows, firsts, schema) for part, (firsts, _) in parts.items()}
    targets = {part: _at(y, firsts, ahead) for part, (firsts, _) in parts.items() if y is not None}
    return Source(
        x["training"],
        targets.get("training"),
        x.get("test"),
        targets.get("test"),
        groups=_groups(sequences, owners, schema),
        notes=notes,
        target_names=schema.target_names,
        test_files=sequences.files[parts["test"][1]] if has_test and not test_tables else None,
        columns=schema.description(),
        forecast=schema.forecast,
    )


def for_prediction(tables: Sequence[Table], schema: Schema) -> tuple[Samples, NDArray, NDArray]:
    """Return a sample for each row that ends a window, that row's position, and its series."""
    if not any(table.has(schema.sequence) for table in tables):
        schema = schema.model_copy(update={"sequence": ""})
    notes: list[str] = []
    rows, sequences = schema.feature_rows(tables, notes), _sequences(tables, schema, [])
    for note in notes:
        warnings.warn(note, stacklevel=3)
    starts, owners = _window_starts(sequences.starts, sequences.stops, schema.window, 1)
    if not len(starts):
        longest = (sequences.stops - sequences.starts).max()
        raise InputError(f"a sample needs {schema.window} rows of a sequence, and it has {longest}")
    return _samples(rows, starts, schema), starts + schema.window - 1, owners


def _too_short(span: int, longest: int, what: str, schema: Schema) -> InputError:
    hint = "lower window or horizon, change test-fraction, or give a test-dataset"
    if schema.sequence and longest <= 1:
        hint = f"sort the rows by {schema.sequence!r}, and then by time"
    return InputError(f"window: a sample needs {span} rows, but {what} has {longest}; {hint}")


def _targets(tables: Sequence[Table], schema: Schema) -> tuple[NDArray | None, NDArray[np.bool_]]:
    if not schema.targets:
        return None, np.ones(sum(map(len, tables)), bool)
    values, known = zip(*map(schema.target_rows, tables), strict=True)
    return np.concatenate(values), np.concatenate(known)


def _at(y: NDArray, starts: NDArray, ahead: NDArray) -> NDArray:
    """Return the targets that lie so many rows after the starts: each column at each distance."""
    if len(ahead) == 1:
        return np.asarray(y[starts + ahead[0]])
    return np.stack([y[starts + rows] for rows in ahead], axis=-1).reshape(len(starts), -1)


def _window_starts(
    first: NDArray, stop: NDArray, span: int, stride: int
) -> tuple[NDArray, NDArray]:
    """Return the first row of each sample of `span` rows, and the range that it lies in."""
    stride = min(stride, int(stop.max()) + 1)
    counts = np.maximum((stop - first - span) // stride + 1, 0)
    owners = np.repeat(np.arange(len(counts)), counts)
    within = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
    return first[owners] + stride * within, owners


def _samples(rows: NDArray, starts: NDArray, schema: Schema) -> Samples:
    if schema.window == 1:
        return np.asarray(rows[starts])
    return subset(Windows(rows, starts, schema.window, schema.horizon), np.arange(len(starts)))


def _groups(sequences: _Sequences, owners: NDArray, schema: Schema) -> dict[str, NDArray]:
    groups = {"file": sequences.files[owners]}
    if schema.ordered:
        groups["sequence"] = owners
    if schema.sequence:
        ordered = sorted(set(sequences.labels), key=lambda label: (natural_key(label), label))
        numbers = {label: number for number, label in enumerate(ordered)}
        values = np.array([numbers[label] for label in sequences.labels])
        groups.setdefault(schema.sequence.lower(), values[owners])
    return groups


def _sequences(tables: Sequence[Table], schema: Schema, notes: list[str]) -> _Sequences:
    starts, labels, top, gaps = [], [], 0, []
    for table in tables:
        begins = np.arange(len(table)) == 0
        if schema.sequence:
            texts, places = cells.categories(table, schema.sequence)
            if "" in texts and len(texts) > 1:
                raise table.error(schema.sequence, places == texts.index(""), "names no sequence")
            begins[1:] = places[1:] != places[:-1]
            labels += [texts[place] for place in places[begins]]
        if schema.window > 1 or schema.horizon:
            gaps.append(_checked_steps(table, begins, schema))
        starts.append(top + np.flatnonzero(begins))
        top += len(table)
    notes += _notes_on_steps(gaps)
    files = np.repeat(np.arange(len(tables)), list(map(len, starts)))
    firsts = np.concatenate(starts)
    return _Sequences(firsts, np.append(firsts[1:], top), files, labels)


def _checked_steps(table: Table, begins: NDArray[np.bool_], schema: Schema) -> NDArray:
    """Return the seconds between the rows of sequences, and refuse rows that go back in time.

    A table may have other dates than its rows' own, so one column in order is enough.
    """
    orders = {table.name(column.name): column.date_order for column in schema.inputs}
    errors, in_order = [], []
    for name, text in table.columns.items():
        if text is None or not dates.is_date(text[:_GLANCE]).any():
            continue
        try:
            times = dates.seconds(table, name, orders.get(name, ""))
        except InputError:  # The column is no feature, so its cells need not be dates.
            continue
        dated = np.flatnonzero(~np.isnan(times))
        inside = np.diff(np.cumsum(begins)[dated]) == 0
        steps, later = np.diff(times[dated])[inside], dated[1:][inside]
        if not dates.has_days(table, name):
            steps = np.where(steps < -dates.DAY / 2, steps + dates.DAY, steps)
        if (back := (steps < 0) & ~_clock_change(times[later], steps)).any():
            problem = (
                "is earlier than the row above; sort the rows by time, oldest first, "
                "or name the column of recordings in sequence"
            )
            errors.append(table.error(name, np.arange(len(table)) == later[back][0], problem))
        elif steps.any():
            in_order.append(steps)
    if errors and not in_order:
        raise errors[0]
    return max(in_order, key=np.count_nonzero, default=np.zeros(0))


def _clock_change(times: NDArray, steps: NDArray) -> NDArray[np.bool_]:
    """Mark the steps back that the end of summer time explains: one, early on a Sunday."""
    days, hours = times // dates.DAY, times % dates.DAY // _HOUR
    sunday = days % 7 == 3  # 1970 began on a Thursday.
    likely = (steps < 0) & (steps >= -_HOUR) & sunday & (hours >= 1) & (hours <= 3)
    return np.asarray(likely & (len(np.unique(days[likely])) == likely.sum()))


def _notes_on_steps(steps_by_file: Sequence[NDArray]) -> list[str]:
    gaps = [
        steps[steps > _GAP * np.median(steps[steps > 0])]
        for steps in steps_by_file
        if (steps > 0).any()
    ]
    if not (count := sum(map(len, gaps))):
        return []
    longest = timedelta(seconds=round(float(np.concatenate(gaps).max()), 3))
    return [f"the dates have {count} gaps, of up to {longest}; window and horizon count rows"]
