"""The messages between one start of a device and the server, whichever connections carry them."""

import asyncio
import struct
import zlib
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum

from thinwire.stream.delivery import Delivery, ProtocolError

MAX_HEAD = 1 << 20
_CHUNK = struct.Struct("<BI")
"""A chunk's type and length."""
_HEAD, _BODY, _CANCEL = range(3)
_PREFIX = struct.Struct("<BIQ")
"""A message's kind, its number, and the length of its body."""
_DEFLATE_BITS, _DEFLATE_MEMORY = -12, 4
"""Raw deflate with 4 kB of history, which takes the server about 40 kB for each device."""
_FLUSH_MARK = b"\x00\x00\xff\xff"
"""Every flush of deflate ends with this, so it is not sent."""


class Kind(IntEnum):
    """What a `StreamMessage` is for. The first four and `ORDERS` go to a device."""

    START = 1
    """A run's settings, and as the body its files."""
    REQUEST = 2
    END = 3
    REMOVED = 4
    """The shards that have been removed from the federation."""
    REPLY = 5
    FAILURE = 6
    """Why a request has no reply."""
    DECLINE = 7
    """Why the device takes no further part in this run."""
    LEAVE = 8
    """The device ends its session, and why."""
    ORDERS = 9
    """The `Orders` of each model."""
    REPORT = 10
    """A `DeviceReport`."""


@dataclass(frozen=True, eq=False)
class StreamMessage:
    """A message on the link. A reply has the `number` of its request.

    The `head` has names and small values, and is deflated against the session's earlier heads, so
    what does not change is sent once. The `body` has payloads, and travels as it is.
    """

    kind: int
    number: int = 0
    head: bytes = b""
    body: bytes = b""


class Session:
    """One end of a session. Each message arrives once, whole and in order, unless it is cancelled.

    Args:
        announce: Gets the length of each incoming body before any of it is kept, and may raise.
    """

    def __init__(self, announce: Callable[[int], None] = lambda size: None) -> None:
        self.delivery, self._announce = Delivery(), announce
        self._deflater = zlib.compressobj(9, zlib.DEFLATED, _DEFLATE_BITS, _DEFLATE_MEMORY)
        self._inflater = zlib.decompressobj(_DEFLATE_BITS)
        self._queue: deque[StreamMessage] = deque()
        self._sending: StreamMessage | None = None
        self._offset = 0
        self._buffer, self._body = bytearray(), bytearray()
        self._arriving: tuple[int, int, bytes, int] | None = None
        self._news = asyncio.Event()

    @property
    def is_awaiting(self) -> bool:
        """Whether the other end owes an acknowledgement, or the rest of a message."""
        return bool(self.delivery.is_awaiting or self._arriving or self._buffer)

    def send(self, message: StreamMessage) -> None:
        """Queue a message."""
        self._queue.append(message)
        self._news.set()

    def cancel(self, message: StreamMessage) -> bool:
        """Withdraw a message, and say whether that was in time: it will then never arrive."""
        if message in self._queue:
            self._queue.remove(message)
        elif message is self._sending:
            self._sending = None
            self._write(_CANCEL, b"")
            self._news.set()
        else:
            return False
        return True

    def ping(self) -> None:
        """Have the other end answer."""
        self.delivery.ask()
        self._news.set()

    def acknowledge(self) -> None:
        """Tell the other end what has arrived."""
        self.delivery.answer()
        self._news.set()

    def next_piece(self) -> bytes | None:
        """Return the next piece to send, if there is one."""
        while (room := self.delivery.room) > 0 and (self._sending or self._queue):
            if self._sending is None:
                self._sending, self._offset = self._queue.popleft(), 0
                self._write(_HEAD, self._deflated(self._sending))
            body = self._sending.body
            if part := memoryview(body)[self._offset : self._offset + room]:
                self._write(_BODY, part)
            self._offset += len(part)
            if self._offset == len(body):
                self._sending = None
        return self.delivery.next_piece()

    def _deflated(self, message: StreamMessage) -> bytes:
        head = _PREFIX.pack(message.kind, message.number, len(message.body)) + message.head
        data = self._deflater.compress(head) + self._deflater.flush(zlib.Z_SYNC_FLUSH)
        return data.removesuffix(_FLUSH_MARK)

    def _write(self, kind: int, data: bytes | memoryview) -> None:
        self.delivery.write(_CHUNK.pack(kind, len(data)))
        self.delivery.write(data)

    def take(self, piece: bytes) -> Iterator[StreamMessage]:
        """Yield the messages that an untrusted piece completes, or raise `ProtocolError`."""
        self._buffer += self.delivery.take(piece)
        self._news.set()
        while len(self._buffer) >= _CHUNK.size:
            kind, size = _CHUNK.unpack_from(self._buffer)
            missing = self._arriving[3] - len(self._body) if self._arriving else -1
            limits = {_BODY: missing, _CANCEL: 0} if self._arriving else {_HEAD: MAX_HEAD}
            if size > limits.get(kind, -1):
                raise ProtocolError("a part of a message is too long or out of place")
            if len(self._buffer) < (end := _CHUNK.size + size):
                return
            data = self._buffer[_CHUNK.size : end]
            del self._buffer[:end]
            if kind == _HEAD:
                self._arriving = self._inflated(bytes(data))
            elif kind == _BODY:
                self._body += data
            assert self._arriving
            if kind == _CANCEL or len(self._body) == self._arriving[3]:
                found, body = self._arriving, bytes(self._body)
                self._arriving, self._body = None, bytearray()
                if kind != _CANCEL:
                    yield StreamMessage(*found[:3], body)

    def _inflated(self, data: bytes) -> tuple[int, int, bytes, int]:
        try:
            head = self._inflater.decompress(data + _FLUSH_MARK, MAX_HEAD + 1)
            kind, number, size = _PREFIX.unpack_from(head)
        except (zlib.error, struct.error):
            raise ProtocolError("a message's head cannot be read") from None
        if len(head) > MAX_HEAD or self._inflater.eof:
            raise ProtocolError(f"a message's head has more than {MAX_HEAD} bytes")
        self._announce(size)
        return kind, number, head[_PREFIX.size :], size

    async def carry(
        self,
        read: Callable[[], Awaitable[object]],
        write: Callable[[bytes], Awaitable[None]],
        deliver: Callable[[StreamMessage], None],
        count: Callable[[], None],
    ) -> None:
        """Send and receive over one connection until it ends. `count` follows each piece."""

        async def send() -> None:
            while True:
                self._news.clear()
                while piece := self.next_piece():
                    await write(piece)
                    count()
                await self._news.wait()

        async def receive() -> None:
            while isinstance(piece := await read(), bytes):
                count()
                for message in self.take(piece):
                    deliver(message)

        await first_to_end(send(), receive())


async def first_to_end(*work: Awaitable[object]) -> None:
    """Run all of `work` until one ends. Cancel the others, and raise what that one has raised."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    next(task for task in tasks if task in done).result()
