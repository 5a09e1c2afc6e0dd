"""Makes the schema from the settings and the training files."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clients.data.listing import listed
from clients.data.source import DataOptions
from clients.data.tables import cells, cycles, dates, finding, missing, order
from clients.data.tables.schema import Column, Kind, Schema, categories
from clients.data.tables.survey import FEW_ROWS, Survey, is_named, is_regular
from clients.data.tables.table import Table, key
from clients.natural import natural_key
from thinwire_link.common.errors import InputError

_MOST_CATEGORIES, _FEW_CATEGORIES = 100, 20
_WORDS_AMONG_CLASSES = 0.05
"""Under task=classification, words among a target's numbers are classes from this share on."""
_ID = r"(.* )?(id|uuid|guid)"
_COUNTER = r"(.* )?(record|index|idx|row|seq|sequence|sample|frame|no|nr|number)|"
"""It also fits a name without a word, such as #."""


def infer(
    tables: Sequence[Table], options: DataOptions, frame: Schema | None = None
) -> tuple[Schema, list[str]]:
    """Return the schema, and notes on it. A `frame` gives the time and the series."""
    options, survey = _with_names_of(tables[0], options), Survey(tables)
    targets = {} if options.task == "reconstruction" else _target_kinds(survey, options)
    time = frame.time if frame else finding.time(survey, options)
    series = frame.series if frame else finding.series(survey, options, time)
    is_ordered = bool(options.has_windows or time or series)
    names, notes = _feature_names(survey, options, time, series)
    kinds = {name: survey.kind(name) for name in names} | targets
    columns = _number_columns(survey, [name for name in kinds if kinds[name] == "number"], options)
    for name in names:
        if kinds[name] == "date":
            columns[name] = _date_column(survey, name, time, is_ordered)
        elif kinds[name] == "category":
            columns[name] = _category_column(survey, name, options)
    if frame:
        columns |= {c.name: c for c in frame.inputs if c.name in time and c.kind == "date"}
    columns = {name: columns.get(name) or Column(name=name, kind=kinds[name]) for name in kinds}
    if not (inputs := [columns[name] for name in names if columns[name].features]):
        raise InputError(
            "no column is left as a feature; to predict a target from its own past, set horizon"
        )
    has_dates = any(survey.kind(name) == "date" for name in survey.names)
    schema = Schema(
        inputs=inputs,
        targets=[columns[name].model_copy(update={"categories": []}) for name in targets],
        window=options.window,
        stride=options.stride,
        test_stride=1,
        horizons=list(options.horizons),
        test_fraction=options.test_fraction,
        test_files_apart=True,
        ordered=is_ordered,
        time=time,
        date_order=frame.date_order if frame else survey.date_order(time),
        dates_must_rise=bool(time) or not (has_dates or options.time),
        series=series,
        sequence=",".join(series) if options.sequence else "",
        interleaved=True,
        missing=options.missing_entries,
    )
    if unused := [name for name in names if kinds[name] == "date" and not columns[name].cycles]:
        notes.append(
            f"dates that span too little time to learn from give no feature: {listed(unused)}"
        )
    return schema, notes + _notes(survey, schema, options)


def _with_names_of(table: Table, options: DataOptions) -> DataOptions:
    """Return the settings with each column spelt as the table has it."""
    spelt: dict[str, Any] = {}
    for setting in ("target", "features", "ignore"):
        spelt[setting] = tuple(table.name(name, setting) for name in getattr(options, setting))
        if len(set(spelt[setting])) < len(spelt[setting]):
            raise InputError(f"{setting} names a column twice")
    return replace(options, **spelt)


def _target_kinds(survey: Survey, options: DataOptions) -> dict[str, Kind]:
    tables, several = survey.tables, len(options.target) > 1
    if not options.target:
        raise InputError(
            "target: name the column to predict, or set task=reconstruction; "
            f"{tables[0].origin} has {listed(list(tables[0].columns), 30)}"
        )
    kinds: dict[str, Kind] = {}
    for name in options.target:
        kind = survey.take_as_reading(name)
        if kind == "date":
            raise InputError(f"target: {name!r} holds dates, which cannot be predicted")
        if options.task == "regression" or (kind == "category" and several):
            kind = "bool" if kind == "bool" and several else "number"
        elif options.task == "classification" and kind == "number" and not several:
            words = np.concatenate([~cells.is_number(t, name) & _is_said(t, name) for t in tables])
            kind = "category" if words.mean() >= _WORDS_AMONG_CLASSES else kind
        if kind == "category" and len(options.horizons) > 1:
            raise InputError(f"horizon: {name!r} holds text, which is predicted for one horizon")
        kinds[name] = kind
    return kinds


def _is_said(table: Table, name: str) -> NDArray[np.bool_]:
    """Mark the cells that could name a class, as `unknown` could and NA could not."""
    texts, places = cells.categories(table, name)
    return np.asarray(np.array([text.lower() not in missing.EMPTY for text in texts])[places])


def _feature_names(
    survey: Survey, options: DataOptions, time: list[str], series: list[str]
) -> tuple[list[str], list[str]]:
    """Return the columns that become features, and a note on those that only identify a row."""
    if options.horizons and options.task == "reconstruction":
        raise InputError("horizon: task=reconstruction has no target that could lie ahead")
    barred = dict.fromkeys(series if options.sequence else (), "the sequence column")
    if not options.horizons:
        barred |= dict.fromkeys(options.target, "the target, which needs a horizon to be a feature")
    for name in options.features:
        if name in barred:
            raise InputError(f"features: {name!r} is {barred[name]}")
    if options.features:
        return list(options.features), []
    left_out, targets = {*barred, *options.ignore}, set(options.target)
    names = [name for name in survey.tables[0].columns if name not in left_out]
    keys = [survey.labels(name) for name in series]
    in_order = np.lexsort([survey.times(time), *keys, survey.files])

    def identifies(name: str) -> bool:
        if name in series:  # Without windows, a shop or a room may well tell something.
            is_few = survey.kind(name) == "category" and survey.labels(name).max() < _FEW_CATEGORIES
            is_id = finding.is_device(name) or _is_id(survey, name)
            return options.has_windows or is_id or not is_few
        if name in time:
            return survey.kind(name) == "number" and order.part(name) in ("", "year")
        return name not in targets and (_is_id(survey, name) or _counts(survey, name, in_order))

    ids = {name: None for name in names if identifies(name)}
    if len(ids) in (0, len(names)):
        return names, []
    note = f"ids, counters and times are no features, unless features names them: {listed([*ids])}"
    return [name for name in names if name not in ids], [note]


def _is_id(survey: Survey, name: str) -> bool:
    """Whether a column is named as an id, or has a word of its own in each row."""
    if survey.kind(name) != "category":
        return is_named(name, _ID) and survey.is_whole(name)
    if is_named(name, _ID):
        return True
    if not FEW_ROWS <= survey.labels(name).max() == len(survey) - 1:
        return False
    return not any(" " in text for text in cells.categories(survey.tables[0], name)[0])


def _counts(survey: Survey, name: str, in_order: NDArray) -> bool:
    """Whether a column numbers the rows, or times them. A meter's total rises unevenly."""
    if survey.kind(name) != "number" or len(survey) < FEW_ROWS or is_named(name, finding.CALENDAR):
        return False
    values = survey.numbers(name)[in_order]
    if is_named(name, finding.ELAPSED):
        return survey.is_monotone(values) and is_regular(values)
    if not survey.is_whole(name):
        return False
    if np.mean(np.abs(survey.steps(values)) == 1) > 0.98 and survey.is_monotone(values):
        return True
    is_unique = len(np.unique(values)) == len(values)
    return is_unique and (np.ptp(values) < 1.02 * len(values) or is_named(name, _COUNTER))


def _number_columns(survey: Survey, names: list[str], options: DataOptions) -> dict[str, Column]:
    """Return columns of numbers, with the codes for "no reading" that are given or that show."""
    given = missing.numbers(options.missing_entries)
    columns = {name: Column(name=name, kind="number", codes=given) for name in names}
    if "auto" not in options.missing_entries:
        return columns

    def without(name: str, codes: list[float]) -> NDArray:
        values = survey.numbers(name)
        return np.where(np.isin(values, codes), np.nan, values)

    classes = set(options.target) if options.task == "classification" else set()
    judged = [name for name in names if name not in classes]
    evident = {code for name in judged for code in missing.codes(without(name, given))}
    for name in judged:
        codes = given + missing.codes(without(name, given), known=evident)
        values = without(name, codes)
        span = missing.span_of(values[~missing.wild(values)])
        columns[name] = Column(name=name, kind="number", codes=codes, span=span)
    return columns


def _date_column(survey: Survey, name: str, time: list[str], is_ordered: bool) -> Column:
    date_order = dates.shown_order(survey.tables, name)
    times = [dates.seconds(table, name, date_order, exact=False) for table in survey.tables]
    # What is tested on later times must have seen each phase before.
    repeats = 2 if is_ordered else 0.9
    if name in time[1:]:
        dated = survey.by_file(survey.times(time))
        found = [cycle for cycle in cycles.learnable(dated, repeats) if cycle == "day"]
    elif any(dates.has_days(table, name) for table in survey.tables):
        found = cycles.learnable(times, repeats)
    else:
        found = cycles.learnable(times, repeats=0.5)
    fields = {"cycles": found, "date_order": date_order, "form": dates.form(survey.tables[0], name)}
    return Column.model_validate({"name": name, "kind": "date", **fields})


def _category_column(survey: Survey, name: str, options: DataOptions) -> Column:
    entries = options.missing_entries
    texts = {text for table in survey.tables for text in categories(table, name, entries)[0]} - {""}
    if len(texts) > min(_MOST_CATEGORIES, max(_FEW_CATEGORIES, len(survey) / 2)):
        raise InputError(
            f"{survey.tables[0].origin}, column {name!r} has {len(texts):,} different texts, such "
            f"as {min(texts)[:40]!r}, too many for categories; leave it out with ignore"
        )
    ordered = sorted(texts, key=lambda text: (natural_key(text), text))
    return Column(name=name, kind="category", categories=ordered)


def _notes(survey: Survey, schema: Schema, options: DataOptions) -> list[str]:
    tables, notes = survey.tables, []
    if schema.time:
        notes.append(f"the rows are in the order of {' and '.join(map(repr, schema.time))}")
    if schema.series and not schema.sequence:
        notes.append(
            f"each value of {' and '.join(map(repr, schema.series))} is a series of its own; "
            "sequence=none takes the rows as one"
        )
    if not options.features:
        known = set(map(key, (*tables[0].columns, *options.ignore)))
        if extra := {name: 0 for t in tables for name in t.columns if key(name) not in known}:
            notes.append(f"columns that {tables[0].origin} lacks are left out: {listed([*extra])}")
    notes.append(f"features: {listed([_described(column) for column in schema.inputs], 12)}")
    for name, kind in {c.name: c.kind for c in (*schema.inputs, *schema.targets)}.items():
        if kind == "category":
            notes += _notes_on_spelling(tables, name)
    return notes


def _notes_on_spelling(tables: Sequence[Table], name: str) -> list[str]:
    """Name the first two categories that may be spellings of one, as Walk and walk."""
    spellings: dict[str, str] = {}
    for table in tables:
        texts, places = cells.categories(table, name)
        for place, text in enumerate(texts):
            bare = unicodedata.normalize("NFKC", text).casefold().rstrip(".")
            if len(bare) > 1 and (other := spellings.setdefault(bare, text)) != text:
                problem = (
                    f"and {other[:40]!r} count as different; if they are not, spell them alike"
                )
                return [str(table.error(name, places == place, problem))]
    return []


def _described(column: Column) -> str:
    if column.kind == "category":
        return f"{column.name} ({len(column.categories)} categories)"
    return f"{column.name} (time of {', '.join(column.cycles)})" if column.cycles else column.name
