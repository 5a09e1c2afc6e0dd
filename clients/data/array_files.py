"""Data sets in files of named arrays: NumPy's .npz, and mmWave radar maps in MATLAB's .mat."""

import json
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from clients.data.scaling import Scaling
from clients.data.source import Source
from clients.natural import files, natural_key, subfolders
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
ABOUT = "thinwire_about"
"""In a file of data from Python: `Source.feature_names` or `Source.input_shapes`, as JSON."""
_RADAR_MAPS = re.compile(r"(?P<kind>mmwave_data|Data)_(?P<part>train|test)(?P<number>_\d+)?")
_MOST_DEVICES = 1000
_RADAR_FOLDER = re.compile(r"day ?_?\d+|(train|test)_data", re.IGNORECASE)


def read_npz(path: Path, as_test: bool = False) -> Source:
    """Read samples, and labels, `class_names` and groups where the file has them.

    With `as_test`, the file may have a test part alone.
    """
    if not zipfile.is_zipfile(path):
        raise InputError("this is not a whole .npz file, as numpy.savez writes them")
    with np.load(path, allow_pickle=False) as file:
        keys = {key.lower(): key for key in file.files}
        layout = _layout(keys, as_test)
        arrays = {key: _array(file, keys[key]) for key in layout if key in keys}
        names = _array(file, keys[_CLASS_NAMES]) if _CLASS_NAMES in keys else None
        about = json.loads(_text(_array(file, ABOUT).item())) if ABOUT in keys else {}
        others = [keys[key] for key in keys.keys() - {*layout, _CLASS_NAMES, ABOUT}]
        groups = _groups(file, sorted(others), arrays[layout[0]].shape[:1], len(layout) > 2)
    y_train, x_test, y_test = map(arrays.get, (*layout, "", "")[1:4])
    class_names = None if names is None else [_text(name) for name in names.ravel().tolist()]
    return Source(arrays[layout[0]], y_train, x_test, y_test, class_names, groups, **about)


def _layout(keys: dict[str, str], as_test: bool) -> tuple[str, ...]:
    """Return the keys of samples and labels. A layout with labels goes before one without."""
    layouts = _LAYOUTS + [layout[2:] for layout in _LAYOUTS if as_test and layout[2:]]
    for layout in layouts:
        if tuple(key for key in layout if key in keys) in (layout, layout[:2]):
            return layout
    for layout in layouts:
        if layout[0] in keys and layout[1] not in keys:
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


def find_matlab(folder: Path, depth: int = 2) -> list[Path]:
    """Return a folder's .mat files, or else those in its dayN, train_data and test_data folders."""
    if (found := files(folder, ".mat")) or not depth:
        return found
    inner = [part for part in subfolders(folder) if _RADAR_FOLDER.fullmatch(part.name)]
    return [path for part in inner for path in find_matlab(part, depth - 1)]


@dataclass(frozen=True)
class _Maps:
    """One variable of radar maps, with its labels."""

    name: str
    day: Path
    x: NDArray
    y: NDArray


def read_mmwave(paths: list[Path], as_test: bool = False) -> Source:
    """Read radar maps from MATLAB files, of version 5 or 7.3.

    The variables are `mmwave_data_train` or `Data_train` with `label_train`, and the same with
    `test`. Each may end in a device's number, as `mmwave_data_train_3` with `label_train_3` does.
    With `as_test`, there may be test variables alone.
    """
    found = _radar_maps(paths)
    train, test = ([maps for maps in found if part in maps.name] for part in ("_train", "_test"))
    if as_test and not train:
        train, test = test, []
    if not train:
        hint = "; if another file has them, give the folder that holds both" if test else ""
        raise InputError(f"the variables mmwave_data_train, label_train are missing{hint}")
    groups = {}
    if len(train) > 1:
        numbers = [_RADAR_MAPS.sub(r"\g<number>", maps.name) for maps in train]
        days, sizes = [maps.day for maps in train], [len(maps.x) for maps in train]
        values = {
            "file": list(range(len(train))),
            "device": [int(number[1:] or 0) for number in numbers],
            "day": [days.index(day) for day in days],
        }
        groups = {key: np.repeat(value, sizes) for key, value in values.items()}
    x_test, y_test = _joined(test) if test else (None, None)
    hint = "it has no mmwave_data_test; if another file has, give the folder that holds both"
    return Source(
        *_joined(train),
        x_test,
        y_test,
        groups=groups,
        scaling=Scaling(1 / 1000, rectify=True) if train[0].name.startswith("mmwave") else None,
        notes=[hint] * (not test and not as_test and train[0].name == "mmwave_data_train"),
    )


def _radar_maps(paths: list[Path]) -> list[_Maps]:
    """Return the maps by day, and then by the number of their device."""
    days: dict[Path, dict[str, NDArray]] = {}
    for path in paths:
        in_part = path.parent.name.lower() in ("train_data", "test_data")
        variables = days.setdefault(path.parent.parent if in_part else path.parent, {})
        for name, array in _radar_variables(path).items():
            if name in variables:
                raise InputError(f"{name} is in {path.name} and in another file; keep one")
            variables[name] = array
    found = []
    for day, variables in days.items():
        for name in sorted(filter(_RADAR_MAPS.fullmatch, variables), key=natural_key):
            if (label := _RADAR_MAPS.sub(r"label_\g<part>\g<number>", name)) not in variables:
                raise InputError(f"the variable {label} is missing, which {name} needs")
            labels = np.atleast_1d(variables[label])
            maps = variables[name][None] if labels.size == 1 else variables[name]
            found.append(_Maps(name, day, _samples_first(maps, labels), labels))
    return [maps for maps in found if maps.name.startswith("mmwave")] or found


def _radar_variables(path: Path) -> dict[str, NDArray]:
    from pymatreader import read_mat

    numbers = ["", *(f"_{number}" for number in range(_MOST_DEVICES + 1))]
    stems = [
        f"{kind}_{part}" for kind in ("mmwave_data", "Data", "label") for part in ("train", "test")
    ]
    wanted = {stem + number for stem in stems for number in numbers}
    try:
        variables = read_mat(path, variable_names=sorted(wanted))
    except Exception as error:
        raise InputError(f"{path.name} is no whole MATLAB file: {describe(error)}") from error
    return {name: np.asarray(variables[name]) for name in sorted(variables.keys() & wanted)}


def _joined(parts: list[_Maps]) -> tuple[NDArray, NDArray]:
    if len(parts) == 1:
        return parts[0].x, parts[0].y
    for maps in parts:
        shapes = (len(maps.y), *parts[0].x.shape[1:]), (len(maps.y), *parts[0].y.shape[1:])
        if (maps.x.shape, maps.y.shape) != shapes:
            raise InputError(
                f"{maps.name} in {maps.day.name} has shape {maps.x.shape} and its labels "
                f"{maps.y.shape}, but they need {shapes[0]} and {shapes[1]}"
            )
    return np.concatenate([maps.x for maps in parts]), np.concatenate([maps.y for maps in parts])


def _samples_first(maps: NDArray, labels: NDArray) -> NDArray:
    """MATLAB users often stack maps along the last axis."""
    if maps.shape[:1] != labels.shape[:1] and maps.shape[-1:] == labels.shape[:1]:
        return np.moveaxis(maps, -1, 0)
    return maps
