"""What a device asks a neighbour over a direct link, and the answer, as bytes."""

from dataclasses import astuple, dataclass, replace

from thinwire_link.entropy.wire import Reader, sized, varint
from thinwire_link.protocol.frames import read_format

FORMAT = 1
STAGES = 4
"""A step is a round times this, plus the place of the stage in its round."""
MAX_WAIT = 20
MAX_PACKETS = 2


@dataclass(frozen=True)
class Request:
    """Asks for the latest packets among the steps `oldest` to `newest`, if later than `after`.

    The neighbour may take `wait` seconds. With `oldest` above `newest`, it only learns that the
    requester needs nothing up to there.
    """

    newest: int
    oldest: int
    after: int = 0
    wait: int = 0
    held: int = 0
    """The version of the requester's replica of that model, or −1 if it is out of step."""

    def to_bytes(self) -> bytes:
        """Return it as it is sent."""
        return b"".join(map(varint, (FORMAT, *astuple(replace(self, held=self.held + 1)))))

    @classmethod
    def from_bytes(cls, data: bytes) -> "Request":
        """Read an untrusted request."""
        reader = Reader(data)
        read_format(reader, "link", FORMAT)
        newest, oldest, after = (reader.varint() for _ in range(3))
        request = cls(newest, oldest, after, reader.varint(MAX_WAIT), reader.varint() - 1)
        reader.finish()
        return request


@dataclass(frozen=True)
class Answer:
    """The neighbour's `latest` step, and the `step` that the packets are from: 0 if it has none."""

    latest: int
    step: int = 0
    uncompressed: int = 0
    packets: tuple[bytes, ...] = ()

    def to_bytes(self) -> bytes:
        """Return it as it is sent."""
        numbers = (FORMAT, self.latest, self.step, self.uncompressed, len(self.packets))
        return b"".join([*map(varint, numbers), *map(sized, self.packets)])

    @classmethod
    def from_bytes(cls, data: bytes) -> "Answer":
        """Read an untrusted answer."""
        reader = Reader(data)
        read_format(reader, "link", FORMAT)
        latest = reader.varint()
        step = reader.varint()
        uncompressed = reader.varint(2**40)
        packets = tuple(bytes(reader.sized()) for _ in range(reader.varint(MAX_PACKETS)))
        reader.finish()
        return cls(latest, step, uncompressed, packets)
