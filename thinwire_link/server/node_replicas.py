"""The server's end of a link on which each node holds a model of its own."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Message, RecordDict
from numpy.typing import NDArray

from thinwire_link.common import records
from thinwire_link.common.averaging import WeightedMean
from thinwire_link.common.errors import PayloadError
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import Traffic
from thinwire_link.common.saving import Saved
from thinwire_link.common.stepping import stepped
from thinwire_link.link import Link
from thinwire_link.protocol import frames
from thinwire_link.protocol.channel import Channel, whole_size
from thinwire_link.protocol.damping import Damper
from thinwire_link.protocol.feedback import ErrorFeedback
from thinwire_link.replica import Replica
from thinwire_link.server.replica_store import ReplicaStore
from thinwire_link.server.updates import UpdateReader, with_record


class NodeReplicas(Saved):
    """Keeps a private `Replica` Mᵢ for each node, and sends it Q(S − Mᵢ) for the server's model S.

    What one step drops is still in the next difference, so this is error feedback with no residual.
    A node is taken to have received each frame. If it has not, the checksum shows that at the next
    one, and it is sent the whole replica. Nodes need `CompressionMod(link, initial)`.

    Replicas beyond `max_bytes` are kept on disk, in `folder`.
    """

    SAVED = {"store": "store", "_frames": "_last_frames", "_steps": "_feedback", "brake": "_damper"}

    def __init__(
        self, link: Link | None = None, *, max_bytes: float = 1e9, folder: Path | None = None
    ) -> None:
        self.link = link or Link()
        self.store = ReplicaStore({}, 0)
        self._limits = max_bytes, folder
        self._traffic: dict[int, Traffic] = defaultdict(Traffic)
        self._last_frames: dict[int, frames.DownFrame] = {}
        self._feedback = ErrorFeedback()  # Only for its curvature, which the updates give.
        self._damper: _ModelDamper | None = None

    def start(self, initial: Weights) -> None:
        """Take every node to hold the first model."""
        self.link.check_fits(initial)
        self.store.close()
        self.store = ReplicaStore(initial, *self._limits)
        if self.link.error_feedback == "auto" and not self.link.down.is_identity:
            self._damper = _ModelDamper(self.link.down, initial)

    def damped(self, before: Weights, after: Weights, cycle: int) -> Weights:
        """Return the server's next model: `after`, unless lagging replicas make it oscillate."""
        return self._damper.damped(before, after, cycle) if self._damper else after

    def take_traffic(self) -> dict[int, Traffic]:
        """Return each node id's traffic since the last call."""
        traffic, self._traffic = dict(self._traffic), defaultdict(Traffic)
        return traffic

    @property
    def least_upload(self) -> int:
        """The bytes that an update is known to take before it is made."""
        link = self.link
        return whole_size(self.store.initial.model, link.frozen) if link.up.is_identity else 0

    def pack(
        self,
        node: int,
        shard: int,
        model: Weights,
        number: int,
        *,
        keep: bool = False,
        exact: bool = False,
    ) -> RecordDict:
        """Return the records that bring a node near `model`, or with `exact` to it.

        `number` is the node's round. With `keep`, its update may be followed by `echo`.
        """
        replica = held = self.store.get(node)
        if not all(map(np.array_equal, model.values(), held.model.values())):
            if exact:
                replica = replace(held, memory=b"").jump(model)
            else:
                curvature = self._feedback.curvature or None
                replica = held.approach(self.link, model, number, shard=shard, curvature=curvature)
            self.store.put(node, replica)
        if self._damper:
            self._damper.mean_sent.add(replica.model, 1)
        return self._packed(node, replica, number, held.version, keep=keep)

    def echo(self, node: int, own: Weights, weight: float, number: int) -> RecordDict:
        """Return the records that have a node add its `own` last update to its model, weighted."""
        replica = self.store.get(node)
        if weight:
            replica = replace(replica, model=self.link.echoed(replica.model, own, weight))
            self.store.put(node, replica)
        return self._packed(node, replica, number, replica.version, echo=weight)

    def repair(self, node: int, reply: Message) -> RecordDict | None:
        """If the node says that it is out of step, return its last frame as a whole model."""
        out_of_step = reply.has_error() and reply.error.code == frames.OUT_OF_STEP
        if not out_of_step or (last := self._last_frames[node]).whole is not None:
            return None
        self._traffic[node].resent = True
        return self._packed(node, self.store.get(node), last.server_round, None, keep=last.keep)

    def _packed(
        self, node: int, replica: Replica, number: int, held: int | None, **flags: Any
    ) -> RecordDict:
        frozen = self.link.frozen
        frame = replace(replica.frame(number, held, private=True, frozen=frozen), **flags)
        # Only a frame with every array, the frozen ones too, leaves nothing to `repair`.
        whole = None if frame.whole is None or (frozen and held is not None) else b""
        self._last_frames[node] = replace(frame, steps=(), whole=whole, memory=b"")
        data, traffic = frame.to_bytes(), self._traffic[node]
        traffic.bytes_down += len(data)
        traffic.bytes_uncompressed += replica.uncompressed_size(
            number, held, frozen, private=True, **flags
        )
        return frames.with_frame(RecordDict(), data)

    def unpack(self, node: int, message: Message, reply: Message) -> tuple[Message, Weights]:
        """Return a reply with the model in place of its frame, and the model that the node held."""
        held = self.store.get(node)
        if reply.has_error() or records.NO_UPDATE in reply.content:
            return reply, held.model
        number = self._last_frames[node].server_round
        reader = UpdateReader(self.link, number, held, self._traffic[node])
        try:
            model = reader.decode(reader.frame(reply.content), reply.content).model
        except PayloadError as error:
            return records.rejection(error, message), held.model
        if (down := self.link.down).uses_curvature:
            self._feedback = self._feedback.with_curvature(down.difference(model, held.model))
        model |= {name: held.model[name] for name in self.link.frozen}
        return with_record(reply, records.to_record(model)), held.model


class _ModelDamper(Saved):
    """Applies a `Damper` to the server's model. A cycle, of one update per node, counts as a round.

    The change is that of the server's model over the cycle. What was sent is the change of the mean
    of the nodes' replicas, one cycle earlier, since their updates take that long. When the gain is
    cut, the server goes back to that mean.
    """

    SAVED = {
        "damper": "damper",
        "_turn": "_cycle",
        "_model": "_model",
        "_held": "_held",
        "_given": "mean_sent",
        "_change": "_change",
        "_sent": "_sent",
    }

    def __init__(self, channel: Channel, initial: Weights) -> None:
        self.damper, self._channel, self._cycle = Damper(), channel, 1
        self._model = self._held = initial
        self.mean_sent = WeightedMean(initial)
        self._change: list[NDArray] = []
        self._sent: list[NDArray] = []

    def damped(self, before: Weights, after: Weights, cycle: int) -> Weights:
        gain, exact = self.damper.gain, {name: after[name] for name in self._channel.exact}
        model = stepped(before, after, gain) | exact
        if cycle == self._cycle or not self.mean_sent.total_weight:
            return model
        held, difference = self.mean_sent.result(), self._channel.difference
        if self._change:
            self.damper = self.damper.after_sending(self._change, self._sent)
        self._sent = difference(held, self._held)
        self._change = [change / gain for change in difference(model, self._model)]
        self.damper = self.damper.before_sending(self._change)
        if self.damper.gain < gain:
            model = stepped(held, model, 0) | exact
        self._cycle, self._model, self._held = cycle, model, held
        self.mean_sent = WeightedMean(model)
        return model
