"""One synchronous round on a `ServerLink`: the messages to all nodes, and their replies."""

from collections.abc import Iterable, Iterator

from flwr.app import ArrayRecord, Message, RecordDict
from flwr.serverapp import Grid
from numpy.typing import NDArray

from thinwire_link.codecs.context import Assisted, WrongDecodeError
from thinwire_link.common import records
from thinwire_link.common.errors import PayloadError
from thinwire_link.protocol import frames
from thinwire_link.protocol.channel import Decoded
from thinwire_link.server.link import ServerLink
from thinwire_link.server.updates import Update


class Round:
    """Sends nodes the shared model, and returns their updates in the order of the messages.

    A node that cannot reach the shared model from what it holds says so. It is then sent all of it
    through the `grid`, within the same round, and has `timeout` seconds to answer.
    """

    def __init__(self, link: ServerLink, grid: Grid, number: int, timeout: float) -> None:
        self.link = link
        self.number = number
        self.target = link.target
        self.messages: list[Message] = []
        """The messages to send."""
        self._grid = grid
        self._timeout = timeout
        self._side = _SideInformation()

    def add(self, message: Message, key: str = records.ARRAYS, senders: int = 0) -> Message:
        """Add a message, with a frame in place of its record `key`, and return that.

        Args:
            senders: If the message asks for an update, the number of all that do in this round.
        """
        codec = self.link.settings.uplink
        assisted = False
        if senders and isinstance(codec, Assisted):
            assisted = len(self.messages) >= codec.unassisted_senders(senders)
        sent = self.link.send(message, self.number, self.target, key, assisted=assisted)
        self.messages.append(sent)
        return sent

    def repaired(self, replies: Iterable[Message]) -> list[tuple[Message, Message]]:
        """Pair each message with its reply, after second tries for nodes that lacked something."""
        pairs = list(records.paired(self.messages, replies))
        while True:
            tries = {place: self.link.second_try(*pair) for place, pair in enumerate(pairs)}
            messages = {place: message for place, message in tries.items() if message}
            if not messages:
                return pairs
            for place, reply in records.ask(self._grid, messages, self._timeout).items():
                pairs[place] = messages[place], reply

    def confirmed(self, replies: Iterable[Message]) -> list[Message]:
        """Return the replies to messages that asked for no update."""
        pairs = self.repaired(replies)
        for message, reply in pairs:
            if frames.LINK in message.content and not reply.has_error():
                node = message.metadata.dst_node_id
                self.link.confirm(node, self.link.replica_of(node))
        return [reply for _, reply in pairs]

    def updates(self, shards: Iterable[int], replies: Iterable[Message]) -> Iterator[Update]:
        """Yield the update of each message's shard. Each is decoded only as it is drawn."""
        for shard, pair in zip(shards, self.repaired(replies), strict=True):
            yield self.link.update(shard, *self.decoded(*pair))

    def decoded(self, message: Message, reply: Message) -> tuple[Message, Decoded | None]:
        """Return a reply and its change. If that is unusable, an error stands in for the reply."""
        try:
            return reply, None if reply.has_error() else self._decode(message, reply.content)
        except PayloadError as error:
            return records.rejection(error, message), None

    def _decode(self, message: Message, content: RecordDict) -> Decoded | None:
        link = self.link
        node = message.metadata.dst_node_id
        try:
            decoded = link.decode(node, content, self.number, self._side.mean)
        except WrongDecodeError as error:
            decoded = self._decode_unassisted(message, error)
        if decoded and not decoded.whole and isinstance(link.settings.uplink, Assisted):
            self._side.add(list(link.settings.layout.coded(decoded.change).values()))
        return decoded

    def _decode_unassisted(self, message: Message, cause: WrongDecodeError) -> Decoded | None:
        """Ask for a `nested` update again, as a payload that needs no side information."""
        link = self.link
        node = message.metadata.dst_node_id
        traffic = link.traffic[node]
        traffic.resent = True
        empty = Message(RecordDict(), node, message.metadata.message_type)
        request = link.framed(empty, self.number, link.replica_of(node).version, resend=True)
        reply = records.ask(self._grid, {node: request}, self._timeout)[node]
        if reply.has_error():
            raise PayloadError(f"{cause}; then: {reply.error.reason}")
        return link.decode(node, reply.content, self.number, self._side.mean, is_repeat=True)


class PlainRound(Round):
    """A round in which all models travel as plain arrays, for nodes without `CompressionMod`."""

    def add(self, message: Message, key: str = records.ARRAYS, senders: int = 0) -> Message:
        """Add a message as it is."""
        self.messages.append(message)
        return message

    def _decode(self, message: Message, content: RecordDict) -> Decoded | None:
        if records.NO_UPDATE in content:
            return None
        shared = self.link.shared.model
        model = records.screened(records.part(content, records.ARRAYS, ArrayRecord), shared)
        return Decoded(self.link.settings.layout.change(model, shared), whole=model)


class _SideInformation:
    """For the codec `nested`: the mean of the round's updates that have been decoded so far."""

    def __init__(self) -> None:
        self.mean: list[NDArray] | None = None
        self._count = 0

    def add(self, differences: list[NDArray]) -> None:
        self._count += 1
        share = 1 / self._count
        pairs = zip(self.mean or differences, differences, strict=True)
        self.mean = [(1 - share) * mean + share * new for mean, new in pairs]
