"""Reads a node's compressed update at the server, and counts its bytes."""

import time
from dataclasses import dataclass

from flwr.app import ArrayRecord, Message, RecordDict
from numpy.typing import NDArray

from thinwire_link.common import records
from thinwire_link.common.errors import PayloadError
from thinwire_link.common.flower_internals import make_message
from thinwire_link.common.reports import Traffic
from thinwire_link.link import Link
from thinwire_link.protocol import frames
from thinwire_link.protocol.channel import Received, whole_size
from thinwire_link.replica import Replica


@dataclass(frozen=True)
class UpdateReader:
    """Reads the untrusted update of a node that `held` a replica, and adds to its `traffic`."""

    link: Link
    server_round: int
    held: Replica
    traffic: Traffic

    def frame(self, content: RecordDict, *, resent: bool = False) -> frames.UpFrame:
        """Count and read a reply's frame. An uncompressed run has no `resent` ones."""
        data = frames.frame_of(content)
        self.traffic.bytes_up += len(data)
        frame = frames.UpFrame.from_bytes(data)
        if not resent:
            head = frames.UpFrame(frame.server_round, frame.shard).to_bytes()
            size = whole_size(self.held.model, self.link.frozen)
            self.traffic.bytes_uncompressed += len(head) + size
        if frame.server_round != self.server_round:
            raise PayloadError(f"the update is from round {frame.server_round}")
        return frame

    def decode(
        self, frame: frames.UpFrame, content: RecordDict, side: list[NDArray] | None = None
    ) -> Received:
        """Return the node's model, or raise `PayloadError`. `side` is side information."""
        start, link, traffic = time.perf_counter(), self.link.of_shard(frame.shard), self.traffic
        up = link.up_for(self.held.memory, exact=records.EXACT in content).given(side=side)
        arguments = (frame.payload, self.held.model, link.up_seed(frame.server_round, frame.shard))
        received = up.decode(*arguments)
        node_seconds = frames.stated(content, frames.SECONDS, float) or 0.0
        traffic.coding_seconds += time.perf_counter() - start + node_seconds
        traffic.distortion = frames.stated(content, frames.DISTORTION, float)
        if link.record_rates and (rates := up.ideal_rates(*arguments)):
            traffic.ideal_raw_bits = (traffic.ideal_raw_bits or 0) + rates.raw_bits
            traffic.ideal_entropy_bits = (traffic.ideal_entropy_bits or 0) + rates.entropy_bits
        return received


def with_record(reply: Message, model: ArrayRecord, key: str = records.ARRAYS) -> Message:
    """Return a reply with a model in place of its frame."""
    return make_message(reply.metadata, frames.with_model(reply.content, model, key=key))
