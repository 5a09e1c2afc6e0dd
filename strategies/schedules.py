"""Schedules: which shards train in a round."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from strategies import notation

Schedule = Callable[[int, Sequence[int], int, np.random.Generator], Sequence[int]]
"""Called with the round (from 1), the shards that can train, how many should, and a generator."""


@dataclass(frozen=True)
class Random:
    """A uniform draw without replacement."""

    def __call__(
        self, server_round: int, shards: Sequence[int], count: int, rng: np.random.Generator
    ) -> Sequence[int]:
        return [int(shard) for shard in rng.choice(shards, count, replace=False)]


SCHEDULES = {"random": Random}


def active_count(fraction: float, nodes: int) -> int:
    """Return how many of `nodes` should train in a round."""
    return max(1, round(fraction * nodes))


def parse(text: str) -> Schedule:
    """Return the schedule that `text` names."""
    schedule: Schedule = notation.build(text, SCHEDULES)
    return schedule
