"""What a model is trained to do. Only a task knows its loss, its metrics and its output layer.

A new task is a subclass of `Task`, and a row in `TASKS`. Importing this needs no TensorFlow.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from clients.tasks.classification import Classification, Multilabel
from clients.tasks.forecast import Forecast
from clients.tasks.regression import Reconstruction, Regression
from clients.tasks.task import Task
from thinwire_link.common.errors import InputError

if TYPE_CHECKING:
    from clients.data.source import Source

__all__ = ["TASKS", "Task", "choose", "restored"]

TASKS: dict[str, type[Task]] = {
    kind.name: kind for kind in (Classification, Multilabel, Regression, Reconstruction)
}
"""The values of the setting `task`, besides `auto`."""
_FEW_CLASSES = 20
_MOST_IMBALANCE = 10


def restored(description: Mapping[str, Any]) -> Task:
    """Return the task that gave this `description`."""
    fields = {key: value for key, value in description.items() if key != "name"}
    kind = Forecast if "pasts" in fields else TASKS[description["name"]]
    return kind(**fields)


def choose(name: str, source: "Source") -> tuple[type[Task], list[str]]:
    """Return the task that the setting names, or for `auto` the evident one, with a note."""
    if name != "auto":
        return TASKS[name], []
    kind, reason = _evident(source)
    # Arrays of class labels are the usual case, and need no word.
    usual = kind is Classification and source.columns is None
    return kind, [] if usual else [f"task={kind.name}, since {reason}"]


def _evident(source: "Source") -> tuple[type[Task], str]:
    y, x = source.y_train, source.x_train
    if y is None:
        raise InputError("it has no targets; for an autoencoder, set task=reconstruction")
    if source.class_names and not _is_multi_hot(y):
        return Classification, "the classes have names"
    if y.dtype.kind not in "iuf" and not _is_multi_hot(y):
        return Classification, "the target is text, or true and false"
    if (
        y.size > len(y)
        and y.shape == x.shape
        and isinstance(x, np.ndarray)
        and np.array_equal(x, y)
    ):
        return Reconstruction, "the targets are the samples"
    if y.ndim < 2 or y.size == len(y):
        if source.forecast and len(np.unique(y)) > _FEW_CLASSES:
            return Regression, "the target lies ahead, and has many values"
        return _of_one_target(y.ravel())
    if source.forecast and len(source.forecast) > 1 and not np.isin(y, (0, 1)).all():
        return Regression, "the targets are several numbers"
    if np.isin(y, (0, 1)).all():
        if _is_multi_hot(y):
            return Multilabel, "each target is 0 or 1, and a sample may have any number of ones"
        return Classification, "each sample has a 1 in exactly one target"
    if y.ndim == 2 and (y >= 0).all() and np.allclose(y.sum(axis=1), 1):
        raise InputError(
            "task: each sample's targets sum to 1, as probabilities of classes would; "
            "give each sample one class, or set task=regression"
        )
    return Regression, "the targets are several numbers"


def _is_multi_hot(y: NDArray) -> bool:
    binary = y.ndim == 2 and y.shape[1] > 1 and y.dtype.kind in "biuf" and np.isin(y, (0, 1)).all()
    return bool(binary and (y.sum(axis=1) != 1).any())


def _of_one_target(y: NDArray) -> tuple[type[Task], str]:
    values, counts = np.unique(y[np.isfinite(y)], return_counts=True)
    if (values != np.rint(values)).any():
        if len(values) > _FEW_CLASSES or 2 * len(values) > len(y):
            return Regression, "the target has fractions"
    elif len(values) <= _FEW_CLASSES:
        return Classification, f"the target is one of {len(values)} whole numbers"
    # Many classes are numbered in a row and are about equally large. Measurements thin out.
    elif np.array_equal(values, np.arange(len(values)) + (values[0] == 1)) and (
        counts.max() <= _MOST_IMBALANCE * counts.min() > _MOST_IMBALANCE
    ):
        return Classification, f"the target numbers {len(values)} groups of like size"
    raise InputError(
        f"task: the target has {len(values)} values from {values[0]:g} to {values[-1]:g}, "
        "which may be measurements or classes; set task=regression or task=classification"
    )
