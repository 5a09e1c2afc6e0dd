"""Delivers bytes once and in order, over connections that break."""

import struct
import time
from collections import deque
from collections.abc import Callable

MIN_WINDOW, MAX_WINDOW = 1 << 11, 1 << 21
_FIRST_WINDOW = 1 << 13
_QUICK_SECONDS, _SLOW_SECONDS = 2.0, 6.0
_HEADER = struct.Struct("<?I")
"""Whether an acknowledgement is wanted at once, and the bytes received so far, modulo 2³²."""
MAX_PIECE = MAX_WINDOW // 2 + _HEADER.size


class ProtocolError(Exception):
    """The other end has sent what the link does not allow."""


class Delivery:
    """One end of a pair of byte streams, each of which resumes at its last acknowledged byte.

    Bytes travel in pieces, each a gRPC message that also acknowledges the other direction. Only a
    piece that others will follow asks to be acknowledged at once, so a short exchange costs no
    further packet. At most a window of bytes is unacknowledged. The window follows the link's
    speed, so that a piece takes a few seconds at most, and silence means that the link is down.

    >>> ours, theirs = Delivery(), Delivery()
    >>> ours.write(b"update")
    >>> theirs.take(ours.next_piece()), ours.next_piece()
    (b'update', None)
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._unacknowledged = bytearray()
        self._acknowledged = self._sent = 0
        self.received = 0
        self._timed: deque[tuple[int, int, float]] = deque()
        self.resume(0)

    def resume(self, received: int, max_window: int = MAX_WINDOW) -> None:
        """Go on over a new connection, whose other end has `received` so many bytes."""
        self._timed.clear()
        self._acknowledge(received)
        self._sent, self._told = received, self.received
        self._max_window, self._window = max_window, min(_FIRST_WINDOW, max_window)
        self._must_answer = self._must_ask = self._has_asked = False
        self.heard = self._quiet_since = self._untold_since = self._clock()

    @property
    def room(self) -> int:
        """How many more bytes to `write` to fill the next piece, and show if another follows."""
        return self._window // 2 + 1 - self._unsent

    @property
    def _in_flight(self) -> int:
        return self._sent - self._acknowledged

    @property
    def _unsent(self) -> int:
        return len(self._unacknowledged) - self._in_flight

    @property
    def is_awaiting(self) -> bool:
        """Whether the other end owes an acknowledgement."""
        return self._has_asked or bool(self._in_flight)

    @property
    def silence(self) -> float:
        """The seconds since the other end was last heard, or since it began to owe an answer."""
        return self._clock() - self._quiet_since

    @property
    def untold_seconds(self) -> float:
        """How long received bytes have gone without an acknowledgement."""
        return self._clock() - self._untold_since if self._told < self.received else 0.0

    def write(self, data: bytes | memoryview) -> None:
        """Add bytes to the outgoing stream."""
        self._unacknowledged += data

    def ask(self) -> None:
        """Have the other end answer, even if there is nothing to send."""
        self._must_ask = True

    def answer(self) -> None:
        """Acknowledge what has arrived, even if there is nothing to send."""
        self._must_answer = True

    def next_piece(self) -> bytes | None:
        """Return the next piece to send, if there is one."""
        half, start = self._window // 2, self._in_flight
        size = min(half, self._unsent) if start <= half else 0
        blocked = bool(self._unsent and not size and not self._timed and not self._has_asked)
        asks = self._must_ask or blocked or 0 < size < self._unsent
        if not (size or asks or self._must_answer):
            return None
        if (size or asks) and not self.is_awaiting:
            self._quiet_since = self._clock()
        self._sent += size
        if size and asks:
            self._timed.append((self._sent, size, self._clock()))
        self._has_asked |= asks
        self._told, self._must_answer, self._must_ask = self.received, False, False
        return (
            _HEADER.pack(asks, self.received % 2**32) + self._unacknowledged[start : start + size]
        )

    def take(self, piece: bytes) -> bytes:
        """Return the new bytes in an untrusted piece."""
        if len(piece) < _HEADER.size:
            raise ProtocolError("a piece is too short")
        asks, received = _HEADER.unpack_from(piece)
        self._acknowledge(self._acknowledged + (received - self._acknowledged) % 2**32)
        self.heard = self._quiet_since = self._clock()
        if self._told == self.received:
            self._untold_since = self.heard
        self.received += len(piece) - _HEADER.size
        self._must_answer, self._has_asked = self._must_answer or asks, False
        return piece[_HEADER.size :]

    def _acknowledge(self, received: int) -> None:
        if not 0 <= received - self._acknowledged <= len(self._unacknowledged):
            raise ProtocolError("it acknowledges bytes that were never sent")
        del self._unacknowledged[: received - self._acknowledged]
        self._acknowledged, self._sent = received, max(self._sent, received)
        while self._timed and self._timed[0][0] <= received:
            _, size, start = self._timed.popleft()
            if (seconds := self._clock() - start) > _SLOW_SECONDS:
                self._window = max(self._window // 2, MIN_WINDOW)
            elif seconds < _QUICK_SECONDS and size >= self._window // 2:
                self._window = min(2 * self._window, self._max_window)
