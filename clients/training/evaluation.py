"""Scores a model by its task's loss and metrics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from clients.backend import keras, tf
from clients.data.windows import Samples
from clients.tasks import Task
from clients.training.loop import assign, output_activation, signature

_BATCH_VALUES = 1 << 18


@dataclass(frozen=True)
class Score:
    """A model's mean loss, metrics and predictions. The loss on no samples is NaN."""

    loss: float
    metrics: dict[str, float]
    predictions: NDArray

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

    def __init__(self, model: keras.Model, task: Task) -> None:
        self.model, self.task, self._activation = model, task, output_activation(model, task)
        self._batch = max(1, _BATCH_VALUES // math.prod(model.input_shape[1:]))
        self._predict = tf.function(self._score_batch, input_signature=signature(model, task))

    def _score_batch(self, x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        outputs = self.model(x, training=False)
        _, losses = self.task.losses(x, y, outputs, self._activation)
        return tf.cast(outputs, tf.float32), tf.reduce_sum(tf.cast(losses, tf.float64))

    def score(self, x: Samples, indices: NDArray, targets: NDArray) -> Score:
        """Score the samples `x[indices]` against their `targets`."""
        if not len(indices):
            return Score(math.nan, {}, np.zeros(0, np.int64))
        parts, loss = [], 0.0
        for first in range(0, len(indices), self._batch):
            batch = slice(first, first + self._batch)
            samples = x[indices[batch]].astype(np.float32)
            outputs, part = self._predict(samples, targets[batch])
            parts.append(self.task.predictions(samples, outputs.numpy()))
            loss += float(part)
        predictions = np.concatenate(parts)
        return Score(loss / len(indices), self.task.metrics(targets, predictions), predictions)
