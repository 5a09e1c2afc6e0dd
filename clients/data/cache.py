"""The cache of prepared data sets. One process prepares a set, and all map the same files."""

import hashlib
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock

from clients.data.dataset import Dataset, prepare
from clients.data.named import FROM_PYTHON, canonical_name
from clients.data.private import prepare_privately
from clients.data.source import DataOptions
from clients.data.sources import locate
from thinwire_link.common.errors import InputError

_FORMAT = 4
"""Raise this when preparing gives another result, so that older entries are made again."""
_KINDS = {".npz": "arrays", ".parquet": "frame"}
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


def load(dataset: str, options: DataOptions | None = None) -> Dataset:
    """Return the data set of a name or a path, preparing it only if its files have changed."""
    options = options or DataOptions()
    try:
        given = replace(options, test_dataset=file_of(options.test_dataset))
        read, paths = locate(file_of(dataset), given)
        name = canonical_name(dataset) or Path(dataset).resolve()
        entry = cache_folder() / _hash((name, options))
        stamp = _hash((_FORMAT, [_state(path) for path in paths]))
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            if (prepared := _open(entry, stamp)) is None:
                preparing = prepare_privately if options.is_private else prepare
                _store(preparing(read(), options), entry, stamp)
                prepared = _open(entry, stamp)
    except (InputError, OSError) as error:
        raise InputError(f"dataset: {dataset}: {error}") from error
    assert prepared is not None
    return prepared


def store(write: Callable[[IO[bytes]], object], suffix: str, content: Iterable[Any]) -> str:
    """Keep data that a user holds in memory as a file in the cache, and return a name for `load`.

    The name is a hash of the buffers in `content`, so the same data gets the same one. It stands in
    a run's folder, so the hash is salted with a secret, without which it confirms no guess.
    """
    digest = hashlib.sha256(_salt())
    for part in content:
        digest.update(part)
    name = f"python:{_KINDS[suffix]}-{digest.hexdigest()[:12]}"
    if not (path := _given_path(name)).exists():
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            write(draft)
        os.replace(draft.name, path)
    return name


def _salt() -> bytes:
    path = cache_folder() / "from-python" / "salt"
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            path.write_bytes(secrets.token_bytes())
        return path.read_bytes()


def _given_path(name: str) -> Path:
    suffix = next(suffix for suffix, kind in _KINDS.items() if kind in name)
    return cache_folder() / "from-python" / f"{name.removeprefix('python:')}{suffix}"


def file_of(dataset: str) -> str:
    """Return the file behind the name of data from Python, and any other name or path as it is."""
    if not FROM_PYTHON.fullmatch(dataset):
        return dataset
    if not (path := _given_path(dataset)).exists():
        raise InputError(
            "these data were given from Python, and are no longer in the cache; "
            "pass them again, as in thinwire.resume(folder, dataset=...)"
        )
    return str(path)


def _state(path: Path) -> tuple[str, int, int, int]:
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _store(dataset: Dataset, entry: Path, stamp: str) -> None:
    # Removing the old files, and not writing over them, keeps a running process's maps whole.
    shutil.rmtree(entry, ignore_errors=True)
    entry.mkdir(mode=0o700)
    arrays = dataset.arrays() | {"groups": np.array(list(dataset.groups.values()))}
    arrays |= {} if dataset.test_files is None else {"test_files": dataset.test_files}
    for name, array in arrays.items():
        np.save(entry / f"{name}.npy", array)
    about = {"stamp": stamp, "arrays": list(arrays), "groups": list(dataset.groups)}
    about |= {"notes": dataset.notes, **dataset.description()}
    (entry / _ABOUT).write_text(json.dumps(about))  # Last, as it marks the entry complete.


def _open(entry: Path, stamp: str) -> Dataset | None:
    """Return None for an entry that is absent, outdated or damaged."""
    try:
        about = json.loads((entry / _ABOUT).read_text())
        if about["stamp"] != stamp:
            return None
        arrays = {name: np.asarray(np.load(entry / f"{name}.npy", "r")) for name in about["arrays"]}
        groups = dict(zip(about["groups"], arrays["groups"], strict=True))
        data = Dataset.restored(arrays, about)
    except (OSError, ValueError, EOFError, KeyError, TypeError):
        return None
    return replace(data, groups=groups, notes=about["notes"], test_files=arrays.get("test_files"))
