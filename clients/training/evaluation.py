"""Scores a model by its task's loss and metrics."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from clients.backend import keras, tf
from clients.data.windows import Samples
from clients.tasks import Task
from clients.training.loop import assign, loss_function, signature

_BATCH_VALUES = 1 << 18


@dataclass(frozen=True)
class Score:
    """A model's mean loss, metrics and predictions. The loss on no samples is NaN."""

    loss: float
    metrics: dict[str, float]
    predictions: NDArray
    training_losses: NDArray = field(default_factory=lambda: np.zeros(0))
    """Each sample's loss, as training minimizes it."""

    @property
    def columns(self) -> dict[str, float]:
        """The loss and the metrics, by their columns in `rounds.csv`."""
        return {**self.metrics, "loss": self.loss}


def set_weights(model: keras.Model, weights: Sequence[NDArray]) -> None:
    """Give a model weights for scoring or saving, and restore constraints that coding broke."""
    assign(model.weights, weights)
    for weight in model.trainable_weights:
        if weight.constraint:
            weight.assign(weight.constraint(weight))


class Evaluator:
    """Scores `model` with the weights that it has, on every example and without augmentation."""

    def __init__(self, model: keras.Model, task: Task, *, class_weights: bool = False) -> None:
        self.model = model
        self.task = task
        self._class_weights = class_weights
        self._loss_function = loss_function(model, task)
        self._batch = max(1, _BATCH_VALUES // math.prod(model.input_shape[1:]))
        self._predict = tf.function(self._score_batch, input_signature=signature(model, task))

    def _score_batch(self, x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return self._scored(x, y, self.model(x, training=False))

    def _scored(self, x: tf.Tensor, y: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, ...]:
        trained, reported = self._loss_function(x, y, outputs)
        trained = tf.reshape(trained, (tf.shape(x)[0], -1))
        if self._class_weights:
            trained *= tf.reshape(self.task.balanced_weights(y), (tf.shape(x)[0], -1))
        total = tf.reduce_sum(tf.cast(reported, tf.float64))
        return tf.cast(outputs, tf.float32), total, tf.reduce_mean(trained, axis=1)

    def score(self, x: Samples, indices: NDArray, targets: NDArray) -> Score:
        """Score the samples `x[indices]` against their `targets`."""
        return self._score(self._predict, x, indices, targets)

    def baseline(self, x: Samples, targets: NDArray) -> tuple[str, Score]:
        """Return the name of the task's plain method, and its score on all samples."""

        def predict(samples: NDArray, y: NDArray) -> tuple[tf.Tensor, ...]:
            outputs = self.task.baseline(samples)[1][..., -self.model.output_shape[-1] :]
            return self._scored(*map(tf.constant, (samples, y, outputs.astype(np.float32))))

        name, _ = self.task.baseline(x[:1])
        return name, self._score(predict, x, np.arange(len(x)), targets)

    def outputs(self, samples: NDArray) -> NDArray:
        """Return the model's outputs for a batch of a reconstruction, which has no targets."""
        none = np.zeros((len(samples), 1), np.float32)
        return np.asarray(self._predict(samples.astype(np.float32), none)[0])

    def _score(self, predict: Callable, x: Samples, indices: NDArray, targets: NDArray) -> Score:
        if not len(indices):
            return Score(math.nan, {}, np.zeros(0, np.int64))
        parts = []
        losses = []
        total = 0.0
        for first in range(0, len(indices), self._batch):
            batch = slice(first, first + self._batch)
            samples = x[indices[batch]].astype(np.float32)
            outputs, reported, trained = predict(samples, targets[batch])
            parts.append(self.task.predictions(samples, outputs.numpy()))
            losses.append(trained.numpy())
            total += float(reported)
        predictions = np.concatenate(parts)
        metrics = self.task.metrics(targets, predictions)
        return Score(total / len(indices), metrics, predictions, np.concatenate(losses))
