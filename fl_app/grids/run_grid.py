"""The Flower `Grid` through which a run's server sends, whichever engine lies beneath it."""

import copy
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from thinwire_link.common.errors import FederationError
from thinwire_link.common.flower_internals import (
    ErrorCode,
    make_message,
    no_object_id_recompute,
    serialized_size,
    set_metadata,
)
from thinwire_link.common.records import EVALUATION
from thinwire_link.common.saving import Saved

_SHORTEST_POLL, _LONGEST_POLL = 0.002, 0.25


class PollingGrid(Grid):
    """The base of our grids. A subclass lists the nodes, pushes messages and pulls replies."""

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        """Send, then collect replies until all are in or `timeout` seconds have passed."""
        messages = list(messages)
        return self.collect(self.push_messages(messages), timeout) if messages else []

    def collect(self, message_ids: Iterable[str], timeout: float | None) -> list[Message]:
        """Wait for the replies to messages that have been sent."""
        start, awaited = time.monotonic(), set(filter(None, message_ids))
        replies: list[Message] = []
        while awaited:
            waited = time.monotonic() - start
            if timeout is not None and waited > timeout:
                break
            # Pausing for a hundredth of the wait so far adds at most that share to a round.
            self.pause(min(max(waited / 100, _SHORTEST_POLL), _LONGEST_POLL))
            for reply in self.pull_messages(awaited):
                awaited.discard(reply.metadata.reply_to_message_id)
                replies.append(reply)
        return replies

    def pause(self, seconds: float) -> None:
        """Wait before replies are pulled again. A grid that can tell may end at the next reply."""
        time.sleep(seconds)

    def _unsupported(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("only Flower's own grids describe their run")

    set_run = create_message = _unsupported
    run = property(_unsupported)


@dataclass
class MessageBytes:
    """The serialized content of messages, split into what only evaluation needs and the rest."""

    message_bytes: int = 0
    eval_bytes: int = 0

    def add(self, message: Message) -> None:
        """Count one message."""
        if message.has_error():
            self.message_bytes += len((message.error.reason or "").encode())
            return
        content = message.content
        whole = rest = serialized_size(content)
        if message.metadata.message_type.partition(".")[0] == MessageType.EVALUATE:
            rest = 0
        elif EVALUATION in content:
            others = RecordDict({k: v for k, v in content.items() if k != EVALUATION})
            rest -= serialized_size(content[EVALUATION])
            rest -= len(content.deflate()) - len(others.deflate())
        self.message_bytes += rest
        self.eval_bytes += whole - rest


class RunGrid(PollingGrid, Saved):
    """Wraps an engine's grid for one run: it counts messages, and hides a resume from strategies.

    A resumed run's nodes get new ids from Flower, and keep their first ids here. Replies that a
    checkpoint has collected early are saved, and handed out when a strategy pulls them.

    Args:
        grid: The engine's grid.
        check_for_stop: Called again and again during a wait, which it may end by raising.
        simulated: Whether the nodes are simulated, so that a dead worker fails the run.
    """

    SAVED = {"early_replies": "_early"}

    def __init__(
        self,
        grid: Grid,
        check_for_stop: Callable[[], None] = lambda: None,
        *,
        simulated: bool = False,
    ) -> None:
        self._grid, self._check_for_stop, self._simulated = grid, check_for_stop, simulated
        self.trained: set[int] = set()
        """The nodes that have been asked to train since the last checkpoint."""
        self.unanswered: set[str] = set()
        """The ids of the messages that have no reply yet."""
        self._count, self._housekeeping = MessageBytes(), False
        self._present_ids: dict[int, int] = {}
        self._first_ids: dict[int, int] = {}
        self._early: dict[str, Message] = {}

    def take_count(self) -> MessageBytes:
        """Return the bytes since the last call."""
        count, self._count = self._count, MessageBytes()
        return count

    @contextmanager
    def housekeeping(self) -> Iterator[None]:
        """Within the block, as for a checkpoint, nothing is counted and nothing interrupts."""
        self._housekeeping = True
        try:
            yield
        finally:
            self._housekeeping = False

    def rename(self, present_ids: Mapping[int, int]) -> None:
        """Know nodes by their first ids, given the present id for each."""
        self._present_ids = dict(present_ids)
        self._first_ids = {now: first for first, now in present_ids.items()}

    def collect_early(self, message_ids: Collection[str], timeout: float) -> None:
        """Wait for replies, and keep them until they are pulled."""
        replies = self.collect(message_ids, timeout)
        self._early = {reply.metadata.reply_to_message_id: reply for reply in replies}

    def get_node_ids(self) -> Iterable[int]:
        """Return the connected nodes."""
        self._checked([])
        return [self._first_ids.get(node, node) for node in self._grid.get_node_ids()]

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        """Count and send."""
        addressed = list(map(self._addressed, self._checked(list(messages))))
        self.unanswered.update(ids := list(self._grid.push_messages(addressed)))
        return ids

    def _addressed(self, message: Message) -> Message:
        node = message.metadata.dst_node_id
        if message.metadata.message_type.startswith(MessageType.TRAIN):
            self.trained.add(node)
        if node not in self._present_ids:
            return message
        metadata = copy.copy(message.metadata)
        metadata.dst_node_id = self._present_ids[node]
        return make_message(metadata, message.content)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """Collect and count the replies that are there."""
        wanted = list(message_ids)
        if early := [self._early.pop(key) for key in wanted if key in self._early]:
            return self._checked(early)
        replies = list(self._grid.pull_messages(wanted))
        for reply in replies:
            node = reply.metadata.src_node_id
            set_metadata(reply, src_node_id=self._first_ids.get(node, node))
            self.unanswered.discard(reply.metadata.reply_to_message_id)
        return self._checked(replies)

    def pause(self, seconds: float) -> None:
        """Wait as the engine's grid does."""
        (self._grid.pause if isinstance(self._grid, PollingGrid) else time.sleep)(seconds)

    def _checked(self, messages: list[Message]) -> list[Message]:
        if self._housekeeping:
            return messages
        self._check_for_stop()
        with no_object_id_recompute():
            for message in messages:
                # Our ClientApp answers its own errors, so this code comes from the engine. Flower
                # would go on handing a dead worker messages, and fail most nodes of every round.
                unknown = message.has_error() and message.error.code == ErrorCode.UNKNOWN
                if unknown and self._simulated:
                    raise FederationError(
                        "a simulation worker died; "
                        "if memory ran out, use fewer workers or smaller batches"
                    )
                self._count.add(message)
        return messages
