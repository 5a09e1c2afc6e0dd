"""The `Learner` that trains a Keras model on TensorFlow."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from clients.backend import keras
from clients.learner import Answers, Arrays, Batches, Learner, Noise, Trained
from clients.models import inspection
from clients.models.building import ModelSpec, build_model, check_usable, for_user
from clients.privacy.checks import check_private
from clients.privacy.trainer import PrivateTrainer
from clients.training.config import TrainConfig
from clients.training.evaluation import Evaluator, set_weights
from clients.training.loop import Trainer
from thinwire_link.protocol.layout import ModelLayout


class KerasLearner(Learner):
    """Holds one Keras model and its compiled functions.

    Arrays are named by their position, since Keras' own names differ between builds.
    """

    def __init__(self, spec: ModelSpec, train_config: TrainConfig) -> None:
        self.task = spec.task
        self.train_config = train_config
        self.model = build_model(spec)
        self.initial = {str(place): array for place, array in enumerate(self._weights())}
        self.layout = layout_of(self.model)
        self.has_own_loss = bool(self.model.loss)
        self.spec = spec

    @property
    def network(self) -> keras.Model:
        """The network as its function or file gave it, without what is wrapped around it."""
        self.model.set_weights(list(self.initial.values()))
        [inner] = (layer for layer in self.model.layers if isinstance(layer, keras.Model))
        return inner.layers[-1] if self.spec.input_shapes else inner

    @cached_property
    def trainer(self) -> Trainer:
        """The compiled training loop."""
        kind = PrivateTrainer if self.train_config.privacy else Trainer
        return kind(self.model, self.task, self.train_config)

    @cached_property
    def evaluator(self) -> Evaluator:
        """The compiled scoring."""
        return Evaluator(self.model, self.task, class_weights=self.train_config.class_weights)

    def _weights(self) -> list[NDArray]:
        return [np.asarray(array) for array in self.model.get_weights()]

    @property
    def outline(self) -> list[str]:
        """The kinds of the layers, and the shapes of the arrays."""
        return [*_kinds(self.model), *super().outline]

    def check(self) -> None:
        """Take a gradient and save the model, and see that DP-SGD could train it."""
        check_usable(self.model, self.spec)
        if self.train_config.privacy:
            check_private(self.model)

    def train(
        self, weights: Arrays, state: Arrays | None, batches: Batches, rng: np.random.Generator
    ) -> Trained:
        """Run the compiled training loop."""
        self.trainer.start(weights, state, rng)
        loss = self.trainer.train(batches.fetch, batches.positions, batches.rates)
        return Trained(self._weights(), self.trainer.optimizer_state(), loss)

    def train_privately(
        self,
        weights: Arrays,
        state: Arrays | None,
        batches: Batches,
        rng: np.random.Generator,
        noise: Noise,
    ) -> Trained:
        """Run the compiled loop of DP-SGD."""
        assert isinstance(self.trainer, PrivateTrainer)
        self.trainer.start(weights, state, rng)
        self.trainer.train_privately(
            batches.fetch,
            batches.positions,
            batches.rates,
            batch_size=noise.batch_size,
            noise=noise.multiplier,
            stream=noise.stream,
        )
        return Trained(self._weights(), self.trainer.optimizer_state())

    def gradient(
        self, weights: Arrays, x: NDArray, y: NDArray, rng: np.random.Generator
    ) -> list[NDArray]:
        """Return the gradient, with dropout drawn from `rng`."""
        self.trainer.start(weights, None, rng)
        return self.trainer.gradient(x, y)

    def with_statistics(
        self, weights: Arrays, batches: Sequence[NDArray], rng: np.random.Generator
    ) -> list[NDArray]:
        """Set each layer's statistics to their mean over the batches."""
        self.trainer.start(weights, None, rng)
        self.trainer.take_statistics(batches)
        return self._weights()

    def answering(self, weights: Arrays) -> Callable[[NDArray, NDArray], Answers]:
        """Give the model these weights."""
        set_weights(self.model, weights)
        return self.evaluator.answers

    def losses_of(self, x: NDArray, y: NDArray, outputs: NDArray) -> Answers:
        """Apply the model's loss."""
        return self.evaluator.losses_of(x, y, outputs)

    def save(self, weights: Arrays, path: Path) -> None:
        """Write a `.keras` file that takes raw samples."""
        set_weights(self.model, weights)
        for_user(self.model, self.spec.input_shapes).save(path)


def layout_of(model: keras.Model) -> ModelLayout:
    """Return a model's layout. All that is not trainable bypasses the codecs."""
    names = {id(weight): str(place) for place, weight in enumerate(model.weights)}
    trainable = {id(weight) for weight in model.trainable_weights}
    exact = frozenset(name for key, name in names.items() if key not in trainable)
    frozen = exact.intersection(names[key] for key in _frozen(model))
    norms = inspection.batch_norms(model)
    statistics = tuple((names[id(n.moving_mean)], names[id(n.moving_variance)]) for n in norms)
    return ModelLayout(exact, frozen, statistics)


def _frozen(layer: keras.Layer) -> set[int]:
    if not layer.trainable:
        return {id(weight) for weight in layer.weights}
    return {found for part in getattr(layer, "layers", []) for found in _frozen(part)}


def _kinds(layer: keras.Layer) -> list[str]:
    if inner := getattr(layer, "layers", None):
        return [kind for part in inner for kind in _kinds(part)]
    activation = getattr(getattr(layer, "activation", None), "__name__", "")
    sizes = [getattr(layer, name, None) for name in ("rate", "strides", "trainable")]
    return [f"{type(layer).__name__} {activation} {sizes}"]
