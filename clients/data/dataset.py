"""A classification data set, and the checks that any source goes through."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from clients.data.labels import number_labels
from clients.data.scaling import Scaling, default_scaling
from thinwire_link.common.errors import InputError

TEST_FRACTION = 0.2


@dataclass(frozen=True)
class Source:
    """Samples and labels as a file has them. Without a test part, `prepare` holds one out."""

    x_train: NDArray
    y_train: NDArray
    x_test: NDArray | None = None
    y_test: NDArray | None = None
    class_names: Sequence[str] | None = None
    groups: Mapping[str, NDArray] = field(default_factory=dict)
    scaling: Scaling | None = None
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Dataset:
    """Samples with their raw values, and labels that count from 0 into `class_names`."""

    x_train: NDArray
    y_train: NDArray
    x_test: NDArray
    y_test: NDArray
    class_names: list[str]
    groups: Mapping[str, NDArray]
    """For keys such as `recording`, a number for each training sample."""
    scaling: Scaling
    digest: str
    """The SHA-256 of the samples and labels."""
    notes: list[str]
    """Warnings for the user about how the data was read."""
    full_scale: tuple[float, float] | None = None
    """The range of values for augmentation, if the samples are a part of a larger set."""

    @property
    def num_classes(self) -> int:
        """The number of classes."""
        return len(self.class_names)

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The shape of one raw sample."""
        return tuple(self.x_train.shape[1:])


def prepare(source: Source) -> Dataset:
    """Validate a source, number its classes, and hold out a test set if it has none.

    >>> data = prepare(Source(np.eye(10), np.array(["cat", "dog"] * 5)))
    >>> data.class_names, data.x_train.shape, data.y_test.tolist().count(1)
    (['cat', 'dog'], (8, 10), 1)
    """
    x_train, notes, groups = _samples(source.x_train, "training"), [*source.notes], source.groups
    given = {"training": (source.y_train, len(x_train))}
    if source.x_test is None or source.y_test is None:
        [labels], names = number_labels(given, source.class_names)
        held = stratified(labels, TEST_FRACTION, np.random.default_rng(0))
        if not held.any():
            raise InputError("there are too few samples of each class to hold out a test set")
        x_train, x_test = x_train[~held], x_train[held]
        y_train, y_test = labels[~held], labels[held]
        groups = {key: values[~held] for key, values in groups.items()}
        notes.append(f"the data has no test part, so {len(y_test)} samples are held out as one")
    else:
        x_test = _with_shape_of(_samples(source.x_test, "test"), x_train)
        given["test"] = (source.y_test, len(x_test))
        [y_train, y_test], names = number_labels(given, source.class_names)
    if unseen := [names[label] for label in np.setdiff1d(y_test, y_train)]:
        notes.append(f"test classes without training samples: {', '.join(unseen[:10])}")
    digest = hashlib.sha256(repr((x_train.shape, x_test.shape)).encode())
    for array in (x_train, y_train, x_test, y_test):
        digest.update(np.ascontiguousarray(array).data)
    numbered = {key: np.unique(values, return_inverse=True)[1] for key, values in groups.items()}
    scaling = source.scaling or default_scaling(x_train)
    return Dataset(
        x_train, y_train, x_test, y_test, names, numbered, scaling, digest.hexdigest(), notes
    )


def stratified(labels: NDArray, fraction: float, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Mark a random `fraction` of each class, always leaving one of its samples unmarked."""
    marked = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        members = rng.permutation(np.flatnonzero(labels == label))
        marked[members[: min(round(fraction * len(members)), len(members) - 1)]] = True
    return marked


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
