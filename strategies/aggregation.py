"""How a server combines the nodes' changes: by their mean, or by a rule that resists bad ones."""

import math
from collections.abc import Callable
from typing import Annotated, Protocol

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from pydantic.dataclasses import dataclass

from thinwire_link.codecs.codec import saturate
from thinwire_link.common import notation
from thinwire_link.common.flower_internals import trim_mean
from thinwire_link.common.records import Weights
from thinwire_link.common.saving import Saved


class Total(Protocol):
    """A running aggregate, which takes changes one at a time."""

    total_weight: int

    def add(self, weights: Weights, weight: int) -> None:
        """Add a change, with the number of examples that its node claims."""

    def result(self) -> Weights:
        """Return the aggregate, with its floats in double precision."""


Aggregation = Callable[[Weights], Total]
"""Called at the start of each round, with the model's arrays that the changes will have."""


class WeightedMean(Saved):
    """Σ nᵢxᵢ / Σ nᵢ, of arrays that are `like` some. That of integers is rounded, ties to even.

    >>> mean = WeightedMean({"w": np.zeros(1)})
    >>> mean.add({"w": np.array([1.0])}, 3)
    >>> mean.add({"w": np.array([5.0])}, 1)
    >>> mean.result()
    {'w': array([2.])}
    """

    SAVED = {"sums": "_sums", "total_weight": "total_weight"}

    def __init__(self, like: Weights) -> None:
        self._like = like
        self._sums = {  # Python's integers cannot overflow.
            name: np.zeros(array.size, np.float64 if array.dtype.kind == "f" else object)
            for name, array in like.items()
        }
        self.total_weight = 0

    def add(self, weights: Weights, weight: int) -> None:
        """Add arrays xᵢ, with the whole number nᵢ = `weight`."""
        for name, total in self._sums.items():
            total += np.multiply(weights[name].reshape(-1), weight, dtype=total.dtype)
        self.total_weight += weight

    def result(self) -> Weights:
        """Return the mean of what was added."""
        return {
            name: self._mean(name, like).reshape(like.shape) for name, like in self._like.items()
        }

    def _mean(self, name: str, like: NDArray) -> NDArray:
        if like.dtype.kind == "f":
            return np.asarray(self._sums[name] / self.total_weight)
        quotient = self._sums[name] // self.total_weight
        twice_rest = 2 * (self._sums[name] % self.total_weight)
        tie = (twice_rest == self.total_weight) & (quotient % 2 == 1)
        return np.asarray(quotient + ((twice_rest > self.total_weight) | tie)).astype(like.dtype)


@dataclass(frozen=True)
class Mean:
    """The mean, weighted by examples."""

    def __call__(self, like: Weights) -> Total:
        return WeightedMean(like)


@dataclass(frozen=True)
class Median:
    """Each value's median (Yin et al., 2018). It holds while under half the changes are bad."""

    def __call__(self, like: Weights) -> Total:
        return _TrimmedTotal(like, lambda count: (count - 1) // 2)


@dataclass(frozen=True)
class TrimmedMean:
    """Each value's mean without the highest and the lowest `fraction` of them, rounded down."""

    fraction: Annotated[float, Field(ge=0, lt=0.5)] = 0.2

    def cut(self, count: int) -> int:
        """Return how many of `count` changes are left out at either end.

        >>> TrimmedMean(0.29).cut(100)
        29
        """
        return math.floor(round(self.fraction * count, 9))

    def __call__(self, like: Weights) -> Total:
        return _TrimmedTotal(like, self.cut)


class _TrimmedTotal(Saved):
    """Keeps every change, and averages each value without the `cut` highest and lowest."""

    SAVED = {"items": "_items", "total_weight": "total_weight"}

    def __init__(self, like: Weights, cut: Callable[[int], int]) -> None:
        self._like = like
        self._cut = cut
        self._items: list[Weights] = []
        self.total_weight = 0

    def add(self, weights: Weights, weight: int) -> None:
        item = dict(weights)
        for name, like in self._like.items():
            if like.dtype.kind == "f":  # Double precision would double the server's memory.
                item[name] = saturate(item[name], np.promote_types(like.dtype, np.float32))
        self._items.append(item)
        self.total_weight += weight

    def result(self) -> Weights:
        return {name: self._middle(name, like) for name, like in self._like.items()}

    def _middle(self, name: str, like: NDArray) -> NDArray:
        values = [item[name] for item in self._items]
        count = len(values)
        if like.dtype.kind != "f":
            return np.asarray(np.sort(values, axis=0)[(count - 1) // 2])
        # Flower rounds its share of the values down, so a quarter of one more gives just the cut.
        share = (self._cut(count) + 0.25) / count
        return np.asarray(trim_mean(np.array(values, np.float64), share))


AGGREGATIONS: dict[str, Callable[..., Aggregation]] = {
    "mean": Mean,
    "median": Median,
    "trimmed-mean": TrimmedMean,
}


def parse(rule: Aggregation | str) -> Aggregation:
    """Return the aggregation that a text names, or the one that is given."""
    found: Aggregation = notation.build(rule, AGGREGATIONS) if isinstance(rule, str) else rule
    return found
