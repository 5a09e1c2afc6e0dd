"""The base of grids that add one thing to another grid."""

import time
from collections.abc import Iterable

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.run import Run

_SHORTEST_POLL = 0.01
_LONGEST_POLL = 0.25


class WrappingGrid(Grid):
    """Passes everything on, and waits for replies without Flower's fixed pauses."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        """Send."""
        return self._grid.push_messages(messages)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """Collect the replies that are there."""
        return self._grid.pull_messages(message_ids)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        """Send, then collect replies until all are in or `timeout` seconds have passed."""
        messages = list(messages)
        return self.collect(self.push_messages(messages), timeout) if messages else []

    def collect(self, message_ids: Iterable[str], timeout: float | None) -> list[Message]:
        """Wait for the replies to messages that are out."""
        start, awaited = time.monotonic(), set(filter(None, message_ids))
        replies: list[Message] = []
        while awaited:
            waited = time.monotonic() - start
            if timeout is not None and waited > timeout:
                break
            # Pausing for a hundredth of the wait so far adds at most that share to a round.
            time.sleep(min(max(waited / 100, _SHORTEST_POLL), _LONGEST_POLL))
            for reply in self.pull_messages(awaited):
                awaited.discard(reply.metadata.reply_to_message_id)
                replies.append(reply)
        return replies

    def get_node_ids(self) -> Iterable[int]:
        """Return the connected nodes."""
        return self._grid.get_node_ids()

    def set_run(self, run: Run) -> None:
        """Pass on to the wrapped grid."""
        self._grid.set_run(run)

    @property
    def run(self) -> Run:
        """The wrapped grid's run."""
        return self._grid.run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        """Pass on to the wrapped grid."""
        return self._grid.create_message(content, message_type, dst_node_id, group_id, ttl)
