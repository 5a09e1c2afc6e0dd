"""Turns the arguments of the Python API into settings, which are plain numbers and text."""

import json
import numbers
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from clients.data import cache, several_inputs
from clients.data.array_files import ABOUT
from clients.data.tables import files
from clients.models.choice import OBJECT_PREFIX, PYTHON_PREFIX
from clients.models.from_python import PythonModel
from fl_app.checkpoints import resumption
from fl_app.checkpoints.checkpoint import FIRST_MODEL, Checkpoint
from fl_app.run_folder import RunFolder
from simulations.sweep_file import Sweep
from thinwire import batches
from thinwire_link.common.errors import InputError, describe, one_line

_ARRAYS = "(x, y), (x_train, y_train, x_test, y_test) or ((x_train, y_train), (x_test, y_test))"


class Inputs:
    """The arguments of one call. Arrays go into the data cache, and model objects into `models`."""

    def __init__(self) -> None:
        self.models: dict[str, PythonModel] = {}

    def settings(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Return keywords under the settings' own keys. One that is None is left out."""
        if "rounds" in keywords:
            raise InputError("rounds: unknown key; did you mean 'num-server-rounds'?")
        keyed = {key.replace("_", "-"): v for key, v in keywords.items() if v is not None}
        return {key: self._value(key, value) for key, value in keyed.items()}

    def settings_to_resume(self, folder: Path, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Do as `settings`. A model that is passed again takes the place of the run's own."""
        values, start = self.settings(keywords), resumption.started_with(RunFolder(folder))
        if values.pop("nodes", start.get("nodes")) != start.get("nodes"):
            raise InputError(f"nodes: the run has {start.get('nodes')}, and keeps them")
        own, first = str(start["config"].get("model")), Checkpoint(RunFolder(folder)).path
        if (model := self.models.get(values.get("model", ""))) and own.startswith(PYTHON_PREFIX):
            if model.function and not own.startswith(OBJECT_PREFIX):
                model = replace(model, name=own)
            elif model.saved:  # Built anew, it has other weights than the run started from.
                model = model.with_weights_of(first / FIRST_MODEL)
            values["model"], self.models[model.name] = model.name, model
        return values

    def sweep(self, file: Any, extends: Any, keywords: Mapping[str, Any]) -> Sweep:
        """Return the sweep of a file or a dict, with the parts that `keywords` replace."""
        values = dict(file) if isinstance(file, Mapping) else {}
        if not (file is None or isinstance(file, Mapping)):
            values = dict(Sweep.read(Path(file).expanduser(), extends and Path(extends)))
        elif extends:
            raise InputError("extends: it goes with a sweep file")
        values |= {key: value for key, value in keywords.items() if value is not None}
        if isinstance(base := values.get("base"), Mapping):
            values["base"] = self.settings(base)
        if isinstance(grid := values.get("grid"), Mapping):
            values["grid"] = {k.replace("_", "-"): self._listed(k, v) for k, v in grid.items()}
        if isinstance(variants := values.get("variants"), list | tuple):
            values["variants"] = [
                self.settings(v) if isinstance(v, Mapping) else v for v in variants
            ]
        if "seeds" in values:
            values["seeds"] = self._listed("seeds", values["seeds"])
        return Sweep.of(values)

    @staticmethod
    def count(key: str, value: Any) -> int | None:
        """Return an argument that is None or a whole number from 1."""
        if value is None:
            return None
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
            raise InputError(f"{key}: should be a whole number from 1, not {value!r}")
        return int(value)

    def _listed(self, key: str, values: Any) -> Any:
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            return values
        return [self._value(key, value) for value in values]

    def _value(self, key: str, value: Any) -> Any:
        if isinstance(value, str | os.PathLike):
            path = value if isinstance(value, str) else os.fspath(value)
            # A path object is never a built-in name, even if it is spelt like one.
            bare = (
                key in ("model", "dataset", "test-dataset")
                and path is not value
                and os.sep not in path
            )
            return os.path.join(os.curdir, path) if bare else path
        if key in ("dataset", "test-dataset"):
            return _stored(key, value)
        if key == "model":
            model = PythonModel.of(value)
            while self.models.get(model.name, model).function is not model.function:
                model = replace(model, name=model.name + "_")  # Another function of the same name.
            self.models[model.name] = model
            return model.name
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        return list(value) if isinstance(value, tuple | range | pd.Index) else value


def _stored(key: str, given: Any) -> str:
    """Put a DataFrame or arrays into the data cache, and return their name."""
    try:
        if isinstance(given, pd.DataFrame):
            frame = files.storable_frame(given)
            content = [
                repr(frame.dtypes.to_dict()).encode(),
                pd.util.hash_pandas_object(frame).to_numpy(),
            ]
            return cache.store(partial(frame.to_parquet, index=False), ".parquet", content)
        arrays, about = _arrays(_unbatched(given))
        if about:
            arrays[ABOUT] = np.array([json.dumps(about)])
        content = [repr([(a.shape, a.dtype) for a in arrays.values()]).encode()]
        content += [array.view(np.uint8).ravel() for array in arrays.values()]
        return cache.store(partial(np.savez, **arrays), ".npz", content)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise InputError(f"{key}: {one_line(describe(error), 300)}") from error


def _unbatched(given: Any) -> Any:
    """Return a data set of Keras' batches, or one for training and one for testing, as arrays."""
    if batches.is_dataset(given):
        return batches.as_arrays(given)
    if isinstance(given, tuple | list) and len(given) == 2 and all(map(batches.is_dataset, given)):
        return tuple(map(batches.as_arrays, given))
    return given


def _arrays(given: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the arrays of an .npz file, and what it says about them."""
    if isinstance(given, np.ndarray):
        return {"x": _array("x", given)}, {}
    if not isinstance(given, tuple | list) or len(given) not in (2, 4):
        kind = type(given).__name__
        raise InputError(f"should be a name, a path, a DataFrame, {_ARRAYS}, not a {kind}")
    if len(given) == 2 and all(isinstance(part, tuple) and len(part) == 2 for part in given):
        given = (*given[0], *given[1])
    names = ("x", "y") if len(given) == 2 else ("x_train", "y_train", "x_test", "y_test")
    parts = list(given)
    parts[::2], about = _samples(parts[::2], len(parts[1]))
    x, y, *test = arrays = list(map(_array, names, parts))
    swapped = test and x.shape[1:] == y.shape[1:] and len(x) == len(test[0])
    if swapped and (len(x) != len(y) or test[0].shape[1:] != x.shape[1:]):
        raise InputError(
            "the arrays seem to be (x_train, x_test, y_train, y_test), "
            "as train_test_split returns them; pass (x_train, y_train, x_test, y_test)"
        )
    return dict(zip(names, arrays, strict=True)), about


def _samples(parts: list[Any], count: int) -> tuple[list[Any], dict[str, Any]]:
    """Match the columns of frames by name, and join the several inputs of `count` samples."""
    first = parts[0]
    if isinstance(first, pd.DataFrame) and first.columns.is_unique:
        columns = list(first.columns)
        alike = [isinstance(x, pd.DataFrame) and set(x.columns) == set(columns) for x in parts]
        ordered = [x[columns] if same else x for x, same in zip(parts, alike, strict=True)]
        return ordered, {"feature_names": list(map(str, columns))}
    if isinstance(first, Mapping) or (isinstance(first, tuple | list) and len(first) != count):
        named = [several_inputs.by_name(x) for x in parts]
        inputs = [{name: _array(name, value) for name, value in x.items()} for x in named]
        if len(inputs[0]) == 1:
            return [next(iter(x.values())) for x in inputs], {}
        shapes = {name: array.shape[1:] for name, array in inputs[0].items()}
        if any(array.shape[:1] != (count,) for array in inputs[0].values()):
            raise InputError(f"x should be {count} samples, or several inputs with {count} each")
        return [several_inputs.joined(x, shapes) for x in inputs], {"input_shapes": shapes}
    return parts, {}


def _array(name: str, value: Any) -> NDArray:
    try:
        array = np.asarray(value)
        if array.dtype != object:
            return np.ascontiguousarray(array)
        if (empty := np.argwhere(pd.isna(array))).size:
            raise ValueError(f"row {empty[0][0]} has no value")
        return np.array(array.tolist())
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} cannot be used as an array: {describe(error)}") from None
