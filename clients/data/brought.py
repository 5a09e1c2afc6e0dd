"""Loads a device's own data, with the sample shape and the classes of its federation."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from clients.data.dataset import Dataset, Source, prepare
from clients.data.sources import locate
from thinwire_link.common.errors import InputError, one_line


def load_like(dataset: str, task: Dataset) -> Dataset:
    """Read a name or a path, with the sample shape and the class numbers of `task`.

    Classes are matched by name, since a device may have only some of them.
    """
    try:
        source = locate(dataset)[0]()
        data = prepare(
            source if source.class_names else _with_class_names(source, task.class_names)
        )
        shape, wanted = data.sample_shape, task.sample_shape
        if [n for n in shape if n != 1] != [n for n in wanted if n != 1]:
            raise InputError(f"its samples have shape {shape}, but the federation's {wanted}")
        used = np.union1d(data.y_train, data.y_test)
        _check_known([data.class_names[label] for label in used], task.class_names)
    except (InputError, OSError) as error:
        raise InputError(f"data: {dataset}: {error}") from error
    places = {name: place for place, name in enumerate(task.class_names)}
    numbers = np.array([places.get(name, -1) for name in data.class_names], np.int32)
    return replace(
        data,
        x_train=data.x_train.reshape(-1, *wanted),
        y_train=numbers[data.y_train],
        x_test=data.x_test.reshape(-1, *wanted),
        y_test=numbers[data.y_test],
        class_names=task.class_names,
    )


def _check_known(found: list[str], names: list[str]) -> None:
    if unknown := sorted(set(found) - set(names)):
        known = one_line(", ".join(names), 200)
        raise InputError(f"it has the class {unknown[0]!r}, but the federation's are {known}")


def _with_class_names(source: Source, names: list[str]) -> Source:
    """Give a file without class names those of the federation."""
    parts = [y for y in (source.y_train, source.y_test) if y is not None]
    if source.y_train.size != len(source.x_train):  # One-hot rows have a place for every class.
        return replace(source, class_names=names)
    words = [_as_text(part) for part in parts]
    found = np.unique(np.concatenate(words, axis=None)).tolist()
    if all(word.isdecimal() for word in found) and not any(name.isdecimal() for name in names):
        if not {"0", str(len(names))} & set(found):
            raise InputError(
                f"its labels {one_line(', '.join(found), 60)} could count the classes from 0 or "
                "from 1; save the classes' names as the labels"
            )
        return replace(source, class_names=names)
    _check_known(found, names)
    tested = words[1] if words[1:] else None
    return replace(source, y_train=words[0], y_test=tested, class_names=names)


def _as_text(labels: NDArray) -> NDArray:
    text = np.char.decode(labels) if labels.dtype.kind == "S" else labels.astype(str)
    if labels.dtype.kind == "b":
        text = labels.astype(int).astype(str)
    words = [word.strip().removesuffix(".0") for word in text.ravel().tolist()]
    return np.array(words).reshape(labels.shape)
