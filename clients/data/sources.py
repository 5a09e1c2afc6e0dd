"""Chooses the reader for the setting `dataset`, and joins a `test-dataset` to what it reads."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clients.data import tables
from clients.data.array_files import find_matlab, read_mmwave, read_npz
from clients.data.images import find_images, read_images
from clients.data.named import NAMED, canonical_name
from clients.data.raddar import find_frames, read_raddar
from clients.data.source import TEST_FRACTION, DataOptions, Source
from clients.tasks.labels import number_labels
from thinwire_link.common.errors import InputError

Reader = Callable[[], Source]
_TABLE_OPTIONS = (
    *("target", "features", "ignore", "window", "stride", "horizons"),
    *("sequence", "time", "missing"),
)


def locate(
    dataset: str, options: DataOptions, like: tuple[int, ...] | None = None
) -> tuple[Reader, list[Path]]:
    """Return the reader of a name or a path, and all the files that it will read.

    `like` is the shape that images are brought to, where a federation has fixed one.
    """
    usual, path = DataOptions(), Path(dataset)
    given = [key for key in _TABLE_OPTIONS if getattr(options, key) != getattr(usual, key)]
    found = [] if canonical_name(dataset) or not path.exists() else tables.find(path)
    # Beside images or matrices, a folder may have a list or a note that is not the data.
    is_table = given and any(file.suffix.lower() in tables.SUFFIXES for file in found)
    fraction = None if options.test_dataset else options.test_fraction
    if is_table or (arrays := _arrays(dataset, fraction, like)) is None:
        if not found:
            raise InputError(_unknown(path))
        tests = tables.find(Path(options.test_dataset)) if options.test_dataset else []
        return partial(tables.read, path, options, _columns(options)), found + [
            t for t in tests if t.exists()
        ]
    if given:
        setting = given[0].replace("horizons", "horizon")
        raise InputError(f"{setting}: only a CSV or Parquet table has columns and rows to choose")
    read, paths = arrays
    if not options.test_dataset:
        return read, paths
    tests = _test(options.test_dataset)[1]
    if path.is_dir() and {file.resolve() for file in paths} & {file.resolve() for file in tests}:
        raise InputError("test-dataset: its files would be trained on; move it out of dataset")
    return partial(_with_test, read, options.test_dataset), paths + tests


def _columns(options: DataOptions) -> dict[str, Any] | None:
    return json.loads(options.description).get("columns") if options.description else None


def _unknown(path: Path) -> str:
    if not path.exists():
        return f"no such file or folder; the built-in names are {', '.join(NAMED)}"
    if path.is_dir():
        return "the folder holds no tables, CLASS/*.png images, CLASS/RECORDING/*.csv or .mat files"
    return "the data must be a .csv, .dat, .parquet, .npz or .mat file, or a folder"


def _arrays(
    dataset: str, fraction: float | None, like: tuple[int, ...] | None, as_test: bool = False
) -> tuple[Reader, list[Path]] | None:
    """Locate data that is no table. `fraction` is the share for testing, if any is to be."""
    path, read = Path(dataset), None
    paths = [path]
    if name := canonical_name(dataset):
        read, paths = NAMED[name], []
    elif path.is_dir():
        frames, images = find_frames(path), find_images(path)
        matrices = [file for folder in frames.values() for file in folder]
        if matrices and len(matrices) >= sum(map(bool, images.training.values())):
            return partial(read_raddar, frames, fraction), matrices
        if paths := find_matlab(path):
            read = partial(read_mmwave, paths, as_test)
        elif any(images.training.values()) or len(images.training) > len(tables.find(path)):
            read, paths = partial(read_images, images, like), images.paths
    elif path.exists() and path.suffix.lower() in (".mat", ".npz"):
        is_npz = path.suffix.lower() == ".npz"
        read = partial(read_npz, path, as_test) if is_npz else partial(read_mmwave, paths, as_test)
    if read is None:
        return None
    if fraction in (None, TEST_FRACTION):
        return read, paths
    return partial(_without_test, read, "test-fraction"), paths


def _test(dataset: str, like: tuple[int, ...] | None = None) -> tuple[Reader, list[Path]]:
    if found := _arrays(dataset, None, like, as_test=True):
        return found
    path = Path(dataset)
    is_table = path.exists() and tables.find(path)
    problem = "it is a table, and the data set is not" if is_table else _unknown(path)
    raise InputError(f"test-dataset: {dataset}: {problem}")


def _without_test(read: Reader, setting: str) -> Source:
    if (source := read()).x_test is not None:
        raise InputError(f"{setting}: the data has a test part of its own, so leave this out")
    return source


def _with_test(read: Reader, dataset: str) -> Source:
    """Return the source with another as its test part, or with that one's own test part."""
    source = _without_test(read, "test-dataset")
    try:
        test = _test(dataset, source.x_train.shape[1:])[0]()
        notes = [*source.notes, *(f"test-dataset: {note}" for note in test.notes)]
        if test.x_test is not None:
            test = replace(test, x_train=test.x_test, y_train=test.y_test)
            notes.append("test-dataset: only its test part is used")
        source, y_test = _with_classes_matched(source, test)
    except InputError as error:
        raise InputError(f"test-dataset: {dataset}: {error}") from error
    return replace(source, x_test=test.x_train, y_test=y_test, notes=notes)


def _with_classes_matched(source: Source, test: Source) -> tuple[Source, NDArray | None]:
    """Return the source and the test labels, by name where the two may number them differently."""
    names, test_names = list(source.class_names or ()), list(test.class_names or ())
    y, y_test = source.y_train, test.y_train
    if y is None or y_test is None or names == test_names:
        return source, y_test
    if names and test_names and y_test.size > len(y_test) and y.size > len(y):
        if sorted(names) != sorted(test_names) or y_test.shape[1:] != (len(names),):
            raise InputError("its class_names are not those of the data set")
        return source, y_test[:, [test_names.index(name) for name in names]]
    labels, test_labels = _named_labels(y, names), _named_labels(y_test, test_names)
    if labels is None or test_labels is None:
        return source, y_test
    found = np.unique(np.concatenate([labels, test_labels], axis=None)).tolist()
    classes = list(dict.fromkeys([*names, *found])) if names else None
    return replace(source, y_train=labels, class_names=classes), test_labels


def _named_labels(y: NDArray, names: list[str]) -> NDArray | None:
    """Return each sample's class by name, or None if the classes have only numbers."""
    if y.dtype.kind in "SU":
        return np.char.strip(np.char.decode(y) if y.dtype.kind == "S" else y)
    if len(names) < 2:
        return np.repeat(names, len(y)) if names else None
    [numbers], _ = number_labels({"named": (y, len(y))}, names)
    return np.asarray(np.array(names)[numbers])
