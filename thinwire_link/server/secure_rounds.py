"""A synchronous round in which the server learns only the sum of the updates."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
from flwr.app import Error, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid

from thinwire_link.common import records
from thinwire_link.common.errors import PayloadError
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import Outcome, Status
from thinwire_link.entropy.wire import Reader, varint
from thinwire_link.protocol import frames
from thinwire_link.secure import Stage
from thinwire_link.secure.aggregator import Abandoned, Aggregator, checked_keys
from thinwire_link.secure.vectors import Parts, Scales
from thinwire_link.server.link import ServerLink
from thinwire_link.server.rounds import Round
from thinwire_link.server.updates import Update, outcome_of


class SecureRound(Round):
    """A round of secure aggregation. It has one update: the survivors' weighted mean.

    It needs more than half of the nodes that it asks, the `quorum`, and the `least_nodes`
    that the nodes demand.
    """

    def __init__(
        self,
        link: ServerLink,
        grid: Grid,
        number: int,
        timeout: float,
        quorum: int = 1,
        least_nodes: int = 2,
    ) -> None:
        super().__init__(link, grid, number, timeout)
        self._quorum = quorum
        self._least_nodes = least_nodes
        self._public_keys: dict[int, bytes] = {}
        self._faults: dict[int, Error] = {}

    def add(self, message: Message, key: str = records.ARRAYS, senders: int = 0) -> Message:
        """Add a message, which asks its node to train and to send its public keys."""
        sent = super().add(message, key, senders)
        frames.add_note(sent.content, frames.STAGE, int(Stage.TRAIN))
        return sent

    def updates(self, shards: Iterable[int], replies: Iterable[Message]) -> Iterator[Update]:
        """Run the later stages, and yield one update with the outcomes of all shards."""
        outcomes = {}
        for shard, (message, reply) in zip(shards, self.repaired(replies), strict=True):
            checked, _ = self.decoded(message, reply)
            outcomes[message.metadata.dst_node_id] = outcome_of(shard, checked)
        asked = sum(outcome.status is not Status.FINISHED for outcome in outcomes.values())
        examples = {node: outcomes[node].examples for node in self._public_keys}
        change = None
        try:
            change = self._summed(examples, max(asked // 2 + 1, self._quorum))
        except Abandoned as cause:
            unused = Error(records.UNUSED, f"the secure sum was abandoned: {cause}")
            self._faults = dict.fromkeys(examples, unused) | self._faults
        for node, fault in self._faults.items():
            trained = outcomes[node]  # Its metrics still count, such as the ε that it has spent.
            failed = Outcome.of_error(trained.shard, node, fault)
            outcomes[node] = replace(failed, metrics=trained.metrics)
        yield Update(list(outcomes.values()), change)

    def _decode(self, message: Message, content: RecordDict) -> None:
        """Keep the public keys that stand in place of an update."""
        node = message.metadata.dst_node_id
        if records.NO_UPDATE not in content:
            keys = checked_keys(self.link.read_frame(node, content, self.number).payload)
            records.examples_in(records.part(content, records.METRICS, MetricRecord))
            self._public_keys[node] = keys
        self.link.confirm(node, self.link.shared)

    def _summed(self, examples: Mapping[int, int], least: int) -> Weights:
        """Return the mean change, or raise `Abandoned`."""
        link = self.link
        parts = Parts(link.settings, link.shared, self.number)
        size = sum(parts.sizes) + len(parts.sizes)
        aggregator = Aggregator(self._public_keys, least, size, self._least_nodes)
        self._stage(Stage.SHARE, aggregator.share_requests(), aggregator.add_boxes)
        boxes = aggregator.mask_requests()
        # Rounds alternate between two sides of each matrix, so two of them set the scale.
        levels = np.max(link.levels, axis=0).astype(np.float32).tolist() if link.levels else ()
        scales = Scales(parts, len(boxes), sum(examples[node] for node in boxes), tuple(levels))
        self._stage(
            Stage.MASK,
            {node: scales.to_bytes() + varint(examples[node]) + boxes[node] for node in boxes},
            lambda node, reader: aggregator.add_vector(node, scales.read_vector(reader)),
        )
        self._stage(Stage.UNMASK, aggregator.unmask_requests(), aggregator.add_shares)
        start = time.perf_counter()
        survivors = aggregator.survivors
        mean, found = scales.mean(aggregator.total(), sum(examples[node] for node in survivors))
        for node in survivors:
            link.traffic[node].coding_seconds += (time.perf_counter() - start) / len(survivors)
            self._faults.pop(node, None)  # It failed after its vector was in the sum.
        link.levels = [*link.levels[-1:], found.tolist()]
        return parts.change(mean)

    def _stage(
        self, stage: Stage, requests: Mapping[int, bytes], take: Callable[[int, Reader], None]
    ) -> None:
        traffic = self.link.traffic
        messages = {}
        for node, request in requests.items():
            content = frames.with_frame(RecordDict(), request)
            frames.add_note(content, frames.STAGE, int(stage))
            messages[node] = Message(content, node, MessageType.TRAIN)
            traffic[node].bytes_down += len(request)
            traffic[node].further_trips += 1
        for node, reply in records.ask(self._grid, messages, self._timeout).items():
            if reply.has_error():
                self._faults[node] = reply.error
                continue
            traffic[node].bytes_up += frames.frame_size(reply.content)
            try:
                take(node, Reader(frames.frame_of(reply.content)))
            except PayloadError as error:
                self._faults[node] = Error(records.REJECTED, str(error))
