"""The tasks whose targets are numbers: given ones, or the sample's own values."""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from clients.tasks.task import Rows, Task, Tensor, target_matrices
from thinwire_link.common.errors import InputError

if TYPE_CHECKING:
    from clients.data.source import Source
    from clients.data.windows import Samples

_STRATA = 10
_HUBER_DEVIATIONS = 5
_MOST_PREDICTIONS = 20_000


@dataclass(frozen=True)
class Regression(Task):
    """Each sample has one or several numbers as targets, and the model gives them in their units.

    Training minimizes the squared error of the standardized targets. Beyond five deviations that
    grows only in proportion (Huber's loss), so that a wild target does not ruin the rest. The
    reported loss is the mean squared error, in the targets' units.
    """

    name, metric, node_metric, lower_is_better = "regression", "mae", "mae", True
    refused_settings: ClassVar[tuple[str, ...]] = ("target-accuracy", "class-weights", "rebalance")

    mean: list[float] = field(default_factory=list)
    deviation: list[float] = field(default_factory=list)
    low: list[float] = field(default_factory=list)
    high: list[float] = field(default_factory=list)
    """These four have a value for each target."""
    edges: list[float] = field(default_factory=list)
    """The deciles of the first target, which part its strata."""

    @classmethod
    def encoded(cls, source: "Source") -> tuple[list[NDArray], list[str]]:
        """Return a column for each target."""
        return target_matrices(source, cls.name)

    @classmethod
    def fitted(cls, outputs: list[str], x: "Samples", y: NDArray) -> Self:
        """Measure the targets."""
        deciles = np.quantile(y[:, 0], np.arange(1, _STRATA) / _STRATA, method="lower")
        return cls(outputs, *_measured(y), np.unique(deciles[deciles > y[:, 0].min()]).tolist())

    def looking_ahead(self, source: "Source", x: "Samples", y: NDArray) -> Task:
        """Return a `Forecast`, if each target's own past is a feature."""
        from clients.tasks.forecast import Forecast

        assert source.forecast
        if any(feature < 0 for feature, _ in source.forecast):
            return self
        return Forecast.of(self, source.forecast, x, y)

    def baseline(self, x: NDArray) -> tuple[str, NDArray]:
        """Return the mean of the training targets."""
        return "mean", np.broadcast_to(self.mean, (len(x), *self._output_shape(x.shape[1:])))

    @property
    def strata_names(self) -> list[str]:
        """Ranges of the first target."""
        bounds = pairwise([self.low[0], *self.edges, self.high[0]]) if self.edges else ()
        return [f"{low:.4g} to {high:.4g}" for low, high in bounds] or ["all"]

    def strata(self, y: NDArray) -> NDArray:
        """Return the range that each first target lies in."""
        return np.searchsorted(self.edges, y[:, 0], side="right").astype(np.int32)

    def with_output(self, x: Tensor, activation: str, shape: tuple[int, ...], raw: bool) -> Tensor:
        """Scale the network's outputs to the targets' units, in a way that suits their range."""
        from clients.backend import keras

        wanted = self._output_shape(shape)
        if None in x.shape[1:] or math.prod(x.shape[1:]) != math.prod(wanted):
            raise InputError(f"its output has shape {x.shape}, but the targets have {wanted}")
        if activation == "softmax":
            raise InputError(f"it ends in a softmax, which task={self.name} has no use for")
        x = keras.layers.Reshape(wanted, dtype="float32")(x)
        if raw:
            return x
        mean, deviation, low, high = map(np.array, (self.mean, self.deviation, self.low, self.high))
        bounded = {"sigmoid": (high - low, low), "tanh": ((high - low) / 2, (high + low) / 2)}
        # An output that cannot be negative starts at the lowest target, or at 0 if that is lower.
        positive = np.maximum(deviation, mean - np.minimum(low, 0)), np.minimum(low, 0)
        bounded |= dict.fromkeys(("relu", "softplus", "exponential"), positive)
        scale, offset = bounded.get(activation, (deviation, mean))
        return keras.layers.Rescaling(scale.tolist(), offset.tolist(), dtype="float32")(x)

    def _output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (len(self.outputs),)

    def truth(self, x: Tensor, y: Tensor, outputs: Tensor) -> Tensor:
        """Return what the outputs should be."""
        return y

    def errors(self, x: Tensor, y: Tensor, outputs: Tensor) -> Tensor:
        """Return how far the outputs lie above the truth, in the targets' units."""
        return outputs - self.truth(x, y, outputs)

    def error_unit(self, x: Tensor) -> Tensor:
        """Return what training divides the errors by, so that the targets' units do not matter."""
        return self.deviation

    def losses(
        self, x: Tensor, y: Tensor, outputs: Tensor, activation: str
    ) -> tuple[Tensor, Tensor]:
        """Return Huber's loss of the standardized errors, and the squared error."""
        from clients.backend import tf

        errors = self.errors(x, y, tf.cast(outputs, tf.float32))
        trained = self._cost(tf.abs(errors) / self.error_unit(x))
        axes = list(range(1, len(errors.shape)))
        return tf.reduce_mean(trained, axes), tf.reduce_mean(errors**2, axes)

    def _cost(self, size: Tensor) -> Tensor:
        return huber(size, _HUBER_DEVIATIONS)

    def predictions(self, x: NDArray, outputs: NDArray) -> NDArray:
        """Return the outputs."""
        return outputs

    def metrics(self, y: NDArray, predictions: NDArray) -> dict[str, float]:
        """Return the mean absolute error and the root of the mean squared one, over all targets."""
        errors = predictions.astype(np.float64) - y
        return {"mae": float(np.abs(errors).mean()), "rmse": math.sqrt(np.mean(errors**2))}

    def predicted_columns(self, x: NDArray, outputs: NDArray) -> dict[str, Any]:
        """Return each target."""
        return dict(zip(self.outputs, outputs.T, strict=True))

    def test_tables(self, y: NDArray, predictions: NDArray) -> dict[str, Rows]:
        """Return the predictions. Of a large test set, evenly spaced samples are taken."""
        samples = range(0, len(y), math.ceil(y.size / _MOST_PREDICTIONS))
        return {
            "predictions": (
                {
                    "sample": n,
                    "name": name,
                    "truth": y[n, place],
                    "prediction": predictions[n, place],
                }
                for n in samples
                for place, name in enumerate(self.outputs)
            )
        }


@dataclass(frozen=True)
class Reconstruction(Regression):
    """An autoencoder: the target is the sample itself, and an anomaly shows as a large error.

    Empty cells of a table do not count. `clients.alarms` turns the errors into alarms.
    """

    name, default_model = "reconstruction", "autoencoder"
    refused_settings = (*Regression.refused_settings, "noisy-nodes")

    @classmethod
    def encoded(cls, source: "Source") -> tuple[list[NDArray], list[str]]:
        """Return zeros, whatever targets the source has."""
        parts = (x for x in (source.x_train, source.x_test) if x is not None)
        return [np.zeros((len(x), 1), np.float32) for x in parts], ["error"]

    @classmethod
    def fitted(cls, outputs: list[str], x: "Samples", y: NDArray) -> Self:
        """Measure each feature, or all values together where the model scales them so."""
        from clients.data.scaling import default_scaling
        from clients.data.windows import values_of

        values = values_of(x)
        together = values.ndim > 2 and isinstance(default_scaling(values).scale, float)
        return cls(outputs, *_measured(values.reshape(-1, 1) if together else values))

    def units(self, sample_shape: tuple[int, ...]) -> int:
        """Return the size of a sample."""
        return math.prod(sample_shape)

    def _output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    def truth(self, x: Tensor, y: Tensor, outputs: Tensor) -> Tensor:
        """Return the sample. Any output is right for an empty cell."""
        from clients.backend import tf

        return tf.where(tf.math.is_nan(x), tf.stop_gradient(outputs), x)

    def predictions(self, x: NDArray, outputs: NDArray) -> NDArray:
        """Return each sample's sums of absolute and squared errors, its values, and its `error`."""
        errors = np.where(np.isnan(x), 0, outputs.astype(np.float64) - x)
        axes = tuple(range(1, x.ndim))
        count = (~np.isnan(x)).sum(axes)
        scaled = np.square(errors / self.deviation).sum(axes)
        sums = np.abs(errors).sum(axes), np.square(errors).sum(axes)
        return np.column_stack([*sums, count, scaled / np.maximum(count, 1)])

    def metrics(self, y: NDArray, predictions: NDArray) -> dict[str, float]:
        """Return the mean absolute error and the root of the mean squared one, over all values."""
        absolute, squared, count, _ = predictions.sum(axis=0).tolist()
        return {"mae": absolute / max(count, 1), "rmse": math.sqrt(squared / max(count, 1))}

    def predicted_columns(self, x: NDArray, outputs: NDArray) -> dict[str, Any]:
        """Return each sample's `error`."""
        return {"error": self.predictions(x, outputs)[:, -1]}

    def test_tables(self, y: NDArray, predictions: NDArray) -> dict[str, Rows]:
        """Return each test sample's error, which the run's `Alarms` then put in thresholds."""
        return {"errors": ({"sample": n, "error": e} for n, e in enumerate(predictions[:, -1]))}


def huber(size: Tensor, bend: float) -> Tensor:
    """Return the square of an error's size up to `bend`, continued as a straight line."""
    from clients.backend import tf

    near = tf.minimum(size, bend)
    return near * (2 * size - near)


def _measured(values: NDArray) -> tuple[list[float], list[float], list[float], list[float]]:
    """Return the mean, the deviation, the lowest and the highest of each feature."""
    from clients.data.scaling import moments

    mean, deviation, low, high = moments(values)
    deviation = np.where(deviation > 0, deviation, 1)
    return mean.tolist(), deviation.tolist(), low.tolist(), high.tolist()
