"""A Flower message as the head and the body of a message on the device link.

The body is all of its bytes values and arrays, end to end. The head is a label, and then the
records in Flower's protobuf form, with each of those replaced by its length.
"""

from collections.abc import Callable

from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, RecordDict

from thinwire_link.common import records
from thinwire_link.common.errors import PayloadError
from thinwire_link.entropy.wire import Reader, sized, varint

_MAX_REASON = 1000


def _mapped(content: RecordDict, change: Callable[[bytes], bytes]) -> RecordDict:
    """Return the records with their bytes changed, in an order that both ends share."""
    result = RecordDict()
    for name, record in content.items():
        if isinstance(record, ArrayRecord):
            arrays = record.items()
            record = ArrayRecord(
                {k: Array(a.dtype, a.shape, a.stype, change(a.data)) for k, a in arrays}
            )
        elif isinstance(record, ConfigRecord):
            record = ConfigRecord(
                {k: change(v) if isinstance(v, bytes) else v for k, v in record.items()}
            )
        result[name] = record
    return result


def pack(label: str, content: RecordDict) -> tuple[bytes, bytes]:
    """Return a head and a body. The label of a request is its type.

    >>> head, body = pack("train", RecordDict({"link": ConfigRecord({"f": b"frame", "s": 0.5})}))
    >>> body, unpack(head, body)[1]["link"]
    (b'frame', {'f': b'frame', 's': 0.5})
    """
    parts: list[bytes] = []

    def set_aside(data: bytes) -> bytes:
        parts.append(data)
        return varint(len(data))

    head = sized(label.encode()) + records.to_bytes(_mapped(content, set_aside))
    return head, b"".join(parts)


def unpack(head: bytes, body: bytes) -> tuple[str, RecordDict]:
    """Return the label and the records of an untrusted message, or raise `PayloadError`."""
    reader, parts = Reader(head), Reader(body)
    label, lean = bytes(reader.sized()).decode(errors="replace"), bytes(reader.rest())
    content = _mapped(records.from_bytes(lean), lambda n: bytes(parts.take(Reader(n).varint())))
    parts.finish()
    return label, content


def pack_reply(reply: Message) -> tuple[bytes, bytes]:
    """Return a head and a body. The label of an error is its code and its reason."""
    if reply.has_error():
        return pack(f"{reply.error.code} {(reply.error.reason or '')[:_MAX_REASON]}", RecordDict())
    return pack("", reply.content)


def unpack_reply(head: bytes, body: bytes, request: Message) -> Message:
    """Return an untrusted reply, or a rejection in its place."""
    try:
        label, content = unpack(head, body)
        if not label:
            return Message(content, reply_to=request)
        code, _, reason = label.partition(" ")
        if not (code.isascii() and code.isdecimal() and len(code) < 10):
            raise PayloadError("its reply cannot be read")
        return Message(Error(int(code), reason[:_MAX_REASON]), reply_to=request)
    except PayloadError as error:
        return records.rejection(error, request)
