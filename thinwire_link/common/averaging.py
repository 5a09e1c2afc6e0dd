"""The weighted mean of models, taken one model at a time."""

import numpy as np
from numpy.typing import NDArray

from thinwire_link.common.records import Weights
from thinwire_link.common.saving import Saved


class WeightedMean(Saved):
    """Σ nᵢwᵢ / Σ nᵢ, in the dtypes of `like`.

    Floats are summed in float64. Integers and booleans are summed exactly, and their mean is
    rounded to the nearest integer, ties to even.

    >>> mean = WeightedMean({"w": np.zeros(1)})
    >>> mean.add({"w": np.array([1.0])}, 3)
    >>> mean.add({"w": np.array([5.0])}, 1)
    >>> mean.result()
    {'w': array([2.])}
    """

    SAVED = {"_sums": "_sums", "total_weight": "total_weight"}

    def __init__(self, like: Weights) -> None:
        self._like = like
        self._sums = {
            name: np.zeros(array.size, np.float64 if array.dtype.kind == "f" else object)
            for name, array in like.items()
        }
        self.total_weight = 0

    def add(self, weights: Weights, weight: int) -> None:
        """Add a model, with the whole number nᵢ = `weight`."""
        for name, total in self._sums.items():
            term = weights[name].reshape(-1).astype(total.dtype)
            term *= weight
            total += term
        self.total_weight += weight

    def result(self) -> Weights:
        """Return the mean of what was added."""
        return {
            name: self._divided(self._sums[name]).astype(like.dtype).reshape(like.shape)
            for name, like in self._like.items()
        }

    def _divided(self, total: NDArray) -> NDArray:
        if total.dtype != object:
            return np.asarray(total / self.total_weight)
        quotient, twice_rest = total // self.total_weight, 2 * (total % self.total_weight)
        tie = (twice_rest == self.total_weight) & (quotient % 2 == 1)
        rounded: NDArray = quotient + ((twice_rest > self.total_weight) | tie)
        return rounded
