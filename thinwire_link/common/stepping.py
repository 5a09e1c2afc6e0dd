"""Moves a model by a multiple of a node's update."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from thinwire_link.common.records import Weights


def stepped(
    model: Weights,
    target: Weights,
    step: float,
    *,
    origin: Weights | None = None,
    statistics: Collection[str] = (),
) -> Weights:
    """Return w + μ(`target` − `origin`), where `origin` is w unless the target is stale.

    The `statistics`, such as batch norm's, move towards the target's values and never past them, so
    a variance stays positive. Integers take the target's values.

    >>> w, target, origin = ({"w": np.array([x])} for x in (10.0, 7.0, 3.0))
    >>> stepped(w, target, 0.5), stepped(w, target, 0.5, origin=origin)
    ({'w': array([8.5])}, {'w': array([12.])})
    """
    return {
        name: _moved(array, target[name], array, min(step, 1))
        if name in statistics
        else _moved(array, target[name], (origin or model)[name], step)
        for name, array in model.items()
    }


def _moved(array: NDArray, target: NDArray, origin: NDArray, step: float) -> NDArray:
    if array.dtype.kind != "f" or (step == 1 and np.array_equal(array, origin)):
        return target
    largest = np.finfo(array.dtype).max
    with np.errstate(over="ignore"):
        moved = np.array(target, np.float64)
        moved -= origin
        moved *= step
        moved += array
    return moved.clip(-largest, largest, out=moved).astype(array.dtype)
