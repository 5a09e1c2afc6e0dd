"""The frames that carry payloads, and their place in a Flower message."""

from dataclasses import dataclass

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from strategies.compression.wire import Reader, sized, varint
from strategies.errors import PayloadError
from strategies.records import ARRAYS

FRAME_FORMAT = 1
OUT_OF_STEP = 101
"""The code of the error reply of a node that cannot reach the shared model from what it holds."""

LINK = "link"
_LARGE = "link-data"
_FRAME = "f"
_SECONDS = "s"
# Bytes in a ConfigRecord have the least overhead, but Flower cuts only arrays into chunks.
_INLINE_LIMIT = 1 << 20


@dataclass(frozen=True)
class DownFrame:
    """Brings a node to one version of the shared model: by the last `steps`, or `whole`."""

    server_round: int
    version: int
    checksum: int
    steps: tuple[bytes, ...] = ()
    whole: bytes | None = None

    def to_bytes(self) -> bytes:
        """Return the frame as it is sent."""
        head = [FRAME_FORMAT, self.server_round, self.version]
        start = b"".join(map(varint, head)) + self.checksum.to_bytes(4, "little")
        if self.whole is not None:
            return start + varint(0) + self.whole
        return b"".join([start, varint(len(self.steps) + 1), *map(sized, self.steps)])

    @classmethod
    def from_bytes(cls, data: bytes) -> "DownFrame":
        """Read an untrusted frame."""
        reader = _opened(data)
        server_round, version = reader.varint(), reader.varint()
        checksum = int.from_bytes(reader.take(4), "little")
        if not (kind := reader.varint(version + 1)):
            return cls(server_round, version, checksum, whole=bytes(reader.rest()))
        steps = tuple(bytes(reader.sized()) for _ in range(kind - 1))
        reader.finish()
        return cls(server_round, version, checksum, steps)


@dataclass(frozen=True)
class UpFrame:
    """A node's update. The round and the shard select the codec's seed."""

    server_round: int
    shard: int
    payload: bytes

    def to_bytes(self) -> bytes:
        """Return the frame as it is sent."""
        return b"".join([*map(varint, [FRAME_FORMAT, self.server_round, self.shard]), self.payload])

    @classmethod
    def from_bytes(cls, data: bytes) -> "UpFrame":
        """Read an untrusted frame."""
        reader = _opened(data)
        return cls(reader.varint(), reader.varint(), bytes(reader.rest()))


def _opened(data: bytes) -> Reader:
    reader = Reader(data)
    if (found := reader.varint()) != FRAME_FORMAT:
        raise PayloadError(f"the frame has format {found}; this version reads {FRAME_FORMAT}")
    return reader


def with_frame(content: RecordDict, frame: bytes, seconds: float | None = None) -> RecordDict:
    """Return `content` with a frame in place of its model, and the time that coding took."""
    packed = RecordDict({key: record for key, record in content.items() if key != ARRAYS})
    packed[LINK] = link = ConfigRecord({} if seconds is None else {_SECONDS: seconds})
    if len(frame) <= _INLINE_LIMIT:
        link[_FRAME] = frame
    else:
        packed[_LARGE] = ArrayRecord({_FRAME: Array("uint8", (len(frame),), "bytes", frame)})
    return packed


def with_model(content: RecordDict, model: ArrayRecord) -> RecordDict:
    """Return `content` with a model in place of its frame."""
    rest = {key: record for key, record in content.items() if key not in (LINK, _LARGE)}
    return RecordDict({**rest, ARRAYS: model})


def frame_of(content: RecordDict) -> bytes:
    """Return the frame in `content`."""
    if (array := content.array_records.get(_LARGE, ArrayRecord()).get(_FRAME)) is not None:
        return array.data
    frame = content.config_records.get(LINK, ConfigRecord()).get(_FRAME)
    if not isinstance(frame, bytes):
        raise PayloadError("the message carries no payload")
    return frame


def seconds_of(content: RecordDict) -> float:
    """Return the time that the sender says it spent on coding."""
    seconds = content.config_records.get(LINK, ConfigRecord()).get(_SECONDS)
    return seconds if isinstance(seconds, float) else 0.0
