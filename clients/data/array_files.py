"""Data sets in files of named arrays: NumPy's .npz, and mmWave radar maps in MATLAB's .mat."""

import zipfile
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from clients.data.dataset import Source
from clients.data.scaling import Scaling
from thinwire_link.common.errors import InputError, describe

_LAYOUTS = [
    ("x_train", "y_train", "x_test", "y_test"),
    ("train_x", "train_y", "test_x", "test_y"),
    ("train_images", "train_labels", "test_images", "test_labels"),
    ("x", "y"),
    ("images", "labels"),
    ("data", "labels"),
]
_CLASS_NAMES = "class_names"
_MMWAVE = ("mmwave_data_train", "label_train", "mmwave_data_test", "label_test")


def read_npz(path: Path) -> Source:
    """Read samples and labels, and `class_names` and groups where the file has them."""
    if not zipfile.is_zipfile(path):
        raise InputError("this is not a whole .npz file, as numpy.savez writes them")
    with np.load(path, allow_pickle=False) as file:
        keys = {key.lower(): key for key in file.files}
        layout = _layout(keys)
        arrays = {key: _array(file, keys[key]) for key in layout if key in keys}
        names = _array(file, keys[_CLASS_NAMES]) if _CLASS_NAMES in keys else None
        others = [keys[key] for key in keys.keys() - {*layout, _CLASS_NAMES}]
        groups = _groups(file, sorted(others), arrays[layout[0]].shape[:1], len(layout) > 2)
    x_train, y_train, *test = arrays.values()
    x_test, y_test = test or (None, None)
    class_names = None if names is None else [_text(name) for name in names.ravel().tolist()]
    return Source(x_train, y_train, x_test, y_test, class_names, groups)


def _layout(keys: dict[str, str]) -> tuple[str, ...]:
    for layout in _LAYOUTS:
        if tuple(key for key in layout if key in keys) in (layout, layout[:2]):
            return layout
    raise InputError(
        f"it holds {', '.join(keys.values()) or 'nothing'}, "
        "but needs x_train, y_train, x_test and y_test, or just x and y"
    )


def _array(file: NpzFile, key: str) -> NDArray:
    try:
        return np.asarray(file[key])
    except Exception as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{key} holds Python objects, which are not safe to load; "
                "save it with .astype(str) or .astype('float32')"
            ) from None
        raise InputError(f"{key} is damaged: {describe(error)}") from error


def _groups(
    file: NpzFile, keys: list[str], shape: tuple[int, ...], split: bool
) -> dict[str, NDArray]:
    """Return the other arrays that have one value for each training sample."""
    groups = {}
    for key in keys:
        name = key.lower().removesuffix("_train").removeprefix("train_")
        if split and name == key.lower():
            continue
        try:
            values = _array(file, key).squeeze()
        except InputError:
            continue  # An extra array may be meant for another program.
        if values.shape == shape:
            groups[name] = values
    return groups


def _text(name: object) -> str:
    return (name.decode() if isinstance(name, bytes) else str(name)).strip()


def read_mmwave(paths: list[Path]) -> Source:
    """Read the mmWave variables from one or several MATLAB files, of version 5 or 7.3."""
    from pymatreader import read_mat

    found: dict[str, NDArray] = {}
    for path in paths:
        try:
            variables = read_mat(path, variable_names=_MMWAVE)
        except Exception as error:
            raise InputError(f"{path.name} is no whole MATLAB file: {describe(error)}") from error
        for name in sorted(variables.keys() & set(_MMWAVE)):
            if name in found:
                raise InputError(f"{name} is in {path.name} and in another file; keep one")
            found[name] = np.asarray(variables[name])
    if missing := [name for name in _MMWAVE if name not in found]:
        hint = "; if another file has them, give the folder that holds both" if found else ""
        raise InputError(f"the variables {', '.join(missing)} are missing{hint}")
    x_train, y_train, x_test, y_test = (found[name] for name in _MMWAVE)
    return Source(
        _samples_first(x_train, y_train),
        y_train,
        _samples_first(x_test, y_test),
        y_test,
        scaling=Scaling(1 / 1000, rectify=True),
    )


def _samples_first(maps: NDArray, labels: NDArray) -> NDArray:
    """MATLAB users often stack maps along the last axis."""
    if maps.shape[:1] != labels.shape[:1] and maps.shape[-1:] == labels.shape[:1]:
        return np.moveaxis(maps, -1, 0)
    return maps
