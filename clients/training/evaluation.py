"""Loss and accuracy of a model, class by class."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from clients.backend import keras, tf

_BATCH_VALUES = 1 << 18


@dataclass(frozen=True)
class Score:
    """The examples and the correct ones by class, and the mean cross-entropy (NaN of none)."""

    examples: NDArray
    correct: NDArray
    loss: float

    @property
    def accuracy(self) -> float:
        """The share of all examples that are classified correctly."""
        total = int(self.examples.sum())
        return int(self.correct.sum()) / total if total else math.nan


class Evaluator:
    """Scores `model` with the weights that it has, on every example and without augmentation."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        sample_shape = tuple(model.input_shape[1:])
        self._batch = max(1, _BATCH_VALUES // math.prod(sample_shape))
        self._predict = tf.function(
            self._score_batch,
            input_signature=[
                tf.TensorSpec((None, *sample_shape), tf.float32),
                tf.TensorSpec((None,), tf.int32),
            ],
        )

    def _score_batch(self, x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        scores = self.model(x, training=False)
        losses = tf.cast(keras.losses.sparse_categorical_crossentropy(y, scores), tf.float64)
        right = (tf.argmax(scores, 1, tf.int32) == y) & tf.math.is_finite(losses)
        return right, tf.reduce_sum(losses)

    def score(self, x: NDArray, indices: NDArray, labels: NDArray) -> Score:
        """Score the samples `x[indices]`, whose labels are `labels`."""
        right, loss = np.zeros(len(indices), bool), 0.0
        for first in range(0, len(indices), self._batch):
            batch = slice(first, first + self._batch)
            right[batch], part = self._predict(x[indices[batch]].astype(np.float32), labels[batch])
            loss += float(part)
        classes = self.model.output_shape[-1]
        return Score(
            np.bincount(labels, minlength=classes),
            np.bincount(labels[right], minlength=classes),
            loss / len(indices) if len(indices) else math.nan,
        )
