"""Schedules: which shards train in a round."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field
from pydantic.dataclasses import dataclass

from strategies.scheduling.schedule_file import ScheduleFile
from thinwire_link.common import notation

Schedule = Callable[[int, Sequence[int], int, np.random.Generator], Sequence[int]]
"""Called with the round (from 1), the shards that can train, how many should, and a generator."""


@dataclass(frozen=True)
class Random:
    """A uniform draw without replacement."""

    def __call__(
        self, server_round: int, shards: Sequence[int], count: int, rng: np.random.Generator
    ) -> Sequence[int]:
        return [int(shard) for shard in rng.choice(shards, count, replace=False)]


@dataclass(frozen=True)
class Window:
    """Neighbouring shards. The window slides by one, and starts again when it meets the end.

    So the shards near either end train less often than those in the middle.

    >>> [Window()(n, range(4), 3, None) for n in (1, 2, 3)]
    [[0, 1, 2], [1, 2, 3], [0, 1, 2]]
    """

    def __call__(
        self, server_round: int, shards: Sequence[int], count: int, rng: np.random.Generator
    ) -> Sequence[int]:
        first = (server_round - 1) % (len(shards) - count + 1)
        return list(shards[first : first + count])


@dataclass(frozen=True)
class RoundRobin:
    """A window that slides by `stride` and wraps around, so that all shards train equally often.

    >>> [RoundRobin()(n, range(4), 3, None) for n in (1, 2, 3)]
    [[0, 1, 2], [1, 2, 3], [2, 3, 0]]
    """

    stride: Annotated[int, Field(ge=1, strict=True)] = 1

    def __call__(
        self, server_round: int, shards: Sequence[int], count: int, rng: np.random.Generator
    ) -> Sequence[int]:
        moved = (server_round - 1) * self.stride
        # A stride that comes full circle without meeting every start moves on by one.
        circles = moved // math.lcm(self.stride, len(shards))
        first = moved + circles % math.gcd(self.stride, len(shards))
        return [shards[(first + place) % len(shards)] for place in range(count)]


SCHEDULES: dict[str, Callable[..., Schedule]] = {
    "random": Random,
    "window": Window,
    "round-robin": RoundRobin,
}


def active_count(fraction: float, nodes: int) -> int:
    """Return how many of `nodes` should train in a round."""
    return max(1, round(fraction * nodes))


def parse(text: str, base_dir: Path = Path()) -> Schedule:
    """Return the schedule that `text` names, or the one in the file at that path."""
    if notation.is_path(text):
        return ScheduleFile.read(base_dir / Path(text).expanduser())
    schedule: Schedule = notation.build_function(text, SCHEDULES, arguments=4)
    return schedule
