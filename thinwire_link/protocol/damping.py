"""Damping for error feedback, which acts only when training begins to oscillate."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from thinwire_link.common.saving import savable

_DECAY = 0.7
_GROWTH = 1.5
_EVIDENCE = 2
_CUT = 0.6
_DEEPEST_CUT = 0.05
_RECOVERY = 1.01
_RUNAWAY = 8
_RUNAWAY_CUT = 0.3


@savable("Damper")
@dataclass(frozen=True)
class Damper:
    """Detects oscillation in a sender's changes g, and sets the `gain` that multiplies them.

    Training repeats a change in every round until it has been sent, so a late or noisy message can
    overshoot. That shows twice: ‖g‖² has grown by half from its lowest, and after a message ẑ the
    changes g′ pull back harder than they had pushed, −⟨g′, ẑ⟩ > ⟨g, ẑ⟩. With both signs, the gain
    is cut to what would not have overshot. It recovers by 1% a message. Noise from the other link
    can hide the second sign, so once ‖g‖² is eight times its lowest, any pull is enough.
    """

    gain: float = 1.0
    level: float = 0.0
    """A running mean of ‖g‖²."""
    lowest: float = 0.0
    push: float = 0.0
    pull: float = 0.0
    """Running sums of ⟨g, ẑ⟩ and −⟨g′, ẑ⟩ over the `watched` messages."""
    watched: int = 0
    last: list[NDArray] = field(default_factory=list)
    """The last ẑ, kept only while the level is high."""

    def before_sending(self, change: list[NDArray]) -> "Damper":
        """Return the damper for the message that carries `change`."""
        energy = dot(change, change)
        level = _DECAY * self.level + (1 - _DECAY) * energy if self.lowest else energy
        lowest = min(self.lowest or level, level)
        gain = min(self.gain * _RECOVERY, 1.0)
        if not self.last:
            return Damper(gain, level, lowest)
        push = self.push
        pull = self.pull - dot(change, self.last)
        watched = self.watched + 1
        if watched >= _EVIDENCE and 0 < push < pull:
            return Damper(self.gain * max(_CUT * push / (push + pull), _DEEPEST_CUT), level, lowest)
        if watched >= _EVIDENCE and pull > 0 and level > _RUNAWAY * lowest:
            return Damper(self.gain * _RUNAWAY_CUT, level, _GROWTH * level / _RUNAWAY)
        return Damper(gain, level, lowest, _DECAY * push, _DECAY * pull, watched)

    def after_sending(self, change: list[NDArray], sent: list[NDArray]) -> "Damper":
        """Return the damper once `sent` has gone out."""
        if self.level <= _GROWTH * self.lowest:
            return self
        return replace(self, push=self.push + dot(change, sent), last=sent)


def without_repeat(change: list[NDArray], waiting: list[NDArray]) -> list[NDArray]:
    """Return a change less its part along what is `waiting` to be sent, and at most all of that.

    Training that does not see what is waiting learns it again in each round. If a limit holds the
    link back, those repeats pile up faster than a `Damper` notices.

    >>> without_repeat([np.array([1.0, 3.0])], [np.array([2.0, 0.0])])
    [array([0., 3.])]
    """
    share = min(max(dot(change, waiting) / (dot(waiting, waiting) or 1), 0), 1)
    return [np.asarray(new - share * old) for new, old in zip(change, waiting, strict=True)]


def dot(left: Sequence[NDArray], right: Sequence[NDArray]) -> float:
    """Return the inner product. Not by BLAS, whose sums depend on its number of threads."""
    pairs = zip(left, right, strict=True)
    return sum(float(np.einsum("i,i", a.ravel(), b.ravel(), dtype=np.float64)) for a, b in pairs)
