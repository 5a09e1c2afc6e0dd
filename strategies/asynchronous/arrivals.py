"""The order in which an asynchronous server takes its nodes' replies."""

import time
from dataclasses import dataclass

from flwr.app import Message
from flwr.serverapp import Grid

from strategies.simulated.clock import Clock
from thinwire_link.common import records
from thinwire_link.common.saving import Saved, savable
from thinwire_link.protocol.frames import frame_size

_SHORTEST_POLL = 0.005
_LONGEST_POLL = 0.25


@savable("PendingMessage")
@dataclass
class _Pending:
    """A message in flight. `sent` is real time, and the other times are simulated."""

    shard: int
    message: Message
    message_id: str | None
    earliest: float
    start: float
    ready: float
    """The seconds from the `start` until the node begins to upload."""
    sent: float
    reply: Message | None = None


class VirtualOrder(Saved):
    """The messages in flight, at most one for each shard. Replies count in the `clock`'s order.

    The server waits only for the reply that could be the earliest, so the result does not depend
    on which worker is done first. A reply that takes over `timeout` real seconds is lost.
    """

    SAVED = {"now": "now", "pending": "_pending"}

    def __init__(self, clock: Clock, timeout: float) -> None:
        self.clock = clock
        self.timeout = timeout
        self.now = 0.0
        """The simulated time of the last reply."""
        self._pending: dict[int, _Pending] = {}

    def __len__(self) -> int:
        return len(self._pending)

    def __contains__(self, shard: int) -> bool:
        return shard in self._pending

    @property
    def awaited(self) -> list[str]:
        """The ids of the messages that have no reply yet."""
        return [p.message_id for p in self._pending.values() if p.message_id and not p.reply]

    def send(self, grid: Grid, shard: int, message: Message, ready: float, least: float) -> None:
        """Send a message. Its reply takes `ready` simulated seconds and its upload, or `least`."""
        message_id = next(iter(grid.push_messages([message])), None)
        self._pending[shard] = pending = _Pending(
            shard, message, message_id, self.now + least, self.now, ready, time.monotonic()
        )
        if message_id is None:
            self._set_reply(pending, None)

    def next(self, grid: Grid) -> tuple[int, Message, Message]:
        """Wait for the next reply. Return its shard, the message and the reply."""
        pending = self._pending.pop(self._next_shard(grid))
        assert pending.reply
        self.now = max(self.now, pending.earliest)
        return pending.shard, pending.message, pending.reply

    def _next_shard(self, grid: Grid) -> int:
        while True:
            first = min(self._pending.values(), key=lambda each: (each.earliest, each.shard))
            if first.reply:
                return first.shard
            self._poll(grid, [first], time.monotonic() + self.timeout)
            if not first.reply:
                self._set_reply(first, None)

    def _poll(self, grid: Grid, awaited: list[_Pending], deadline: float) -> None:
        """Take the replies that come first, if any do before the deadline."""
        by_id = {each.message_id: each for each in awaited if each.message_id}
        start = time.monotonic()
        while not (replies := list(grid.pull_messages(list(by_id)))):
            if time.monotonic() > deadline:
                return
            time.sleep(min(max((time.monotonic() - start) / 100, _SHORTEST_POLL), _LONGEST_POLL))
        for reply in replies:
            self._set_reply(by_id[reply.metadata.reply_to_message_id], reply)

    def _set_reply(self, pending: _Pending, reply: Message | None) -> None:
        pending.reply = reply = reply or records.no_reply(pending.message)
        size = 0 if reply.has_error() else frame_size(reply.content)
        arrival = pending.start + (pending.ready + self.clock.transfer(pending.shard, up=size))
        pending.earliest = max(pending.earliest, arrival)


class RealOrder(VirtualOrder):
    """Replies count as they really arrive. A resumed run has no message in flight."""

    SAVED = {"now": "now"}

    def _next_shard(self, grid: Grid) -> int:
        pending = list(self._pending.values())
        if not any(each.reply for each in pending):
            deadline = pending[0].sent + self.timeout
            self._poll(grid, pending, deadline)
            if not pending[0].reply and time.monotonic() > deadline:
                self._set_reply(pending[0], None)
        return next(each.shard for each in pending if each.reply)
