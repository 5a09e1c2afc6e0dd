"""Finds the columns that make a table a log: its time, and the one that names its series."""

from collections.abc import Iterator, Sequence
from itertools import combinations, takewhile

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from clients.data.source import DataOptions
from clients.data.tables import dates, order
from clients.data.tables.survey import FEW_ROWS, Survey, is_named, is_plainly_time, is_regular
from thinwire_link.common.errors import InputError

CALENDAR = r"(.* )?(year|yr|season|quarter|month|week(day)?|day|dow|doy|shift|hour|hr|minute)( .*)?"
ELAPSED = r"(time ?stamp|time|ts|seconds|secs?|millis|micros|ms|elapsed|uptime|ticks?)( [mun]?s)?"
_DEVICE = (
    r"(device|dev|sensor|station|node|mote|logger|host|entity|machine|engine|turbine|unit|asset"
    r"|vehicle|site|subject|participant|patient|user|serial|mac)"
)
_DEVICE_ID = rf"({_DEVICE}|meter) ?(id|name|no|nr|num|number|code|eui|address)|id|device|imei"
_MOST_CANDIDATES = 8


def time(survey: Survey, options: DataOptions) -> list[str]:
    """Return the columns that give each row's time, if any do."""
    if options.time:
        names = _given(survey, options.time, "time")
        if texts := [name for name in names if survey.kind(name) in ("category", "bool")]:
            raise InputError(f"time: {texts[0]!r} holds neither dates nor numbers")
        for table in survey.tables if names else ():
            order.times(table, names, survey.date_order(names))  # It names a cell that is no time.
        return names
    clocks, doubtful = {}, []
    for names in _dated(survey):
        times = survey.times(names)
        if np.isnan(times).mean() > 0.5 or np.nanmin(times) == np.nanmax(times):
            continue
        if is_plainly_time(names[0]) or survey.is_monotone(times) or is_regular(times):
            clocks[tuple(names)] = times
        elif np.count_nonzero(survey.steps(times)) > len(survey) / 2:
            doubtful.append(names[0])
    if clocks:
        return _best_clock(survey, clocks, options)
    if doubtful and options.has_windows:
        raise InputError(
            f"time: the dates in {doubtful[0]!r} are in no order; if they are the rows' times, "
            f"set time={doubtful[0]}, and to take the rows as they stand, time=none"
        )
    return _elapsed(survey, options) if options.has_windows or options.sequence else []


def _given(survey: Survey, text: str, setting: str) -> list[str]:
    """Return the columns that a setting names: one, several with commas between, or `none`."""
    first = survey.tables[0]
    if first.has(text):
        return [first.name(text, setting)]
    return [] if text.lower() == "none" else [first.name(name, setting) for name in text.split(",")]


def _dated(survey: Survey) -> Iterator[list[str]]:
    """Yield each column of dates with any time of day beside it, and columns of year to hour."""
    named = [name for name in survey.names if survey.kind(name) == "date"]
    days = [name for name in named if dates.has_days(survey.tables[0], name)]
    parts = {order.part(name): name for name in survey.names if survey.kind(name) == "number"}
    hours = [name for name in named if name not in days]
    clock = [parts[part] for part in takewhile(parts.__contains__, order.PARTS[3:])]
    if clock and not (survey.numbers(clock[0]) <= 24).all():
        clock = []
    for name in days[:_MOST_CANDIDATES]:
        place = survey.names.index(name)
        nearest = sorted(hours, key=lambda other: abs(survey.names.index(other) - place - 0.5))
        beside = nearest[:1] or clock
        yield [name] if (survey.times([name]) % dates.DAY > 0).any() else [name, *beside]
    if not days and set(order.PARTS[:3]) <= set(parts):
        yield [parts[part] for part in order.PARTS[:3]] + clock


def _best_clock(
    survey: Survey, clocks: dict[tuple[str, ...], NDArray], options: DataOptions
) -> list[str]:
    """Return the finest and most plainly named. Windows need all its rivals to agree with it."""
    sizes = {names: len(np.unique(times)) for names, times in clocks.items()}
    fine = [names for names in clocks if 2 * sizes[names] >= max(sizes.values())]
    rivals = [names for names in fine if is_plainly_time(names[0])] or fine
    best = max(rivals, key=sizes.__getitem__)
    for other in rivals:
        steps = survey.steps(clocks[other][np.lexsort((clocks[other], clocks[best], survey.files))])
        if options.has_windows and np.mean(steps < 0) > 0.02:
            raise InputError(
                f"time: {best[0]!r} and {other[0]!r} put the rows in different orders; "
                "name the one that tells when each row was measured"
            )
    return list(best)


def _elapsed(survey: Survey, options: DataOptions) -> list[str]:
    """Return a column of times without dates, or a counter that starts anew with each series."""
    names = [name for name in survey.names if name not in options.target]
    for name in names:
        is_clock = survey.kind(name) == "date" and not dates.has_days(survey.tables[0], name)
        if is_clock or (survey.kind(name) == "number" and is_named(name, ELAPSED)):
            times = survey.times([name])
            is_shuffled = is_regular(times) and len(np.unique(times)) == len(times)
            if survey.is_monotone(times) or is_shuffled:
                return [name]
    whole = [name for name in names if survey.is_whole(name) and not is_named(name, CALENDAR)]
    counters = [n for n in whole if np.sum(np.diff(survey.numbers(n)) == 1) > 0.9 * len(survey)]
    for name in counters[:_MOST_CANDIDATES]:
        others = _candidates(survey, [name, *options.target], options)
        if any(_restarts_with(survey, survey.numbers(name), labels) for labels in others.values()):
            return [name]
    return []


def series(survey: Survey, options: DataOptions, time: Sequence[str]) -> list[str]:
    """Return the columns that name each row's series, if any do.

    Such a column tells apart the rows of one time, changes where the time starts anew, or is named
    as a device. If only the readings suggest it, the user is asked.
    """
    if options.sequence:
        return _given(survey, options.sequence, "sequence")
    if not (time or options.has_windows):
        return []
    candidates = _candidates(survey, [*time, *options.target], options)
    times = survey.times(time)
    in_time = np.lexsort((times, survey.files))
    readings = [name for name in options.target if survey.kind(name) == "number"]
    readings = readings or [name for name in survey.names if survey.kind(name) == "number"]
    readings = [name for name in readings if name not in (*time, *candidates)][:_MOST_CANDIDATES]
    values = pd.DataFrame({name: survey.numbers(name)[in_time] for name in readings})

    def is_evident(name: str) -> bool:
        is_plain = survey.kind(name) == "category" or is_device(name)
        labels = candidates[name]
        return is_plain or _in_blocks(survey, labels) or _smooths(values, labels[in_time])

    doubtful = []
    for names in _parting_equal_times(survey, times, candidates):
        if all(map(is_evident, names)):
            return list(names)
        doubtful.append(",".join(names))
    for name, labels in candidates.items():
        if _restarts_with(survey, times, labels):
            return [name]
    for name, labels in candidates.items():
        is_text, turns = survey.kind(name) == "category", labels[in_time]
        alternates = order.alternate(turns)
        if is_named(name, _DEVICE_ID):
            return [name]
        if is_device(name) and _in_blocks(survey, labels) and (is_text or labels.any()):
            return [name]
        if is_device(name) and alternates and (is_text or _smooths(values, turns)):
            return [name]
        if alternates and (is_text or _rotates(turns)) and _smooths(values, turns):
            doubtful.append(name)
    if doubtful and options.has_windows:
        raise InputError(
            f"sequence: the rows seem to come in turns from several sources, which {doubtful[0]!r} "
            f"names; if so, set sequence={doubtful[0]}, and otherwise sequence=none"
        )
    return []


def is_device(name: str) -> bool:
    """Whether a name is that of a device, or of its number."""
    return is_named(name, f"{_DEVICE}|{_DEVICE_ID}")


def _candidates(survey: Survey, taken: Sequence[str], options: DataOptions) -> dict[str, NDArray]:
    """Return the labels of the columns whose values recur, with the likeliest names first."""
    least_rows, found = 3 if options.has_windows else FEW_ROWS, {}
    for name in survey.names:
        if name in taken or is_named(name, CALENDAR):
            continue
        if survey.kind(name) == "category" or survey.is_whole(name):
            labels = survey.labels(name).astype(np.int32)
            if (labels.max() + 1) * least_rows <= len(survey):
                found[name] = labels
    ranks = {n: (not is_device(n), survey.kind(n) == "number", found[n].max()) for n in found}
    return {name: found[name] for name in sorted(found, key=ranks.__getitem__)}


def _parting_equal_times(
    survey: Survey, times: NDArray, candidates: dict[str, NDArray]
) -> Iterator[tuple[str, ...]]:
    """Yield each column, and then each pair, that tells apart the rows with the same time."""
    known = ~np.isnan(times)
    moments = _paired(pd.factorize(times[known])[0], survey.files[known])
    repeats = len(moments) - 1 - moments.max(initial=-1)
    if repeats <= max(2, 0.02 * len(moments)):
        return
    varied = [name for name, labels in candidates.items() if labels.any()]
    most_at_once = np.bincount(moments).max()
    for names in (*combinations(varied, 1), *combinations(varied[:_MOST_CANDIDATES], 2)):
        labels = _paired(candidates[names[0]], candidates[names[-1]])[known]
        left = len(moments) - 1 - _paired(moments, labels).max()
        # A reading tells them apart too, but has more values than there are rows at any one time.
        per_file = _paired(labels, survey.files[known]).max() / len(survey.tables)
        if 10 * left <= repeats and per_file < 2 * most_at_once:
            yield names


def _paired(labels: NDArray, others: NDArray) -> NDArray:
    """Return a number from 0 for each different pair of labels."""
    return np.asarray(pd.factorize(labels.astype(np.int64) << 32 | others)[0])


def _restarts_with(survey: Survey, times: NDArray, labels: NDArray) -> bool:
    """Whether the time runs one way, but for where the label changes."""
    steps, changes = survey.steps(times), survey.steps(labels) != 0
    back = min(steps < 0, steps > 0, key=np.sum)
    if not 0 < 5 * back.sum() < len(steps):
        return False
    return bool(changes[back].mean() >= 0.9 and back[changes].mean() >= 0.5)


def _in_blocks(survey: Survey, labels: NDArray) -> bool:
    """Whether the rows of each label lie together in each file."""
    return bool((np.diff(_paired(labels, survey.files)) >= 0).all())


def _rotates(labels: NDArray) -> bool:
    """Whether the labels mostly come round in a fixed order."""
    period = int(labels.max()) + 1
    return bool(np.mean(labels[period:] == labels[:-period]) > 0.7)


def _smooths(readings: pd.DataFrame, labels: NDArray) -> bool:
    """Whether readings are much closer to the last one of their label than to the last of all."""
    if readings.empty:
        return False
    ratios = readings.groupby(labels).diff().abs().mean() / readings.diff().abs().mean()
    return bool(2 * (ratios < 0.5).sum() >= max(ratios.count(), 1))
