"""The server's messages to the nodes in one synchronous round, and their replies."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from flwr.app import ArrayRecord, Message, RecordDict
from flwr.serverapp import Grid
from numpy.typing import NDArray

from thinwire_link.codecs.context import Assisted, WrongDecodeError
from thinwire_link.common import records
from thinwire_link.common.errors import PayloadError
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import Traffic
from thinwire_link.link import Link
from thinwire_link.protocol import frames
from thinwire_link.protocol.channel import Received
from thinwire_link.protocol.handshake import Handshake
from thinwire_link.replica import ANY_VERSION, Replica
from thinwire_link.server.catching_up import CatchUp
from thinwire_link.server.updates import UpdateReader, with_record


@dataclass(frozen=True)
class Need:
    """What a node's frame must hold. Nodes with the same need and replica share one frame."""

    held: int | None
    handshake: bool = False
    assisted: bool = False
    resend: bool = False
    first: bool = False


@dataclass(frozen=True)
class Introduction:
    """What a node that is new to the server is sent."""

    handshake: bool = False
    """It gets the handshake without having to ask."""
    first: bytes = b""
    """The arrays of the first model that nodes lack, from `first_model.pack`."""
    app_dtypes: dict[str, str] | None = None


@dataclass(kw_only=True)
class Exchange:
    """Packs a strategy's messages, repairs nodes that are out of step, and decodes replies.

    `held` is the version that each node id is known to hold, and is kept up to date. `whole` is the
    shared `replica` with what the downlink owes.
    """

    number: int
    grid: Grid
    timeout: float
    link: Link
    replica: Replica
    whole: Weights
    held: dict[int, int]
    catch_up: CatchUp
    introduction: Introduction = Introduction()
    present: Callable[[Message, Message, Weights, Received], ArrayRecord] | None = None
    """Makes the strategy's arrays from a message, its reply, what the node held, and its update."""
    bound: Callable[[Message], float | None] = lambda message: None
    """Returns the norm that the update for a message may have."""
    traffic: dict[int, Traffic] = field(default_factory=lambda: defaultdict(Traffic))
    _messages: list[Message] = field(default_factory=list)
    _keys: dict[int, str] = field(default_factory=dict)
    _needs: dict[int, Need] = field(default_factory=dict)
    _replicas: dict[int, Replica] = field(default_factory=dict)
    _frames: dict[tuple[Need, str, int | None], bytes] = field(default_factory=dict)
    _side: list[NDArray] | None = None
    _decoded: int = 0

    def pack(
        self, messages: Iterable[Message], model: ArrayRecord, *, train: bool
    ) -> list[Message]:
        """Replace `model`, in each message that has it, by what its node lacks."""
        self._messages, packed = list(messages), []
        codec, count = self.link.uplink, len(self._messages)
        plain = codec.unassisted_senders(count) if train and isinstance(codec, Assisted) else count
        for place, message in enumerate(self._messages):
            node, found = message.metadata.dst_node_id, message.content.array_records.items()
            key = next((k for k, record in found if record is model or record == model), None)
            if key is None:
                packed.append(message)
                continue
            self._keys[node], held, new = key, self.held.get(node, 0), node not in self.held
            self._replicas[node] = self.catch_up.replica_for(
                node, held, self.replica, self.link, self.whole, self.number
            )
            since = self.replica.version if self._replicas[node].version == held else ANY_VERSION
            uncompressed = self.replica.uncompressed_size(self.number, since, self.link.frozen)
            self.traffic[node].bytes_uncompressed += uncompressed
            handshake = new and (self.introduction.handshake or key != records.ARRAYS)
            need = Need(held, handshake, assisted=place >= plain, first=new)
            packed.append(self._packed(message, need))
        return packed

    def _packed(self, message: Message, need: Need) -> Message:
        metadata, node = message.metadata, message.metadata.dst_node_id
        key, replica, self._needs[node] = self._keys[node], self._replicas[node], need
        if (kind := (need, key, None if replica is self.replica else node)) not in self._frames:
            frame = replica.frame(self.number, need.held, frozen=self.link.frozen)
            first = self.introduction.first if need.first and frame.whole is None else b""
            frame = replace(frame, assisted=need.assisted, resend=need.resend, first=first)
            if need.handshake:
                handshake = Handshake.of(
                    self.link, replica.model, key, self.introduction.app_dtypes
                )
                frame = replace(frame, handshake=handshake.to_bytes())
            self._frames[kind] = frame.to_bytes()
        self.traffic[node].bytes_down += len(self._frames[kind])
        content = RecordDict() if need.resend else message.content
        content = frames.with_frame(content, self._frames[kind], key=key)
        frames.state(content, frames.BOUND, self.bound(message))
        return Message(
            content, node, metadata.message_type, ttl=metadata.ttl, group_id=metadata.group_id
        )

    def _ask(self, messages: list[Message]) -> dict[int, Message]:
        replies = self.grid.send_and_receive(messages, timeout=self.timeout) if messages else []
        return {m.metadata.dst_node_id: reply for m, reply in records.paired(messages, replies)}

    def _repaired(self, replies: Iterable[Message]) -> list[tuple[Message, Message]]:
        """Pair messages with replies, after a second try for nodes that lacked something."""
        pairs = list(records.paired(self._messages, replies))
        for code in (frames.NEEDS_HANDSHAKE, frames.OUT_OF_STEP):
            retries = []
            for message, reply in pairs:
                node = message.metadata.dst_node_id
                if node in self._needs and reply.has_error() and reply.error.code == code:
                    retries.append(self._packed(message, self._repair(node, code)))
            second = self._ask(retries)
            pairs = [(m, second.get(m.metadata.dst_node_id, reply)) for m, reply in pairs]
        return pairs

    def _repair(self, node: int, code: int) -> Need:
        if code == frames.NEEDS_HANDSHAKE and node not in self.held:
            return replace(self._needs[node], handshake=True)
        self.catch_up.rejoin(self.held, node)
        self._replicas[node] = self.replica
        if code == frames.NEEDS_HANDSHAKE:
            return replace(self._needs[node], held=0, handshake=True, first=True)
        self.traffic[node].resent = True
        # Uncompressed, a frame after the first needs a second try only for the frozen arrays.
        lacks_frozen = self.link.frozen and (node not in self.held or self.link.down.is_identity)
        if not self.replica.version or lacks_frozen:
            size = self.replica.uncompressed_size(self.number, None)
            self.traffic[node].bytes_uncompressed += size
        return replace(self._needs[node], held=None, handshake=False)

    def _confirm(self, node: int) -> None:
        self.held[node] = self._replicas[node].version
        self.catch_up.confirm(node)

    def evaluations(self, replies: Iterable[Message]) -> list[Message]:
        """Return the replies to messages that asked for no update."""
        pairs = self._repaired(replies)
        for message, reply in pairs:
            if message.metadata.dst_node_id in self._needs and not reply.has_error():
                self._confirm(message.metadata.dst_node_id)
        return [reply for _, reply in pairs]

    def updates(self, replies: Iterable[Message]) -> Iterator[Message]:
        """Return one reply for each message, in their order. Each is decoded as it is drawn."""
        return (self._update(*pair) for pair in self._repaired(replies))

    def _update(self, message: Message, reply: Message) -> Message:
        try:
            packed = message.metadata.dst_node_id in self._needs and not reply.has_error()
            return self._unpacked(message, reply) if packed else reply
        except PayloadError as error:
            return records.rejection(error, message)

    def _unpacked(self, message: Message, reply: Message) -> Message:
        node, content = message.metadata.dst_node_id, reply.content
        if records.NO_UPDATE in content:
            self._confirm(node)
            return reply
        held = self._replicas[node]
        reader = UpdateReader(self.link, self.number, held, self.traffic[node])
        frame = reader.frame(content)
        self._confirm(node)
        try:
            received = reader.decode(frame, content, self._side)
        except WrongDecodeError as error:
            self.traffic[node].resent = True
            second = self._ask([self._packed(message, Need(held.version, resend=True))])[node]
            if second.has_error():
                return records.rejection(f"{error}; then: {second.error.reason}", message)
            received = reader.decode(reader.frame(second.content, resent=True), content, self._side)
        if isinstance(self.link.uplink, Assisted) and received.change:
            self._decoded += 1
            share = 1 / self._decoded
            pairs = zip(self._side or received.change, received.change, strict=True)
            self._side = [(1 - share) * mean + share * change for mean, change in pairs]
        key = frames.stated(content, frames.REPLY_KEY, str) or self._keys[node]
        if self.present:
            return with_record(reply, self.present(message, reply, held.model, received), key)
        model = received.model
        if held is not self.replica and records.EXACT not in content:
            model = self.link.down.rebased(model, held.model, self.replica.model)
        return with_record(reply, records.to_record(model), key)
