"""What an asynchronous server's updates weigh."""

import math
from dataclasses import dataclass, field

from strategies.aggregation import Aggregation, Mean
from strategies.asynchronous.staleness import Discount, Polynomial
from thinwire_link.common.errors import InputError

_STALENESS_CAP = 20
"""The default cap, as a multiple of the steps that the server takes while a usual node trains."""


@dataclass(frozen=True, kw_only=True)
class FedBuff:
    """How updates make a step: w ← w + (μ/K) Σⱼ s(τⱼ)·(nⱼ/n̄)·δⱼ, as in FedBuff.

    K is `size`, μ is `step` and s the `discount`. nⱼ/n̄ is a node's examples over the nodes' mean;
    an aggregation other than the mean ignores it. An update above `max_staleness` is dropped.
    With `balance`, the mean and all nodes active, the updates pass through a `Balancer`.
    """

    size: int = 1
    step: float | None = None
    discount: Discount = field(default_factory=Polynomial)
    max_staleness: float | None = None
    aggregation: Aggregation = field(default_factory=Mean)
    balance: bool = True

    def step_for(self, active: int) -> float:
        """Return μ. By default, one update of each active node moves as far as a round of FedAvg.

        Much more would overshoot, since the next `active` updates were all made without this one.

        >>> FedBuff().step_for(1), FedBuff().step_for(4), FedBuff(size=4).step_for(4)
        (1.0, 0.5, 1.0)
        """
        if self.step is not None:
            return self.step
        return min(self.size / active / (self.usual_worth(active) or 1), 1.0)

    def usual_worth(self, active: int) -> float:
        """Return s(τ) among equally fast nodes."""
        return self.worth(max(round(active / self.size) - 1, 0))

    def cap_for(self, active: int) -> float:
        """Return the highest staleness that counts."""
        if self.max_staleness is not None:
            return self.max_staleness
        return _STALENESS_CAP * math.ceil(active / self.size)

    def worth(self, staleness: int) -> float:
        """Return s(τ)."""
        if not 0 <= (worth := self.discount(staleness)) <= 1:
            raise InputError(f"staleness-discount: it gave {worth!r}, not a weight from 0 to 1")
        return float(worth)
