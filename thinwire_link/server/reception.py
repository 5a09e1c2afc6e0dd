"""The server's work on one reply: count its frame, decode it, and put a model in its place."""

import time
from dataclasses import dataclass, replace

from flwr.app import Message, RecordDict
from flwr.app.message.message import make_message
from numpy.typing import NDArray

from thinwire_link.common import records
from thinwire_link.common.errors import PayloadError
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import Traffic
from thinwire_link.link import Link
from thinwire_link.protocol import frames
from thinwire_link.protocol.channel import Received


@dataclass(frozen=True, kw_only=True)
class Reception:
    """What the server knows of a node that it has asked for an update."""

    link: Link
    server_round: int
    held: Weights
    memory: bytes
    traffic: Traffic

    def frame(self, content: RecordDict, whole_size: int = 0) -> frames.UpFrame:
        """Count and read a reply's frame. `whole_size` is that of an uncompressed payload."""
        data = frames.frame_of(content)
        self.traffic.bytes_up += len(data)
        frame = frames.UpFrame.from_bytes(data)
        if whole_size:
            head = replace(frame, payload=b"").to_bytes()
            self.traffic.bytes_uncompressed += len(head) + whole_size
        if frame.server_round != self.server_round:
            raise PayloadError(f"the update is from round {frame.server_round}")
        return frame

    def decode(
        self, frame: frames.UpFrame, content: RecordDict, side: list[NDArray] | None = None
    ) -> Received:
        """Return the node's model, or raise `PayloadError`."""
        start, link, traffic = time.perf_counter(), self.link, self.traffic
        up = link.up_for(content, self.memory).given(side=side)
        arguments = (frame.payload, self.held, link.up_seed(frame.server_round, frame.shard))
        received = up.take(*arguments)
        traffic.coding_seconds += time.perf_counter() - start + frames.seconds_of(content)
        traffic.distortion = frames.stated(content, frames.DISTORTION, float)
        if link.record_rates and (rates := up.ideal_rates(*arguments)):
            traffic.ideal_raw_bits = (traffic.ideal_raw_bits or 0) + rates.raw_bits
            traffic.ideal_entropy_bits = (traffic.ideal_entropy_bits or 0) + rates.entropy_bits
        return received


def opened(reply: Message, model: Weights, key: str = records.ARRAYS) -> Message:
    """Return a reply with a model in place of its frame."""
    content = frames.with_model(reply.content, records.to_record(model), key=key)
    return make_message(reply.metadata, content)
