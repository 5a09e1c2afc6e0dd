"""Loads a device's own data, so that it fits the task of its federation."""

from dataclasses import replace

import numpy as np

from clients.data import tables
from clients.data.dataset import Dataset, checked_samples, stratified
from clients.data.private import private_targets
from clients.data.source import TEST_FRACTION, DataOptions, Source
from clients.data.sources import locate
from clients.data.windows import subset
from thinwire_link.common.errors import InputError


def load_like(dataset: str, shared: Dataset, *, is_private: bool = False) -> Dataset:
    """Read a name or a path, with the task, the sample shape and any columns of `shared`.

    Private samples are scored nowhere, so none of them is held out.
    """
    try:
        source = _read(dataset, shared, is_private)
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
            held = stratified(shared.task.strata(y), fraction, np.random.default_rng(0))
            x_train, x_test, targets = x_train[~held], x_train[held], [y[~held], y[held]]
            notes.append(f"the data has no test part, so {held.sum()} samples are held out as one")
    except (InputError, OSError) as error:
        raise InputError(f"data: {dataset}: {error}") from error
    if shape != wanted:
        x_train, x_test = (x[:].reshape(len(x), *wanted) for x in (x_train, x_test))
    y_train, y_test = targets
    return replace(
        shared, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test, notes=notes
    )


def _read(dataset: str, shared: Dataset, is_private: bool) -> Source:
    if shared.columns is not None:
        return tables.read_like(dataset, shared.columns, is_private=is_private)
    return locate(dataset, DataOptions(task=shared.task.name), like=shared.sample_shape)[0]()
