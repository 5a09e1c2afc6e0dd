"""What one device sends another. A transport carries these bytes, and need not read them."""

from dataclasses import dataclass
from enum import IntEnum

from strategies.consensus.peer.mixing import PeerInfo
from strategies.registry import MAX_NODES
from strategies.updates import MAX_EXAMPLES
from thinwire_link.common.errors import PayloadError
from thinwire_link.entropy.wire import Reader, varint

PACKET_FORMAT = 1
MAX_HEADER = 10
"""The most bytes before a model's frame."""


class Kind(IntEnum):
    """What a packet's body is."""

    MODEL = 0
    FINAL_MODEL = 1
    """The model of a device that has reached its target."""
    GRADIENT = 2


@dataclass(frozen=True)
class Packet:
    """A down frame of the sender's public model, or an up frame of a gradient."""

    kind: Kind
    peer_info: PeerInfo
    body: bytes

    def to_bytes(self) -> bytes:
        """Return the packet as it is sent."""
        numbers = (PACKET_FORMAT, self.kind, self.peer_info.examples, self.peer_info.degree)
        return b"".join([*map(varint, numbers), self.body])

    @classmethod
    def from_bytes(cls, data: bytes) -> "Packet":
        """Read an untrusted packet."""
        reader = Reader(data)
        if (found := reader.varint()) != PACKET_FORMAT:
            raise PayloadError(
                f"the packet has format {found}; the latest known is {PACKET_FORMAT}"
            )
        kind = Kind(reader.varint(max(Kind)))
        peer_info = PeerInfo(reader.varint(MAX_EXAMPLES), reader.varint(MAX_NODES))
        return cls(kind, peer_info, bytes(reader.rest()))
