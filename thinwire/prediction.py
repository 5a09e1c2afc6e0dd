"""From new data to a trained model's answers, in the user's terms."""

import math
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from clients import tasks
from clients.alarms import Alarms
from clients.data import several_inputs, tables
from clients.data.listing import listed
from clients.data.scaling import Scaling
from clients.data.windows import Samples
from thinwire_link.common.errors import InputError

_BATCH_VALUES = 1 << 20


@dataclass(frozen=True)
class Predictor:
    """A Keras model with its `task.json`, and for a reconstruction its `alarms.json`."""

    model: Any
    description: Mapping[str, Any]
    alarms: Alarms | None = None

    def predict(self, data: Any, node: int | None = None) -> pd.DataFrame:
        """Return a row of answers for each sample, in the order of `data`."""
        columns = self.description["columns"]
        if columns and isinstance(data, pd.DataFrame | str | os.PathLike):
            x, rows, series = tables.samples(data, columns)
            series = series if columns["ordered"] else np.arange(len(x))
        else:
            x = self._array(data)
            rows = series = np.arange(len(x))
        if self.alarms:
            answers = pd.DataFrame(self.alarms.judged(x, series, self._outputs, node))
        else:
            answers = self._answers(x)
        answers = answers.set_axis(rows).sort_index()
        if isinstance(data, pd.DataFrame):
            return answers.set_axis(data.index[answers.index])
        return answers

    def _array(self, data: Any) -> NDArray:
        names = self.description["feature_names"]
        if shapes := self.description["input_shapes"]:
            inputs = several_inputs.by_name(data)
            x = several_inputs.joined({k: np.asarray(v) for k, v in inputs.items()}, shapes)
        else:
            by_name = names and isinstance(data, pd.DataFrame)
            x = np.asarray(_in_order(data, names) if by_name else data, np.float32)
            if x.shape[1:] != (shape := self.model.input_shape[1:]):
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
        # The last layer of a model with several inputs takes them joined.
        model = self.model.layers[-1] if self.description["input_shapes"] else self.model
        return np.asarray(model.predict_on_batch(x))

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
                stacklevel=4,
            )
        return pd.concat(parts, ignore_index=True)


def _in_order(frame: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Return the columns that a model was trained on."""
    frame = frame.rename(columns=str)
    if lacking := [name for name in names if name not in frame]:
        raise InputError(f"predict: the table lacks the columns {listed(lacking)}")
    return frame[names].astype("Float64").astype(float)
