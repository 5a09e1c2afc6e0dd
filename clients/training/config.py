"""The settings of local training, and the batches and learning rates that follow from them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from clients.privacy import DPSGD
from clients.training.optimizers import SGD, Optimizer


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """How a node trains in one round.

    `steps` above 0 overrides `epochs`. The learning rate is multiplied by `decay` every
    `decay_steps`. `clip_norm` above 0 bounds the gradient's norm, by tensor or as a whole.
    `rebalance` undersamples each class to the size of the smallest, and `class_weights`
    weighs the loss to the same end. `proximal_mu` is FedProx's μ. With `privacy`, `batch_size`
    is the mean size of the batches, and with `rate_follows_noise` each node chooses its own rate.
    """

    epochs: int = 1
    steps: int = 0
    batch_size: int = 32
    optimizer: Optimizer = field(default_factory=SGD)
    learning_rate: float = SGD.default_rate
    decay: float = 1.0
    decay_steps: int = 0
    clip_norm: float = 0.0
    clip_mode: Literal["tensor", "global"] = "tensor"
    rebalance: bool = False
    augment: bool = False
    class_weights: bool = False
    proximal_mu: float = 0.0
    privacy: DPSGD | None = None
    rate_follows_noise: bool = False

    def batches(self, examples: int, rng: np.random.Generator) -> list[NDArray]:
        """Return the positions in each batch of one round.

        An epoch uses every example once, so its last batch may be short. Steps use full batches,
        and reshuffle when too few examples are left for one.
        """
        if not examples:
            return []
        size = min(self.batch_size, examples)

        def epoch(starts: range) -> Iterator[NDArray]:
            order = rng.permutation(examples)
            return (order[start : start + size] for start in starts)

        if self.steps:
            endless = (
                batch for _ in count() for batch in epoch(range(0, examples - size + 1, size))
            )
            return list(islice(endless, self.steps))
        return [batch for _ in range(self.epochs) for batch in epoch(range(0, examples, size))]

    def steps_per_round(self, examples: int) -> int:
        """Return the number of batches in one round."""
        return self.steps or self.epochs * math.ceil(examples / self.batch_size)

    def work(self, examples: int) -> int:
        """Return the number of examples in all batches of one round."""
        return self.steps * min(self.batch_size, examples) if self.steps else self.epochs * examples

    def rates(self, server_round: int, steps: int) -> NDArray[np.float32]:
        """Return η₀·γ^floor(step/T) for each step of a round; T = 0 stands for one round.

        Steps count from the start of the run, as if the node had trained in every round.

        >>> TrainConfig(learning_rate=1.0, decay=0.5, decay_steps=2).rates(server_round=2, steps=3)
        array([0.5 , 0.25, 0.25], dtype=float32)
        """
        step = (server_round - 1) * steps + np.arange(steps)
        periods = step // (self.decay_steps or max(steps, 1))
        return np.asarray(self.learning_rate * self.decay**periods, np.float32)
