"""Which of a model's arrays go through a codec, and the arithmetic of a model's changes."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.codec import saturate
from thinwire_link.common.records import Weights

Pairs = tuple[tuple[str, str], ...]
"""The names of each batch-norm layer's running mean and running variance."""


@dataclass(frozen=True)
class ModelLayout:
    """Says which of a model's arrays are coded, exact, frozen or batch-norm statistics.

    A float array is *coded*, which means that it goes through a codec, unless it is named here.
    Integers are never coded. A model's *change* has the difference of each coded array, the new
    values of each other array, and no frozen array.

    Args:
        exact: The arrays that bypass the codecs. The two kinds below are added to them.
        frozen: The arrays that training leaves alone.
        statistics: The names of each batch-norm layer's mean and variance.

    >>> layout = ModelLayout(exact=frozenset({"variance"}))
    >>> old, new = ({"w": np.array([x]), "variance": np.array([x])} for x in (8.0, 6.0))
    >>> layout.change(new, old)
    {'w': array([-2.]), 'variance': array([6.])}
    >>> layout.applied(old, layout.change(new, old), step=5)
    {'w': array([-2.]), 'variance': array([6.])}
    """

    exact: frozenset[str] = frozenset()
    frozen: frozenset[str] = frozenset()
    statistics: Pairs = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "exact", self.statistic_names.union(self.exact, self.frozen))

    @property
    def statistic_names(self) -> frozenset[str]:
        """The names of all means and variances."""
        return frozenset(name for pair in self.statistics for name in pair)

    def is_coded(self, name: str, array: NDArray) -> bool:
        """Whether an array goes through the codec."""
        return array.dtype.kind == "f" and name not in self.exact

    def coded(self, model: Weights) -> Weights:
        """Return the arrays that go through the codec."""
        return {name: array for name, array in model.items() if self.is_coded(name, array)}

    def bypassing(self, model: Weights) -> Weights:
        """Return the arrays that do not go through the codec."""
        return {name: array for name, array in model.items() if not self.is_coded(name, array)}

    def unfrozen(self, model: Weights) -> Weights:
        """Return the arrays that training may change."""
        return {name: array for name, array in model.items() if name not in self.frozen}

    def with_frozen(self, model: Weights, source: Weights) -> Weights:
        """Return `model` with the frozen arrays of `source`."""
        return model | {name: source[name] for name in self.frozen}

    def change(self, model: Weights, base: Weights) -> Weights:
        """Return the change from `base` to `model`, with its differences in double precision."""
        change = self.unfrozen(model)
        with np.errstate(over="ignore"):
            for name, old in self.coded(base).items():
                change[name] = np.asarray(np.subtract(model[name], old, dtype=np.float64))
                if old.dtype == np.float64:  # No other difference can overflow.
                    saturate(change[name], old.dtype, copy=False)
        return change

    def applied(self, model: Weights, change: Weights, step: float = 1.0) -> Weights:
        """Return `model` after `step` times a change, in its own dtypes.

        An exact array moves towards its new values and never past them, so a variance stays
        positive. Integers take their new values.
        """
        result = dict(model)
        with np.errstate(over="ignore"):
            for name, new in change.items():
                old = model[name]
                if self.is_coded(name, old):
                    total = widened(old) + (new if step == 1 else step * new)
                    result[name] = saturate(total, old.dtype, copy=False)
                elif old.dtype.kind == "f" and step < 1:
                    result[name] = saturate(old + step * (new.astype(np.float64) - old), old.dtype)
                else:
                    result[name] = np.asarray(new, old.dtype)
        return result

    def stepped(self, model: Weights, target: Weights, step: float) -> Weights:
        """Return `model` after `step` times its way to `target`."""
        return self.applied(model, self.change(target, model), step)

    def differences(self, model: Weights, base: Weights) -> list[NDArray]:
        """Return `model` − `base` of the coded arrays, as the list that a codec takes."""
        return [np.asarray(widened(model[name]) - old) for name, old in self.coded(base).items()]

    def moved(self, model: Weights, differences: Iterable[NDArray]) -> Weights:
        """Return `model` with one difference added to each coded array."""
        return self.applied(model, dict(zip(self.coded(model), differences, strict=True)))


def widened(array: NDArray) -> NDArray:
    """Return floats in at least single precision, in which a codec gets their differences."""
    return array.astype(np.promote_types(array.dtype, np.float32), copy=False)
