"""Error feedback: what a codec drops is owed, and offered again with later messages."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from thinwire_link.common.saving import savable
from thinwire_link.protocol.damping import Damper, dot

Feedback = Literal["auto", "on", "off"] | float
_CURVATURE_DECAY = 0.9


@savable("Residual")
@dataclass(frozen=True)
class Residual:
    """The residual r of one sender, and the weight β that its next message gives it.

    For a change g the sender encodes z = g + βr, and then owes r + g − ẑ. So what was sent plus
    what is owed always equals the sum of the changes.

    `on` is β = 1, which diverges if the codec's error exceeds its input. `auto` takes
    β = ⟨z, ẑ⟩ / ‖ẑ‖² from the last message, within 0 to 1: the β that leaves least of r. That is
    1 for top-k, and 1/(1 + γ) for an unbiased codec whose relative squared error is γ, the best
    weight found by Abdi and Fekri (AAAI 2020). `auto` also has a `Damper`.
    """

    owed: list[NDArray] = field(default_factory=list)
    weight: float = 1.0
    curvature: list[NDArray] = field(default_factory=list)
    """For a codec that `uses_curvature`: √v, where v is a running mean of the squared changes."""
    damper: Damper = field(default_factory=Damper)

    def damped(self, change: list[NDArray]) -> tuple["Residual", list[NDArray]]:
        """Return the residual and the change to go on with. A brake drops r."""
        damper = self.damper.seeing(change)
        if damper.gain < 1:
            change = [np.asarray(damper.gain * g) for g in change]
        owed = [] if damper.gain < self.damper.gain else self.owed
        return replace(self, owed=owed, damper=damper), change

    def curved_by(self, change: list[NDArray]) -> "Residual":
        """Return the residual with v ← 0.9v + 0.1g²."""
        old, new = math.sqrt(_CURVATURE_DECAY), math.sqrt(1 - _CURVATURE_DECAY)
        pairs = zip(self.curvature or [np.zeros((), g.dtype) for g in change], change, strict=True)
        return replace(self, curvature=[np.asarray(np.hypot(old * d, new * g)) for d, g in pairs])

    def offer(self, change: list[NDArray]) -> list[NDArray]:
        """Return z."""
        if not self.owed:
            return change
        return [np.asarray(g + self.weight * r) for g, r in zip(change, self.owed, strict=True)]

    def after(
        self, change: list[NDArray], offered: list[NDArray], sent: list[NDArray], mode: Feedback
    ) -> "Residual":
        """Return the residual once `sent` has gone out in place of `offered`.

        Without feedback there is no residual, and a sender does not call this.
        """
        owed = [np.asarray(g - z) for g, z in zip(change, sent, strict=True)]
        for new, old in zip(owed, self.owed, strict=False):
            new += old
        if mode == "auto":
            energy = dot(sent, sent)
            fit = dot(offered, sent) / energy if 0 < energy < np.inf else 1.0
            return replace(self, owed=owed, weight=min(max(fit, 0.0), 1.0))
        return replace(self, owed=owed, weight=1.0 if mode == "on" else float(mode))


def distortion(offered: list[NDArray], sent: list[NDArray]) -> float:
    """Return ‖z − ẑ‖² / ‖z‖², and 0 for z = 0.

    >>> distortion([np.array([3.0, 4.0])], [np.array([0.0, 4.0])])
    0.36
    """
    error = [np.asarray(z - x) for z, x in zip(offered, sent, strict=True)]
    return dot(error, error) / (dot(offered, offered) or math.inf)
