"""Turns labels (numbers, text or one-hot rows) into class numbers from 0."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from clients.natural import natural_key
from thinwire_link.common.errors import InputError, one_line

MAX_CLASSES = 10_000


def number_labels(
    parts: Mapping[str, tuple[NDArray, int]], class_names: Sequence[str] | None = None
) -> tuple[list[NDArray[np.int32]], list[str]]:
    """Return class numbers for each part's (labels, number of samples), and the classes' names.

    Classes are the distinct labels in rising order, or `class_names` where it is given.

    >>> number_labels({"training": (np.array([[3.0], [1.0], [3.0]]), 3)})
    ([array([1, 0, 1], dtype=int32)], ['1', '3'])
    """
    arrays = {part: _rows(labels, count, part) for part, (labels, count) in parts.items()}
    if widths := {array.shape[1] for array in arrays.values() if array.ndim == 2}:
        if len(widths) > 1 or (class_names and len(class_names) not in widths):
            raise InputError("the one-hot labels and class names differ in the number of classes")
        class_names = class_names or [str(column) for column in range(max(widths))]
    flat = [_values(array, part) for part, array in arrays.items()]
    if any(values.dtype.kind == "U" for values in flat):
        flat = _words(flat, class_names)
    _check_same_convention(flat)
    found, positions = np.unique(np.concatenate(flat), return_inverse=True)
    classes = _classes(found.tolist(), class_names)
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(f"the labels make {len(classes)} classes; 2 to {MAX_CLASSES} are needed")
    place = {label: number for number, label in enumerate(classes)}
    numbers = np.array([place[label] for label in found.tolist()], np.int32)[positions]
    names = list(class_names or map(str, classes))
    return np.split(numbers, np.cumsum([len(values) for values in flat])[:-1]), names


def numbered_like(
    parts: Mapping[str, tuple[NDArray, int]], own_names: Sequence[str] | None, names: list[str]
) -> list[NDArray[np.int32]]:
    """Do as `number_labels` for a part of a federation's data, whose classes are `names`."""
    labels, count = parts["training"]
    if not own_names and labels.size == count:  # One-hot rows have a place for every class.
        words = {part: (as_text(labels), count) for part, (labels, count) in parts.items()}
        found = np.unique(np.concatenate([text for text, _ in words.values()], axis=None)).tolist()
        if not all(map(str.isdecimal, found)) or any(map(str.isdecimal, names)):
            _check_known(found, names)
            parts = words
        elif not {"0", str(len(names))} & set(found):
            raise InputError(
                f"its labels {one_line(', '.join(found), 60)} could count the classes from 0 or "
                "from 1; save the classes' names as the labels"
            )
    numbers, found_names = number_labels(parts, own_names or names)
    _check_known([found_names[label] for label in np.unique(np.concatenate(numbers))], names)
    places = np.array([names.index(n) if n in names else -1 for n in found_names], np.int32)
    return [places[part] for part in numbers]


def _check_known(found: list[str], names: list[str]) -> None:
    if unknown := sorted(set(found) - set(names)):
        known = one_line(", ".join(names), 200)
        raise InputError(f"it has the class {unknown[0]!r}, but the federation's are {known}")


def as_text(labels: NDArray) -> NDArray:
    """Return labels as the names of their classes would be written."""
    text = np.char.decode(labels) if labels.dtype.kind == "S" else labels.astype(str)
    if labels.dtype.kind == "b":
        text = labels.astype(int).astype(str)
    words = [word.strip().removesuffix(".0") for word in text.ravel().tolist()]
    return np.array(words).reshape(labels.shape)


def _rows(labels: NDArray, count: int, part: str) -> NDArray:
    """Return shape (N,) for labels, and (N, classes) for one-hot rows."""
    if labels.size == count and labels.squeeze().ndim <= 1:
        return labels.reshape(count)
    if labels.ndim == 2 and len(labels) == count:
        return labels
    raise InputError(
        f"there are {count} {part} samples, but their labels have shape {labels.shape}"
    )


def _values(labels: NDArray, part: str) -> NDArray:
    """Return one integer or one word for each sample."""
    if labels.dtype.kind in "SU":
        words = np.char.strip(np.char.decode(labels) if labels.dtype.kind == "S" else labels)
        _require(~np.isin(words, ["", "nan"]), labels, part, "is missing")
        return np.asarray(words)
    if labels.dtype.kind not in "biuf":
        raise InputError(f"the {part} labels are {labels.dtype}, not numbers or text")
    if labels.ndim == 2:
        one_hot = ((labels == 1).sum(axis=1) == 1) & ((labels != 0).sum(axis=1) == 1)
        _require(one_hot, labels, part, "is not one-hot: each sample needs exactly one class")
        return np.asarray(labels.argmax(axis=1))
    if labels.dtype.kind == "f":
        whole = (np.abs(labels.astype(np.float64)) < 2**53) & (labels == np.rint(labels))
        _require(whole, labels, part, "is not a whole number, so it names no class")
    return labels.astype(np.int64)


def _require(good: NDArray, labels: NDArray, part: str, problem: str) -> None:
    if not good.all():
        row = int(np.argmin(good))
        raise InputError(f"{part} label {row}, {str(labels[row].tolist())[:60]!r}, {problem}")


def _words(parts: list[NDArray], class_names: Sequence[str] | None) -> list[NDArray]:
    """Read words such as "1" and "1.0" as numbers, unless they are the classes' names."""
    words = [values.astype(str) for values in parts]
    if words[0].ndim > 1:
        raise InputError("each sample needs exactly one label")
    if set(np.concatenate(words).tolist()) <= set(class_names or ()):
        return words
    try:
        return [_values(values.astype(np.float64), "") for values in words]
    except ValueError:
        return words


def _check_same_convention(parts: list[NDArray]) -> None:
    train, test = np.unique(parts[0]), np.unique(parts[-1])
    numeric = train.dtype.kind == "i" and len(train) == len(test)
    shifted = numeric and any(np.array_equal(train + step, test) for step in (-1, 1))
    if shifted or not np.intersect1d(train, test).size:
        raise InputError(
            f"training labels run from {train[0]} to {train[-1]} and test labels from "
            f"{test[0]} to {test[-1]}; both parts must name their classes in the same way"
        )


def _classes(found: list, class_names: Sequence[str] | None) -> list:
    """Return the label of each class, in the order of the model's outputs."""
    textual = isinstance(found[0], str)
    if not class_names:
        return sorted(found, key=natural_key) if textual else found
    count = len(class_names)
    options = [list(class_names)] if textual else [[*range(count)], [*range(1, count + 1)], found]
    for classes in options:
        if len(classes) == count and set(found) <= set(classes):
            return classes
    raise InputError(
        f"the {len(found)} labels from {found[0]!r} to {found[-1]!r} do not fit the "
        f"{count} class_names"
    )
