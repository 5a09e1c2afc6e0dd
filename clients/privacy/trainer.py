"""The compiled training loop of DP-SGD."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from clients.backend import keras, tf
from clients.privacy.checks import check_private
from clients.privacy.clipping import clipped_sum
from clients.privacy.sampling import fill_gaussian
from clients.tasks import Task
from clients.training.config import TrainConfig
from clients.training.loop import Trainer, signature, traced
from thinwire_link.common.keystream import KeyStream


class PrivateTrainer(Trainer):
    """Steps along (Σᵢ clip(gᵢ) + N(0, σ²C²))/B, for the clip C and the expected batch size B.

    The optimizer sees only that, so whatever it does with it costs no privacy.
    """

    def __init__(self, model: keras.Model, task: Task, train_config: TrainConfig) -> None:
        check_private(model)
        super().__init__(model, task, train_config)
        assert train_config.privacy
        self._clip = train_config.privacy.clip
        sizes = [math.prod(weight.shape) for weight in model.trainable_variables]
        self._noise = np.empty((sum(sizes) + 1) // 2 * 2, np.float32)
        self._noise_by_weight = np.split(self._noise, np.cumsum(sizes))[:-1]
        self._source: tuple[float, KeyStream]
        bounds, each = tf.TensorSpec((None,), tf.int32), tf.TensorSpec((None,), tf.float32)
        self._private_loop = traced(
            self._private_steps, *signature(model, task), bounds, each, each
        )

    def train_privately(
        self,
        fetch: Callable[[NDArray], tuple[NDArray, NDArray]],
        batches: Sequence[NDArray],
        rates: NDArray,
        *,
        batch_size: int,
        noise: float,
        stream: KeyStream,
    ) -> None:
        """Take a step on each batch, with the noise multiplier `noise` and noise from `stream`."""
        self._source = noise * self._clip / batch_size, stream
        for first in range(0, len(batches), self._chunk_steps):
            chunk = batches[first : first + self._chunk_steps]
            # Many layers fail on an empty batch, so it gets a sample whose weight is 0.
            # That sample may be one without a class.
            weights = np.array([bool(len(batch)) / batch_size for batch in chunk], np.float32)
            chunk = [batch if len(batch) else np.zeros(1, np.int64) for batch in chunk]
            samples, labels = fetch(np.concatenate(chunk))
            self._private_loop(
                np.asarray(samples, np.float32),
                np.maximum(labels, 0) if self._task.has_classes else labels,
                np.cumsum([0, *map(len, chunk)], dtype=np.int32),
                rates[first : first + len(chunk)],
                weights,
            )

    def _draw_noise(self) -> list[NDArray]:
        fill_gaussian(self._noise, *self._source)
        return self._noise_by_weight

    def _sample_losses(self, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        losses = self.losses(x, y)[0]
        return tf.reduce_mean(losses, axis=list(range(1, losses.shape.rank)))

    def _private_steps(
        self,
        x: tf.Tensor,
        y: tf.Tensor,
        bounds: tf.Tensor,
        rates: tf.Tensor,
        weights: tf.Tensor,
    ) -> tf.Tensor:
        variables = self.model.trainable_variables

        def step(index: tf.Tensor) -> list[tf.Tensor]:
            batch = slice(bounds[index], bounds[index + 1])
            sums = clipped_sum(self.model, self._sample_losses, x[batch], y[batch], self._clip)
            # TensorFlow's own generators are not cryptographic.
            noises = tf.numpy_function(self._draw_noise, [], [tf.float32] * len(variables))
            gradients = [
                tf.cast(weights[index] * part + tf.reshape(noise, weight.shape), weight.dtype)
                for part, noise, weight in zip(
                    sums, tf.nest.flatten(noises), variables, strict=True
                )
            ]
            for place, (weight, anchor) in enumerate(self._anchors):
                gradients[place] += self._config.proximal_mu * (weight.value - anchor)
            self._optimizer.learning_rate.assign(rates[index])
            self._optimizer.apply(gradients, variables)
            return [index + 1]

        return tf.while_loop(lambda i: i < tf.size(rates), step, [0], parallel_iterations=1)[0]
