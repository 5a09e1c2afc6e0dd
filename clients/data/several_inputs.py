"""Samples for a model with several inputs. Each is stored as one row with the values of all.

The inputs are a dict by name, or a list, whose names are "0", "1" and so on.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire_link.common.errors import InputError

Shapes = Mapping[str, Sequence[int]]


def by_name(inputs: Any) -> dict[str, Any]:
    """Return a list or a dict of inputs as a dict."""
    pairs = inputs.items() if isinstance(inputs, Mapping) else enumerate(inputs)
    return {str(name): value for name, value in pairs}


def as_given(inputs: Mapping[str, Any]) -> Any:
    """Return inputs as the list or the dict that the user gave."""
    return list(inputs.values()) if all(map(str.isdecimal, inputs)) else dict(inputs)


def joined(inputs: Mapping[str, NDArray], shapes: Shapes) -> NDArray:
    """Return a row for each sample.

    >>> joined({"0": np.eye(2), "1": np.array([5, 6])}, {"0": [2], "1": []}).tolist()
    [[1.0, 0.0, 5.0], [0.0, 1.0, 6.0]]
    """
    found = {name: list(array.shape[1:]) for name, array in inputs.items()}
    if found != {name: list(shape) for name, shape in shapes.items()}:
        raise InputError(f"the inputs should have the shapes {dict(shapes)}, not {found}")
    counts = [len(array) for array in inputs.values()]
    if len(set(counts)) > 1:
        raise InputError(f"the inputs have different numbers of samples: {counts}")
    return np.hstack([inputs[name].reshape(counts[0], -1) for name in shapes], dtype=np.float32)


def parted(rows: Any, shapes: Shapes) -> Any:
    """Return the inputs in a Keras tensor of rows."""
    from clients.backend import keras

    inputs = {}
    first = 0
    for name, shape in shapes.items():
        stop = first + math.prod(shape)
        inputs[name] = keras.layers.Reshape(shape or (1,), dtype="float32")(rows[:, first:stop])
        first = stop
    return as_given(inputs)
