"""Prepared data on disk. One process prepares it, and every process maps the same pages."""

import hashlib
import json
import os
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
from filelock import FileLock

from clients.data.dataset import Dataset, prepare
from clients.data.named import canonical_name
from clients.data.scaling import Scaling
from clients.data.sources import locate
from thinwire_link.common.errors import InputError

_FORMAT = 1
"""Raise this when preparing gives another result, so that older entries are made again."""
_ARRAYS = ("x_train", "y_train", "x_test", "y_test")
_ABOUT = "about.json"


def cache_folder() -> Path:
    """Return the folder of prepared data, which is safe to delete between runs."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "thinwire"
    return Path(os.environ.get("THINWIRE_CACHE") or usual).absolute()


def load(dataset: str) -> Dataset:
    """Return the data set of a name or a path, preparing it only if its files have changed."""
    try:
        read, paths = locate(dataset)
        stamp = _hash((_FORMAT, [_state(path) for path in paths]))
        entry = cache_folder() / (canonical_name(dataset) or _hash(Path(dataset).resolve()))
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            if (prepared := _open(entry, stamp)) is None:
                _store(prepare(read()), entry, stamp)
                prepared = _open(entry, stamp)
    except (InputError, OSError) as error:
        raise InputError(f"dataset: {dataset}: {error}") from error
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
