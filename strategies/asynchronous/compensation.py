"""Delay compensation, as in DC-QSGD, after DC-ASGD (Zheng et al., 2017).

A node trains, holds its step back, and says that it is ready. The server sends how far it has moved
meanwhile, and the node corrects its step for that before it sends it. Both ends then add that step
to the node's model, with the weight that the server gave it, and the node trains on.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.clientapp.typing import ClientAppCallable
from numpy.typing import NDArray

from strategies.asynchronous.dispatch import Dispatcher
from thinwire_link.common import records
from thinwire_link.common.records import Weights
from thinwire_link.common.saving import savable
from thinwire_link.server.updates import Update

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
        config = message.content.get(records.CONFIG, ConfigRecord())
        state = context.state
        start = state.pop(_START, None)
        held = {k.removeprefix(_REPLY): state.pop(k) for k in list(state) if k.startswith(_REPLY)}
        strength = config.get(STRENGTH)
        if isinstance(strength, float):
            if not isinstance(start, ArrayRecord):
                return records.failure("the node has lost the step that it held", message)
            content = RecordDict(held)
            now = records.views(records.part(message.content, records.ARRAYS, ArrayRecord))
            trained = records.views(records.part(content, records.ARRAYS, ArrayRecord))
            model = self._corrected(records.views(start), trained, now, strength)
            content[records.ARRAYS] = records.to_record(model)
            return Message(content, reply_to=message)
        reply = call_next(message, context)
        if HOLD not in config or reply.has_error():
            return reply
        if records.NO_UPDATE in reply.content or records.HANDED_OVER in reply.content:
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


@savable("Echo")
@dataclass(frozen=True)
class _Echo:
    """The last update, which its node is to add to its model with a `weight`."""

    node: int
    own: Weights
    weight: float
    missed: int
    """The steps that the server took while the drift and the update were in flight."""


class CompensatingDispatcher(Dispatcher):
    """The server's part in delay compensation with the strength λ, which may be 0."""

    SAVED = {**Dispatcher.SAVED, "echo": "_echo", "drift_versions": "_drift_versions"}

    def __init__(self, *parts: Any, strength: float) -> None:
        super().__init__(*parts)
        self.strength = float(strength)
        self._own: Weights = {}
        self._echo: _Echo | None = None
        self._drift_versions: dict[int, int] = {}
        """For each shard that has been sent the drift: the server's version at that time."""

    def _request(self, shard: int, model: Weights, config: ConfigRecord, **flags: bool) -> Message:
        config = ConfigRecord({HOLD: True, **config})
        assignment = self.assignments[shard]
        echo = self._echo
        self._drift_versions.pop(shard, None)
        if not echo or echo.node != assignment.node or flags["lossless"]:
            return super()._request(shard, model, config, **flags)
        self._echo = None
        self.assignments[shard] = replace(assignment, version=assignment.version - echo.missed)
        message = Message(RecordDict({records.CONFIG: config}), echo.node, MessageType.TRAIN)
        return self.link.echo(message, assignment.number, echo.own, echo.weight)

    def _known_costs(self, shard: int, message: Message) -> tuple[int, int]:
        work, least_upload = super()._known_costs(shard, message)
        return (0, least_upload) if shard in self._drift_versions else (work, 0)

    def _follow_up(
        self, shard: int, message: Message, reply: Message, model: Weights, version: int
    ) -> Message | None:
        """Send the drift to a node that is ready."""
        is_ready = reply.has_content() and set(reply.content) == {records.NO_UPDATE}
        if shard in self._drift_versions or not is_ready:
            return None
        self._drift_versions[shard] = version
        return super()._request(shard, model, ConfigRecord({STRENGTH: self.strength}), keep=True)

    def _update(self, shard: int, message: Message, reply: Message) -> Update:
        self._echo = None
        was_held = reply.has_error() or {records.NO_UPDATE, records.HANDED_OVER} & set(
            reply.content
        )
        if shard not in self._drift_versions and not was_held:
            reply = records.rejection("delay compensation needs CompensationMod", message)
        update = super()._update(shard, message, reply)
        if update.change is None or shard not in self._drift_versions:
            return update
        layout = self.link.settings.layout
        held = self.link.replica_of(self.assignments[shard].node).model
        self._own = layout.applied(held, update.change)
        # The server rounds as the echo will. A lone node then has its bits, and needs no drift.
        return replace(update, change=layout.change(self._own, held))

    def applied(self, shard: int, weight: float, version: int) -> None:
        """Prepare the echo of the last update."""
        if shard in self._drift_versions:
            missed = version - self._drift_versions[shard]
            self._echo = _Echo(self.assignments[shard].node, self._own, weight, missed)
