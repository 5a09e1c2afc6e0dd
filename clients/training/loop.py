"""The compiled training loop. A process traces it once, and uses it for all its nodes."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from clients.backend import keras, tf
from clients.models import inspection
from clients.tasks import Task
from clients.training.config import TrainConfig
from clients.training.losses import Loss

_CHUNK_VALUES = 1 << 22
"""Batches go to the compiled loop in chunks of about this many values, which bounds memory."""


def assign(variables: Sequence[keras.Variable], values: Sequence[NDArray]) -> None:
    """Set variables as Keras' `set_weights` does, in half its time."""
    for variable, value in zip(variables, values, strict=True):
        variable.value.assign(value, read_value=False)


def traced(function: Callable, *types: tf.TensorSpec) -> Callable:
    """Compile a function at its first call. As in Keras' `fit`, AutoGraph rewrites none of it."""
    compiled: Callable = tf.function(function, input_signature=types, autograph=False)
    return compiled


def signature(model: keras.Model, task: Task) -> list[tf.TensorSpec]:
    """Return the types of a batch of samples, and of its targets."""
    x = tf.TensorSpec((None, *model.input_shape[1:]), tf.float32)
    rows = tf.TensorSpec((None, len(task.outputs)), tf.float32)
    return [x, tf.TensorSpec((None,), tf.int32) if task.has_classes else rows]


def loss_function(
    model: keras.Model, task: Task
) -> Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]:
    """Return the function from samples, targets and outputs to what `Task.losses` returns."""
    if isinstance(model.loss, Loss):
        return partial(model.loss.losses, task)
    activation = inspection.last_activation(model) if task.has_classes else ""
    return partial(task.losses, activation=activation)


class Trainer:
    """Trains `model` as `train_config` says. `start` resets all state of an earlier node."""

    def __init__(self, model: keras.Model, task: Task, train_config: TrainConfig) -> None:
        self.model, self._task, self._config = model, task, train_config
        self._loss_function = loss_function(model, task)
        proximal = model.trainable_variables if train_config.proximal_mu else []
        self._anchors = [
            (weight, tf.Variable(weight.value, trainable=False)) for weight in proximal
        ]
        clipping = {"tensor": "clipnorm", "global": "global_clipnorm"}[train_config.clip_mode]
        options = {
            "learning_rate": train_config.learning_rate,
            clipping: train_config.clip_norm or None,
        }
        self._optimizer = keras.optimizers.get(train_config.optimizer.keras_config(**options))
        self._optimizer.build(model.trainable_variables)
        self._fresh_optimizer = self.optimizer_state()
        weights = {id(weight) for weight in model.weights}
        self.random_states = [v for v in model.variables if id(v) not in weights]
        sample_shape = tuple(model.input_shape[1:])
        self._chunk_steps = max(
            1, _CHUNK_VALUES // (train_config.batch_size * math.prod(sample_shape))
        )
        x, y = signature(model, task)
        bounds, rates = tf.TensorSpec((None,), tf.int32), tf.TensorSpec((None,), tf.float32)
        self._loop = traced(self._steps, x, y, bounds, rates)
        self._compiled_gradient = traced(self._gradient, x, y)
        self._compiled_statistics = traced(self._statistics, x)

    def optimizer_state(self) -> list[NDArray]:
        """Return the optimizer's step count and slots."""
        return [np.asarray(variable.numpy()) for variable in self._optimizer.variables]

    def start(
        self,
        weights: Sequence[NDArray],
        optimizer_state: Sequence[NDArray] | None,
        rng: np.random.Generator,
    ) -> None:
        """Set the weights and the optimizer (fresh, without a state), and reseed dropout."""
        assign(self.model.weights, weights)
        for weight, anchor in self._anchors:
            anchor.assign(weight.value)
        assign(self._optimizer.variables, optimizer_state or self._fresh_optimizer)
        seeds = [np.array([rng.integers(2**31), 0], state.dtype) for state in self.random_states]
        assign(self.random_states, seeds)

    def train(
        self,
        fetch: Callable[[NDArray], tuple[NDArray, NDArray]],
        batches: Sequence[NDArray],
        rates: NDArray,
    ) -> float:
        """Take a step on each batch of positions, which `fetch` turns into samples and labels.

        Return the mean loss of the examples, each before its own step.
        """
        total = 0.0
        for first in range(0, len(batches), self._chunk_steps):
            chunk = slice(first, first + self._chunk_steps)
            samples, labels = fetch(np.concatenate(batches[chunk]))
            bounds = np.cumsum([0, *map(len, batches[chunk])], dtype=np.int32)
            total += float(
                self._loop(np.asarray(samples, np.float32), labels, bounds, rates[chunk])
            )
        return total / max(sum(map(len, batches)), 1)

    def gradient(self, samples: NDArray, labels: NDArray) -> list[NDArray]:
        """Return the gradient of one batch's loss, for the trainable weights in their order."""
        return [
            np.asarray(part)
            for part in self._compiled_gradient(np.asarray(samples, np.float32), labels)
        ]

    def take_statistics(self, batches: Sequence[NDArray]) -> None:
        """Set the batch-norm statistics to their mean over some batches, and train nothing."""
        found = [self._compiled_statistics(np.asarray(batch, np.float32)) for batch in batches]
        means = [np.mean(values, axis=0) for values in zip(*found, strict=True)]
        assign(self._statistics_variables(), means)

    def _statistics_variables(self) -> list[keras.Variable]:
        return [
            v
            for n in inspection.batch_norms(self.model)
            for v in (n.moving_mean, n.moving_variance)
        ]

    def _statistics(self, x: tf.Tensor) -> list[tf.Tensor]:
        usual = [(layer, layer.momentum) for layer in inspection.batch_norms(self.model)]
        try:
            for layer, _ in usual:
                layer.momentum = 0.0
            self.model(x, training=True)
        finally:
            for layer, momentum in usual:
                layer.momentum = momentum
        return [tf.identity(variable.value) for variable in self._statistics_variables()]

    def _gradient(self, x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
        trainable = {id(weight) for weight in self.model.trainable_weights}
        weights = [weight for weight in self.model.weights if id(weight) in trainable]
        with tf.GradientTape() as tape:
            loss, _ = self._loss(x, y)
        pairs = zip(tape.gradient(loss, weights), weights, strict=True)
        return [tf.zeros_like(w) if g is None else tf.convert_to_tensor(g) for g, w in pairs]

    def losses(self, x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the examples' losses as training weighs them, and as they are reported."""
        losses, reported = self._loss_function(x, y, self.model(x, training=True))
        if self._config.class_weights:
            weights = self._task.balanced_weights(y)
            losses *= tf.reduce_mean(weights, list(range(losses.shape.rank, weights.shape.rank)))
        return losses, reported

    def _loss(self, x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return what training minimizes, and each example's loss as it is reported."""
        losses, reported = self.losses(x, y)
        penalties = [tf.cast(tf.reduce_sum(p), tf.float32) for p in self.model.losses]
        return tf.add_n([tf.reduce_mean(losses), *penalties]), reported

    def _proximal_term(self) -> list[tf.Tensor]:
        """Return FedProx's (μ/2)·‖w − w₀‖² (Li et al., 2020), in parts."""
        distances = (tf.nn.l2_loss(weight.value - anchor) for weight, anchor in self._anchors)
        return [self._config.proximal_mu * tf.cast(part, tf.float32) for part in distances]

    def _steps(self, x: tf.Tensor, y: tf.Tensor, bounds: tf.Tensor, rates: tf.Tensor) -> tf.Tensor:
        def step(index: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            batch = slice(bounds[index], bounds[index + 1])
            self._optimizer.learning_rate.assign(rates[index])
            with tf.GradientTape() as tape:
                loss, losses = self._loss(x[batch], y[batch])
                loss = sum(self._proximal_term(), loss)
            variables = self.model.trainable_variables
            self._optimizer.apply(tape.gradient(loss, variables), variables)
            return index + 1, total + tf.reduce_sum(losses)

        def more(index: tf.Tensor, _total: tf.Tensor) -> tf.Tensor:
            return index < tf.size(rates)

        return tf.while_loop(more, step, (0, 0.0), parallel_iterations=1)[1]
