"""Error feedback: what a codec drops is kept as a residual, and added to later messages."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from thinwire_link.common.saving import savable
from thinwire_link.protocol.damping import Damper, dot

FeedbackMode = Literal["auto", "on", "off"] | float
_CURVATURE_DECAY = 0.9


@savable("Residual", owed="residual")
@dataclass(frozen=True)
class ErrorFeedback:
    """A sender's `residual` r, and the `weight` β that its next message gives it.

    For a change g the sender encodes z = g + βr, which decodes to ẑ, and keeps r + g − ẑ. So what
    was sent plus the residual always equals the sum of the changes.

    `on` is β = 1, which diverges if the codec's error exceeds its input. `auto` takes
    β = ⟨z, ẑ⟩ / ‖ẑ‖² from the last message, within 0 to 1: the β that leaves least of r. That is
    1 for top-k, and 1/(1 + γ) for an unbiased codec whose relative squared error is γ, the best
    weight found by Abdi and Fekri (AAAI 2020). `auto` also has a `Damper`.
    """

    residual: list[NDArray] = field(default_factory=list)
    weight: float = 1.0
    curvature: list[NDArray] = field(default_factory=list)
    """For a codec that `uses_curvature`: √v, where v is a running mean of the squared changes."""
    damper: Damper = field(default_factory=Damper)

    def damped(self, change: list[NDArray]) -> tuple["ErrorFeedback", list[NDArray]]:
        """Return the feedback, and the change times the gain. A cut of the gain drops r."""
        damper = self.damper.before_sending(change)
        if damper.gain < 1:
            change = [np.asarray(damper.gain * g) for g in change]
        residual = [] if damper.gain < self.damper.gain else self.residual
        return replace(self, residual=residual, damper=damper), change

    def with_curvature(self, change: list[NDArray]) -> "ErrorFeedback":
        """Return the feedback with v ← 0.9v + 0.1g²."""
        old, new = math.sqrt(_CURVATURE_DECAY), math.sqrt(1 - _CURVATURE_DECAY)
        pairs = zip(self.curvature or [np.zeros((), g.dtype) for g in change], change, strict=True)
        return replace(self, curvature=[np.asarray(np.hypot(old * d, new * g)) for d, g in pairs])

    def compensated(self, change: list[NDArray]) -> list[NDArray]:
        """Return z = g + βr."""
        if not self.residual:
            return change
        pairs = zip(change, self.residual, strict=True)
        return [np.asarray(g + self.weight * r) for g, r in pairs]

    def after(
        self, change: list[NDArray], z: list[NDArray], sent: list[NDArray], mode: FeedbackMode
    ) -> "ErrorFeedback":
        """Return the feedback once `z` has gone out as ẑ = `sent`, in any `mode` but off.

        The new residual takes the memory of `z`, unless that is the `change` itself.
        """
        if mode == "auto":
            energy = dot(sent, sent)
            weight = min(max(dot(z, sent) / energy if 0 < energy < np.inf else 1.0, 0.0), 1.0)
        else:
            weight = 1.0 if mode == "on" else float(mode)
        residual = [
            np.asarray(np.subtract(g, x, out=None if room is g or room is x else room))
            for g, x, room in zip(change, sent, z, strict=True)
        ]
        for new, old in zip(residual, self.residual, strict=False):
            new += old
        return replace(self, residual=residual, weight=weight)


def distortion(z: list[NDArray], sent: list[NDArray]) -> float:
    """Return ‖z − ẑ‖² / ‖z‖², and 0 for z = 0.

    >>> distortion([np.array([3.0, 4.0])], [np.array([0.0, 4.0])])
    0.36
    """
    error = [np.asarray(a - b) for a, b in zip(z, sent, strict=True)]
    return dot(error, error) / (dot(z, z) or math.inf)
