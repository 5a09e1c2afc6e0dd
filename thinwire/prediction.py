"""From new data to a trained model's answers, in the user's terms."""

import math
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from clients import tasks
from clients.alarms import Alarms
from clients.data import several_inputs, tables
from clients.data.listing import listed
from clients.data.scaling import Scaling
from clients.data.source import WHOLE_LOG, History
from clients.data.windows import Samples
from clients.models import saved
from clients.models.from_python import custom_objects_of
from thinwire_link.common import notation
from thinwire_link.common.errors import InputError, describe, one_line

if TYPE_CHECKING:
    from clients.data.tables.sampling import NewSamples

_BATCH_VALUES = 1 << 20
_STEP_ROWS = 20
"""The usual time between rows is measured on at least so many."""
_USUAL_ROWS = 10_000


@dataclass(frozen=True)
class KerasLoader:
    """Loads `.keras` files in Keras' safe mode, with the arguments of `thinwire.load`."""

    custom_objects: Mapping[str, Any] | None = None
    network: Any = None

    def load(self, path: Path) -> Any:
        """Return the model, with the user's own backend."""
        import keras

        from clients.models import opaque

        objects = custom_objects_of() | {opaque.Opaque.__name__: opaque.Opaque}
        if self.network:
            objects |= opaque.opened_by(lambda *arguments: self._builder()(*arguments))
        try:
            return keras.saving.load_model(path, objects | dict(self.custom_objects or {}))
        except Exception as error:
            raise InputError(
                f"{path} cannot be loaded ({one_line(describe(error), 200)}); for code of your "
                "own, pass thinwire.load the model's function or object as model, "
                "or its layers as custom_objects"
            ) from error

    def _builder(self) -> Any:
        """Return the function that builds the network, given that, its name, or a model to copy."""
        import keras

        from clients.models import opaque

        if isinstance(self.network, str):
            name, options = notation.parse_call(self.network)
            return partial(notation.lookup(name, {}), **options)
        return (
            opaque.copier(self.network) if isinstance(self.network, keras.Model) else self.network
        )


@dataclass(frozen=True)
class Predictor:
    """A function from samples to outputs, with its `task.json` and any `alarms.json`."""

    model: Callable[[NDArray], NDArray]
    sample_shape: tuple[int, ...]
    description: Mapping[str, Any]
    alarms: Alarms | None = None

    @classmethod
    def of_keras(cls, model: Any, description: Mapping[str, Any], alarms: Alarms | None) -> Self:
        """Answer with a Keras model."""
        return cls(saved.as_function(model), tuple(model.inputs[0].shape[1:]), description, alarms)

    @classmethod
    def of_litert(cls, path: Path, description: Mapping[str, Any], alarms: Alarms | None) -> Self:
        """Answer with an exported file, without TensorFlow."""
        from ai_edge_litert.interpreter import Interpreter

        try:
            runner = Interpreter(model_content=path.read_bytes()).get_signature_runner()
        except ValueError as error:
            raise InputError(f"{path} is damaged: {one_line(str(error), 200)}") from None
        shape = tuple(runner.get_input_details()["x"]["shape"][1:].tolist())
        return cls(lambda x: runner(x=np.asarray(x, np.float32))["y"], shape, description, alarms)

    def predict(self, data: Any, node: int | None = None) -> pd.DataFrame:
        """Return a row of answers for each sample, in the order of `data`."""
        if self._is_table(data):
            found = tables.samples(data, self.description["columns"])
            return _indexed(self._of_table(found, node), found.rows, data)
        x = self._array(data)
        rows = np.arange(len(x))
        return _indexed(self._of_samples(x, rows, node), rows, data)

    def newest(self, data: Any, last: int | str | None, node: int | None = None) -> pd.DataFrame:
        """Do as `predict` for the `last` rows of each series of a log, and add their times."""
        if not (last in (None, "all") or (isinstance(last, Integral) and int(last) > 0)):
            raise InputError(f"last: should be all or a whole number from 1, not {last!r}")
        columns = self.description["columns"]
        count = sys.maxsize if last in (None, "all") else int(last or 0)
        if not (self._is_table(data) and columns["ordered"]):
            return self.predict(data, node).tail(count)
        is_path = not isinstance(data, pd.DataFrame)
        count = _USUAL_ROWS if is_path and last is None else count
        history = (
            WHOLE_LOG if columns["series"] else History(rows=min(count + self._context, 10**9))
        )
        found = tables.samples(data, columns, history if is_path else None)
        answers = pd.concat(
            [_with_times(found, columns["horizons"]), self._of_table(found, node)], axis=1
        )
        if "time" in found.labels:
            answers = answers.iloc[np.argsort(found.labels["time"], kind="stable")]
        series = [found.labels[name] for name in found.labels if name != "time"]
        newest = answers.groupby(series).tail(count) if series else answers.tail(count)
        if last is None and len(newest) < len(answers):
            warnings.warn(
                f"only the newest {count:,} rows are answered; last changes that", stacklevel=3
            )
        return (
            newest.reset_index(drop=True)
            if is_path
            else _indexed(newest, found.rows[newest.index], data)
        )

    @property
    def _context(self) -> int:
        """How many rows before a row its answer may depend on, and one more."""
        window: int = self.description["columns"]["window"]
        return window + (self.alarms.longest_run if self.alarms else _STEP_ROWS)

    def _is_table(self, data: Any) -> bool:
        if isinstance(data, str | os.PathLike) and not self.description["columns"]:
            raise InputError(f"predict: the model was trained on arrays, so it cannot read {data}")
        return bool(self.description["columns"]) and isinstance(
            data, pd.DataFrame | str | os.PathLike
        )

    def _of_table(self, found: "NewSamples", node: int | None) -> pd.DataFrame:
        is_ordered = self.description["columns"]["ordered"]
        return self._of_samples(
            found.x, found.series if is_ordered else np.arange(len(found.x)), node
        )

    def _of_samples(self, x: Samples, series: NDArray, node: int | None) -> pd.DataFrame:
        if self.alarms:
            return pd.DataFrame(self.alarms.judged(x, series, self._outputs, node))
        return self._answers(x)

    def _array(self, data: Any) -> NDArray:
        names = self.description["feature_names"]
        if shapes := self.description["input_shapes"]:
            inputs = several_inputs.by_name(data)
            x = several_inputs.joined({k: np.asarray(v) for k, v in inputs.items()}, shapes)
        else:
            by_name = names and isinstance(data, pd.DataFrame)
            x = np.asarray(_in_order(data, names) if by_name else data, np.float32)
            if x.shape[1:] != (shape := self.sample_shape):
                raise InputError(f"predict: each sample needs the shape {shape}, not {x.shape[1:]}")
        if not len(x):
            raise InputError("predict: there is no sample")
        empty = np.isnan(x).reshape(len(x), -1).any(axis=1)
        if empty.any() and not (self.description["columns"] or names):
            raise InputError(f"predict: sample {empty.argmax()} holds NaN")
        return x

    def _outputs(self, x: NDArray) -> NDArray:
        if means := self.description["feature_means"]:
            x = np.where(np.isnan(x), np.float32(means), x)
        return self.model(x)

    def _answers(self, x: Samples) -> pd.DataFrame:
        task = tasks.restored(self.description["task"])
        scaling = Scaling(**self.description.get("scaling", {}))
        parts = []
        wild = np.zeros(x.shape[-1], bool)
        size = max(_BATCH_VALUES // math.prod(x.shape[1:]), 1)
        for first in range(0, len(x), size):
            batch = x[first : first + size]
            parts.append(pd.DataFrame(task.predicted_columns(batch, self._outputs(batch))))
            wild |= task.beyond_limit(batch, scaling).reshape(-1, len(wild)).any(axis=0)
        if wild.any():
            known = (self.description["columns"] or {}).get("features")
            names = [known[n] if known else f"channel {n}" for n in np.flatnonzero(wild)]
            warnings.warn(
                f"{listed(names)}: some values lie far beyond all that the model was trained on, "
                "so it does not take them as they are",
                stacklevel=6,
            )
        return pd.concat(parts, ignore_index=True)


def _indexed(answers: pd.DataFrame, rows: NDArray, data: Any) -> pd.DataFrame:
    """Return answers in the order of their `rows`, and under the index of a DataFrame."""
    answers = answers.set_axis(rows).sort_index()
    return (
        answers.set_axis(data.index[answers.index]) if isinstance(data, pd.DataFrame) else answers
    )


def _with_times(found: "NewSamples", horizons: list[int]) -> pd.DataFrame:
    """Return the samples' labels, with the time of each row and the times that it forecasts."""
    labels = found.labels.copy()
    if "time" in labels:
        ahead = {f"forecast_time+{n}" if horizons[1:] else "forecast_time": n for n in horizons}
        for name, rows in {"time": 0, **ahead}.items():
            seconds = found.labels["time"] + (rows and rows * found.step)
            labels[name] = pd.to_datetime(seconds, unit="s").dt.round("ms")
    return labels


def _in_order(frame: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Return the columns that a model was trained on."""
    frame = frame.rename(columns=str)
    if lacking := [name for name in names if name not in frame]:
        raise InputError(f"predict: the table lacks the columns {listed(lacking)}")
    return frame[names].astype("Float64").astype(float)
