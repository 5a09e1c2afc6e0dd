"""The `Learner` that trains a program on LiteRT. Its optimizers are in NumPy."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from clients.learner import Answers, Arrays, Batches, Learner, Trained
from clients.lite import philox
from clients.lite.graph import Graph
from clients.lite.program import Program
from clients.tasks import Task
from clients.training.config import TrainConfig
from thinwire_link.protocol.layout import ModelLayout

_SEED_MODULUS = 2**31 - 2
"""Keras takes a generator's state modulo this as the seed."""


class LiteLearner(Learner):
    """Gives the results of a `KerasLearner`, up to rounding.

    The graphs take batches of one size. A shorter one is filled with copies, whose weight is 0.
    """

    def __init__(
        self, program: Program, task: Task, train_config: TrainConfig, threads: int = 1
    ) -> None:
        self.task = task
        self.train_config = train_config
        self.program = program
        self._threads = threads
        self._header = header = program.header
        self.has_own_loss = header.has_own_loss
        pairs = tuple((str(mean), str(variance)) for mean, variance, _ in header.statistics)
        exact, frozen = (frozenset(map(str, each)) for each in (header.exact, header.frozen))
        self.layout = ModelLayout(exact, frozen, pairs)
        places = range(len(header.arrays))
        self._unfrozen = [place for place in places if place not in header.frozen]
        self._trainable = [place for place in places if place not in header.exact]
        self.initial = {str(place): array for place, array in enumerate(program.first_weights())}

    @cached_property
    def _step(self) -> Graph:
        return Graph(self.program.part("step"), self._threads)

    @cached_property
    def _answer(self) -> Graph:
        return Graph(self.program.part("answer"), self._threads)

    @property
    def outline(self) -> list[str]:
        """That of the Keras model."""
        return self._header.outline

    def check(self) -> None:
        """Load both graphs."""
        _ = self._step, self._answer

    def _stepper(self, rng: np.random.Generator) -> Callable[..., tuple[float, dict[int, NDArray]]]:
        """Return the function from weights and a batch to its loss, and to the outputs by place.

        It draws the noise that Keras' generators would, if they were seeded from `rng`.
        """
        header = self._header
        seeds = [[int(rng.integers(2**31)) % _SEED_MODULUS, 0] for _ in range(header.generators)]
        size = self._step.shapes[len(header.arrays)][0]
        shapes = self._step.shapes[len(header.arrays) + 3 :]

        def noises() -> Iterator[NDArray]:
            for noise, shape in zip(header.noises, shapes, strict=True):
                seed = seeds[noise.generator]
                yield philox.draw(noise.distribution, seed, math.prod(shape)).reshape(shape)
                seed[1] += 1

        def step(weights: Arrays, x: NDArray, y: NDArray) -> tuple[float, dict[int, NDArray]]:
            batch = _filled(x, size), _filled(y, size), np.arange(size) < len(x)
            loss, *outputs = self._step([*weights, *batch, *noises()])
            return float(loss), dict(zip(self._unfrozen, outputs, strict=True))

        return step

    def train(
        self, weights: Arrays, state: Arrays | None, batches: Batches, rng: np.random.Generator
    ) -> Trained:
        """Take the steps. The optimizer's state is its step count, and then each array's slots."""
        config = self.train_config
        optimizer = config.optimizer
        first = weights
        weights = [np.array(array) for array in weights]
        fresh = [optimizer.slots(weights[place]) for place in self._trainable]
        count, *kept = state or [
            np.array(0, np.int64),
            *(slot for slots in fresh for slot in slots),
        ]
        remaining = map(np.array, kept)
        slots = [[next(remaining) for _ in each] for each in fresh]
        step = self._stepper(rng)
        total = 0.0
        with np.errstate(all="ignore"):
            for positions, rate in zip(batches.positions, batches.rates, strict=True):
                loss, outputs = step(weights, *batches.fetch(positions))
                total += loss
                count = count + 1
                gradients = [outputs.pop(place) for place in self._trainable]
                for place, value in outputs.items():
                    weights[place] = value
                if config.proximal_mu:
                    for place, gradient in zip(self._trainable, gradients, strict=True):
                        gradient += config.proximal_mu * (weights[place] - first[place])
                _clip(gradients, config)
                for place, gradient, own in zip(self._trainable, gradients, slots, strict=True):
                    optimizer.step(weights[place], gradient, own, float(rate), int(count))
        examples = max(sum(map(len, batches.positions)), 1)
        return Trained(
            weights, [np.asarray(count), *(s for own in slots for s in own)], total / examples
        )

    def gradient(
        self, weights: Arrays, x: NDArray, y: NDArray, rng: np.random.Generator
    ) -> list[NDArray]:
        """Return the gradient, with dropout drawn from `rng`."""
        outputs = self._stepper(rng)(weights, x, y)[1]
        return [outputs[place] for place in self._trainable]

    def with_statistics(
        self, weights: Arrays, batches: Sequence[NDArray], rng: np.random.Generator
    ) -> list[NDArray]:
        """Set each layer's statistics to their mean over the batches.

        From statistics of 0, a step leaves 1 − momentum times those of its batch.
        """
        shares = {n: 1 - momentum for *pair, momentum in self._header.statistics for n in pair}
        start = [0 * array if n in shares else array for n, array in enumerate(weights)]
        targets = np.zeros(self._step.shapes[len(weights) + 1])
        step = self._stepper(rng)
        found = [step(start, batch, targets)[1] for batch in batches]
        means = {
            n: np.mean([each[n] for each in found], axis=0) / shares[int(n)]
            for n in map(int, shares)
        }
        return [means.get(place, array) for place, array in enumerate(weights)]

    def _answers(
        self, weights: Arrays, x: NDArray, y: NDArray, others: NDArray | None = None
    ) -> Answers:
        """Return the `Answers` of the model, or of `others` in the place of its outputs."""
        size, *shape = self._answer.shapes[-1]
        given = (
            np.zeros((len(x), *shape), np.float32) if others is None else others[..., -shape[-1] :]
        )
        parts = []
        for first in range(0, len(x), size):
            batch = [_filled(each[first : first + size], size) for each in (x, y, given)]
            parts.append(self._answer([*weights, *batch]))
        outputs, *losses = (np.concatenate(each)[: len(x)] for each in zip(*parts, strict=True))
        reported, trained = losses[:2] if others is None else losses[2:]
        return outputs if others is None else given, float(reported.sum(dtype=float)), trained

    def answering(self, weights: Arrays) -> Callable[[NDArray, NDArray], Answers]:
        """Answer with these weights."""
        return partial(self._answers, weights)

    def losses_of(self, x: NDArray, y: NDArray, outputs: NDArray) -> Answers:
        """Apply the model's loss."""
        return self._answers(list(self.initial.values()), x, y, outputs)

    def outputs(self, weights: Arrays, x: NDArray) -> NDArray:
        """Return the model's outputs for samples that have no targets."""
        return self._answers(weights, x, np.zeros((len(x), *self._answer.shapes[-2][1:])))[0]

    def save(self, weights: Arrays, path: Path) -> None:
        """Write a `.keras` file, without Keras."""
        self.program.save_for_keras(weights, path)


def _filled(batch: NDArray, size: int) -> NDArray:
    return batch if len(batch) == size else batch[np.arange(size) % len(batch)]


def _clip(gradients: list[NDArray], config: TrainConfig) -> None:
    if not config.clip_norm:
        return
    norms = np.array([np.linalg.norm(gradient.ravel()) for gradient in gradients])
    if config.clip_mode == "global":
        norms[:] = np.linalg.norm(norms)
    for gradient, norm in zip(gradients, norms, strict=True):
        gradient *= config.clip_norm / max(norm, config.clip_norm)
