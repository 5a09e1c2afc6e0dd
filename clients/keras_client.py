"""The Flower `NumPyClient` that trains a Keras model on one shard."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar
from numpy.typing import NDArray

from clients.backend import keras
from clients.data import Dataset
from clients.data.scaling import full_scale
from clients.data.windows import values_of
from clients.privacy.sampling import poisson_batches
from clients.privacy.trainer import PrivateTrainer
from clients.shards import Plan, rebalanced
from clients.training.augmentation import Changes, augment
from clients.training.config import TrainConfig
from clients.training.evaluation import Evaluator, Score, set_weights
from clients.training.loop import Trainer
from thinwire_link.common.errors import InputError
from thinwire_link.common.keystream import KeyStream
from thinwire_link.common.randomness import generator
from thinwire_link.common.records import SERVER_ROUND

if TYPE_CHECKING:
    from clients.privacy.accounting import Steps

PROBE_SAMPLES = 16
"""So many samples show whether a model that is not scored otherwise has diverged."""
STATISTICS_BATCHES = 4
"""The most batches on which batch-norm statistics are taken afresh."""
WHOLE_TEST_SET = "whole-test-set"
"""In the config of `evaluate`: take all test samples, and not the node's own."""


@dataclass(frozen=True)
class ModelCache:
    """The data, the model and its compiled functions, which all nodes of a process share."""

    data: Dataset
    plan: Plan
    model: keras.Model
    train_config: TrainConfig
    seed: int = 0

    @cached_property
    def trainer(self) -> Trainer:
        """The compiled training loop."""
        kind = PrivateTrainer if self.train_config.privacy else Trainer
        return kind(self.model, self.data.task, self.train_config)

    @cached_property
    def evaluator(self) -> Evaluator:
        """The compiled evaluation."""
        return Evaluator(self.model, self.data.task)

    @cached_property
    def full_scale(self) -> Sequence[float]:
        """The range of values that augmentation stays within."""
        return self.data.full_scale or full_scale(values_of(self.data.x_train))


class KerasClient(NumPyClient):
    """Trains and evaluates a model on one node's samples, independently of other nodes.

    Args:
        cache: The data and the model.
        shard: The node's number, from 0.
        evaluations: What `evaluate` scores: the node's training samples (`self`), the test samples
            that all nodes share (`shared`), and its own test samples, by class (`classes`).
        optimizer_state: The optimizer's variables, or None for a fresh optimizer. `fit` leaves
            their new values in the attribute of this name.
    """

    def __init__(
        self,
        cache: ModelCache,
        shard: int,
        *,
        evaluations: Collection[str] = ("self", "shared", "classes"),
        optimizer_state: NDArrays | None = None,
    ) -> None:
        self.cache = cache
        self.shard = shard
        self.evaluations = evaluations
        self.optimizer_state = optimizer_state

    def get_parameters(self, config: dict[str, Scalar]) -> NDArrays:
        """Return the weights that the model has now."""
        return [np.asarray(array) for array in self.cache.model.get_weights()]

    def fit(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[NDArrays, int, dict[str, Scalar]]:
        """Train for one round. The count returned is of the examples left after rebalancing."""
        start = time.perf_counter()
        cache, train_config = self.cache, self.cache.train_config
        self._refuse_if_private("training without noise")
        shard = cache.plan.shards[self.shard]
        server_round = int(config.get(SERVER_ROUND, 1))

        def rng(purpose: str) -> np.random.Generator:
            return generator(cache.seed, purpose, server_round, self.shard)

        kept = np.arange(len(shard.train))
        if train_config.rebalance:
            kept = rebalanced(shard.labels, cache.data.num_classes, rng("rebalance"))
        batches = [kept[batch] for batch in train_config.batches(len(kept), rng("batches"))]
        fetch = self._fetcher(rng("augment"))
        cache.trainer.start(parameters, self.optimizer_state, rng("dropout"))
        loss = cache.trainer.train(fetch, batches, train_config.rates(server_round, len(batches)))
        self.optimizer_state = cache.trainer.optimizer_state()
        weights = self.get_parameters({})
        return weights, len(kept), {"loss": loss, "train-s": time.perf_counter() - start}

    def fit_privately(
        self, parameters: NDArrays, server_round: int, steps: "Steps", stream: KeyStream
    ) -> tuple[NDArrays, int, dict[str, Scalar]]:
        """Do as `fit` by DP-SGD, and report no loss. All randomness comes from `stream`.

        That includes dropout and augmentation, whose draws depend on who else is in a batch.
        """
        start, trainer, train_config = (
            time.perf_counter(),
            self.cache.trainer,
            self.cache.train_config,
        )
        assert isinstance(trainer, PrivateTrainer)
        examples = len(self.cache.plan.shards[self.shard].train)
        rng = np.random.default_rng(stream.words(4, "u8"))
        trainer.start(parameters, self.optimizer_state, rng)
        trainer.train_privately(
            self._fetcher(rng),
            poisson_batches(examples, steps.rate, steps.count, stream),
            train_config.rates(server_round, steps.count),
            batch_size=min(train_config.batch_size, examples),
            noise=steps.noise,
            stream=stream,
        )
        self.optimizer_state = trainer.optimizer_state()
        return self.get_parameters({}), examples, {"train-s": time.perf_counter() - start}

    def _refuse_if_private(self, request: str) -> None:
        if self.cache.train_config.privacy:
            raise InputError(f"privacy: the node was asked for {request}")

    def _fetcher(self, rng: np.random.Generator) -> Callable[[NDArray], tuple[NDArray, NDArray]]:
        """Return a function from positions in the shard to samples and targets."""
        cache, shard = self.cache, self.cache.plan.shards[self.shard]

        def fetch(positions: NDArray) -> tuple[NDArray, NDArray]:
            samples = cache.data.x_train[shard.train[positions]]
            if cache.train_config.augment:
                samples = augment(samples, Changes.draw(len(samples), rng), cache.full_scale)
            return samples, shard.targets(cache.data, positions)

        return fetch

    def with_statistics(self, parameters: NDArrays) -> NDArrays:
        """Return the weights with batch-norm statistics that were taken on them."""
        cache, shard = self.cache, self.cache.plan.shards[self.shard]
        rng = generator(cache.seed, "statistics", 0, self.shard)
        if not len(shard.train):
            return parameters
        batches = cache.train_config.batches(len(shard.train), rng)[:STATISTICS_BATCHES]
        cache.trainer.start(parameters, None, rng)
        cache.trainer.take_statistics([cache.data.x_train[shard.train[rows]] for rows in batches])
        return self.get_parameters({})

    def gradient(self, parameters: NDArrays, server_round: int) -> NDArrays:
        """Return the gradient of the loss on one batch, for the trainable weights."""
        self._refuse_if_private("a gradient without noise")
        cache, shard = self.cache, self.cache.plan.shards[self.shard]
        rng = generator(cache.seed, "gradient", server_round, self.shard)
        batch = rng.permutation(len(shard.train))[: cache.train_config.batch_size]
        cache.trainer.start(parameters, None, rng)
        return cache.trainer.gradient(
            cache.data.x_train[shard.train[batch]], shard.targets(cache.data, batch)
        )

    def validation(self, parameters: NDArrays) -> Score:
        """Score the weights on the validation samples, which all nodes share."""
        cache, indices = self.cache, self.cache.plan.validation
        set_weights(cache.model, parameters)
        return cache.evaluator.score(cache.data.x_train, indices, cache.data.y_train[indices])

    def evaluate(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[float, int, dict[str, Scalar]]:
        """Score the weights. The loss and count returned are of the node's test samples.

        The metrics are the loss and the task's `node_metric`, with `self-` and with `shared-` in
        front, and the task's `node_report` of the node's test samples.
        """
        data, plan, score = self.cache.data, self.cache.plan, self.cache.evaluator.score
        shard, shared, key = plan.shards[self.shard], plan.shared_evaluation, data.task.node_metric
        set_weights(self.cache.model, parameters)
        metrics: dict[str, Scalar] = {}
        for name, x, indices, targets in (
            ("self", data.x_train, shard.train, shard.targets(data)),
            ("shared", data.x_test, shared, data.y_test[shared]),
        ):
            if name in self.evaluations and len(indices):
                result = score(x, indices, targets)
                metrics |= {f"{name}-loss": result.loss, f"{name}-{key}": result.metrics[key]}
        whole = bool(config.get(WHOLE_TEST_SET))
        if not (whole or "classes" in self.evaluations):
            return float("nan"), 0, metrics
        tested = np.arange(len(data.y_test)) if whole else shard.evaluation
        result = score(data.x_test, tested, targets := data.y_test[tested])
        metrics |= data.task.node_report(targets, result.predictions, full=whole)
        return result.loss, len(tested), metrics

    def has_diverged(self, parameters: NDArrays) -> bool:
        """Whether the weights' loss on a few of the node's samples is NaN or infinite."""
        cache, shard, few = self.cache, self.cache.plan.shards[self.shard], slice(PROBE_SAMPLES)
        set_weights(cache.model, parameters)
        score = cache.evaluator.score(
            cache.data.x_train, shard.train[few], shard.targets(cache.data, few)
        )
        return len(shard.train) > 0 and not np.isfinite(score.loss)
