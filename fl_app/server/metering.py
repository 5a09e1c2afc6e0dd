"""A Flower `Grid` that measures the messages that pass through it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.inflatable.inflatable_object import InflatableObject, no_object_id_recompute

from fl_app.server.grids import WrappingGrid
from thinwire_link.common.records import EVALUATION


@dataclass
class MessageBytes:
    """Serialized content, split into what exists only for evaluation and the rest."""

    message_bytes: int = 0
    eval_bytes: int = 0


def serialized_size(item: InflatableObject) -> int:
    """Return the length of `item` and all within it, as Flower serializes them for the wire."""
    children = item.children or {}
    return len(item.deflate()) + sum(serialized_size(child) for child in children.values())


class MeteredGrid(WrappingGrid):
    """Counts the content of every message.

    `heartbeat` is called again and again during a wait, and `inspect` with each reply that comes.
    Either may raise to abandon the wait.
    """

    def __init__(
        self,
        grid: Grid,
        heartbeat: Callable[[], None] = lambda: None,
        inspect: Callable[[Message], None] | None = None,
    ) -> None:
        super().__init__(grid)
        self._heartbeat = heartbeat
        self._inspect = inspect
        self._count = MessageBytes()

    def take_count(self) -> MessageBytes:
        """Return the bytes since the last call."""
        count, self._count = self._count, MessageBytes()
        return count

    def _measured(self, messages: Iterable[Message]) -> list[Message]:
        messages = list(messages)
        with no_object_id_recompute():
            for message in messages:
                if message.has_error():
                    self._count.message_bytes += len((message.error.reason or "").encode())
                    continue
                content = message.content
                whole = rest = serialized_size(content)
                if message.metadata.message_type.partition(".")[0] == MessageType.EVALUATE:
                    rest = 0
                elif EVALUATION in content:
                    others = RecordDict({k: v for k, v in content.items() if k != EVALUATION})
                    rest -= serialized_size(content[EVALUATION])
                    rest -= len(content.deflate()) - len(others.deflate())
                self._count.message_bytes += rest
                self._count.eval_bytes += whole - rest
        return messages

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        """Count and send."""
        return self._grid.push_messages(self._measured(messages))

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """Collect and count the replies that are there."""
        self._heartbeat()
        replies = self._measured(self._grid.pull_messages(message_ids))
        if self._inspect:
            for reply in replies:
                self._inspect(reply)
        return replies

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        """Send, then collect replies until all are in or `timeout` seconds have passed."""
        self._heartbeat()
        return super().send_and_receive(messages, timeout=timeout)

    def get_node_ids(self) -> Iterable[int]:
        """Return the connected nodes."""
        self._heartbeat()
        return self._grid.get_node_ids()
