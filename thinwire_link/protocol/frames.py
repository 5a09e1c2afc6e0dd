"""The frames that carry payloads, and their place in a Flower message."""

from dataclasses import dataclass, replace
from enum import IntFlag
from typing import Any, TypeVar

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from thinwire_link.codecs.context import MAX_MEMORY
from thinwire_link.common.errors import PayloadError
from thinwire_link.common.records import ARRAYS, part
from thinwire_link.entropy.wire import Reader, float64, sized, varint

FRAME_FORMAT = 1
"""The format of a frame without extras."""
EXTRAS_FORMAT = 2
PRIVATE_FORMAT = 3
"""The format of a frame that was made for one node alone."""
START_FORMAT = 4
"""The format of a frame that asks for, or has, parts of the first model."""
MAX_HEADER = 16
"""The most bytes beside the payload, in a regular frame of the first two million rounds."""
OUT_OF_STEP = 101
"""The code of the error reply of a node that cannot reach the shared model from what it holds."""
NEEDS_HANDSHAKE = 102
"""The code of the error reply of a node that lacks the link's settings or the model's layout."""

LINK = "link"
LARGE = "link-data"
_FRAME = "f"
SECONDS = "s"
"""This and the next six are the keys of notes, which stand beside a frame."""
DISTORTION = "d"
REPLY_KEY = "k"
"""The key of the model in an app's reply, if it is not the one in the request."""
BOUND = "b"
"""The norm that an update may have."""
STAGE = "a"
"""The stage of secure aggregation that a message asks for."""
NEEDED = "n"
"""The bytes that an update needed, if a limit has held it back."""
UNLIKE = "u"
"""The reply was closer to zero than to the model that the node had received."""
# Bytes in a ConfigRecord have the least overhead, but Flower cuts only arrays into chunks.
_INLINE_LIMIT = 1 << 20
_Value = TypeVar("_Value")


class _Extra(IntFlag):
    ASSISTED = 1
    RESEND = 2
    HANDSHAKE = 4
    MEMORY = 8
    KEEP = 16
    ECHO = 32
    PROBE = 64
    FIRST = 128


@dataclass(frozen=True)
class DownFrame:
    """Brings a receiver to one version of a `Replica`: by the last `steps`, or `whole`."""

    server_round: int
    version: int
    checksum: int
    steps: tuple[bytes, ...] = ()
    whole: bytes | None = None
    assisted: bool = False
    """The server expects to have side information for this node's update."""
    resend: bool = False
    """The node is not to train, but to resend this round's update without assistance."""
    handshake: bytes = b""
    memory: bytes = b""
    """With `whole`: what the codec has kept of the steps that the node has missed."""
    private: bool = False
    """The versions are this node's own, and so is the rounding noise of their steps."""
    keep: bool = False
    """The node is to keep its update for an `echo`."""
    echo: float = 0.0
    """The weight with which the node first adds its own last update, as decoded, to its model."""
    probe: bool = False
    """The node is not to train, but to send the checksums of the first model that it has."""
    first: bytes = b""
    """The node is to start again from this `first_model`, and then take the `steps`."""

    def to_bytes(self) -> bytes:
        """Return the frame as it is sent."""
        given = (self.assisted, self.resend, self.handshake, self.memory, self.keep, self.echo)
        flags = zip(_Extra, (*given, self.probe, self.first), strict=True)
        extras = sum(extra for extra, value in flags if value)
        head = [EXTRAS_FORMAT, extras] if extras else [FRAME_FORMAT]
        if self.private or self.probe or self.first:
            head = [PRIVATE_FORMAT if self.private else START_FORMAT, extras]
        start = b"".join(map(varint, [*head, self.server_round, self.version]))
        start += self.checksum.to_bytes(4, "little")
        start += b"".join(sized(part) for part in (self.handshake, self.memory) if part)
        start += float64(self.echo) if self.echo else b""
        start += sized(self.first) if self.first else b""
        if self.whole is not None:
            return start + varint(0) + self.whole
        return b"".join([start, varint(len(self.steps) + 1), *map(sized, self.steps)])

    @classmethod
    def from_bytes(cls, data: bytes) -> "DownFrame":
        """Read an untrusted frame."""
        reader = Reader(data)
        frame = cls.read_head(reader)
        kind = reader.varint(frame.version + 1)
        whole = None if kind else bytes(reader.rest())
        steps = tuple(bytes(reader.sized()) for _ in range(kind - 1))
        reader.finish()
        return replace(frame, steps=steps, whole=whole)

    @classmethod
    def read_head(cls, reader: Reader) -> "DownFrame":
        """Read all of an untrusted frame that comes before its steps, or its whole model."""
        found = read_format(reader, "frame", START_FORMAT)
        limits = {PRIVATE_FORMAT: _Extra.PROBE - 1, START_FORMAT: sum(_Extra)}
        limit = limits.get(found, _Extra.KEEP - 1)
        extras = _Extra(reader.varint(limit) if found != FRAME_FORMAT else 0)
        server_round = reader.varint()
        version = reader.varint()
        checksum = int.from_bytes(reader.take(4), "little")
        handshake = bytes(reader.sized(MAX_MEMORY)) if _Extra.HANDSHAKE in extras else b""
        memory = bytes(reader.sized(MAX_MEMORY)) if _Extra.MEMORY in extras else b""
        echo = reader.float64() if _Extra.ECHO in extras else 0.0
        first = bytes(reader.sized()) if _Extra.FIRST in extras else b""
        return cls(
            server_round,
            version,
            checksum,
            assisted=_Extra.ASSISTED in extras,
            resend=_Extra.RESEND in extras,
            handshake=handshake,
            memory=memory,
            private=found == PRIVATE_FORMAT,
            keep=_Extra.KEEP in extras,
            echo=echo,
            probe=_Extra.PROBE in extras,
            first=first,
        )


@dataclass(frozen=True)
class UpFrame:
    """A node's update. The round and the shard select the codec's seed."""

    server_round: int
    shard: int
    payload: bytes = b""

    def to_bytes(self) -> bytes:
        """Return the frame as it is sent."""
        return b"".join([*map(varint, [FRAME_FORMAT, self.server_round, self.shard]), self.payload])

    @classmethod
    def from_bytes(cls, data: bytes) -> "UpFrame":
        """Read an untrusted frame."""
        reader = Reader(data)
        read_format(reader, "frame", FRAME_FORMAT)
        return cls(reader.varint(), reader.varint(), bytes(reader.rest()))


def read_format(reader: Reader, what: str, latest: int) -> int:
    """Read a format number, and refuse an unknown one."""
    found = reader.varint()
    if not 1 <= found <= latest:
        raise PayloadError(f"the {what} has format {found}; the latest known is {latest}")
    return found


def with_frame(content: RecordDict, frame: bytes, *, key: str = ARRAYS) -> RecordDict:
    """Return `content` with a frame in place of its model, or of its earlier frame."""
    packed = RecordDict({name: r for name, r in content.items() if name not in (key, LARGE)})
    link = packed[LINK] = ConfigRecord(notes(content))
    if len(frame) <= _INLINE_LIMIT:
        link[_FRAME] = frame
    else:
        packed[LARGE] = ArrayRecord({_FRAME: Array("uint8", (len(frame),), "bytes", frame)})
    return packed


def with_model(content: RecordDict, model: ArrayRecord, *, key: str = ARRAYS) -> RecordDict:
    """Return `content` with a model in place of its frame."""
    rest = {name: record for name, record in content.items() if name not in (LINK, LARGE)}
    return RecordDict({**rest, key: model})


def frame_of(content: RecordDict) -> bytes:
    """Return the frame in `content`."""
    array = part(content, LARGE, ArrayRecord).get(_FRAME)
    frame = note(content, _FRAME, bytes) if array is None else array.data
    if frame is None:
        raise PayloadError("the message carries no payload")
    return frame


def frame_size(content: RecordDict) -> int:
    """Return the length of the frame in `content`, or 0 without one."""
    try:
        return len(frame_of(content))
    except PayloadError:
        return 0


def add_note(content: RecordDict, key: str, value: float | str | bytes | None) -> None:
    """Put a value beside the frame in `content`, unless it is None."""
    if value is not None:
        part(content, LINK, ConfigRecord)[key] = value


def note(content: RecordDict, key: str, kind: type[_Value]) -> _Value | None:
    """Return a value that stands beside the frame, if it is of the right kind."""
    value = part(content, LINK, ConfigRecord).get(key)
    return value if isinstance(value, kind) else None


def notes(content: RecordDict) -> dict[str, Any]:
    """Return all values that stand beside the frame."""
    return {key: v for key, v in part(content, LINK, ConfigRecord).items() if key != _FRAME}
