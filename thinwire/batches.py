"""Reads a finite `tf.data.Dataset` or a `keras.utils.PyDataset` into arrays."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from thinwire_link.common.errors import InputError

MOST_BYTES = 4 << 30
_MOST_BATCHES = 2_000_000
_ENDLESS = "the data set has no end; leave out repeat(), or take() one pass of it"


def is_dataset(given: Any) -> bool:
    """Whether this is such a data set. If its library has not been imported, it is none."""
    if (tf := sys.modules.get("tensorflow")) and isinstance(given, tf.data.Dataset):
        return True
    return bool((keras := sys.modules.get("keras")) and isinstance(given, keras.utils.PyDataset))


def as_arrays(dataset: Any) -> Any:
    """Return all batches together: `(x, y)`, or `x` alone. `x` may be several inputs."""
    import keras

    batches = []
    size = 0
    for batch in _batches(dataset):
        batches.append(keras.tree.map_structure(np.asarray, batch))
        size += sum(array.nbytes for array in keras.tree.flatten(batches[-1]))
        if size > MOST_BYTES or len(batches) > _MOST_BATCHES:
            raise InputError(f"the data set has over {MOST_BYTES >> 30} GB, or has no end")
    if not batches:
        raise InputError("the data set is empty")
    if isinstance(batches[0], tuple | list) and len(batches[0]) > 2:
        raise InputError("its batches have sample weights; leave them out, and see class_weights")
    try:
        whole = keras.tree.map_structure(lambda *parts: np.concatenate(parts), *batches)
    except ValueError:
        raise InputError("its samples differ in shape; pad them all to one length") from None
    if not isinstance(whole, tuple | list):
        return whole
    x, *y = whole
    return (list(x) if isinstance(x, tuple) else x, *y) if y else x


def _batches(dataset: Any) -> Iterator[Any]:
    if not hasattr(dataset, "element_spec"):
        if dataset.num_batches is None:
            raise InputError(_ENDLESS)
        yield from (dataset[number] for number in range(dataset.num_batches))
        return
    tf = sys.modules["tensorflow"]
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise InputError(_ENDLESS)
    first_axes = {tuple(spec.shape[:1]) for spec in tf.nest.flatten(dataset.element_spec)}
    is_batched = len(first_axes) == 1 and () not in first_axes
    yield from dataset if is_batched else dataset.batch(256)
