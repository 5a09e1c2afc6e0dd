"""Delay compensation on the node, as in DC-QSGD, after DC-ASGD (Zheng et al., 2017).

The node holds its step back, learns how far the server's model has moved meanwhile, and corrects
the step for that before it sends it.
"""

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable
from numpy.typing import NDArray

from thinwire_link.common import records
from thinwire_link.common.records import Weights

HOLD = "hold"
"""In a message's config: train, but keep the step."""
STRENGTH = "lambda"
"""In a message's config: do not train, but send the step, compensated with this λ."""
_START = "held.start"
_REPLY = "held.reply."


def compensated(step: NDArray, drift: NDArray, strength: float) -> NDArray:
    """Return δ − λ·δ⊙δ⊙Δ for a change δ of the weights, and the server's drift Δ.

    For the step g = −δ that is subtracted from the weights, this is g + λ·g⊙g⊙Δ.

    >>> compensated(np.array([-2.0]), np.array([0.5]), 0.25)
    array([-2.5])
    """
    return np.asarray(step - strength * step * step * drift)


class CompensationMod:
    """The client mod for `delay_compensation`. It goes after `CompressionMod` in the list of mods.

    `statistics` names the arrays that it leaves alone.
    """

    def __init__(self, statistics: frozenset[str] = frozenset()) -> None:
        self.statistics = statistics

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        config, state = message.content.get(records.CONFIG, ConfigRecord()), context.state
        start = state.pop(_START, None)
        held = {k.removeprefix(_REPLY): state.pop(k) for k in list(state) if k.startswith(_REPLY)}
        if isinstance(strength := config.get(STRENGTH), float):
            if not isinstance(start, ArrayRecord):
                return records.failure("the node has lost the step that it held", message)
            content = RecordDict(held)
            now, trained = (
                records.from_record(records.part(part, records.ARRAYS, ArrayRecord))
                for part in (message.content, content)
            )
            model = self._corrected(records.from_record(start), trained, now, strength)
            content[records.ARRAYS] = records.to_record(model)
            return Message(content, reply_to=message)
        reply = call_next(message, context)
        if HOLD not in config or reply.has_error():
            return reply
        if records.NO_UPDATE in reply.content or records.EXACT in reply.content:
            return reply
        state[_START] = message.content[records.ARRAYS]
        for key, record in reply.content.items():
            state[_REPLY + key] = record
        return Message(RecordDict({records.NO_UPDATE: ConfigRecord()}), reply_to=message)

    def _corrected(
        self, start: Weights, trained: Weights, now: Weights, strength: float
    ) -> Weights:
        target = dict(trained)
        with np.errstate(over="ignore", invalid="ignore"):
            for name, array in start.items():
                if array.dtype.kind == "f" and name not in self.statistics:
                    origin = array.astype(np.float64)
                    step = compensated(trained[name] - origin, now[name] - origin, strength)
                    target[name] = np.asarray(now[name] + step, array.dtype)
        return target
