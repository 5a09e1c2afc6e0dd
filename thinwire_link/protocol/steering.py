"""How a sender finds the budget of its next message under `auto`.

Error feedback loses nothing: it makes changes late. A message ẑ that leaves z − ẑ unsent has the
*lag* ‖z − ẑ‖/‖ẑ‖, which is about the number of such messages that are still owed. A run that lags
by a few percent of its rounds scores as one that is so much shorter, whatever its model and loss.
So each sender holds its lag at that share, and needs no samples and no word from the others.

That holds while the loss is about linear in what is unsent. So a sender also keeps that within a
share of the model's norm. Beyond it, a node's lookahead feeds its own drift.
"""

import math
from dataclasses import dataclass, replace

from numpy.typing import NDArray

from thinwire_link.codecs.context import CodecContext
from thinwire_link.common.saving import savable
from thinwire_link.protocol.damping import dot

UPLINK_RADIUS = 0.08
DOWNLINK_RADIUS = 0.035
"""Those shares. The nodes' residuals partly cancel, but the shared model lacks all of its own."""
_SHARE_OF_RUN = 0.055
_START = 6
"""A sender aims for a lag of that share of the messages that it will send after its sixth."""
_LEAST_LAG = 0.25
_MOST_LAG = 3.0
_MOST_LAG_AMONG_PEERS = 0.9
"""A consensus forgets part of its residual in each round, so more rounds do not make up for it."""
_EARLY_LENGTH = 20
"""In round t, a run counts as at most 20 + 2t rounds long, since its first rounds teach most."""
_PATIENCES = 3
"""With patience, a run counts as so many patiences long. Over 95% of the squared residual with
which a plateau began is then sent before the patience runs out."""
_FIRST_BYTES = 200
"""The first guess is this times the root of the model's size, over the run's length."""
_LEAST_BYTES = 100
"""Below this, a message's headers cost more than it does."""
_MOST_MEASURED_LAG = 100
_SWAMPED_LAG = 2
_HELD_BACK = 3
_MOST_HELD_BACK = 30


@savable("Steering")
@dataclass(frozen=True)
class Steering:
    """What a sender has learned of its budget.

    Args:
        budget: The codec's bytes in its next message, or 0 before the first.
        last_round: The round of its last message.
        interval: A running mean of the rounds from one of its messages to the next.
        needed: If a limit has held its last message back, about the bytes that it needed.
        lag: That of its last message.
    """

    budget: int = 0
    last_round: int = 0
    interval: float = 1.0
    needed: int = 0
    lag: float = 0.0

    @property
    def is_swamped(self) -> bool:
        """Whether a limit has held the last message so far back that repeats would pile up."""
        return bool(self.needed) and self.lag > _SWAMPED_LAG

    def before_sending(self, context: CodecContext, model_bytes: int) -> "Steering":
        """Return the steering for a message in the context's round."""
        interval = (self.interval + max(context.server_round - self.last_round, 1)) / 2
        guess = _FIRST_BYTES * math.sqrt(model_bytes) / _run_length(context)
        guess = min(guess, model_bytes / 10)
        return Steering(self.budget or math.ceil(guess), context.server_round, interval)

    def excess(self, lag: float, context: CodecContext) -> float:
        """Return a message's lag over the one that is aimed for."""
        messages = _run_length(context) / self.interval
        most = _MOST_LAG_AMONG_PEERS if context.among_peers else _MOST_LAG
        return lag / min(max(_SHARE_OF_RUN * (messages - _START), _LEAST_LAG), most)

    def after_sending(self, used: int, excess: float) -> "Steering":
        """Return the steering after a message in which the codec has `used` so many bytes."""
        factor = min(max(excess, 1 / 2), 3)
        return replace(self, budget=max(int(factor * used), _LEAST_BYTES))


def lag(z: list[NDArray], sent: list[NDArray]) -> float | None:
    """Return ‖z − ẑ‖/‖ẑ‖, or None if there was nothing to send.

    >>> import numpy as np
    >>> lag([np.array([3.0, 4.0])], [np.array([0.0, 4.0])])
    0.75
    """
    waiting = dot(z, z)
    if not 0 < waiting < math.inf:
        return None
    energy = dot(sent, sent)
    unsent = max(waiting - 2 * dot(z, sent) + energy, 0)
    return math.sqrt(unsent / max(energy, waiting / _MOST_MEASURED_LAG**2))


def needed(size: int, excess: float) -> int:
    """Return the bytes that a message needed, or 0 if its `size` was within a factor of three.

    The lag falls about as the root of the bytes.
    """
    factor = excess**2
    return int(size * min(factor, _MOST_HELD_BACK)) if factor >= _HELD_BACK else 0


def _run_length(context: CodecContext) -> int:
    """Return the rounds after which the model has to be good. An unknown run may end now."""
    now = context.server_round
    length = min(context.rounds or now, _EARLY_LENGTH + 2 * now)
    return min(length, _PATIENCES * (context.patience + 1)) if context.patience else length
