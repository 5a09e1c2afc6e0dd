"""Shards on disk: a folder for each node, with `index.npy` and perhaps `evl_index.npy`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from clients.natural import subfolders
from thinwire_link.common.errors import InputError

INDEX = "index.npy"
EVALUATION_INDEX = "evl_index.npy"
SHARED_INDEX = "shared_index.npy"
NOISY = -1


def node_folders(root: Path) -> list[Path]:
    """Return the nodes' folders in natural order: `model2` comes before `model10`."""
    if not root.is_dir():
        raise InputError(f"shards: {root} is not a folder")
    folders = subfolders(root)
    if not folders:
        raise InputError(f"shards: {root} has no subfolders; each node needs one, with {INDEX}")
    for folder in folders:
        if not (folder / INDEX).is_file():
            raise InputError(f"shards: {folder} has no {INDEX}")
    return folders


def read_index(path: Path, size: int, *, allow_noisy: bool = False) -> NDArray[np.int64]:
    """Read indices into `size` samples: whole numbers in a row or column, or a boolean mask."""
    try:
        with path.open("rb") as file:
            index = np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except Exception:
        raise InputError(f"{path} is not a whole array of numbers from numpy.save") from None
    if index.squeeze().ndim > 1 and index.size:
        raise InputError(f"{path} has shape {index.shape}, but must be one list of indices")
    index = index.reshape(-1)
    if index.dtype.kind == "b" and len(index) == size:
        return np.flatnonzero(index)
    if index.dtype.kind not in "iuf":
        raise InputError(f"{path} holds {index.dtype}, not indices or a mask of {size} samples")
    if allow_noisy and (index == NOISY).any():
        return np.full(len(index), NOISY)
    valid = (index >= 0) & (index < size) & (index == np.rint(index))
    if not valid.all():
        raise InputError(
            f"{path} holds {index[np.argmin(valid)]}, but the indices of these data are "
            f"whole numbers from 0 to {size - 1}"
        )
    return index.astype(np.int64)


def write_shards(
    root: Path, train: Sequence[NDArray], evaluation: Sequence[NDArray], shared: NDArray
) -> None:
    """Write `node0/`, `node1/`, … into a new or empty folder."""
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        raise InputError(f"{root} is not an empty folder, and nothing is overwritten")
    for node, (own, held) in enumerate(zip(train, evaluation, strict=True)):
        folder = root / f"node{node}"
        folder.mkdir(parents=True)
        np.save(folder / INDEX, own)
        np.save(folder / EVALUATION_INDEX, held)
    if len(shared):
        np.save(root / SHARED_INDEX, shared)
