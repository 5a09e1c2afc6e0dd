"""All that is needed to read another table as the training data was read."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from clients.data.listing import listed
from clients.data.tables import cells, cycles, dates, missing
from clients.data.tables.dates import DateOrder
from clients.data.tables.table import Table
from strategies.sheet import MOST_CELLS
from thinwire_link.common.errors import InputError, one_line

Kind = Literal["number", "bool", "category", "date"]
Count = Annotated[int, Field(ge=1, lt=2**31)]
_LONGEST_CLASS_NAME = 200


class Column(BaseModel, frozen=True):
    """A column, and the features that it becomes."""

    name: str
    kind: Kind
    categories: list[str] = []
    cycles: list[Literal["day", "week", "year"]] = []
    date_order: DateOrder = ""
    form: dates.Form = ""
    codes: list[float] = []
    """Numbers that mean "no reading"."""
    span: Annotated[list[float], Field(max_length=2)] = []
    """The rough range of the training readings. Beyond it, codes and wild values are looked for."""

    @property
    def features(self) -> list[str]:
        """The names of its features."""
        if self.kind == "category":
            return [f"{self.name}={category}" for category in self.categories]
        if self.kind == "date":
            return [f"{self.name}:{wave}({c})" for c in self.cycles for wave in ("sin", "cos")]
        return [self.name]

    def check_form(self, table: Table) -> None:
        """Refuse times that have lost the training data's zone, and so would shift by hours."""
        if not self.form or "day" not in self.cycles:
            return
        found = dates.form(table, self.name)
        if found in ("", self.form):
            return
        problem = f"{table.origin}, column {self.name!r}: its times are {found}"
        if found == "without a zone":
            raise InputError(f"{problem}, unlike the training data's; add theirs, such as +01:00")
        table.notes.append(f"{problem}, so the training data's are taken to be in UTC")

    def readings(self, table: Table, *, keep_wild: bool = False) -> NDArray[np.float64]:
        """Return a column of numbers or truth values, with NaN where there is no reading."""
        if table.name(self.name) in table.ordinals:
            return table.ordinals[table.name(self.name)]
        values = (cells.truths if self.kind == "bool" else cells.numbers)(table, self.name).copy()
        words = table.cells(self.name).filter(np.isnan(values)).value_counts().to_pylist()
        for word in words:
            if word["values"].lower() in table.no_reading:
                table.emptied[self.name, repr(word["values"])] = word["counts"]

        def empty(marked: NDArray[np.bool_], content: str) -> None:
            if marked.any():
                table.emptied[self.name, content] = int(marked.sum())
                values[marked] = np.nan

        for code in self.codes:
            empty(values == code, f"{code:.10g}")
        if self.span and table.is_private:  # Clipping bounds what a wild value can do.
            values[np.isin(values, missing.lone_codes(values, self.span))] = np.nan
        elif self.span:
            for code in missing.codes(values, self.span):
                empty(values == code, f"{code:.10g}")
            if not keep_wild:
                marked = missing.wild(values, self.span)
                empty(marked, f"{values[marked.argmax()]:.6g}, a value far beyond all others,")
        return values


class Schema(BaseModel, frozen=True):
    """Which columns are features and targets, and how rows become samples.

    As JSON it is `Source.columns`.
    """

    inputs: Annotated[list[Column], Field(min_length=1)]
    targets: list[Column]
    window: Count
    stride: Count
    test_stride: Count
    horizons: list[Count]
    test_fraction: Annotated[float, Field(gt=0, lt=1)]
    test_files_apart: bool
    """Whether files of `test-dataset` that lie among the training files are left out of those."""
    ordered: bool
    """Whether rows follow each other in time, and so may not be held out at random."""
    time: list[str]
    """The columns that give each row's time together. Without any, rows stay as they stand."""
    date_order: DateOrder
    dates_must_rise: bool
    """Whether a table without the `time` is refused for windows, if its dates go back."""
    series: list[str]
    """The columns that name each row's series together."""
    sequence: str
    """The setting that named them, if they were not found. A training file must then have them."""
    interleaved: bool
    """Whether the rows of a series may lie between those of others."""
    missing: list[str]
    """The entries of that setting."""

    @classmethod
    def restored(cls, description: Mapping[str, Any]) -> Self:
        """Return the schema that gave this `description`, which may come from another machine."""
        try:
            return cls.model_validate(description)
        except ValidationError as error:
            problem = one_line(str(error), 200)
            raise InputError(f"the description of the columns is damaged: {problem}") from None

    def description(self) -> dict[str, Any]:
        """Return the schema as JSON values, with each feature's name, column and kind."""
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
        return [
            *(column.name for column in (*self.inputs, *self.targets)),
            *self.time,
            *self.series,
        ]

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

    def feature_rows(self, tables: Sequence[Table], *, keep_wild: bool = False) -> NDArray:
        """Return the features of all rows, one table after the other."""
        shape = sum(map(len, tables)), len(self.features)
        if shape[0] * shape[1] > MOST_CELLS:
            raise InputError(
                f"{shape[0]:,} rows of {shape[1]:,} features are more than {MOST_CELLS:,} values; "
                "leave columns out with ignore"
            )
        rows, top = np.empty(shape, np.float32), 0
        for table in tables:
            left = 0
            for column in self.inputs:
                block = self._encoded(column, table, keep_wild)
                rows[top : top + len(table), left : left + block.shape[1]] = block
                left += block.shape[1]
            top += len(table)
        return rows

    def _encoded(self, column: Column, table: Table, keep_wild: bool) -> NDArray:
        if column.kind == "date":
            column.check_form(table)
            exact = column.cycles != ["day"]
            times = dates.seconds(table, column.name, column.date_order, exact=exact)
            return cycles.phases(times, column.cycles)
        if column.kind != "category":
            return column.readings(table, keep_wild=keep_wild)[:, None]
        texts, places = categories(table, column.name, self.missing)
        known = {category: place for place, category in enumerate(column.categories)}
        if unseen := [repr(text) for text in texts if text and text not in known]:
            table.notes.append(
                f"{table.origin}, column {column.name!r}: categories that the training data lacks "
                f"count as none: {listed(unseen)}"
            )
        codes = np.array([known.get(text, -1) for text in texts])[places]
        return np.asarray(codes[:, None] == np.arange(len(known)))

    def target_rows(self, table: Table) -> tuple[NDArray, NDArray[np.bool_]]:
        """Return each row's target, and whether it has one."""
        if len(self.target_names) > 1 or self.targets[0].kind == "number":
            values = np.column_stack([column.readings(table) for column in self.targets])
            known = np.asarray(~np.isnan(values).any(axis=1))
            return values if len(self.targets) > 1 else values[:, 0], known
        [column] = self.targets
        if column.kind == "bool":
            truths = column.readings(table)
            return np.where(truths == 1, "True", "False"), ~np.isnan(truths)
        texts, places = categories(table, column.name, self.missing)
        if (long := np.array([len(text) > _LONGEST_CLASS_NAME for text in texts])).any():
            raise table.error(column.name, long[places], "is too long for the name of a class")
        labels = np.array(texts)[places]
        return labels, labels != ""


def categories(table: Table, name: str, setting: Sequence[str]) -> tuple[list[str], NDArray]:
    """Return `cells.categories`, with an empty text for what the setting `missing` names.

    A class may well be called `error` or `unknown`, so `auto` stands only for `unavailable`.
    """
    texts, places = cells.categories(table, name)
    words = {"unavailable" if entry == "auto" else entry.lower() for entry in setting}
    for place, text in enumerate(texts):
        if text.lower() in words:
            table.emptied[name, repr(text)] = int((places == place).sum())
    return ["" if text.lower() in words else text for text in texts], places


def notes_on_cells(tables: Sequence[Table]) -> list[str]:
    """Return what was left out of the tables, and what in them was counted as an empty cell."""
    tables = [table for table in tables if not table.is_private]
    counts: dict[str, Counter[str]] = {}
    for table in tables:
        for (name, content), count in table.emptied.items():
            counts.setdefault(content, Counter())[name] += count
    notes = [note for table in tables for note in table.notes]
    emptied = []
    for content, columns in counts.items():
        number = "1 cell" if columns.total() == 1 else f"{columns.total():,} cells"
        emptied.append(
            f"{content} counts as no reading in {number} of {listed([*columns])}; "
            "the setting missing changes that"
        )
    return [*_first(notes), *_first(emptied)]


def _first(notes: list[str], most: int = 8) -> list[str]:
    if len(notes) <= most:
        return notes
    return [*notes[: most - 1], f"and {len(notes) - most + 1} more notes of this kind"]
