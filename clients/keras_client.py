"""The Flower `NumPyClient` that trains a Keras model on one shard."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar
from numpy.typing import NDArray

from clients.backend import keras
from clients.data import Dataset
from clients.data.scaling import full_scale
from clients.shards import Plan, rebalanced
from clients.training.augmentation import Changes, augment
from clients.training.config import TrainConfig
from clients.training.evaluation import Evaluator, Score
from clients.training.loop import Trainer, assign
from thinwire_link.common.randomness import generator
from thinwire_link.common.records import SERVER_ROUND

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
        return Trainer(self.model, self.train_config)

    @cached_property
    def evaluator(self) -> Evaluator:
        """The compiled evaluation."""
        return Evaluator(self.model)

    @cached_property
    def full_scale(self) -> tuple[float, float]:
        """The range of values that augmentation stays within."""
        return self.data.full_scale or full_scale(self.data.x_train)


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
        shard = cache.plan.shards[self.shard]
        server_round = int(config.get(SERVER_ROUND, 1))

        def rng(purpose: str) -> np.random.Generator:
            return generator(cache.seed, purpose, server_round, self.shard)

        kept = np.arange(len(shard.train))
        if train_config.rebalance:
            kept = rebalanced(shard.labels, cache.data.num_classes, rng("rebalance"))
        batches = [kept[batch] for batch in train_config.batches(len(kept), rng("batches"))]
        changes = rng("augment")

        def fetch(positions: NDArray) -> tuple[NDArray, NDArray]:
            samples = cache.data.x_train[shard.train[positions]]
            if train_config.augment:
                samples = augment(samples, Changes.draw(len(samples), changes), cache.full_scale)
            return samples, shard.labels[positions]

        cache.trainer.start(parameters, self.optimizer_state, rng("dropout"))
        loss = cache.trainer.train(fetch, batches, train_config.rates(server_round, len(batches)))
        self.optimizer_state = cache.trainer.optimizer_state()
        weights = self.get_parameters({})
        return weights, len(kept), {"loss": loss, "train-s": time.perf_counter() - start}

    def gradient(self, parameters: NDArrays, server_round: int) -> NDArrays:
        """Return the gradient of the loss on one batch, for the trainable weights."""
        cache, shard = self.cache, self.cache.plan.shards[self.shard]
        rng = generator(cache.seed, "gradient", server_round, self.shard)
        batch = rng.permutation(len(shard.train))[: cache.train_config.batch_size]
        cache.trainer.start(parameters, None, rng)
        return cache.trainer.gradient(cache.data.x_train[shard.train[batch]], shard.labels[batch])

    def validation(self, parameters: NDArrays) -> Score:
        """Score the weights on the validation samples, which all nodes share."""
        cache, indices = self.cache, self.cache.plan.validation
        assign(cache.model.weights, parameters)
        return cache.evaluator.score(cache.data.x_train, indices, cache.data.y_train[indices])

    def evaluate(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[float, int, dict[str, Scalar]]:
        """Score the weights. The loss and count returned are of the node's test samples.

        The metrics are `self-` and `shared-` `loss` and `accuracy`, and `examples-C` and
        `correct-C` for each class C of the node's test samples.
        """
        data, plan, score = self.cache.data, self.cache.plan, self.cache.evaluator.score
        shard = plan.shards[self.shard]
        assign(self.cache.model.weights, parameters)
        metrics: dict[str, Scalar] = {}
        for name, x, indices, labels in (
            ("self", data.x_train, shard.train, shard.labels),
            ("shared", data.x_test, plan.shared_evaluation, data.y_test[plan.shared_evaluation]),
        ):
            if name in self.evaluations and len(indices):
                result = score(x, indices, labels)
                metrics |= {f"{name}-loss": result.loss, f"{name}-accuracy": result.accuracy}
        whole = bool(config.get(WHOLE_TEST_SET))
        if not (whole or "classes" in self.evaluations):
            return float("nan"), 0, metrics
        tested = np.arange(len(data.y_test)) if whole else shard.evaluation
        result = score(data.x_test, tested, data.y_test[tested])
        for label, (examples, correct) in enumerate(
            zip(result.examples, result.correct, strict=True)
        ):
            metrics |= {f"examples-{label}": int(examples), f"correct-{label}": int(correct)}
        return result.loss, len(tested), metrics
