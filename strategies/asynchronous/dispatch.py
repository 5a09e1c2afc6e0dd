"""How an asynchronous server sends to single nodes, and in which order it takes their replies."""

import time
from collections import Counter
from dataclasses import dataclass, replace

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from strategies.asynchronous import compensation
from strategies.registry import NodeRegistry
from strategies.simulated.clock import Clock
from strategies.updates import Update, read_update
from thinwire_link.common import records
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import Traffic
from thinwire_link.common.saving import Saved, savable
from thinwire_link.protocol import frames
from thinwire_link.protocol.frames import frame_size
from thinwire_link.protocol.handshake import Handshake
from thinwire_link.server.node_replicas import NodeReplicas

_SHORTEST_POLL, _LONGEST_POLL = 0.005, 0.25


@savable("_Pending")
@dataclass
class _Pending:
    """A message in flight. `sent` is real time, and the other times are simulated."""

    shard: int
    message: Message
    message_id: str | None
    earliest: float
    start: float
    ready: float
    """The seconds from the `start` until the node begins to upload."""
    sent: float
    reply: Message | None = None


class VirtualOrder(Saved):
    """The messages in flight, at most one for each shard. Replies count in the `clock`'s order.

    The server waits only for the reply that could be the earliest, so the result does not depend
    on which worker is done first. A reply that takes over `timeout` real seconds is lost.
    """

    SAVED = {"now": "now", "_pending": "_pending"}

    def __init__(self, clock: Clock, timeout: float) -> None:
        self.clock, self.timeout = clock, timeout
        self.now = 0.0
        """The simulated time of the last reply."""
        self._pending: dict[int, _Pending] = {}

    def __len__(self) -> int:
        return len(self._pending)

    def __contains__(self, shard: int) -> bool:
        return shard in self._pending

    @property
    def awaited(self) -> list[str]:
        """The ids of the messages that have no reply yet."""
        return [p.message_id for p in self._pending.values() if p.message_id and not p.reply]

    def send(self, grid: Grid, shard: int, message: Message, ready: float, least: float) -> None:
        """Send a message. Its reply takes `ready` simulated seconds and its upload, or `least`."""
        message_id = next(iter(grid.push_messages([message])), None)
        self._pending[shard] = pending = _Pending(
            shard, message, message_id, self.now + least, self.now, ready, time.monotonic()
        )
        if message_id is None:
            self._set_reply(pending, None)

    def next(self, grid: Grid) -> tuple[int, Message, Message]:
        """Wait for the next reply. Return its shard, the message and the reply."""
        pending = self._pending.pop(self._next_shard(grid))
        assert pending.reply
        self.now = max(self.now, pending.earliest)
        return pending.shard, pending.message, pending.reply

    def _next_shard(self, grid: Grid) -> int:
        while True:
            first = min(self._pending.values(), key=lambda each: (each.earliest, each.shard))
            if first.reply:
                return first.shard
            self._poll(grid, [first], time.monotonic() + self.timeout)
            if not first.reply:
                self._set_reply(first, None)

    def _poll(self, grid: Grid, awaited: list[_Pending], deadline: float) -> None:
        """Take the replies that come first, if any do before the deadline."""
        by_id, start = {p.message_id: p for p in awaited if p.message_id}, time.monotonic()
        while not (replies := list(grid.pull_messages(list(by_id)))):
            if time.monotonic() > deadline:
                return
            time.sleep(min(max((time.monotonic() - start) / 100, _SHORTEST_POLL), _LONGEST_POLL))
        for reply in replies:
            self._set_reply(by_id[reply.metadata.reply_to_message_id], reply)

    def _set_reply(self, pending: _Pending, reply: Message | None) -> None:
        pending.reply = reply = reply or records.no_reply(pending.message)
        size = 0 if reply.has_error() else frame_size(reply.content)
        arrival = pending.start + (pending.ready + self.clock.transfer(pending.shard, up=size))
        pending.earliest = max(pending.earliest, arrival)


class RealOrder(VirtualOrder):
    """Replies count as they really arrive. A resumed run has no message in flight."""

    SAVED = {"now": "now"}

    def _next_shard(self, grid: Grid) -> int:
        pending = list(self._pending.values())
        if not any(each.reply for each in pending):
            deadline = pending[0].sent + self.timeout
            self._poll(grid, pending, deadline)
            if not pending[0].reply and time.monotonic() > deadline:
                self._set_reply(pending[0], None)
        return next(each.shard for each in pending if each.reply)


@dataclass(frozen=True)
class Arrival:
    """An update, the model that its node `held`, and the server's version that it trained from."""

    update: Update
    held: Weights
    version: int


@savable("_Errand", caught_up="drift_version")
@dataclass(frozen=True)
class _Request:
    """The last request to train that a shard was sent. `number` is the shard's own round."""

    node: int
    number: int
    version: int
    config: ConfigRecord
    drift_version: int = 0
    """With delay compensation: the server's version when it sent the drift."""


@savable("_Echo")
@dataclass(frozen=True)
class _AppliedUpdate:
    """With delay compensation: the last update, which its node is to add to its own model."""

    node: int
    own: Weights
    weight: float
    missed: int
    """The steps that the server took while the drift and the update were in flight."""


class Dispatcher(Saved):
    """Runs each node's exchange, from the compressed model to the decoded update.

    With a `delay_compensation` λ, even 0, the exchange is that of DC-QSGD. A node trains and says
    that it is ready. The server sends what has changed meanwhile, and the node its compensated
    update. Both add that to the node's model, with the server's weight, and the node trains on.
    """

    SAVED = {
        "mirrors": "replicas",
        "arrivals": "arrivals",
        "_errands": "_requests",
        "_last": "_applied",
    }

    def __init__(
        self,
        registry: NodeRegistry,
        replicas: NodeReplicas,
        arrivals: VirtualOrder,
        delay_compensation: float | None,
    ) -> None:
        self.registry, self.replicas, self.arrivals = registry, replicas, arrivals
        self.delay_compensation = delay_compensation
        self._requests: dict[int, _Request] = {}
        self._applied: _AppliedUpdate | None = None
        self._handshake_bytes: Counter[int] = Counter()

    def send(
        self,
        grid: Grid,
        shard: int,
        model: Weights,
        config: ConfigRecord,
        *,
        schedule_round: int,
        version: int,
        exact: bool = False,
    ) -> None:
        """Ask a shard to train from the server's `version` of the `model`.

        Its round, which selects its batches, is the schedule's, or else its next unused one.
        """
        node, before = self.registry.node_ids[shard], self._requests.get(shard)
        number = max(schedule_round, before.number + 1 if before else 1)
        hold = {} if self.delay_compensation is None else {compensation.HOLD: True}
        config = ConfigRecord({**config, **hold, records.SERVER_ROUND: number})
        if before and before.node != node:
            self.replicas.store.drop(before.node)
        if (applied := self._applied) and applied.node == node and not exact:
            content = self.replicas.echo(node, applied.own, applied.weight, number)
            version, self._applied = version - applied.missed, None
        else:
            content = self.replicas.pack(node, shard, model, number, exact=exact)
        self._requests[shard] = _Request(node, number, version, config)
        self._push(grid, shard, content)

    def _push(self, grid: Grid, shard: int, content: RecordDict) -> None:
        request, clock = self._requests[shard], self.arrivals.clock
        content[records.CONFIG] = config = request.config
        work = 0 if compensation.STRENGTH in config else self.registry.infos[shard].work
        ready = clock.training(shard, work, request.number)
        ready += clock.transfer(shard, down=frame_size(content), round_trips=1)
        least = 0 if compensation.HOLD in config else self.replicas.least_upload
        message = Message(content, request.node, MessageType.TRAIN)
        self.arrivals.send(grid, shard, message, ready, ready + clock.transfer(shard, up=least))

    def receive(self, grid: Grid, model: Weights, version: int) -> Arrival:
        """Wait for the next exchange to end. `model` is the server's, for nodes that ask for it."""
        self._applied = None
        while True:
            shard, message, reply = self.arrivals.next(grid)
            request = self._requests[shard]
            node = request.node
            if again := self._handshake(message, reply, model) or self.replicas.repair(node, reply):
                self._push(grid, shard, again)
            elif compensation.HOLD in request.config and _is_ready(reply):
                config = ConfigRecord({compensation.STRENGTH: float(self.delay_compensation or 0)})
                self._requests[shard] = replace(request, config=config, drift_version=version)
                drift = self.replicas.pack(node, shard, model, request.number, keep=True)
                self._push(grid, shard, drift)
            else:
                if compensation.HOLD in request.config and _was_not_held(reply):
                    reply = records.rejection("delay compensation needs CompensationMod", message)
                reply, held = self.replicas.unpack(node, message, reply)
                return Arrival(read_update(shard, node, reply, model), held, request.version)

    def _handshake(self, message: Message, reply: Message, like: Weights) -> RecordDict | None:
        """If a node lacks the link's settings, return its last frame with them, once."""
        if not (reply.has_error() and reply.error.code == frames.NEEDS_HANDSHAKE):
            return None
        frame = frames.DownFrame.from_bytes(frames.frame_of(message.content))
        if frame.handshake:
            return None
        settings = Handshake.of(self.replicas.link, like, records.ARRAYS).to_bytes()
        data = replace(frame, handshake=settings).to_bytes()
        self._handshake_bytes[message.metadata.dst_node_id] += len(data)
        return frames.with_frame(RecordDict(), data)

    def applied(self, arrival: Arrival, weight: float, version: int) -> None:
        """Note that the last update went into the server's `version` with this weight."""
        request, own = self._requests[arrival.update.outcome.shard], arrival.update.model
        if own and compensation.STRENGTH in request.config:
            missed = version - request.drift_version
            self._applied = _AppliedUpdate(request.node, own, weight, missed)

    def take_traffic(self) -> dict[int, Traffic]:
        """Return each node id's traffic since the last call."""
        traffic = self.replicas.take_traffic()
        while self._handshake_bytes:
            node, size = self._handshake_bytes.popitem()
            traffic.setdefault(node, Traffic()).bytes_down += size
        return traffic


def _is_ready(reply: Message) -> bool:
    return reply.has_content() and set(reply.content) == {records.NO_UPDATE}


def _was_not_held(reply: Message) -> bool:
    return reply.has_content() and not {records.NO_UPDATE, records.EXACT} & set(reply.content)
