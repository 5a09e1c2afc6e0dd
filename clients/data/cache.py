"""The cache of prepared data sets. One process prepares a set, and all map the same files."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from pathlib import Path

import numpy as np
from filelock import FileLock

from clients.data.dataset import Dataset, Source, prepare
from clients.data.named import FROM_PYTHON, canonical_name
from clients.data.scaling import Scaling
from clients.data.sources import locate
from thinwire_link.common.errors import InputError

_FORMAT = 1
"""Raise this when preparing gives another result, so that older entries are made again."""
_ARRAYS = ("x_train", "y_train", "x_test", "y_test")
_ABOUT = "about.json"


def cache_folder() -> Path:
    """Return the folder of prepared data, which is safe to delete between runs.

    Where the user's cache cannot be written, it is a temporary folder that ends with this process.
    """
    if chosen := os.environ.get("THINWIRE_CACHE"):
        return Path(chosen).absolute()
    try:
        usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "thinwire"
        usual.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=usual).close()
    except (OSError, RuntimeError):  # The second, if the user has no home at all.
        return Path(_temporary_cache().name)
    return usual.absolute()


@cache
def _temporary_cache() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="thinwire-cache-")


def load(dataset: str) -> Dataset:
    """Return the data set of a name or a path, preparing it only if its files have changed."""
    try:
        if FROM_PYTHON.fullmatch(dataset):
            return _cached(dataset.replace(":", "-"), [], _ask_for_arrays)
        read, paths = locate(dataset)
        name = canonical_name(dataset) or _hash(Path(dataset).resolve())
        return _cached(name, paths, lambda: prepare(read()))
    except (InputError, OSError) as error:
        raise InputError(f"dataset: {dataset}: {error}") from error


def store(source: Source) -> str:
    """Put arrays that a user holds in memory into the cache, and return a name for `load`."""
    try:
        dataset = prepare(source)
        name = f"python:arrays-{_hash((dataset.digest, dataset.class_names))[:12]}"
        _cached(name.replace(":", "-"), [], lambda: dataset)
    except (InputError, OSError) as error:
        raise InputError(f"dataset: {error}") from error
    return name


def _ask_for_arrays() -> Dataset:
    raise InputError(
        "these arrays were given from Python, and are no longer in the cache; "
        "pass them again, as in thinwire.resume(folder, dataset=(x, y, x_test, y_test))"
    )


def _cached(name: str, paths: list[Path], make: Callable[[], Dataset]) -> Dataset:
    stamp, entry = _hash((_FORMAT, [_state(path) for path in paths])), cache_folder() / name
    entry.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(entry.with_suffix(".lock")):
        if (prepared := _open(entry, stamp)) is None:
            _store(make(), entry, stamp)
            prepared = _open(entry, stamp)
    assert prepared is not None
    return prepared


def _state(path: Path) -> tuple[str, int, int, int]:
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _store(dataset: Dataset, entry: Path, stamp: str) -> None:
    # Removing the old files, and not writing over them, keeps a running process's maps whole.
    shutil.rmtree(entry, ignore_errors=True)
    entry.mkdir(mode=0o700)
    for name in _ARRAYS:
        np.save(entry / f"{name}.npy", getattr(dataset, name))
    np.save(entry / "groups.npy", np.array(list(dataset.groups.values())))
    about = {
        "stamp": stamp,
        "class_names": dataset.class_names,
        "groups": list(dataset.groups),
        "scaling": asdict(dataset.scaling),
        "digest": dataset.digest,
        "notes": dataset.notes,
    }
    (entry / _ABOUT).write_text(json.dumps(about))  # Last, as it marks the entry complete.


def _open(entry: Path, stamp: str) -> Dataset | None:
    """Return None for an entry that is absent, outdated or damaged."""
    try:
        about = json.loads((entry / _ABOUT).read_text())
        if about.pop("stamp") != stamp:
            return None
        about |= {name: np.asarray(np.load(entry / f"{name}.npy", "r")) for name in _ARRAYS}
        about["groups"] = dict(zip(about["groups"], np.load(entry / "groups.npy"), strict=True))
    except (OSError, ValueError, EOFError):
        return None
    about["scaling"] = Scaling(**about["scaling"])
    return Dataset(**about)
