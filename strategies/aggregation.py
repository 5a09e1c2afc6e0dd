"""How a server combines the nodes' models: by their mean, or by a rule that resists bad ones."""

import math
from collections.abc import Callable
from typing import Annotated, Protocol

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from pydantic.dataclasses import dataclass

from thinwire_link.common import notation
from thinwire_link.common.averaging import WeightedMean
from thinwire_link.common.flower_internals import trim_mean
from thinwire_link.common.records import Weights
from thinwire_link.common.saving import Saved


class Total(Protocol):
    """A running aggregate, which takes models one at a time."""

    total_weight: int

    def add(self, weights: Weights, weight: int) -> None:
        """Add a model, with the number of examples that its node claims."""

    def result(self) -> Weights:
        """Return the aggregate."""


Aggregation = Callable[[Weights], Total]
"""Called with the present model, at the start of each round."""


@dataclass(frozen=True)
class Mean:
    """The mean, weighted by examples."""

    def __call__(self, like: Weights) -> Total:
        return WeightedMean(like)


@dataclass(frozen=True)
class Median:
    """Each value's median (Yin et al., 2018). It holds while fewer than half the models are bad."""

    def __call__(self, like: Weights) -> Total:
        return _TrimmedTotal(like, lambda count: (count - 1) // 2)


@dataclass(frozen=True)
class TrimmedMean:
    """Each value's mean without the highest and the lowest `fraction` of them, rounded down."""

    fraction: Annotated[float, Field(ge=0, lt=0.5)] = 0.2

    def cut(self, count: int) -> int:
        """Return how many of `count` models are left out at either end.

        >>> TrimmedMean(0.29).cut(100)
        29
        """
        return math.floor(round(self.fraction * count, 9))

    def __call__(self, like: Weights) -> Total:
        return _TrimmedTotal(like, self.cut)


class _TrimmedTotal(Saved):
    """Keeps every model, and averages each value without the `cut` highest and lowest."""

    SAVED = {"_models": "_models", "total_weight": "total_weight"}

    def __init__(self, like: Weights, cut: Callable[[int], int]) -> None:
        self._like, self._cut = like, cut
        self._models: list[Weights] = []
        self.total_weight = 0

    def add(self, weights: Weights, weight: int) -> None:
        self._models.append(weights)
        self.total_weight += weight

    def result(self) -> Weights:
        return {name: self._middle(name, like) for name, like in self._like.items()}

    def _middle(self, name: str, like: NDArray) -> NDArray:
        count, values = len(self._models), [model[name] for model in self._models]
        if like.dtype.kind != "f":
            return np.asarray(np.sort(values, axis=0)[(count - 1) // 2])
        # Flower rounds its share of the models down, so a quarter of one more gives just the cut.
        share = (self._cut(count) + 0.25) / count
        return np.asarray(trim_mean(np.array(values, np.float64), share), like.dtype)


AGGREGATIONS: dict[str, Callable[..., Aggregation]] = {
    "mean": Mean,
    "median": Median,
    "trimmed-mean": TrimmedMean,
}


def parse(rule: Aggregation | str) -> Aggregation:
    """Return the aggregation that a text names, or the one that is given."""
    found: Aggregation = notation.build(rule, AGGREGATIONS) if isinstance(rule, str) else rule
    return found
