"""What one device sends another. A transport carries these bytes, and need not read them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from strategies.consensus.peer.mixing import PeerInfo
from strategies.registry import MAX_NODES
from thinwire_link import Replica
from thinwire_link.common.records import MAX_EXAMPLES
from thinwire_link.entropy.wire import Reader, varint
from thinwire_link.protocol.frames import read_format
from thinwire_link.protocol.replica import ANY_VERSION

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
    """The sender's `PeerInfo`, and a `DownFrame` of its public model or a gradient's `UpFrame`."""

    kind: Kind
    peer_info: PeerInfo
    body: bytes = b""

    def to_bytes(self) -> bytes:
        """Return the packet as it is sent."""
        numbers = (PACKET_FORMAT, self.kind, self.peer_info.examples, self.peer_info.degree)
        return b"".join([*map(varint, numbers), self.body])

    @classmethod
    def from_bytes(cls, data: bytes) -> "Packet":
        """Read an untrusted packet."""
        reader = Reader(data)
        read_format(reader, "packet", PACKET_FORMAT)
        kind = Kind(reader.varint(max(Kind)))
        peer_info = PeerInfo(reader.varint(MAX_EXAMPLES), reader.varint(MAX_NODES))
        return cls(kind, peer_info, bytes(reader.rest()))


@dataclass(frozen=True)
class OutgoingPacket:
    """A packet's bytes, the shards that it is for, and its length if it were not compressed."""

    receivers: Sequence[int]
    data: bytes
    uncompressed: int
    version: int | None = None
    """The version of the public model that it carries, unless it is a gradient."""


@dataclass(frozen=True)
class ModelPackets:
    """Makes the packets for one version of a public model: `head`, and then a frame."""

    head: bytes
    server_round: int
    replica: Replica
    always_whole: bool
    frozen: frozenset[str] = frozenset()

    def for_versions(self, held: Mapping[int, int]) -> list[OutgoingPacket]:
        """Return the shortest packet for each shard, from the version that it holds."""
        replica = self.replica
        number = self.server_round
        groups = defaultdict(list)
        plain = len(self.head) + replica.uncompressed_size(number, ANY_VERSION, self.frozen)
        for shard, version in held.items():
            groups[self._usable(version)].append(shard)
        packets = []
        for start, shards in groups.items():
            data = self.head + replica.frame(number, start, frozen=self.frozen).to_bytes()
            size = len(data) if self.always_whole else plain
            packets.append(OutgoingPacket(shards, data, size, replica.version))
        return packets

    def _usable(self, version: int) -> int | None:
        """Return the version that a frame may assume. One below 0 is out of step, and gets all."""
        if 0 <= version <= self.replica.version and not self.always_whole:
            return version
        return ANY_VERSION if self.frozen and version >= 0 else None
