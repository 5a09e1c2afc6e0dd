"""The server's end of a compressed link."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.app.message.message import make_message
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from strategies import records
from strategies.compression import frames
from strategies.compression.broadcast import Broadcast
from strategies.compression.link import Link
from strategies.errors import PayloadError
from strategies.reports import RoundMetrics, Traffic


@dataclass
class _Round:
    """A round between `configure_train` and `aggregate_train`."""

    number: int
    grid: Grid
    broadcast: Broadcast
    messages: list[Message]
    traffic: dict[int, Traffic] = field(default_factory=lambda: defaultdict(Traffic))
    frames: dict[tuple[int | None, bool], bytes] = field(default_factory=dict)

    def frame(self, held: int | None, *, steps: bool = True) -> bytes:
        """Return the frame for a node that holds a version. Nodes in step share one."""
        if (held, steps) not in self.frames:
            self.frames[held, steps] = self.broadcast.frame(self.number, held, steps=steps)
        return self.frames[held, steps]


class Compressed(Strategy):
    """Wraps a strategy so that its training messages cross the link as packed bytes.

    The wrapped strategy sees plain arrays, and only ever the shared model: the one that the nodes
    hold. What the downlink's codec drops stays here, as a residual. Nodes need `CompressionMod`
    with the same `link`.

    A node is taken to have built the first model from the seed. One that finds, by the checksum,
    that it cannot reach the shared model says so, and is sent all of it within the same round.
    """

    def __init__(self, strategy: Strategy, link: Link, *, timeout: float = 3600) -> None:
        self.strategy = strategy
        self.link = link
        self.timeout = timeout
        self.broadcast: Broadcast | None = None
        self._published: ArrayRecord | None = None
        self._held: dict[int, int] = {}
        self._round: _Round | None = None

    def summary(self) -> None:
        """Log the settings."""
        logging.getLogger("flwr").info("Up: %s. Down: %s.", self.link.uplink, self.link.downlink)
        self.strategy.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Replace the model in each message by what its node lacks."""
        if self.broadcast is None or arrays is not self._published:
            self.broadcast = Broadcast(self.link, records.from_record(arrays))
            self._published, self._held = arrays, {}
        messages = list(self.strategy.configure_train(server_round, arrays, config, grid))
        self._round = current = _Round(server_round, grid, self.broadcast, messages)
        packed = []
        for message in messages:
            node = message.metadata.dst_node_id
            held = self._held.get(node, 0)
            current.traffic[node].bytes_uncompressed += len(current.frame(held, steps=False))
            packed.append(self._packed(current, message, held))
        return packed

    def _packed(self, current: _Round, message: Message, held: int | None) -> Message:
        frame, metadata = current.frame(held), message.metadata
        current.traffic[metadata.dst_node_id].bytes_down += len(frame)
        return Message(
            frames.with_frame(message.content, frame),
            metadata.dst_node_id,
            metadata.message_type,
            ttl=metadata.ttl,
            group_id=metadata.group_id,
        )

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, RoundMetrics]:
        """Decode the replies for the wrapped strategy, and publish its result."""
        current, self._round = self._round, None
        if current is None:
            raise RuntimeError("aggregate_train needs configure_train first")
        pairs = self._repaired(current, list(records.paired(current.messages, replies)))
        arrays, metrics = self.strategy.aggregate_train(
            server_round, self._unpacked(current, pairs)
        )
        if arrays is not None:
            current.broadcast.advance(records.from_record(arrays))
            arrays = self._published = records.to_record(current.broadcast.model)
        report = RoundMetrics.of(metrics)
        report.traffic = dict(current.traffic)
        return arrays, report

    def _repaired(
        self, current: _Round, pairs: list[tuple[Message, Message]]
    ) -> list[tuple[Message, Message]]:
        """Ask the nodes that were out of step again, with the whole model."""
        again = [
            self._packed(current, message, held=None)
            for message, reply in pairs
            if reply.has_error() and reply.error.code == frames.OUT_OF_STEP
        ]
        if not again:
            return pairs
        replies = current.grid.send_and_receive(again, timeout=self.timeout)
        second = {m.metadata.dst_node_id: reply for m, reply in records.paired(again, replies)}
        for node in second:
            traffic = current.traffic[node]
            traffic.resent = True
            # Uncompressed, every frame after the first is whole and cannot need a second try.
            if not current.broadcast.version:
                traffic.bytes_uncompressed += len(current.frame(None))
        return [(m, second.get(m.metadata.dst_node_id, reply)) for m, reply in pairs]

    def _unpacked(self, current: _Round, pairs: list[tuple[Message, Message]]) -> Iterator[Message]:
        """Yield one reply for each message, in their order, decoding each as it is drawn."""
        for message, reply in pairs:
            try:
                yield reply if reply.has_error() else self._decoded(current, reply)
            except PayloadError as error:
                yield records.rejection(error, message)

    def _decoded(self, current: _Round, reply: Message) -> Message:
        start = time.perf_counter()
        node, broadcast = reply.metadata.src_node_id, current.broadcast
        traffic = current.traffic[node]
        data = frames.frame_of(reply.content)
        traffic.bytes_up += len(data)
        frame = frames.UpFrame.from_bytes(data)
        traffic.bytes_uncompressed += len(replace(frame, payload=broadcast.whole).to_bytes())
        if frame.server_round != current.number:
            raise PayloadError(f"the update is from round {frame.server_round}")
        self._held[node] = broadcast.version
        seed = self.link.up_seed(frame.server_round, frame.shard)
        model = records.to_record(self.link.up.receive(frame.payload, broadcast.model, seed))
        traffic.coding_seconds = frames.seconds_of(reply.content) + time.perf_counter() - start
        return make_message(reply.metadata, frames.with_model(reply.content, model))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Pass on the wrapped strategy's messages as they are."""
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Pass the replies on as they are."""
        return self.strategy.aggregate_evaluate(server_round, replies)
