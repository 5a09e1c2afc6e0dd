"""A data set with its task, and the checks that any source goes through."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clients import tasks
from clients.data import windows
from clients.data.scaling import Scaling, by_column, default_scaling, full_scale
from clients.data.source import DataOptions
from clients.data.source import Source as Source
from clients.data.windows import Samples, Windows, values_of
from thinwire_link.common.errors import InputError

DETECTED = ("channels", "scaling", "masking", "activation", "axes", "loss", "alarms")
"""What a run looks for in its samples and in a user's model."""
_AGREED = (
    *("digest", "full_scale", "columns", "feature_names", "feature_means", "input_shapes"),
    *("detected", "validated", "is_private"),
)


@dataclass(frozen=True)
class Dataset:
    """Samples with their raw values, and targets in the form of their `task`.

    Class labels count from 0 into `class_names`. Other tasks sort their samples into strata, such
    as ranges of a target, which stand in for classes wherever data is partitioned or counted.
    """

    x_train: Samples
    y_train: NDArray
    x_test: Samples
    y_test: NDArray
    task: tasks.Task
    groups: Mapping[str, NDArray]
    """For keys such as `recording`, a number for each training sample."""
    scaling: Scaling
    digest: str
    """The SHA-256 of the samples and targets, of which private ones give only their number."""
    notes: list[str]
    """What the user should know of how the data was read."""
    full_scale: Sequence[float] | None = None
    """The range of values for augmentation, if the samples are a part of a larger set."""
    test_files: NDArray | None = None
    columns: Mapping[str, Any] | None = None
    feature_names: Sequence[str] = ()
    input_shapes: Mapping[str, Sequence[int]] | None = None
    """These four are as in `Source`."""
    feature_means: Sequence[float] = ()
    """With `feature_names`: what `predict` puts in the place of an empty cell."""
    detected: Sequence[str] = DETECTED
    """A stored run keeps to those of `DETECTED` that it was begun with."""
    validated: bool = False
    """Whether validation samples may be held out even without a stopping rule."""
    is_private: bool = False
    """Whether nothing may be measured of the training samples; see `clients.data.private`."""
    trained_until: float | None = None
    """Of a device's own log, as in `Source`."""

    @property
    def class_names(self) -> list[str]:
        """The names of the classes, or of the strata."""
        return self.task.strata_names

    @property
    def num_classes(self) -> int:
        """The number of classes, or of strata."""
        return len(self.class_names)

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The shape of one raw sample."""
        return tuple(self.x_train.shape[1:])

    @property
    def measurable(self) -> tuple[Samples, NDArray]:
        """The samples and targets from which a model's scale may come."""
        return (self.x_test, self.y_test) if self.is_private else (self.x_train, self.y_train)

    @property
    def spacing(self) -> int:
        """Training samples that lie at least so many places apart share no row of a table."""
        if self.columns is None:
            return 1
        rows: int = self.columns["window"] + max(self.columns["horizons"], default=0)
        return math.ceil(rows / int(self.columns["stride"]))

    @cached_property
    def value_range(self) -> Sequence[float]:
        """The values of black and white, within which augmentation stays."""
        return self.full_scale or full_scale(values_of(self.x_train))

    def by_strata(self) -> "Dataset":
        """Return the data set with each sample's stratum as its label."""
        strata = self.task.strata
        return replace(self, y_train=strata(self.y_train), y_test=strata(self.y_test))

    def arrays(self) -> dict[str, NDArray]:
        """Return the samples and targets as named arrays, for a file."""
        samples = windows.as_arrays("x_train", self.x_train) | windows.as_arrays(
            "x_test", self.x_test
        )
        return samples | {"y_train": self.y_train, "y_test": self.y_test}

    def description(self) -> dict[str, Any]:
        """Return what all machines must agree on, as JSON values."""
        same = {key: getattr(self, key) for key in _AGREED}
        return {"task": self.task.description(), "scaling": asdict(self.scaling), **same}

    @classmethod
    def restored(cls, arrays: Mapping[str, NDArray], description: Mapping[str, Any]) -> "Dataset":
        """Return the data set with these `arrays` and this `description`, without its groups."""
        return cls(
            windows.from_arrays("x_train", arrays),
            arrays["y_train"],
            windows.from_arrays("x_test", arrays),
            arrays["y_test"],
            tasks.restored(description["task"]),
            groups={},
            scaling=Scaling(**description["scaling"]),
            notes=[],
            **{key: description[key] for key in _AGREED},
        )

    @classmethod
    def without_samples(cls, description: Mapping[str, Any]) -> "Dataset":
        """Return the data set of a `description`. That of arrays must have their `sample_shape`."""
        columns = description["columns"]
        shape = (
            (columns["window"], len(columns["features"]))
            if columns
            else description["sample_shape"]
        )
        x = np.zeros((0, *shape), np.float32)
        arrays = {"x_train": x, "x_test": x, "y_train": np.zeros(0), "y_test": np.zeros(0)}
        return cls.restored(arrays, description)


def prepare(source: Source, options: DataOptions | None = None) -> Dataset:
    """Validate a source, find its task, and hold out a test set if it has none.

    >>> data = prepare(Source(np.eye(10), np.array(["cat", "dog"] * 5)))
    >>> data.task.name, data.class_names, data.x_train.shape, data.y_test.tolist().count(1)
    ('classification', ['cat', 'dog'], (8, 10), 1)
    """
    options = options or DataOptions()
    stored = json.loads(options.description or "{}")
    groups = dict(source.groups)
    test_files = source.test_files
    kind, said = tasks.choose(stored["task"]["name"] if stored else options.task, source)
    notes = [*source.notes, *said]
    x_train, x_test = checked_samples(source)
    targets, outputs = kind.encoded(source)
    if x_test is None:
        [y] = targets
        strata = kind.fitted(outputs, x_train, y).strata(y)
        held = stratified(strata, options.test_fraction, np.random.default_rng(0))
        if not held.any():
            raise InputError("there are too few samples of each class to hold out a test set")
        x_train, x_test, targets = x_train[~held], x_train[held], [y[~held], y[held]]
        test_files = groups["file"][held] if "file" in groups else None
        groups = {key: values[~held] for key, values in groups.items()}
        notes.append(f"the data has no test part, so {held.sum()} samples are held out as one")
    y_train, y_test = targets
    task = kind.fitted(outputs, x_train, y_train)
    if source.forecast:
        task = task.looking_ahead(source, x_train, y_train)
    notes += task.data_notes(y_train, y_test)
    if test_files is not None:
        known = np.unique(groups["file"])
        test_files = np.where(np.isin(test_files, known), np.searchsorted(known, test_files), -1)
    detected = stored.get("detected", DETECTED)
    if source.columns is not None:
        scaling = by_column(values_of(x_train))
    else:
        scaling = source.scaling or default_scaling(
            values_of(x_train), channels="channels" in detected
        )
    if "scaling" in stored:
        task = tasks.restored(stored["task"])
        scaling = Scaling(**stored["scaling"])
    means = values_of(x_train).mean(axis=0, dtype=float).tolist() if source.feature_names else ()
    data = Dataset(
        *(x_train, y_train, x_test, y_test, task, numbered_groups(groups), scaling, "", notes),
        test_files=test_files,
        columns=source.columns,
        feature_names=source.feature_names,
        feature_means=means,
        input_shapes=source.input_shapes,
        detected=detected,
        validated=stored.get("validated", bool(source.columns and source.y_train is not None)),
    )
    return replace(data, digest=digest_of(data))


def numbered_groups(groups: Mapping[str, NDArray]) -> dict[str, NDArray]:
    """Return each sample's groups as numbers from 0."""
    return {key: np.unique(values, return_inverse=True)[1] for key, values in groups.items()}


def digest_of(data: Dataset) -> str:
    """Return the SHA-256 of all samples and targets."""
    digest = hashlib.sha256(repr((data.x_train.shape, data.x_test.shape)).encode())
    for _, array in sorted(data.arrays().items(), key=lambda item: ("test" in item[0], item[0])):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def has_targets(y: NDArray) -> NDArray[np.bool_]:
    """Mark the samples that have a target. Only private ones may lack it, as −1 or NaN."""
    return np.asarray(y >= 0 if y.ndim == 1 else ~np.isnan(y).any(axis=1))


def stratified(labels: NDArray, fraction: float, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Mark a random `fraction` of each class, always leaving one of its samples unmarked."""
    marked = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        members = rng.permutation(np.flatnonzero(labels == label))
        marked[members[: min(round(fraction * len(members)), len(members) - 1)]] = True
    return marked


def checked_samples(source: Source) -> tuple[Samples, Samples | None]:
    """Return a source's training and test samples in the form that models take."""
    if source.columns is not None:  # The reader of tables has checked each cell.
        return source.x_train, source.x_test
    assert not isinstance(source.x_train, Windows)
    x_train = _samples(source.x_train, "training")
    if source.x_test is None:
        return x_train, None
    return x_train, _with_shape_of(_samples(values_of(source.x_test), "test"), x_train)


def _samples(x: NDArray, part: str) -> NDArray:
    """Return bytes as they are and all else as float32, in row-major order."""
    if x.dtype.kind not in "biuf":
        raise InputError(f"the {part} samples are {x.dtype}, not real numbers")
    if x.ndim == 0 or x.size == 0:
        raise InputError(f"there are no {part} samples")
    with np.errstate(over="ignore"):
        x = np.ascontiguousarray(x, np.uint8 if x.dtype == np.uint8 else np.float32)
    finite = np.isfinite(x).reshape(len(x), -1).all(axis=1)
    if not finite.all():
        raise InputError(f"{part} sample {np.argmin(finite)} holds NaN or infinity")
    return x[:, None] if x.ndim == 1 else x


def _with_shape_of(x_test: NDArray, x_train: NDArray) -> NDArray:
    if x_test[0].squeeze().shape != x_train[0].squeeze().shape:
        raise InputError(
            f"training samples have shape {x_train.shape[1:]}, test samples {x_test.shape[1:]}"
        )
    return x_test.reshape(len(x_test), *x_train.shape[1:])
