"""The `Learner`: what trains, scores and saves a model. It takes and gives plain arrays."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from clients.data import Dataset
from clients.data.windows import Samples
from clients.tasks import Task
from clients.training.config import TrainConfig
from thinwire_link.common.errors import InputError
from thinwire_link.common.keystream import KeyStream
from thinwire_link.common.records import Weights
from thinwire_link.protocol.layout import ModelLayout

Arrays = Sequence[NDArray]
"""A model's arrays, in the order of `Learner.initial`."""
Answers = tuple[NDArray, float, NDArray]
"""Of a batch: the outputs, the sum of the reported losses, and each sample's training loss."""
_BATCH_VALUES = 1 << 18


@dataclass(frozen=True)
class Batches:
    """One round of training: the positions in each batch, and each step's learning rate.

    `fetch` turns positions into samples and targets.
    """

    fetch: Callable[[NDArray], tuple[NDArray, NDArray]]
    positions: Sequence[NDArray]
    rates: NDArray


@dataclass(frozen=True)
class Noise:
    """DP-SGD's noise: its `multiplier`, the expected size of a batch, and its source."""

    multiplier: float
    batch_size: int
    stream: KeyStream


@dataclass(frozen=True)
class Trained:
    """A model after training. `loss` is the mean over the examples, each before its own step."""

    weights: list[NDArray]
    optimizer_state: list[NDArray]
    loss: float = math.nan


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


class Learner(ABC):
    """Trains, scores and saves one architecture. No call leaves anything behind for the next.

    So all nodes of a process share one learner. The setting `model` may name a subclass, as
    `module:Class`, which is then made with these arguments.
    """

    initial: Weights
    """The first model, which every machine derives from the seed."""
    layout = ModelLayout()
    has_own_loss = False
    """Whether the user has chosen another loss than the task's."""

    def __init__(self, data: Dataset, train_config: TrainConfig, seed: int) -> None:
        self.task = data.task
        self.train_config = train_config

    @property
    def criterion(self) -> str:
        """The score by which two models are compared."""
        return "loss" if self.has_own_loss else self.task.metric

    @property
    def outline(self) -> list[str]:
        """What tells this architecture from others. A resumed run must have the same."""
        return [f"{array.dtype}{array.shape}" for array in self.initial.values()]

    def check(self) -> None:  # noqa: B027
        """Raise `InputError` if the model could not be trained or saved."""

    @abstractmethod
    def train(
        self, weights: Arrays, state: Arrays | None, batches: Batches, rng: np.random.Generator
    ) -> Trained:
        """Take a step on each batch. Without its `state`, the optimizer starts afresh."""

    def train_privately(
        self,
        weights: Arrays,
        state: Arrays | None,
        batches: Batches,
        rng: np.random.Generator,
        noise: Noise,
    ) -> Trained:
        """Do as `train` by DP-SGD, and measure no loss."""
        raise InputError(f"privacy: {type(self).__name__} cannot train by DP-SGD")

    @abstractmethod
    def gradient(
        self, weights: Arrays, x: NDArray, y: NDArray, rng: np.random.Generator
    ) -> list[NDArray]:
        """Return the gradient of one batch's loss, for the trainable arrays."""

    def with_statistics(
        self, weights: Arrays, batches: Sequence[NDArray], rng: np.random.Generator
    ) -> list[NDArray]:
        """Return the weights with batch-norm statistics that are measured on some samples."""
        return list(weights)

    @abstractmethod
    def answering(self, weights: Arrays) -> Callable[[NDArray, NDArray], Answers]:
        """Return the function from a batch and its targets to `Answers`, until the next call."""

    def losses_of(self, x: NDArray, y: NDArray, outputs: NDArray) -> Answers:
        """Return the `Answers` of outputs that come from elsewhere. The losses may be NaN."""
        return outputs, math.nan, np.full(len(x), math.nan)

    @abstractmethod
    def save(self, weights: Arrays, path: Path) -> None:
        """Write the model as the user gets it."""

    def score(self, weights: Arrays, x: Samples, indices: NDArray, targets: NDArray) -> Score:
        """Score a model on the samples `x[indices]`, which have these `targets`."""
        return scored(self.task, self.answering(weights), x, indices, targets)

    def baseline(self, x: Samples, targets: NDArray) -> tuple[str, Score]:
        """Return the name of the task's plain method, and its score on all samples."""
        name, _ = self.task.baseline(x[:1])
        return name, self.score_of(self.task.baseline_outputs, x, targets)

    def score_of(self, model: Callable[[NDArray], NDArray], x: Samples, targets: NDArray) -> Score:
        """Score another function from samples to outputs, by this model's loss."""

        def answer(samples: NDArray, y: NDArray) -> Answers:
            return self.losses_of(samples, y, model(samples).astype(np.float32))

        return scored(self.task, answer, x, np.arange(len(x)), targets)

    def reconstructing(self, weights: Arrays) -> Callable[[NDArray], NDArray]:
        """Return the function from a batch to its reconstruction, which needs no targets."""
        answer = self.answering(weights)
        return lambda x: answer(x, np.zeros((len(x), 1), np.float32))[0]


def scored(
    task: Task,
    answer: Callable[[NDArray, NDArray], Answers],
    x: Samples,
    indices: NDArray,
    targets: NDArray,
) -> Score:
    """Return the score of what `answer` gives for the samples `x[indices]`, batch by batch."""
    if not len(indices):
        return Score(math.nan, {}, np.zeros(0, np.int64))
    size = max(1, _BATCH_VALUES // math.prod(x.shape[1:]))
    parts = []
    losses = []
    total = 0.0
    for first in range(0, len(indices), size):
        batch = slice(first, first + size)
        samples = x[indices[batch]].astype(np.float32)
        outputs, reported, trained = answer(samples, targets[batch])
        parts.append(task.predictions(samples, outputs))
        losses.append(trained)
        total += reported
    predictions = np.concatenate(parts)
    metrics = task.metrics(targets, predictions)
    return Score(total / len(indices), metrics, predictions, np.concatenate(losses))
