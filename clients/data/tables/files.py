"""Makes tables of text files, Parquet files and DataFrames."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from clients.data.tables import PARQUET
from clients.data.tables.dates import FIRST_EPOCH
from clients.data.tables.header import read_text
from clients.data.tables.table import PANDAS_INDEX, Table, check_shape, check_size
from strategies.sheet import MOST_CELLS
from thinwire_link.common.errors import InputError, describe


def read_all(given: Sequence[Any], names: Sequence[str]) -> list[Table]:
    """Read paths or DataFrames. `names` are columns that they should have, and show the header."""
    tables, count = [], 0
    for item in given:
        if not isinstance(item, Path):
            table = from_frame(item, "the table")
        else:
            table = (
                _read_parquet(item) if item.suffix.lower() in PARQUET else read_text(item, names)
            )
        if (count := count + len(table) * len(table.columns)) > MOST_CELLS:
            raise InputError(f"the tables up to {table.origin} have more than {MOST_CELLS:,} cells")
        tables.append(table)
    return tables


def _read_parquet(path: Path) -> Table:
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            check_size(path.name, file.metadata.num_rows, file.metadata.num_columns)
            frame = file.read().to_pandas()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path.name} is no whole Parquet file: {describe(error)}") from None
    return from_frame(frame, path.name)


def from_frame(frame: Any, origin: str) -> Table:
    """Return a DataFrame's cells. An index with a name or of dates is a column."""
    if not isinstance(frame, pd.DataFrame):
        raise InputError(f"a table is a DataFrame or a path, not {type(frame).__name__}")
    if isinstance(frame.index, pd.DatetimeIndex | pd.PeriodIndex) and frame.index.name is None:
        frame = frame.rename_axis("index")
    if index := [name for name in frame.index.names if name is not None and name not in frame]:
        frame = frame.reset_index(index)
    named = [(str(name).strip(), _storable(column)) for name, column in frame.items()]
    named = [(name, column) for name, column in named if not PANDAS_INDEX.fullmatch(name)]
    check_shape(origin, [name for name, _ in named], len(frame))
    return Table(
        origin,
        {name: _text(column) for name, column in named},
        np.arange(1, len(frame) + 1),
        categorical=frozenset(name for name, column in named if column.dtype == "category"),
        ordinals={
            name: np.where(column.isna(), np.nan, column.array.asi8)
            for name, column in named
            if isinstance(column.dtype, pd.PeriodDtype)
        },
    )


def storable_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """Return a frame that Parquet can hold. Its index is a column, unless it numbers the rows."""
    index = frame.index
    counts = index.nlevels == 1 and pd.api.types.is_integer_dtype(index)
    is_epoch = counts and index.name is not None and index.min() > FIRST_EPOCH
    frame = frame.reset_index(drop=counts and not is_epoch).rename(columns=str)
    return pd.concat([_storable(column) for _, column in frame.items()], axis=1)


def _storable(column: Any) -> Any:
    """Return a column in a type that Arrow takes: intervals as categories, a mixture as text."""
    if isinstance(column.dtype, pd.IntervalDtype):
        column = column.astype("category")
    if column.dtype == "category":
        kind = column.cat.categories.inferred_type
        is_plain = kind not in ("interval", "period", "mixed", "mixed-integer")
        return column if is_plain else column.cat.rename_categories(str)
    is_mixed = pd.api.types.infer_dtype(column) in ("mixed", "mixed-integer")
    if is_mixed and all(map(pd.api.types.is_scalar, column)):
        return column.astype("string")
    return column


def _text(column: Any) -> Any:
    """Return a column as text, or None if it holds lists or such. Numbers keep all their digits."""
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.start_time
    elif column.dtype.kind == "m":
        column = column.dt.total_seconds()
    try:
        text = pa.array(column, from_pandas=True).cast(pa.string())
    except pa.ArrowException:
        return None
    text = pc.utf8_trim_whitespace(text.fill_null(""))
    return text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text
