"""Which columns of a table are features and targets, and how each becomes numbers."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from clients.data.listing import listed
from clients.data.source import DataOptions
from clients.data.tables import cells, dates, upgraded_columns
from clients.data.tables.files import MOST_VALUES, Table, key
from clients.natural import natural_key
from thinwire_link.common.errors import InputError, one_line

Kind = Literal["number", "bool", "category", "date"]
_MOST_CATEGORIES, _FEW_CATEGORIES = 100, 20
_FEW_ROWS = 20
_LONGEST_CLASS_NAME = 200
_WORDS_AMONG_CLASSES = 0.05
"""Under task=classification, words among a target's numbers are classes from this share on."""


class Column(BaseModel, frozen=True):
    """A column, and the features that it becomes."""

    name: str
    kind: Kind
    categories: list[str] = []
    cycles: list[Literal["day", "week", "year"]] = []
    date_order: Literal["", "day first", "month first"] = ""

    @property
    def features(self) -> list[str]:
        """The names of its features."""
        if self.kind == "category":
            return [f"{self.name}={category}" for category in self.categories]
        if self.kind == "date":
            return [f"{self.name}:{wave}({c})" for c in self.cycles for wave in ("sin", "cos")]
        return [self.name]

    def encoded(self, table: Table, notes: list[str]) -> NDArray:
        """Return its features, with a row for each of the table's, and add to `notes`."""
        if self.kind == "date":
            return dates.phases(dates.seconds(table, self.name, self.date_order), self.cycles)
        if self.kind != "category":
            return self.numbers(table)[:, None]
        texts, places = cells.categories(table, self.name)
        known = {category: place for place, category in enumerate(self.categories)}
        if unseen := [repr(text) for text in texts if text and text not in known]:
            notes.append(
                f"{table.origin}, column {self.name!r}: categories that the training data lacks "
                f"count as none: {listed(unseen)}"
            )
        codes = np.array([known.get(text, -1) for text in texts])[places]
        return np.asarray(codes[:, None] == np.arange(len(known)))

    def numbers(self, table: Table) -> NDArray[np.float64]:
        """Return the values of a column of numbers or truth values."""
        return (cells.truths if self.kind == "bool" else cells.numbers)(table, self.name)


class Schema(BaseModel, frozen=True):
    """All that is needed to read another table in the same way. As JSON it is `Source.columns`."""

    inputs: Annotated[list[Column], Field(min_length=1)]
    targets: list[Column]
    window: Annotated[int, Field(ge=1)]
    stride: Annotated[int, Field(ge=1)]
    horizons: list[Annotated[int, Field(ge=1)]]
    sequence: str
    test_fraction: Annotated[float, Field(gt=0, lt=1)]
    ordered: bool
    """Whether rows follow each other in time, and so may not be held out at random."""

    @classmethod
    def restored(cls, description: Mapping[str, Any]) -> Self:
        """Return the schema that gave this `description`, which may come from another machine."""
        try:
            return cls.model_validate(upgraded_columns(description))
        except ValidationError as error:
            problem = one_line(str(error), 200)
            raise InputError(f"the description of the columns is damaged: {problem}") from None

    def description(self) -> dict[str, Any]:
        """Return the schema as JSON values, with the names of the `features`."""
        owners = [column for column in self.inputs for _ in column.features]
        return self.model_dump() | {
            "features": self.features,
            "feature_columns": [column.name for column in owners],
            "feature_kinds": [column.kind for column in owners],
        }

    @property
    def features(self) -> list[str]:
        """The name of each feature of a sample."""
        return [feature for column in self.inputs for feature in column.features]

    @property
    def names(self) -> list[str]:
        """The columns that are read."""
        used = [column.name for column in (*self.inputs, *self.targets)]
        return used + [self.sequence] * bool(self.sequence)

    @property
    def horizon(self) -> int:
        """The largest horizon, or 0."""
        return max(self.horizons, default=0)

    @property
    def target_names(self) -> list[str]:
        """The name of each column of the targets."""
        if len(self.horizons) < 2:
            return [target.name for target in self.targets]
        return [f"{target.name}+{ahead}" for target in self.targets for ahead in self.horizons]

    @property
    def forecast(self) -> list[tuple[int, int]] | None:
        """As `Source.forecast`."""
        places = {feature: place for place, feature in enumerate(self.features)}
        pasts = [places.get(target.name, -1) for target in self.targets]
        return [(past, ahead) for past in pasts for ahead in self.horizons] or None

    def feature_rows(self, tables: Sequence[Table], notes: list[str]) -> NDArray[np.float32]:
        """Return the features of all rows, one table after the other, and add to `notes`."""
        shape = sum(map(len, tables)), len(self.features)
        if shape[0] * shape[1] > MOST_VALUES:
            raise InputError(
                f"{shape[0]:,} rows of {shape[1]:,} features are more than {MOST_VALUES:,} values; "
                "leave columns out with ignore"
            )
        rows, top = np.empty(shape, np.float32), 0
        for table in tables:
            left = 0
            for column in self.inputs:
                block = column.encoded(table, notes)
                rows[top : top + len(table), left : left + block.shape[1]] = block
                left += block.shape[1]
            top += len(table)
        return rows

    def target_rows(self, table: Table) -> tuple[NDArray, NDArray[np.bool_]]:
        """Return each row's target, and whether it has one."""
        if len(self.target_names) > 1 or self.targets[0].kind == "number":
            values = np.column_stack([column.numbers(table) for column in self.targets])
            known = np.asarray(~np.isnan(values).any(axis=1))
            return values if len(self.targets) > 1 else values[:, 0], known
        [column] = self.targets
        if column.kind == "bool":
            truths = column.numbers(table)
            return np.where(truths == 1, "True", "False"), ~np.isnan(truths)
        texts, places = cells.categories(table, column.name)
        if (long := np.array([len(text) > _LONGEST_CLASS_NAME for text in texts])).any():
            raise table.error(column.name, long[places], "is too long for the name of a class")
        labels = np.array(texts)[places]
        return labels, labels != ""


def infer(tables: Sequence[Table], options: DataOptions) -> tuple[Schema, list[str]]:
    """Return the schema that the settings and the training files give, and notes on it."""
    options = _with_names_of(tables[0], options)
    targets = [] if options.task == "reconstruction" else _targets(tables, options)
    sequential = options.window > 1 or bool(options.horizons or options.sequence)
    kinds = {target.name: target.kind for target in targets}
    columns = [
        _feature(tables, name, kinds.get(name) or _kind(tables, name), sequential)
        for name in _feature_names(tables[0], options)
    ]
    notes = []
    if unused := [column.name for column in columns if not column.features]:
        notes.append(
            f"dates that span too little time to learn from are left out: {listed(unused)}"
        )
    if not options.features:
        known = set(map(key, (*tables[0].columns, *options.ignore)))
        if extra := {name: 0 for t in tables for name in t.columns if key(name) not in known}:
            notes.append(f"columns that {tables[0].origin} lacks are left out: {listed([*extra])}")
    if not (inputs := [column for column in columns if column.features]):
        raise InputError(
            "no column is left as a feature; to predict a target from its own past, set horizon"
        )
    notes.append(f"features: {listed([_described(column) for column in inputs], 12)}")
    for column in {column.name: column for column in (*inputs, *targets)}.values():
        if column.kind == "category":
            notes += _notes_on_spelling(tables, column.name)
        elif column.kind == "number" and column.name not in kinds and _counts(tables, column):
            notes.append(
                f"{column.name!r} only rises, as a timestamp or a row number does, and is a "
                "feature as it stands; if it is no reading, leave it out with ignore"
            )
    same = ("window", "stride", "horizons", "sequence", "test_fraction")
    settings = {name: getattr(options, name) for name in same}
    return Schema(inputs=inputs, targets=targets, ordered=sequential, **settings), notes


def _with_names_of(table: Table, options: DataOptions) -> DataOptions:
    """Return the settings with each column spelt as the table has it."""
    spelt: dict[str, Any] = {}
    for setting in ("target", "features", "ignore"):
        spelt[setting] = tuple(table.name(name, setting) for name in getattr(options, setting))
        if len(set(spelt[setting])) < len(spelt[setting]):
            raise InputError(f"{setting} names a column twice")
    sequence = options.sequence and table.name(options.sequence, "sequence")
    return replace(options, sequence=sequence, **spelt)


def _feature_names(table: Table, options: DataOptions) -> list[str]:
    if options.horizons and options.task == "reconstruction":
        raise InputError("horizon: task=reconstruction has no target that could lie ahead")
    barred = {options.sequence: "the sequence column"}
    if not options.horizons:
        barred |= dict.fromkeys(options.target, "the target, which needs a horizon to be a feature")
    for name in options.features:
        if name in barred:
            raise InputError(f"features: {name!r} is {barred[name]}")
    left_out = {*barred, *options.ignore}
    return [name for name in options.features or table.columns if name not in left_out]


def _targets(tables: Sequence[Table], options: DataOptions) -> list[Column]:
    if not options.target:
        raise InputError(
            "target: name the column to predict, or set task=reconstruction; "
            f"{tables[0].origin} has {listed(list(tables[0].columns), 30)}"
        )
    targets = []
    for name in options.target:
        kind = _kind(tables, name)
        if kind == "date":
            raise InputError(f"target: {name!r} holds dates, which cannot be predicted")
        if options.task == "regression" or (kind == "category" and len(options.target) > 1):
            kind = "bool" if kind == "bool" and len(options.target) > 1 else "number"
        elif options.task == "classification" and kind == "number" and len(options.target) == 1:
            words = [~(cells.is_number(t, name) | cells.missing(t.cells(name))) for t in tables]
            kind = "category" if np.concatenate(words).mean() >= _WORDS_AMONG_CLASSES else kind
        if kind == "category" and len(options.horizons) > 1:
            raise InputError(f"horizon: {name!r} holds text, which is predicted for one horizon")
        targets.append(Column(name=name, kind=kind))
    return targets


def _kind(tables: Sequence[Table], name: str) -> Kind:
    """Return what most of a column's cells are. Its other cells are then errors."""
    if any(table.name(name) in table.categorical for table in tables):
        return "category"
    texts = [table.cells(name) for table in tables]
    filled = sum((~cells.missing(text)).sum() for text in texts)
    if 2 * sum(cells.is_number(table, name).sum() for table in tables) > filled or not filled:
        return "number"
    if 2 * sum(cells.is_truth(text).sum() for text in texts) > filled:
        return "bool"
    return "date" if 2 * sum(dates.is_date(text).sum() for text in texts) > filled else "category"


def _feature(tables: Sequence[Table], name: str, kind: Kind, sequential: bool) -> Column:
    if kind == "date":
        order = dates.shown_order(tables, name)
        times = np.concatenate([dates.seconds(table, name, order) for table in tables])
        # A forecast is tested on later times, so it must have seen each phase before.
        repeats = 2 if sequential else 0.9
        if not any(dates.has_days(table, name) for table in tables):
            repeats = 0.5
        found = {"cycles": dates.learnable_cycles(times, repeats), "date_order": order}
        return Column.model_validate({"name": name, "kind": kind, **found})
    if kind != "category":
        return Column(name=name, kind=kind)
    texts = {text for table in tables for text in cells.categories(table, name)[0]} - {""}
    if len(texts) > min(_MOST_CATEGORIES, max(_FEW_CATEGORIES, sum(map(len, tables)) / 2)):
        raise InputError(
            f"{tables[0].origin}, column {name!r} has {len(texts):,} different texts, such as "
            f"{min(texts)[:40]!r}, too many for categories; leave it out with ignore"
        )
    ordered = sorted(texts, key=lambda text: (natural_key(text), text))
    return Column(name=name, kind=kind, categories=ordered)


def _counts(tables: Sequence[Table], column: Column) -> bool:
    """Whether a column rises from each row to the next, in every file."""
    long = len(tables[0]) > _FEW_ROWS
    return long and all((np.diff(column.numbers(table)) > 0).all() for table in tables)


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
    return column.name + f" (time of {', '.join(column.cycles)})" * bool(column.cycles)
