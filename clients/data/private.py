"""Data sets whose training samples are private.

Nothing is measured of those samples, and none of them changes how another is read: the task, the
classes and the scale come from the test samples, which are public. A sample without a usable
target keeps its place, so that the number of samples tells nothing of it.
"""

import hashlib
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from clients.data.dataset import Dataset, checked_samples, numbered_groups, prepare
from clients.data.scaling import full_scale
from clients.data.source import DataOptions, Source, held_out_by_place
from clients.data.windows import values_of
from clients.tasks import Task
from clients.tasks.labels import as_text
from thinwire_link.common.errors import InputError


def prepare_privately(source: Source, options: DataOptions) -> Dataset:
    """Do as `prepare`, but describe the data by its test samples alone."""
    x_train, x_test = checked_samples(source)
    notes = source.notes if source.columns else []  # Those on a table are of its test rows.
    source = replace(source, x_train=x_train, x_test=x_test, notes=notes)
    if x_test is None:
        source = _with_test_part(source, options.test_fraction)
    assert source.x_test is not None
    public = replace(source, x_train=source.x_test, y_train=source.y_test, groups={})
    try:
        described = prepare(public, options)
    except InputError as error:
        raise InputError(f"a private run is described by its test samples, and {error}") from None
    return replace(
        described,
        x_train=source.x_train,
        y_train=private_targets(described.task, source),
        groups=numbered_groups(source.groups),
        digest=hashlib.sha256(f"{described.digest} {len(source.x_train)}".encode()).hexdigest(),
        full_scale=full_scale(values_of(described.x_test)),
        is_private=True,
    )


def _with_test_part(source: Source, fraction: float) -> Source:
    x = values_of(source.x_train)
    held = held_out_by_place(len(x), fraction)
    if (y := source.y_train) is not None:
        y = y.reshape(len(x)) if y.size == len(x) else y
        if len(y) != len(x):
            raise InputError(f"there are {len(x)} samples, but their targets have shape {y.shape}")
        source = replace(source, y_train=y[~held], y_test=y[held])
    groups = {key: values[~held] for key, values in source.groups.items()}
    note = f"the data has no test part, so {held.sum()} samples are held out as one"
    return replace(source, x_train=x[~held], x_test=x[held], groups=groups, notes=[note])


def private_targets(task: Task, source: Source) -> NDArray:
    """Return a source's training targets, with −1 or NaN for those that the task cannot learn."""
    count = len(source.x_train)
    y = source.y_train
    usable = np.ones(count, bool)
    if y is not None and task.has_classes and y.size == count and not source.class_names:
        y = y.reshape(count)
        usable = np.isin(as_text(y), task.outputs)
    elif y is not None and source.columns and y.dtype.kind == "f":
        usable = ~np.isnan(y.reshape(count, -1)).any(axis=1)
    if usable.all() or not usable.any():  # Labels may be the numbers of classes that have names.
        return task.encoded_alike(replace(source, x_test=None))[0]
    assert y is not None
    rest = replace(source, x_train=np.flatnonzero(usable), y_train=y[usable], x_test=None)
    [encoded] = task.encoded_alike(rest)
    targets = np.full((count, *encoded.shape[1:]), -1 if task.has_classes else np.nan)
    targets[usable] = encoded
    return targets.astype(encoded.dtype)


def described_by_test_set(data: Dataset) -> Dataset:
    """Return arrays that were prepared without privacy as `prepare_privately` describes them."""
    task = data.task
    fixed = data.scaling if data.scaling.rectify else None
    source = Source(data.x_test, data.y_test, data.x_test, data.y_test, task.outputs, scaling=fixed)
    source = replace(source, feature_names=data.feature_names)
    public = prepare_privately(source, DataOptions(task=task.name))
    measured = ("task", "scaling", "full_scale", "feature_means", "digest", "is_private")
    return replace(data, **{key: getattr(public, key) for key in measured})
