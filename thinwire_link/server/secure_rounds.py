"""Synchronous rounds in which the server learns only the sum of the updates."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from flwr.app import ArrayRecord, Error, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid as FlowerGrid
from flwr.serverapp.strategy import Strategy

from thinwire_link.common import records
from thinwire_link.common.errors import InputError, PayloadError
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import RoundMetrics
from thinwire_link.entropy.wire import Reader, varint
from thinwire_link.link import Link
from thinwire_link.protocol import frames
from thinwire_link.secure import Stage
from thinwire_link.secure.aggregator import Abandoned, Aggregator, checked_keys
from thinwire_link.secure.vectors import Grid, Parts, can_be_summed
from thinwire_link.server.exchange import Exchange, Need
from thinwire_link.server.rounds import CompressedRounds
from thinwire_link.server.updates import UpdateReader, with_record


@dataclass(kw_only=True)
class SecureExchange(Exchange):
    """A round of secure aggregation. The strategy gets the mean as each survivor's model."""

    quorum: int = 1
    levels: list[list[float]] = field(default_factory=list)
    """The parts' root mean squares in the last two sums. This round's is added."""
    metrics: dict[int, dict] = field(default_factory=dict)
    """What each node that has trained has reported, also if its update is in no sum."""
    _public: dict[int, bytes] = field(default_factory=dict)
    _faults: dict[int, Error] = field(default_factory=dict)

    def _packed(self, message: Message, need: Need) -> Message:
        packed = super()._packed(message, need)
        if message.metadata.message_type == MessageType.TRAIN:
            frames.state(packed.content, frames.STAGE, int(Stage.TRAIN))
        return packed

    def _unpacked(self, message: Message, reply: Message) -> Message:
        node, content = message.metadata.dst_node_id, reply.content
        if records.NO_UPDATE not in content:
            reader = UpdateReader(self.link, self.number, self.replica, self.traffic[node])
            keys = checked_keys(reader.frame(content).payload)
            self.metrics[node] = dict(records.part(content, records.METRICS, MetricRecord))
            records.examples_in(self.metrics[node])
            self._public[node] = keys
        self._confirm(node)
        return reply

    def updates(self, replies: Iterable[Message]) -> Iterator[Message]:
        """Run the later stages, and return one reply for each message."""
        pairs = list(zip(self._messages, super().updates(replies), strict=True))
        asked = sum(
            reply.has_error() or records.NO_UPDATE not in reply.content for _, reply in pairs
        )
        mean = ArrayRecord()
        try:
            model, survivors = self._summed(max(asked // 2 + 1, self.quorum))
            mean, self._faults = records.to_record(model), self._without(survivors)
        except Abandoned as cause:
            unused = Error(records.UNUSED, f"the secure sum was abandoned: {cause}")
            self._faults = dict.fromkeys(self._public, unused) | self._faults
        for message, reply in pairs:
            if fault := self._faults.get(node := message.metadata.dst_node_id):
                yield Message(fault, reply_to=message)
            else:
                yield with_record(reply, mean, self._keys[node]) if node in self._public else reply

    def _without(self, survivors: set[int]) -> dict[int, Error]:
        """A node that fails after it has sent its vector is in the sum all the same."""
        return {node: fault for node, fault in self._faults.items() if node not in survivors}

    def _summed(self, least: int) -> tuple[Weights, set[int]]:
        parts = Parts(self.link, self.replica, self.number)
        aggregator = Aggregator(self._public, least, sum(parts.sizes) + len(parts.sizes))
        self._stage(Stage.SHARE, aggregator.share_requests(), aggregator.add_boxes)
        requests = aggregator.mask_requests()
        examples = {node: records.examples_in(self.metrics[node]) for node in requests}
        # Rounds alternate between two sides of each matrix, so two of them set the scale.
        levels = np.max(self.levels, axis=0).astype(np.float32).tolist() if self.levels else ()
        grid = Grid(parts, len(requests), sum(examples.values()), tuple(levels))
        self._stage(
            Stage.MASK,
            {n: grid.to_bytes() + varint(examples[n]) + boxes for n, boxes in requests.items()},
            lambda node, reader: aggregator.add_vector(node, grid.read_vector(reader)),
        )
        self._stage(Stage.UNMASK, aggregator.unmask_requests(), aggregator.add_shares)
        start, survivors = time.perf_counter(), aggregator.survivors
        mean, found = grid.mean(aggregator.total(), sum(examples[node] for node in survivors))
        for node in survivors:
            self.traffic[node].coding_seconds += (time.perf_counter() - start) / len(survivors)
        self.levels[:] = [*self.levels[-1:], found.tolist()]
        return parts.moved(mean), survivors

    def _stage(
        self, stage: Stage, requests: Mapping[int, bytes], take: Callable[[int, Reader], None]
    ) -> None:
        messages = []
        for node, request in requests.items():
            frames.state(
                content := frames.with_frame(RecordDict(), request), frames.STAGE, int(stage)
            )
            messages.append(Message(content, node, MessageType.TRAIN))
            self.traffic[node].bytes_down += len(request)
            self.traffic[node].further_trips += 1
        for node, reply in self._ask(messages).items():
            if reply.has_error():
                self._faults[node] = reply.error
                continue
            self.traffic[node].bytes_up += frames.frame_size(reply.content)
            try:
                take(node, Reader(frames.frame_of(reply.content)))
            except PayloadError as error:
                self._faults[node] = Error(records.REJECTED, str(error))


class SecureRounds(CompressedRounds):
    """`CompressedRounds` with secure aggregation, for a strategy that takes a weighted mean.

    A round needs more than half of the nodes that it asks, at least two, and the `quorum`.
    """

    SAVED = {**CompressedRounds.SAVED, "levels": "_levels"}

    def __init__(
        self, strategy: Strategy, link: Link, *, timeout: float = 3600, quorum: int = 1
    ) -> None:
        if not can_be_summed(link.uplink):
            raise InputError("uplink: secure aggregation needs summable or none")
        super().__init__(strategy, link, timeout=timeout)
        self._quorum = quorum
        self._levels: list[list[float]] = []

    def _reset(self, model: Weights) -> None:
        super()._reset(model)
        self._levels = []

    def _open(self, server_round: int, grid: FlowerGrid) -> Exchange:
        plain = vars(super()._open(server_round, grid))
        self._exchange = SecureExchange(**plain, quorum=self._quorum, levels=self._levels)
        return self._exchange

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, RoundMetrics]:
        """Also keep the metrics of nodes that have trained in vain, such as their spent ε."""
        exchange = self._exchange
        arrays, report = super().aggregate_train(server_round, replies)
        assert isinstance(exchange, SecureExchange)
        report.outcomes = [
            replace(outcome, metrics=exchange.metrics.get(outcome.node_id or -1, outcome.metrics))
            for outcome in report.outcomes
        ]
        return arrays, report
