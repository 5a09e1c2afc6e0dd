"""From a trained reconstruction and its nodes' normal samples to the file `alarms.json`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clients.alarms import Alarms, Model, Normal, Sensors
from clients.data import Dataset
from clients.data.windows import Samples, subset
from clients.shards import Plan
from clients.tasks.regression import Reconstruction


def are_raised(data: Dataset) -> bool:
    """Whether a run on this data set measures what is normal."""
    return isinstance(data.task, Reconstruction) and "alarms" in data.detected


def series_of(data: Dataset, owners: NDArray) -> NDArray:
    """Return each sample's series, given its `owners`. Samples in no order are each their own."""
    return owners if data.columns and data.columns["ordered"] else np.arange(len(owners))


def normal_of(data: Dataset, indices: NDArray, model: Model) -> Normal:
    """Return what is normal by some training samples."""
    indices = np.unique(indices)
    owners = data.groups["sequence"][indices] if "sequence" in data.groups else 0 * indices
    return _normal(data, subset(data.x_train, indices), owners, model)


def normal_of_test_set(data: Dataset, model: Model) -> Normal:
    """Return what is normal by the test samples, for a server that may not see any others."""
    return _normal(data, data.x_test, _test_owners(data), model)


def alarms_of(data: Dataset, normals: list[Normal], places: Sequence[int | None]) -> Alarms:
    """Return the content of the file."""
    return Alarms(Sensors.of(data.description(), data.sample_shape), normals, list(places))


def error_rows(data: Dataset, plan: Plan, alarms: Alarms, model: Model) -> list[dict[str, Any]]:
    """Return the rows of `errors.csv`. A test sample is judged as one of the node that has it."""
    everything = np.arange(len(data.x_test))
    parts: dict[int | None, NDArray] = {None: everything}
    if len(alarms.normals) > 1:
        parts = {n: shard.evaluation for n, shard in enumerate(plan.shards) if len(shard.train)}
        parts[None] = np.setdiff1d(everything, np.concatenate(list(parts.values())))
    errors = np.zeros(len(everything))
    for node, indices in parts.items():
        if len(indices):
            series = series_of(data, _test_owners(data)[indices])
            x = subset(data.x_test, indices)
            errors[indices] = alarms.judged(x, series, model, node)["error"]
    return [{"sample": n, "error": error} for n, error in enumerate(errors)]


def _normal(data: Dataset, x: Samples, owners: NDArray, model: Model) -> Normal:
    sensors = Sensors.of(data.description(), data.sample_shape)
    return Normal.of(sensors, x, series_of(data, owners), model)


def _test_owners(data: Dataset) -> NDArray:
    return np.zeros(len(data.x_test), int) if data.test_files is None else data.test_files
