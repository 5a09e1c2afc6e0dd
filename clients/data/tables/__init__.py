"""Tables of readings, as CSV or Parquet files or as DataFrames.

    files.py     a file's header and cells, as text
    cells.py     text as numbers, in any locale
    dates.py     text as dates, and dates as cycles
    schema.py    which columns are features and targets, and how they are encoded
    sampling.py  sequences, the test split, and windows

Those modules import pandas and pyarrow. This one does so only when a table is read.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from clients.data.listing import listed
from clients.data.source import DataOptions, Source
from clients.data.windows import Samples
from clients.natural import children
from thinwire_link.common.errors import InputError

PARQUET = (".parquet", ".pq")
_TEXT = (".csv", ".tsv")
_MOST_BYTES = 1 << 29


def find(path: Path) -> list[Path]:
    """Return the tables that a path stands for: itself, or those of a folder in natural order.

    In a folder, .txt files count only where there is no other table, and a README never does.
    """
    if not path.is_dir():
        return [path] if path.suffix.lower() in (*_TEXT, *PARQUET, ".txt") else []
    found = [file for file in children(path) if file.is_file() and file.stem.lower() != "readme"]
    tables = [file for file in found if file.suffix.lower() in (*_TEXT, *PARQUET)]
    return tables or [file for file in found if file.suffix.lower() == ".txt"]


def read(path: Path, options: DataOptions, columns: Mapping[str, Any] | None = None) -> Source:
    """Read a table or a folder of them, and `options.test_dataset` with the same columns.

    With the `columns` of an earlier reading, nothing is inferred, and no other option counts.
    """
    from clients.data.tables import files, sampling, schema

    paths = _required(path)
    tests = _required(Path(options.test_dataset)) if options.test_dataset else []
    if columns is None:
        names = [*options.target, *options.features, *options.ignore, options.sequence]
        tables = files.read_files(paths, names)
        layout, notes = schema.infer(tables, options)
    else:
        layout = schema.Schema.restored(columns)
        tables = files.read_files(paths, layout.names)
        notes = []
    test_tables = files.read_files(tests, layout.names)
    return sampling.source(tables, test_tables, layout, [*_skipped(path, paths), *notes])


def read_like(dataset: str, columns: Mapping[str, Any]) -> Source:
    """Read a device's own table with a federation's `columns`, and hold out its own test set."""
    return read(Path(dataset), DataOptions(), columns)


def samples(table: Any, columns: Mapping[str, Any]) -> tuple[Samples, NDArray, NDArray]:
    """Return a new table's samples, the position of each one's last row in it, and its series.

    Args:
        table: A DataFrame, or the path of a file or a folder. It needs only the features' columns.
            Without the `sequence` column, each file is one sequence.
        columns: The `columns` of the data set that the model was trained on.

    There is a sample for every row that ends a whole window, whatever the stride and the horizon.
    """
    from clients.data.tables import files, sampling, schema

    layout = schema.Schema.restored(columns)
    if isinstance(table, str | Path):
        tables = files.read_files(_required(Path(table)), layout.names)
    else:
        tables = [files.from_frame(table, "the table")]
    return sampling.for_prediction(tables, layout)


def upgraded_columns(description: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored `columns` with the values by which they give the samples that they gave."""
    if "horizon" not in description:
        return dict(description)
    upgraded = dict(description)
    horizon = upgraded.pop("horizon")
    ordered = bool(horizon or upgraded.get("window") != 1 or upgraded.get("sequence"))
    return upgraded | {"horizons": [horizon] if horizon else [], "ordered": ordered}


def _required(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if not (paths := find(path)):
        raise InputError(f"{path} is no CSV or Parquet file, nor a folder of them")
    if (size := sum(file.stat().st_size for file in paths)) > _MOST_BYTES:
        raise InputError(f"the tables have {size >> 20} MB, and may have {_MOST_BYTES >> 20} MB")
    return paths


def _skipped(path: Path, tables: Sequence[Path]) -> list[str]:
    others = sorted(set(children(path)) - set(tables)) if path.is_dir() else []
    return [f"skipped, as no tables: {listed([other.name for other in others])}"] * bool(others)
