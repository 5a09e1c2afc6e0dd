"""Cuts series into a training and a test part, and those into samples."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from clients.data.listing import listed
from clients.data.source import Source, held_out_by_place
from clients.data.tables import order
from clients.data.tables.schema import Schema, notes_on_cells
from clients.data.tables.table import Table
from clients.data.windows import Samples, Windows, subset
from strategies.sheet import MOST_CELLS
from thinwire_link.common.errors import InputError

_GAP = 1.5
"""A time is a gap if it is so many times as long as nine in ten of its kind."""
_ENOUGH_TEST_SAMPLES = 5000


@dataclass(frozen=True)
class _Log:
    """The rows of tables, one series after the other."""

    series: list[order.Series]
    positions: NDArray
    """Where each row stands in the tables, counted through all of them."""
    features: NDArray
    times: NDArray
    files: NDArray
    starts: NDArray
    stops: NDArray
    """Each series' first row, and the row after its last."""


def _log(
    tables: Sequence[Table], schema: Schema, features: NDArray, *, join: bool, whole: bool = False
) -> _Log:
    """Return the rows in order. With `whole`, files are joined only if none loses rows by it."""
    series, times = order.arranged(tables, schema)
    compared = _unlike_rows(tables) if tables[0].is_private else features
    if schema.time and join and len(tables) > 1:
        joined = order.joined(series, times, compared)
        if not whole or sum(len(one.rows) for one in joined) == len(times):
            series = joined
    if schema.time and (schema.window > 1 or schema.horizons):
        series = [order.without_copies(one, times, compared) for one in series]
    positions = np.concatenate([one.rows for one in series])
    files = np.repeat(np.arange(len(tables)), list(map(len, tables)))
    stops = np.cumsum([len(one.rows) for one in series])
    starts = np.append(0, stops[:-1])
    return _Log(
        series, positions, features[positions], times[positions], files[positions], starts, stops
    )


def _unlike_rows(tables: Sequence[Table]) -> NDArray:
    """Return features by which no row is the copy of another."""
    return np.arange(sum(map(len, tables)), dtype=float)[:, None]


def _cuts(log: _Log, schema: Schema, trained_until: float | None = None) -> NDArray:
    """Return the first test row of each series: one after `trained_until`, if there are such."""
    cuts = log.stops - np.rint(schema.test_fraction * (log.stops - log.starts)).astype(np.int64)
    if trained_until is None or not log.series[0].is_dated:
        return np.asarray(cuts)
    later = np.maximum(cuts, log.starts + np.add.reduceat(log.times <= trained_until, log.starts))
    has_sample = (log.stops - later).max() >= schema.window + schema.horizon
    return np.asarray(later if has_sample else cuts)


def parted(
    tables: Sequence[Table], schema: Schema, *, files_apart: bool
) -> tuple[list[Table], list[Table]]:
    """Return the training rows and the test rows, chosen without a look at any reading."""
    held = held_out_by_place(sum(map(len, tables)), schema.test_fraction)
    if schema.ordered:
        log = _log(tables, schema, _unlike_rows(tables), join=not files_apart)
        cuts = np.repeat(_cuts(log, schema), log.stops - log.starts)
        held[log.positions] = np.arange(len(held)) >= cuts
        if held.all() or not held.any():
            raise InputError("test-fraction: the sequences are too short to hold out a test set")

    def rows(marked: NDArray[np.bool_]) -> list[Table]:
        each = np.split(marked, np.cumsum(list(map(len, tables)))[:-1])
        return [table.part(own) for table, own in zip(tables, each, strict=True) if own.any()]

    return rows(~held), rows(held)


@dataclass(frozen=True)
class _Part:
    """The training or the test samples."""

    x: Samples
    y: NDArray | None
    series: NDArray
    files: NDArray


def source(
    tables: Sequence[Table],
    tests: Sequence[Table],
    schema: Schema,
    *,
    files_apart: bool,
    trained_until: float | None = None,
) -> Source:
    """Return the samples of the training files, and of the test files or the held-out rows.

    With `files_apart`, no series goes on from one file into another, and each must give a sample.
    Rows up to the time `trained_until` are not held out.
    """
    log = _log(tables, schema, schema.feature_rows(tables), join=not files_apart)
    notes, lengths = _notes_on_rows(tables, log, schema), log.stops - log.starts
    if schema.window + schema.horizon > lengths.max():
        raise _too_short(lengths.max(), "the longest sequence", schema)
    holds_out = schema.ordered and not (tests or tables[0].is_private)
    cuts = _cuts(log, schema, trained_until) if holds_out else log.stops
    newest = log.times[cuts[cuts > log.starts] - 1].max(initial=-np.inf)
    train, test = _part("training", tables, log, (log.starts, cuts), schema, notes), None
    if files_apart and (idle := np.setdiff1d(np.arange(len(tables)), train.files)).size:
        raise InputError(
            f"no training sample comes from {listed([tables[n].origin for n in idle])}: a sample "
            f"needs {schema.window + schema.horizon} rows of one sequence, and a target"
        )
    if tests:
        other = _log(tests, schema, schema.feature_rows(tests), join=not files_apart)
        test = _part("test", tests, other, (other.starts, other.stops), schema, notes)
    elif holds_out:
        test = _part("test", tables, log, (cuts, log.stops), schema, notes)
        notes.append(f"the last {100 * schema.test_fraction:g}% of each sequence is the test set")
    return Source(
        train.x,
        train.y,
        test.x if test else None,
        test.y if test else None,
        groups=_groups(log, train, schema),
        notes=[*notes_on_cells([*tables, *tests]), *notes],
        target_names=schema.target_names,
        test_files=test.files if test and holds_out else None,
        columns=schema.description(),
        forecast=schema.forecast,
        trained_until=float(newest) if holds_out and log.series[0].is_dated else None,
    )


@dataclass(frozen=True)
class NewSamples:
    """A sample for each row of new tables that ends a window, series by series and oldest first."""

    x: Samples
    rows: NDArray
    """The position of each sample's last row, counted through all tables."""
    series: NDArray
    labels: pd.DataFrame
    """What tells the samples apart: the columns that name series, and any `time` in seconds."""
    step: float
    """The usual seconds from one row to the next."""


def for_prediction(tables: Sequence[Table], schema: Schema) -> NewSamples:
    """Return the samples of tables that need have no targets."""
    if not any(table.has(name) for table in tables for name in schema.series):
        schema = schema.model_copy(update={"series": []})
    # To an autoencoder, a wild value is what it is asked to find.
    features = schema.feature_rows(tables, keep_wild=not schema.targets)
    log = _log(tables, schema, features, join=True, whole=True)
    for note in notes_on_cells(tables):
        warnings.warn(note, stacklevel=3)
    starts, series = _window_starts(log.starts, log.stops, schema.window, 1)
    if not len(starts):
        longest = (log.stops - log.starts).max()
        raise InputError(f"a sample needs {schema.window} rows of a sequence, and it has {longest}")
    ends = starts + schema.window - 1
    names = pd.DataFrame([dict(zip(schema.series, one.label, strict=False)) for one in log.series])
    names = names.reindex(range(len(log.series))).fillna("")
    labels = names.iloc[series].reset_index(drop=True)
    if log.series[0].is_dated:
        labels["time"] = log.times[ends]
    steps = np.diff(log.times)
    step = float(np.median(steps[steps > 0])) if (steps > 0).any() else np.nan
    return NewSamples(_samples(log, starts, schema), log.positions[ends], series, labels, step)


def _part(
    name: str,
    tables: Sequence[Table],
    log: _Log,
    bounds: tuple[NDArray, NDArray],
    schema: Schema,
    notes: list[str],
) -> _Part:
    """Return the samples that lie within the bounds of each series, and add to `notes`."""
    span, lengths = schema.window + schema.horizon, bounds[1] - bounds[0]
    if name == "training":
        starts, series = _window_starts(*bounds, span, schema.stride)
    else:
        starts, series = _test_starts(*bounds, span, schema)
    if not len(starts):
        raise _too_short(lengths.max(), f"the longest {name} part", schema)
    if short := (lengths < span).sum():
        notes.append(f"{short} sequences give no {name} sample, which needs {span} rows")
    if len(starts) * len(schema.target_names) > MOST_CELLS:
        raise InputError(f"horizon: the targets would be more than {MOST_CELLS:,} values")
    ends, y = starts + schema.window - 1, None
    if schema.targets:
        values, known = map(np.concatenate, zip(*map(schema.target_rows, tables), strict=True))
        ahead = ends[:, None] + np.array(schema.horizons or [0])
        usable = known[log.positions[ahead]].all(axis=1)
        if not usable.any():
            raise InputError(f"target: it is empty in all {name} samples")
        left_out = {"empty": ~usable}
        late = usable & _is_gap(log.times[ahead] - log.times[ends, None], series).any(axis=1)
        if (usable & ~late).any():
            left_out["beyond a gap"] = late
            usable &= ~late
        y = values[log.positions[ahead]]
        # A column for each target and horizon.
        y = y[:, 0] if ahead.shape[1] == 1 else np.moveaxis(y, 1, -1).reshape(len(y), -1)
        if tables[0].is_private:
            y[~usable] = "" if y.dtype.kind == "U" else np.nan
        else:
            starts, series, y = starts[usable], series[usable], y[usable]
            notes += [
                f"{marked.sum()} {name} samples are left out: their target is {cause}"
                for cause, marked in left_out.items()
                if marked.any()
            ]
    return _Part(_samples(log, starts, schema), y, series, log.files[starts + schema.window - 1])


def _is_gap(durations: NDArray, series: NDArray) -> NDArray[np.bool_]:
    """Mark the durations that are far longer than most of their series and their column."""
    usual = pd.DataFrame(durations).groupby(series).quantile(0.9, interpolation="lower")
    limits = _GAP * usual.loc[series].to_numpy()
    return np.asarray((durations > limits) & (limits > 0))


def _too_short(longest: int, what: str, schema: Schema) -> InputError:
    hint = "lower window or horizon, change test-fraction, or give a test-dataset"
    if schema.series and not schema.sequence:
        hint += f"; or if {schema.series[0]!r} names no series, set sequence=none"
    span = schema.window + schema.horizon
    return InputError(f"window: a sample needs {span} rows, but {what} has {longest}; {hint}")


def _window_starts(
    first: NDArray, stop: NDArray, span: int, stride: int
) -> tuple[NDArray, NDArray]:
    """Return the first row of each sample of `span` rows, and the range that it lies in."""
    counts = np.maximum((stop - first - span) // stride + 1, 0)
    owners = np.repeat(np.arange(len(counts)), counts)
    within = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
    return first[owners] + stride * within, owners


def _test_starts(
    first: NDArray, stop: NDArray, span: int, schema: Schema
) -> tuple[NDArray, NDArray]:
    """Return `_window_starts` for testing.

    Where a stride keeps the training short and the test samples are many, one of every few is
    drawn at random. A fixed step could fall in with a period of the data.
    """
    starts, owners = _window_starts(first, stop, span, schema.test_stride)
    step = min(schema.stride // schema.test_stride, len(starts) // _ENOUGH_TEST_SAMPLES)
    if step < 2:
        return starts, owners
    starts, owners = _window_starts(first, stop, span, step)
    room = np.minimum(step, stop[owners] - span + 1 - starts)
    return starts + np.random.default_rng(0).integers(room), owners


def _samples(log: _Log, starts: NDArray, schema: Schema) -> Samples:
    if schema.window == 1:
        return np.asarray(log.features[starts])
    windows = Windows(log.features, starts, schema.window, schema.horizon)
    return subset(windows, np.arange(len(starts)))


def _groups(log: _Log, train: _Part, schema: Schema) -> dict[str, NDArray]:
    groups = {"file": train.files}
    if schema.ordered:
        groups["sequence"] = train.series
    for place, name in enumerate(schema.series):
        labels = ["".join(one.label[place : place + 1]) for one in log.series]
        groups.setdefault(name.lower(), order.ranks(labels)[train.series])
    return groups


def _notes_on_rows(tables: Sequence[Table], log: _Log, schema: Schema) -> list[str]:
    notes = []
    if copies := sum(map(len, tables)) - len(log.positions):
        notes.append(f"{copies} rows are left out, since they repeat another and its time")
    if (log.files[log.starts] != log.files[log.stops - 1]).any():
        notes.append("files that go on from each other in time are one sequence")
    if (schema.window > 1 or schema.horizons) and log.series[0].is_dated:
        series = np.repeat(np.arange(len(log.series)), log.stops - log.starts)
        steps = np.where(np.diff(series) == 0, np.diff(log.times), np.nan)
        if (gaps := steps[_is_gap(steps[:, None], series[1:])[:, 0]]).size:
            longest = timedelta(seconds=round(float(gaps.max()), 3))
            notes.append(f"the dates have {len(gaps)} gaps, of up to {longest}; window counts rows")
    return notes
