"""The optimizers by name. They describe Keras optimizers without importing Keras."""

from dataclasses import asdict
from typing import Annotated, Any, ClassVar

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


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """`sgd`: stochastic gradient descent, by default without momentum."""

    default_rate: ClassVar[float] = 0.05
    momentum: Decay = 0.0
    nesterov: bool = False
    weight_decay: Positive | None = None


@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """`adam`: steps scaled by running means of the gradient and of its square."""

    beta_1: Decay = 0.9
    beta_2: Decay = 0.999
    epsilon: Positive = 1e-7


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


@dataclass(frozen=True, kw_only=True)
class Adagrad(Optimizer):
    """`adagrad`: steps scaled by the sum of all squared gradients."""

    initial_accumulator_value: Positive = 0.1
    epsilon: Positive = 1e-7


OPTIMIZERS = {kind.__name__.lower(): kind for kind in (SGD, Adam, AdamW, RMSprop, Adagrad)}


def parse(text: str) -> Optimizer:
    """Return the optimizer that `text` names, such as `sgd(momentum=0.9)`."""
    optimizer = notation.build(text, OPTIMIZERS)
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"choose from {', '.join(OPTIMIZERS)}")
    return optimizer
