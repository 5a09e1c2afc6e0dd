"""Tables of readings, as CSV or Parquet files or as DataFrames.

    files.py      text files, Parquet files and DataFrames as tables of text (table.py)
    header.py     in a text file, the names and the rows of data
    cells.py      text as numbers, in any locale
    dates.py      text and epoch numbers as dates, whose cycles are features (cycles.py)
    missing.py    words, codes and wild values that are no readings
    inference.py  the schema of the training files, from survey.py and finding.py
    schema.py     which columns are features and targets, and how they are encoded
    order.py      series, in the order of their time
    sampling.py   the test split, and windows
    live.py       the newest rows of a device's log, from the end of its files (log_files.py)

Those modules import pandas and pyarrow. This one does so only when a table is read.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clients.data.listing import listed
from clients.data.source import WHOLE_LOG, DataOptions, History, Source
from clients.natural import children
from thinwire_link.common.errors import InputError

if TYPE_CHECKING:
    from clients.data.tables.sampling import NewSamples

PARQUET = (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", *PARQUET)
_MAYBE_TABLES = (".txt", ".dat", ".log")
_MOST_BYTES = 1 << 29


def find(path: Path) -> list[Path]:
    """Return the tables that a path stands for: itself, or those of a folder in natural order.

    A folder without CSV or Parquet files stands for its .txt, .dat or .log files, whichever hold
    most. A README is never a table.
    """
    if not path.is_dir():
        return [path] if path.suffix.lower() in (*SUFFIXES, *_MAYBE_TABLES) else []
    found = [file for file in children(path) if file.is_file() and file.stem.lower() != "readme"]
    others = [[file for file in found if file.suffix.lower() == end] for end in _MAYBE_TABLES]
    return [file for file in found if file.suffix.lower() in SUFFIXES] or max(others, key=_size)


def read(path: Path, options: DataOptions, columns: Mapping[str, Any] | None = None) -> Source:
    """Read a table or a folder of them, and `options.test_dataset` with the same columns.

    With the `columns` of an earlier reading, nothing is inferred, and of the options only
    `test_dataset`, `files_apart` and `is_private` count. Of private tables, only the time and the
    series are found from all rows, and the rest of the schema from the test rows.
    """
    from clients.data.tables import inference, sampling
    from clients.data.tables.schema import Schema

    found = _required(path)
    tests = _required(Path(options.test_dataset)) if options.test_dataset else []
    schema, notes = None if columns is None else Schema.restored(columns), _skipped(path, found)
    apart = {test.resolve() for test in tests} if not schema or schema.test_files_apart else set()
    if not (paths := [file for file in found if file.resolve() not in apart]):
        raise InputError("test-dataset: it has all the files of dataset, so none is left to train")
    inferred: list[str] = []
    if schema:
        tables = _tables(paths, schema.names, schema.missing)
    else:
        names = [*options.target, *options.features, *options.ignore, options.sequence]
        tables = _tables(paths, [*names, *options.time.split(",")], options.missing_entries)
        schema, inferred = inference.infer(tables, options)
    test_tables = _tables(tests, schema.names, schema.missing)
    if options.is_private:
        if not tests:
            tables, test_tables = sampling.parted(tables, schema, files_apart=options.files_apart)
        tables = [replace(table, is_private=True) for table in tables]
        if columns is None:
            schema, inferred = inference.infer(test_tables, options, frame=schema)
    source = sampling.source(tables, test_tables, schema, files_apart=options.files_apart)
    return replace(source, notes=[*notes, *inferred, *source.notes])


def is_log(path: Path) -> bool:
    """Whether a path is that of a table or of a folder, whatever the files hold."""
    from clients.data.tables import log_files

    return path.is_dir() or (path.parent.is_dir() and bool(log_files.rotations(path)))


def read_like(
    dataset: str,
    columns: Mapping[str, Any],
    *,
    is_private: bool = False,
    history: History = WHOLE_LOG,
    trained_until: float | None = None,
) -> Source:
    """Read a device's own log with a federation's `columns`. A private one has no test set."""
    from clients.data.tables import live, sampling
    from clients.data.tables.schema import Schema

    schema = Schema.restored(columns)
    tables = live.read(Path(dataset), schema, history, is_private=is_private)
    return sampling.source(tables, [], schema, files_apart=False, trained_until=trained_until)


def samples(table: Any, columns: Mapping[str, Any], history: History | None = None) -> "NewSamples":
    """Return a sample for every row that ends a whole window, whatever the stride and the horizon.

    Args:
        table: A DataFrame, or the path of a file or a folder. It needs only the features' columns.
            Without those of the series, each file is one. Without the time, rows stay in order.
        columns: The `columns` of the data set that the model was trained on.
        history: Read a path as a device reads its log, and only this part of it.
    """
    from clients.data.tables import live, sampling
    from clients.data.tables.schema import Schema

    schema = Schema.restored(columns)
    if not isinstance(table, str | PathLike):
        tables = _tables([table], schema.names, schema.missing)
    elif history:
        tables = live.read(Path(table), schema, history)
    else:
        tables = _tables(_required(Path(table)), schema.names, schema.missing)
    return sampling.for_prediction(tables, schema)


def _tables(given: Sequence[Any], names: Sequence[str], setting: Sequence[str]) -> list[Any]:
    """Read files or a DataFrame, with the words that the setting `missing` stands for."""
    from clients.data.tables import files, missing

    tables = files.read_all(given, [name for name in names if name])
    return [replace(table, no_reading=missing.words(setting)) for table in tables]


def _size(paths: Sequence[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _required(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if not (paths := find(path)):
        raise InputError(f"{path} is no CSV or Parquet file, nor a folder of them")
    if (size := _size(paths)) > _MOST_BYTES:
        raise InputError(f"the tables have {size >> 20} MB, and may have {_MOST_BYTES >> 20} MB")
    return paths


def _skipped(path: Path, tables: Sequence[Path]) -> list[str]:
    others = sorted(set(children(path)) - set(tables)) if path.is_dir() else []
    return [f"skipped, as no tables: {listed([other.name for other in others])}"] if others else []
