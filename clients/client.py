"""The Flower `NumPyClient` that trains a model on one shard."""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar
from numpy.typing import NDArray

from clients.data import Dataset
from clients.data.dataset import has_targets
from clients.data.windows import Samples, subset
from clients.learner import Batches, Learner, Noise, Score
from clients.privacy.sampling import spaced_batches
from clients.shards import Plan, rebalanced
from thinwire_link.common.errors import InputError
from thinwire_link.common.randomness import generator
from thinwire_link.common.records import SERVER_ROUND

if TYPE_CHECKING:
    from clients.privacy.ledger import PaidRound

PROBE_SAMPLES = 16
"""So many samples show whether a model that is not scored otherwise has diverged."""
STATISTICS_BATCHES = 4
"""The most batches on which batch-norm statistics are taken afresh."""
WHOLE_TEST_SET = "whole-test-set"
"""In the config of `evaluate`: take all test samples, and not the node's own."""


class ShardClient(NumPyClient):
    """Trains and evaluates a model on one node's samples, independently of other nodes.

    Args:
        shard: The node's number in the `plan`, from 0.
        evaluations: What `evaluate` scores: the node's training samples (`self`), the test samples
            that all nodes share (`shared`), and its own test samples, by class (`classes`).
        optimizer_state: The optimizer's variables, or None for a fresh optimizer. `fit` leaves
            their new values in the attribute of this name.
    """

    def __init__(
        self,
        learner: Learner,
        data: Dataset,
        plan: Plan,
        shard: int,
        *,
        seed: int = 0,
        evaluations: Collection[str] = ("self", "shared", "classes"),
        optimizer_state: NDArrays | None = None,
    ) -> None:
        self.learner = learner
        self.data = data
        self.shard = shard
        self.evaluations = evaluations
        self.optimizer_state = optimizer_state
        self._plan = plan
        self.own = plan.shards[shard]
        self._seed = seed
        self._config = learner.train_config

    def _rng(self, purpose: str, server_round: int) -> np.random.Generator:
        return generator(self._seed, purpose, server_round, self.shard)

    def get_parameters(self, config: dict[str, Scalar]) -> NDArrays:
        """Return the first model."""
        return list(self.learner.initial.values())

    def fit(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[NDArrays, int, dict[str, Scalar]]:
        """Train for one round. The count returned is of the examples left after rebalancing."""
        start = time.perf_counter()
        self._refuse_if_private("training without noise")
        number = int(config.get(SERVER_ROUND, 1))
        kept = np.arange(len(self.own.train))
        if self._config.rebalance:
            rng = self._rng("rebalance", number)
            kept = rebalanced(self.own.labels, self.data.num_classes, rng)
        places = self._config.batches(len(kept), self._rng("batches", number))
        batches = Batches(
            self._fetcher(self._rng("augment", number)),
            [kept[batch] for batch in places],
            self._config.rates(number, len(places)),
        )
        dropout = self._rng("dropout", number)
        trained = self.learner.train(parameters, self.optimizer_state, batches, dropout)
        self.optimizer_state = trained.optimizer_state
        seconds = time.perf_counter() - start
        return trained.weights, len(kept), {"loss": trained.loss, "train-s": seconds}

    def fit_privately(
        self, parameters: NDArrays, server_round: int, paid: "PaidRound"
    ) -> tuple[NDArrays, int, dict[str, Scalar]]:
        """Do as `fit` by DP-SGD, and report no loss. All randomness comes from the round's stream.

        That includes dropout and augmentation, whose draws depend on who else is in a batch.
        """
        start = time.perf_counter()
        steps = paid.steps
        examples = len(self.own.train)
        usable = has_targets(self.own.targets(self.data))
        rng = np.random.default_rng(paid.stream.words(4, "u8"))
        drawn = spaced_batches(examples, paid.spacing, steps.rate, steps.count, paid.stream)
        config = replace(self._config, learning_rate=paid.learning_rate)
        batches = Batches(
            self._fetcher(rng),
            [batch[usable[batch]] for batch in drawn],
            config.rates(server_round, steps.count),
        )
        batch_size = min(config.batch_size, math.ceil(examples / paid.spacing))
        noise = Noise(steps.noise, batch_size, paid.stream)
        state = self.optimizer_state
        trained = self.learner.train_privately(parameters, state, batches, rng, noise)
        self.optimizer_state = trained.optimizer_state
        return trained.weights, examples, {"train-s": time.perf_counter() - start}

    def fine_tuned(self, parameters: NDArrays, epochs: int) -> NDArrays:
        """Return a copy that is trained for this node alone, at a rate that falls to 0."""
        config = replace(self._config, epochs=epochs, steps=0)
        rng = self._rng("personal", 0)
        places = config.batches(len(self.own.train), rng)
        rates = np.linspace(config.learning_rate, 0, len(places), endpoint=False, dtype=np.float32)
        batches = Batches(self._fetcher(rng), places, rates)
        return self.learner.train(parameters, None, batches, rng).weights

    @property
    def held_out(self) -> tuple[Samples, NDArray]:
        """The node's own test samples, and their targets."""
        tested = self.own.evaluation
        return subset(self.data.x_test, tested), self.data.y_test[tested]

    def _refuse_if_private(self, request: str) -> None:
        if self._config.privacy:
            raise InputError(f"privacy: the node was asked for {request}")

    def _samples(self, positions: NDArray) -> tuple[NDArray, NDArray]:
        x = self.data.x_train[self.own.train[positions]]
        return x, self.own.targets(self.data, positions)

    def _fetcher(self, rng: np.random.Generator) -> Callable[[NDArray], tuple[NDArray, NDArray]]:
        """Return a function from positions in the shard to samples and targets."""
        if not self._config.augment:
            return self._samples
        from clients.training.augmentation import Changes, augment

        def fetch(positions: NDArray) -> tuple[NDArray, NDArray]:
            x, y = self._samples(positions)
            return augment(x, Changes.draw(len(x), rng), self.data.value_range), y

        return fetch

    def with_statistics(self, parameters: NDArrays) -> NDArrays:
        """Return the weights with batch-norm statistics that were taken on them."""
        if not len(self.own.train):
            return parameters
        rng = self._rng("statistics", 0)
        places = self._config.batches(len(self.own.train), rng)[:STATISTICS_BATCHES]
        return self.learner.with_statistics(parameters, [self._samples(p)[0] for p in places], rng)

    def gradient(self, parameters: NDArrays, server_round: int) -> NDArrays:
        """Return the gradient of the loss on one batch, for the trainable weights."""
        self._refuse_if_private("a gradient without noise")
        rng = self._rng("gradient", server_round)
        batch = rng.permutation(len(self.own.train))[: self._config.batch_size]
        return self.learner.gradient(parameters, *self._samples(batch), rng)

    def validation(self, parameters: NDArrays) -> Score:
        """Score the weights on the validation samples, which all nodes share."""
        held = self._plan.validation
        return self.learner.score(parameters, self.data.x_train, held, self.data.y_train[held])

    def evaluate(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[float, int, dict[str, Scalar]]:
        """Score the weights. The loss and count returned are of the node's test samples.

        The metrics are the loss and the task's `node_metric`, with `self-` and with `shared-` in
        front, and the task's `node_report` of the node's test samples.
        """
        data = self.data
        shared = self._plan.shared_evaluation
        key = data.task.node_metric
        metrics: dict[str, Scalar] = {}
        for name, x, indices, targets in (
            ("self", data.x_train, self.own.train, self.own.targets(data)),
            ("shared", data.x_test, shared, data.y_test[shared]),
        ):
            if name in self.evaluations and len(indices):
                score = self.learner.score(parameters, x, indices, targets)
                metrics |= {f"{name}-loss": score.loss, f"{name}-{key}": score.metrics[key]}
        whole = bool(config.get(WHOLE_TEST_SET))
        if not (whole or "classes" in self.evaluations):
            return float("nan"), 0, metrics
        tested = np.arange(len(data.y_test)) if whole else self.own.evaluation
        targets = data.y_test[tested]
        score = self.learner.score(parameters, data.x_test, tested, targets)
        metrics |= data.task.node_report(targets, score.predictions, full=whole)
        return score.loss, len(tested), metrics

    def has_diverged(self, parameters: NDArrays) -> bool:
        """Whether the weights' loss on a few of the node's samples is NaN or infinite."""
        few = self.own.train[:PROBE_SAMPLES]
        targets = self.own.targets(self.data, slice(PROBE_SAMPLES))
        score = self.learner.score(parameters, self.data.x_train, few, targets)
        return len(few) > 0 and not np.isfinite(score.loss)
