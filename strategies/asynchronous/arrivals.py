"""The messages that an asynchronous server has out, and the order in which their replies count."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from flwr.app import Message
from flwr.serverapp import Grid

from thinwire_link.common import records
from thinwire_link.common.saving import Saved, savable

_SHORTEST_POLL, _LONGEST_POLL = 0.005, 0.25


@savable("_Pending")
@dataclass
class _Pending:
    shard: int
    message: Message
    message_id: str | None
    earliest: float
    start: float
    ready: float
    """The simulated seconds from the `start` until the node begins to upload."""
    sent: float
    reply: Message | None = None


Upload = Callable[[int, Message], float]
"""Returns the simulated seconds that a shard's reply takes on its link."""


class Arrivals(ABC, Saved):
    """At most one message for each shard. A reply that takes over `timeout` real seconds is lost.

    `now` is the simulated time of the last reply.
    """

    def __init__(self, timeout: float = 3600) -> None:
        self.timeout = timeout
        self.now = 0.0
        self.upload: Upload = lambda shard, reply: 0.0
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
            self._settle(pending, None)

    def _settle(self, pending: _Pending, reply: Message | None) -> None:
        pending.reply = reply = reply or records.no_reply(pending.message)
        arrival = pending.start + (pending.ready + self.upload(pending.shard, reply))
        pending.earliest = max(pending.earliest, arrival)

    def next(self, grid: Grid) -> tuple[int, Message, Message]:
        """Wait for the next reply. Return its shard, the message and the reply."""
        shard = self._next(grid)
        pending = self._pending.pop(shard)
        assert pending.reply
        self.now = max(self.now, pending.earliest)
        return shard, pending.message, pending.reply

    @abstractmethod
    def _next(self, grid: Grid) -> int:
        """Return the shard whose reply comes next, once that is settled."""

    def _wait(self, grid: Grid, awaited: list[_Pending], deadline: float) -> None:
        """Settle the replies that come first, if any do before the deadline."""
        by_id, start = {p.message_id: p for p in awaited if p.message_id}, time.monotonic()
        while not (replies := list(grid.pull_messages(list(by_id)))):
            if time.monotonic() > deadline:
                return
            time.sleep(min(max((time.monotonic() - start) / 100, _SHORTEST_POLL), _LONGEST_POLL))
        for reply in replies:
            self._settle(by_id[reply.metadata.reply_to_message_id], reply)


class VirtualOrder(Arrivals):
    """Replies count in the order of the simulated clock, and at equal times in that of the shards.

    All messages are with the workers at once. The server waits only for the reply that could be the
    earliest, so nothing here depends on which worker is done first.
    """

    SAVED = {"now": "now", "_pending": "_pending"}

    def _next(self, grid: Grid) -> int:
        while True:
            shard = min(self._pending, key=lambda shard: (self._pending[shard].earliest, shard))
            if (first := self._pending[shard]).reply:
                return shard
            self._wait(grid, [first], time.monotonic() + self.timeout)
            if not first.reply:
                self._settle(first, None)


class RealOrder(Arrivals):
    """Replies count as they arrive. Of those that one poll finds, the oldest message's is first.

    A resumed run has no message out, and asks its nodes anew.
    """

    SAVED = {"now": "now"}

    def _next(self, grid: Grid) -> int:
        pending = list(self._pending.values())
        if not any(each.reply for each in pending):
            deadline = pending[0].sent + self.timeout
            self._wait(grid, pending, deadline)
            if not pending[0].reply and time.monotonic() > deadline:
                self._settle(pending[0], None)
        return next(shard for shard, each in self._pending.items() if each.reply)
