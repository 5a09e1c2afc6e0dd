"""Chooses the reader for the setting `dataset`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from clients.data import tables
from clients.data.array_files import read_mmwave, read_npz
from clients.data.dataset import Source
from clients.data.named import NAMED, canonical_name
from clients.data.raddar import find_frames, read_raddar
from clients.data.source import DataOptions
from clients.natural import files
from thinwire_link.common.errors import InputError


def locate(
    dataset: str, options: DataOptions, like: tuple[int, ...] | None = None
) -> tuple[Callable[[], Source], list[Path]]:
    """Return the reader of a name or a path, and the files that it will read.

    `like` is the shape that images are brought to, where a federation has fixed one.
    """
    if name := canonical_name(dataset):
        return NAMED[name], []
    path = Path(dataset)
    if not path.exists():
        raise InputError(f"no such file or folder; the built-in names are {', '.join(NAMED)}")
    if options.target or (not path.is_dir() and tables.find(path)):
        tests = tables.find(Path(options.test_dataset)) if options.test_dataset else []
        return partial(tables.read, path, options), tables.find(path) + tests
    if path.is_dir():
        frames = find_frames(path)
        if found := [table for folder in frames.values() for table in folder]:
            return partial(read_raddar, frames), found
        if matlab := files(path, ".mat"):
            return partial(read_mmwave, matlab), matlab
        raise InputError("the folder holds neither CLASS/RECORDING/*.csv nor .mat files")
    if path.suffix.lower() == ".mat":
        return partial(read_mmwave, [path]), [path]
    if path.suffix.lower() == ".npz":
        return partial(read_npz, path), [path]
    raise InputError("the data must be an .npz file, a .mat file or a folder")
