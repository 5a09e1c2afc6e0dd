"""The optimizers by name. Each describes a Keras optimizer, and takes its step in NumPy."""

import math
from dataclasses import asdict
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from pydantic.dataclasses import dataclass

from thinwire_link.common import notation
from thinwire_link.common.errors import InputError

Decay = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    """Base class. A subclass has the name of a Keras optimizer, and its options as fields."""

    default_rate: ClassVar[float] = 0.001

    def keras_config(self, **common: Any) -> dict[str, Any]:
        """Return what `keras.optimizers.get` takes."""
        return {"class_name": type(self).__name__, "config": asdict(self) | common}

    def slots(self, weight: NDArray) -> list[NDArray]:
        """Return what it keeps for an array, as it is before the first step."""
        return [np.zeros_like(weight), np.zeros_like(weight)]

    def step(
        self, weight: NDArray, gradient: NDArray, slots: list[NDArray], rate: float, count: int
    ) -> None:
        """Take step number `count`, from 1. This changes the weight, the gradient and the slots."""
        if decay := getattr(self, "weight_decay", None):
            weight *= 1 - decay * rate
        weight -= self._descent(gradient, slots, rate, count)

    def _descent(self, gradient: NDArray, slots: list[NDArray], rate: float, count: int) -> NDArray:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """`sgd`: stochastic gradient descent, by default without momentum."""

    default_rate: ClassVar[float] = 0.05
    momentum: Decay = 0.0
    nesterov: bool = False
    weight_decay: Positive | None = None

    def slots(self, weight: NDArray) -> list[NDArray]:
        """Return the velocity, if there is momentum."""
        return [np.zeros_like(weight)] if self.momentum else []

    def _descent(self, gradient: NDArray, slots: list[NDArray], rate: float, count: int) -> NDArray:
        gradient *= rate
        if not self.momentum:
            return gradient
        [velocity] = slots
        velocity *= self.momentum
        velocity += gradient
        return self.momentum * velocity + gradient if self.nesterov else velocity


@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """`adam`: steps scaled by running means of the gradient and of its square."""

    beta_1: Decay = 0.9
    beta_2: Decay = 0.999
    epsilon: Positive = 1e-7

    def _descent(self, gradient: NDArray, slots: list[NDArray], rate: float, count: int) -> NDArray:
        mean, square = slots
        mean += (1 - self.beta_1) * (gradient - mean)
        square += (1 - self.beta_2) * (np.square(gradient) - square)
        unbiased = rate * math.sqrt(1 - self.beta_2**count) / (1 - self.beta_1**count)
        return np.asarray(unbiased * mean / (np.sqrt(square) + self.epsilon))


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """`adamw`: Adam with decoupled weight decay."""

    weight_decay: Positive = 0.004


@dataclass(frozen=True, kw_only=True)
class RMSprop(Optimizer):
    """`rmsprop`: steps scaled by a running mean of the squared gradient."""

    rho: Decay = 0.9
    momentum: Decay = 0.0
    epsilon: Positive = 1e-7

    def _descent(self, gradient: NDArray, slots: list[NDArray], rate: float, count: int) -> NDArray:
        square, velocity = slots
        square += (1 - self.rho) * (np.square(gradient) - square)
        velocity *= self.momentum
        velocity += rate * gradient / np.sqrt(square + self.epsilon)
        return velocity


@dataclass(frozen=True, kw_only=True)
class Adagrad(Optimizer):
    """`adagrad`: steps scaled by the sum of all squared gradients."""

    initial_accumulator_value: Positive = 0.1
    epsilon: Positive = 1e-7

    def slots(self, weight: NDArray) -> list[NDArray]:
        """Return the sum."""
        return [np.full_like(weight, self.initial_accumulator_value)]

    def _descent(self, gradient: NDArray, slots: list[NDArray], rate: float, count: int) -> NDArray:
        slots[0] += np.square(gradient)
        return np.asarray(rate * gradient / np.sqrt(slots[0] + self.epsilon))


OPTIMIZERS = {kind.__name__.lower(): kind for kind in (SGD, Adam, AdamW, RMSprop, Adagrad)}


def parse(text: str) -> Optimizer:
    """Return the optimizer that `text` names, such as `sgd(momentum=0.9)`."""
    optimizer = notation.build(text, OPTIMIZERS)
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"choose from {', '.join(OPTIMIZERS)}")
    return optimizer
