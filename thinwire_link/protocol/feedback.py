"""Error feedback: what a codec drops is kept as a residual, and added to later messages."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from thinwire_link.common.saving import savable
from thinwire_link.protocol import steering
from thinwire_link.protocol.channel import Channel, Outgoing
from thinwire_link.protocol.damping import Damper, dot
from thinwire_link.protocol.steering import Steering

FeedbackMode = Literal["auto", "on", "off"] | float
_CURVATURE_DECAY = 0.9
_FIRST_TRIES = 3
_NEAR = 1.4


@savable("ErrorFeedback")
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
    steering: Steering = field(default_factory=Steering)

    def compensate(
        self, wanted: list[NDArray], mode: FeedbackMode, bound: float | None = None
    ) -> "Compensated":
        """Return what to encode for a change. Its norm will not be over `bound`."""
        change = wanted = clipped(wanted, bound)
        damper = self.damper.before_sending(wanted) if mode == "auto" else self.damper
        if damper.gain < 1:
            change = [np.asarray(damper.gain * g) for g in wanted]
        residual = [] if damper.gain < self.damper.gain else self.residual  # A cut drops r.
        total = change
        if residual:
            total = [np.asarray(g + self.weight * r) for g, r in zip(change, residual, strict=True)]
        feedback = replace(self, residual=residual, damper=damper)
        return Compensated(feedback, mode, wanted, change, clipped(total, bound))

    def with_curvature(self, change: list[NDArray]) -> "ErrorFeedback":
        """Return the feedback with v ← 0.9v + 0.1g²."""
        old = math.sqrt(_CURVATURE_DECAY)
        new = math.sqrt(1 - _CURVATURE_DECAY)
        pairs = zip(self.curvature or [np.zeros((), g.dtype) for g in change], change, strict=True)
        return replace(self, curvature=[np.asarray(np.hypot(old * d, new * g)) for d, g in pairs])


@dataclass(frozen=True)
class Compensated:
    """A change on its way: as `wanted`, as the damped `change` g, and as the `total` z = g + βr."""

    feedback: ErrorFeedback
    mode: FeedbackMode
    wanted: list[NDArray]
    change: list[NDArray]
    total: list[NDArray]

    def after(self, sent: list[NDArray]) -> ErrorFeedback:
        """Return the feedback once z has gone out as ẑ = `sent`. This may overwrite z."""
        if self.mode in ("off", 0):
            return self.feedback
        weight = 1.0 if isinstance(self.mode, str) else float(self.mode)
        energy = dot(sent, sent) if self.mode == "auto" else 0
        if 0 < energy < np.inf:
            weight = min(max(dot(self.total, sent) / energy, 0.0), 1.0)
        residual = [
            np.asarray(np.subtract(g, x, out=None if z is g or z is x else z))
            for g, x, z in zip(self.change, sent, self.total, strict=True)
        ]
        for new, old in zip(residual, self.feedback.residual, strict=False):
            new += old
        damper = self.feedback.damper.after_sending(self.wanted, sent)
        return replace(self.feedback, residual=residual, weight=weight, damper=damper)


@dataclass(frozen=True)
class Sent:
    """A payload, the sender's feedback after it, and what its receiver will decode."""

    payload: bytes
    feedback: ErrorFeedback
    differences: list[NDArray] = field(default_factory=list)
    memory: bytes = b""
    distortion: float | None = None
    unassisted: bytes = b""
    """Under `nested`: the payload to send if the receiver cannot decode the first."""
    lag: float | None = None
    """Under a codec with a budget: ‖z − ẑ‖/‖ẑ‖, unless z is 0."""


def send(
    channel: Channel,
    outgoing: Outgoing,
    seed: int,
    feedback: ErrorFeedback,
    mode: FeedbackMode,
    *,
    remember: bool = False,
    measure: bool = False,
    bound: float | None = None,
) -> Sent:
    """Encode a change with error feedback.

    Args:
        remember: Also find the codec's memory after this payload.
        measure: Also find the distortion.
        bound: The largest norm that may be encoded.
    """
    if channel.is_identity:
        return Sent(outgoing.head, feedback, distortion=0.0 if measure else None)
    compensated = feedback.compensate(outgoing.differences, mode, bound)
    outgoing = replace(outgoing, differences=compensated.total)
    channel = channel.given(change=compensated.change)
    curvature = feedback.curvature
    if channel.uses_curvature and channel.context.curvature is None:
        curvature = feedback.with_curvature(compensated.change).curvature
        channel = channel.given(curvature=curvature)
    # The sender lacks the side information, but a right decode gives what a plain payload does.
    plain = channel.given(assisted=False).encode(outgoing, seed)
    payload = channel.encode(outgoing, seed) if channel.context.assisted else plain
    sent: list[NDArray] = []
    memory = b""
    if remember or measure or mode not in ("off", 0):
        body = plain[len(outgoing.head) :]
        sent, memory = channel.decode_body(body, outgoing.differences, seed, remember=remember)
    error = distortion(compensated.total, sent) if measure else None
    lag = steering.lag(compensated.total, sent) if sent and channel.has_budget else None
    feedback = replace(compensated.after(sent), curvature=curvature)
    return Sent(payload, feedback, sent, memory, error, b"" if payload is plain else plain, lag)


def send_steered(
    channel: Channel,
    outgoing: Outgoing,
    seed: int,
    feedback: ErrorFeedback,
    mode: FeedbackMode,
    most_unsent: float,
    **options: Any,
) -> Sent:
    """Do as `send` with the budget of the feedback's `Steering`, which learns from the result.

    Only `auto` follows that budget. Its first message is made again if the guess was far off.
    `most_unsent` is the norm that a message should at most leave unsent, whatever its lag.
    """
    if not channel.has_budget:  # A resumed run may have had one.
        unsteered = replace(feedback, steering=Steering())
        return send(channel, outgoing, seed, unsteered, mode, **options)
    known = feedback.steering.before_sending(channel.context, outgoing.model_bytes)
    for _ in range(1 if feedback.steering.budget else _FIRST_TRIES):
        steered = channel.given(budget=known.budget)
        sent = send(steered, outgoing, seed, feedback, mode, **options)
        if sent.lag is None:
            return sent
        unsent = sent.lag * math.sqrt(dot(sent.differences, sent.differences))
        excess = max(known.excess(sent.lag, channel.context), unsent / most_unsent)
        is_limited = steered.is_limited(outgoing)
        used = len(sent.payload) - len(outgoing.head)
        known = known.after_sending(used, excess)
        if is_limited or 1 / 2 < excess < _NEAR:
            break
    if not feedback.steering.budget:  # The first message had no residual to carry.
        known = replace(known, budget=max(known.budget, used))
    size = channel.context.overhead + len(sent.payload)
    known = replace(
        known, needed=steering.needed(size, excess) if is_limited else 0, lag=sent.lag or 0.0
    )
    return replace(sent, feedback=replace(sent.feedback, steering=known))


def clipped(arrays: list[NDArray], bound: float | None) -> list[NDArray]:
    """Return the arrays, scaled down if their norm is over `bound`."""
    norm = 0 if bound is None else dot(arrays, arrays) ** 0.5
    if bound is None or norm <= bound:
        return arrays
    return [np.asarray(array * (bound / norm)) for array in arrays]


def distortion(z: list[NDArray], sent: list[NDArray]) -> float:
    """Return ‖z − ẑ‖² / ‖z‖², and 0 for z = 0.

    >>> distortion([np.array([3.0, 4.0])], [np.array([0.0, 4.0])])
    0.36
    """
    error = [np.asarray(a - b) for a, b in zip(z, sent, strict=True)]
    return dot(error, error) / (dot(z, z) or math.inf)
