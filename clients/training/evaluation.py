"""Scores a Keras model by its task's loss and metrics."""

from collections.abc import Sequence

from numpy.typing import NDArray

from clients.backend import keras, tf
from clients.data.windows import Samples
from clients.learner import Answers, Score, scored
from clients.tasks import Task
from clients.training.loop import assign, loss_function, signature, traced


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
        self._predict = traced(self._score_batch, *signature(model, task))

    def _score_batch(self, x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return self._scored(x, y, self.model(x, training=False))

    def _scored(self, x: tf.Tensor, y: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, ...]:
        reported, trained = self.sample_losses(x, y, outputs)
        return tf.cast(outputs, tf.float32), tf.reduce_sum(tf.cast(reported, tf.float64)), trained

    def sample_losses(self, x: tf.Tensor, y: tf.Tensor, outputs: tf.Tensor) -> list[tf.Tensor]:
        """Return each sample's loss as it is reported, and as training weighs it."""
        trained, reported = self._loss_function(x, y, outputs)
        trained = tf.reshape(trained, (tf.shape(x)[0], -1))
        if self._class_weights:
            trained *= tf.reshape(self.task.balanced_weights(y), (tf.shape(x)[0], -1))
        return [reported, tf.reduce_mean(trained, axis=1)]

    def answers(self, x: NDArray, y: NDArray) -> Answers:
        """Return the model's outputs for a batch, and their losses."""
        return _plain(*self._predict(x, y))

    def losses_of(self, x: NDArray, y: NDArray, outputs: NDArray) -> Answers:
        """Return other outputs than the model's, and their losses."""
        as_many = outputs[..., -self.model.output_shape[-1] :]  # Two classes may have one output.
        return _plain(*self._scored(*map(tf.constant, (x, y, as_many))))

    def score(self, x: Samples, indices: NDArray, targets: NDArray) -> Score:
        """Score the samples `x[indices]` against their `targets`."""
        return scored(self.task, self.answers, x, indices, targets)


def _plain(outputs: tf.Tensor, total: tf.Tensor, each: tf.Tensor) -> Answers:
    return outputs.numpy(), float(total), each.numpy()
