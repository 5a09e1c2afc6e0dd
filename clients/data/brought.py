"""Loads a device's own data, so that it fits the task of its federation."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clients.data import tables
from clients.data.dataset import Dataset, checked_samples
from clients.data.private import private_targets
from clients.data.source import TEST_FRACTION, WHOLE_LOG, DataOptions, History
from clients.data.sources import locate
from clients.data.windows import subset
from thinwire_link.common.errors import InputError


def load_like(
    dataset: str,
    shared: Dataset,
    *,
    is_private: bool = False,
    history: History = WHOLE_LOG,
    trained_until: float | None = None,
) -> Dataset:
    """Read a name or a path, with the task, the sample shape and any columns of `shared`.

    Private samples are scored nowhere, so none of them is held out. Nor is a row of a log up to
    the time `trained_until`.
    """
    try:
        if shared.columns is None:
            source = locate(dataset, DataOptions(task=shared.task.name), shared.sample_shape)[0]()
        else:
            part: dict[str, Any] = {"history": history, "trained_until": trained_until}
            source = tables.read_like(dataset, shared.columns, is_private=is_private, **part)
        x_train, x_test = checked_samples(source)
        shape, wanted, notes = x_train.shape[1:], shared.sample_shape, list(source.notes)
        if [n for n in shape if n != 1] != [n for n in wanted if n != 1]:
            raise InputError(f"its samples have shape {shape}, but the federation's {wanted}")
        if is_private:
            y = private_targets(shared.task, source)
            x_test = subset(x_train, np.arange(0))
            targets = [y, y[:0]]
        else:
            targets = shared.task.encoded_alike(source)
        if x_test is None:
            [y] = targets
            fraction = (shared.columns or {}).get("test_fraction", TEST_FRACTION)
            held = _held_out(shared.task.strata(y), fraction)
            x_train, x_test, targets = x_train[~held], x_train[held], [y[~held], y[held]]
            notes.append(f"the data has no test part, so {held.sum()} samples are held out as one")
    except (InputError, OSError) as error:
        raise InputError(f"data: {dataset}: {error}") from error
    if shape != wanted and shared.columns is None:
        x_train, x_test = (x[:].reshape(len(x), *wanted) for x in (x_train, x_test))
    y_train, y_test = targets
    own = replace(shared, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    return replace(own, notes=notes, trained_until=source.trained_until)


def _held_out(labels: NDArray, fraction: float) -> NDArray[np.bool_]:
    """Mark a `fraction` of each class, but not its first sample. Later samples change no mark.

    >>> _held_out(np.array([0, 0, 1, 0, 0, 0, 1]), 0.4).nonzero()[0].tolist()
    [1, 4, 6]
    """
    held = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        counts = np.floor(fraction * np.arange(1, len(members) + 1) + 0.5)
        held[members[1:]] = np.diff(counts) > 0
    return held
