"""The record of the private steps that a node has taken."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from clients.privacy.accounting import Steps
from thinwire_link.common.keystream import KeyStream


@dataclass(frozen=True)
class PaidRound:
    """A round that is in the ledger, and so may be trained. `spacing` is as in `Dataset`."""

    steps: Steps
    stream: KeyStream
    learning_rate: float
    spacing: int = 1


class Ledger(BaseModel, frozen=True, extra="forbid"):
    """A node's steps, by the key of their run.

    >>> steps = Steps(rate=0.5, noise=2, count=10)
    >>> [each.count for each in Ledger().after("a", steps).after("a", steps).of("a")]
    [20]
    """

    format: Literal[2] = 2
    runs: dict[str, list[Steps]] = {}

    def of(self, run: str) -> list[Steps]:
        """Return the steps of one run."""
        return self.runs.get(run, [])

    @property
    def all_steps(self) -> list[Steps]:
        """The steps of all runs."""
        return [steps for run in self.runs.values() for steps in run]

    def after(self, run: str, new: Steps) -> "Ledger":
        """Return the ledger with further steps in a run."""
        alike = [old for old in self.of(run) if old.times(0) == new.times(0)]
        merged = new.times(sum(steps.count for steps in (*alike, new)))
        others = [old for old in self.of(run) if old not in alike]
        return Ledger(runs=self.runs | {run: [*others, merged]})
