"""A message's records as one. Flower makes a request for each record, at a kilobyte apiece."""

from flwr.app import RecordDict

from fl_app.grids import packing
from thinwire_link.entropy.wire import Reader, sized
from thinwire_link.protocol import frames

KEY_BYTES = 8
_KEY = "run"


def sealed(content: RecordDict, key: bytes = b"") -> RecordDict:
    """Return the content as one frame. `key` names the run, whatever Flower's id for it is."""
    head, body = packing.pack("", content)
    envelope = frames.with_frame(RecordDict(), sized(head) + body)
    frames.add_note(envelope, _KEY, key or None)
    return envelope


def key_of(content: RecordDict) -> bytes:
    """Return the run's key, or nothing if the content is not sealed."""
    key = frames.note(content, _KEY, bytes) or b""
    return key if len(key) == KEY_BYTES else b""


def opened(content: RecordDict) -> RecordDict:
    """Return what was sealed, or raise `PayloadError`."""
    reader = Reader(frames.frame_of(content))
    return packing.unpack(bytes(reader.sized()), bytes(reader.rest()))[1]
