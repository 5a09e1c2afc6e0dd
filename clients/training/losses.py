"""The losses that a user chooses in place of the task's: by the setting `loss`, or by `compile`.

Checking the setting needs no TensorFlow.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import pydantic

from clients.tasks import Task
from clients.tasks.regression import Regression, huber
from clients.tasks.task import Tensor
from thinwire_link.common import notation
from thinwire_link.common.errors import InputError, describe

_HUBER_UNITS = 5


class Loss(ABC):
    """A loss other than the task's."""

    @abstractmethod
    def losses(self, task: Task, x: Tensor, y: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return each sample's loss twice: as training minimizes it, and as it is reported."""


class _OfErrors(Loss):
    """A function of a regression's errors. Training takes it of the standardized errors."""

    @abstractmethod
    def cost(self, errors: Tensor) -> Tensor:
        """Return the loss of each error, which is positive where the output is too high."""

    def training_cost(self, errors: Tensor) -> Tensor:
        """Return what training minimizes of each standardized error."""
        return self.cost(errors)

    def losses(self, task: Task, x: Tensor, y: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean cost of each sample's errors."""
        if not isinstance(task, Regression):
            raise InputError(f"loss: it is for numbers, and not for task={task.name}")
        errors = task.errors(x, y, outputs)
        trained = self.training_cost(errors / task.error_unit(x))
        return _by_sample(trained), _by_sample(self.cost(errors))


class SquaredError(_OfErrors):
    """`mse`. In training it grows only in proportion beyond five deviations."""

    def cost(self, errors: Tensor) -> Tensor:
        """Return the squares."""
        return errors**2

    def training_cost(self, errors: Tensor) -> Tensor:
        """Return Huber's loss."""
        return huber(abs(errors), _HUBER_UNITS)


class AbsoluteError(_OfErrors):
    """`mae`."""

    def cost(self, errors: Tensor) -> Tensor:
        """Return the sizes."""
        return abs(errors)


@pydantic.dataclasses.dataclass(frozen=True)
class Quantile(_OfErrors):
    """`quantile(q=0.9)`: the pinball loss, least where a share `q` of the truth lies below."""

    q: Annotated[float, pydantic.Field(gt=0, lt=1)] = 0.5

    def cost(self, errors: Tensor) -> Tensor:
        """Return q times an output's shortfall, and 1 − q times its excess."""
        return abs(errors) / 2 + (0.5 - self.q) * errors


@dataclass(frozen=True)
class KerasLoss(Loss):
    """A function of `(truth, outputs)`, as Keras' `compile` takes one, in the user's units.

    Args:
        takes_logits: Whether it gets what lies beneath the softmax or the sigmoid of a classifier.
    """

    function: Callable[[Tensor, Tensor], Tensor]
    takes_logits: bool = False

    def losses(self, task: Task, x: Tensor, y: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the function's values. If it gives one for the batch, each sample has that."""
        from clients.backend import tf

        each = tf.cast(self._values(task, x, y, outputs), tf.float32)
        each = _by_sample(each) if each.shape.rank else tf.fill(tf.shape(x)[:1], each)
        return each, each

    def _values(self, task: Task, x: Tensor, y: Tensor, outputs: Tensor) -> Tensor:
        from clients.backend import tf

        if self.takes_logits:
            outputs = getattr(outputs, "_keras_logits", outputs)
        if not task.has_classes:
            truth = task.truth(x, y, outputs) if isinstance(task, Regression) else y
            return self.function(truth, outputs)
        one_hot = tf.one_hot(y, len(task.outputs))[:, -outputs.shape[1] :]
        try:
            return self.function(one_hot, outputs)
        except ValueError:  # It is written for class numbers.
            return self.function(y, outputs)


_OF_ERRORS: dict[str, Any] = {
    "mse": SquaredError,
    "mean_squared_error": SquaredError,
    "mae": AbsoluteError,
    "mean_absolute_error": AbsoluteError,
    "quantile": Quantile,
}


def check_name(text: str) -> None:
    """Refuse a value of the setting `loss`, as far as that is possible without Keras."""
    name, _ = notation.parse_call(text)
    if name in _OF_ERRORS:
        notation.build(text, _OF_ERRORS)
    elif ":" in name:
        notation.lookup(name, {})


def chosen(text: str, task: Task, compiled: Any, *, gives_logits: bool) -> Loss | None:
    """Return the loss that the setting names, or None for the task's own.

    Under `auto` it is the one that the network was `compiled` with, if any.
    """
    from clients.backend import keras

    if text == "auto":
        return _compiled(compiled, task, gives_logits) if compiled else None
    name, options = notation.parse_call(text)
    if name == "quantile" or (name in _OF_ERRORS and isinstance(task, Regression)):
        loss: Loss = notation.build(text, _OF_ERRORS)
        return loss
    if ":" in name:
        function = notation.lookup(name, {})
        return KerasLoss(_unreduced(function(**options) if "(" in text else function), gives_logits)
    classes = {key.lower(): kind for key, kind in vars(keras.losses).items() if key[0].isupper()}
    kind = classes.get({"mse": "meansquarederror"}.get(name, name).replace("_", ""))
    if kind is None:
        raise InputError(f"loss: unknown name {name!r}{notation.suggestion(name, classes)}")
    floats = {key: float(value) if type(value) is int else value for key, value in options.items()}
    try:
        return KerasLoss(_unreduced(kind(**floats)))
    except (TypeError, ValueError) as error:
        raise InputError(f"loss: {text}: {describe(error)}") from None


def _compiled(given: Any, task: Task, gives_logits: bool) -> Loss | None:
    from clients.backend import keras

    loss = keras.losses.get(keras.tree.flatten(given)[0])
    function = getattr(loss, "fn", loss)
    if getattr(function, "__module__", "").startswith("keras."):
        name = getattr(function, "__name__", "")
        if isinstance(task, Regression) and name in _OF_ERRORS:
            of_errors: Loss = _OF_ERRORS[name]()
            return of_errors
        options = loss.get_config() if isinstance(loss, keras.losses.Loss) else {}
        is_plain = "focal" not in name and not options.get("label_smoothing")
        # Beyond 0 to 1, a cross-entropy was meant for targets that the user would have scaled.
        fits = isinstance(task, Regression) and min(task.low) >= 0 and max(task.high) <= 1
        if name.endswith("crossentropy") and is_plain and not fits:
            return None
    return KerasLoss(_unreduced(loss), gives_logits)


def _unreduced(loss: Any) -> Any:
    """A `keras.losses.Loss` gives each sample's loss from its method `call`."""
    return getattr(loss, "call", loss)


def _by_sample(values: Tensor) -> Tensor:
    from clients.backend import tf

    return tf.reduce_mean(values, list(range(1, values.shape.rank)))
