"""A grid that looks the same to a strategy before and after a resume."""

import copy
from collections.abc import Collection, Iterable, Mapping

from flwr.app import Message, MessageType
from flwr.app.message.message import make_message
from flwr.serverapp import Grid

from fl_app.server.grids import WrappingGrid
from thinwire_link.common.saving import Saved


class SteadyGrid(WrappingGrid, Saved):
    """Nodes keep the ids that they first had, and replies can be collected early and saved."""

    SAVED = {"_early": "_early"}

    def __init__(self, grid: Grid) -> None:
        super().__init__(grid)
        self.trained: set[int] = set()
        """The nodes that have been asked to train, until someone clears it."""
        self._real: dict[int, int] = {}
        self._first: dict[int, int] = {}
        self._early: dict[str, Message] = {}

    def rename(self, real: Mapping[int, int]) -> None:
        """Know nodes by their first ids. `real` has the present id for each."""
        self._real, self._first = dict(real), {now: first for first, now in real.items()}

    def collect_early(self, message_ids: Collection[str], timeout: float) -> None:
        """Wait for replies, and keep them until they are pulled."""
        replies = self.collect(message_ids, timeout)
        self._early = {reply.metadata.reply_to_message_id: reply for reply in replies}

    def get_node_ids(self) -> Iterable[int]:
        """Return the connected nodes."""
        return [self._first.get(node, node) for node in self._grid.get_node_ids()]

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        """Send to the nodes' present ids."""
        return self._grid.push_messages(list(map(self._addressed, messages)))

    def _addressed(self, message: Message) -> Message:
        node = message.metadata.dst_node_id
        if message.metadata.message_type.startswith(MessageType.TRAIN):
            self.trained.add(node)
        if node not in self._real:
            return message
        metadata = copy.copy(message.metadata)
        metadata.dst_node_id = self._real[node]
        return make_message(metadata, message.content)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """Collect the replies that are there."""
        wanted = list(message_ids)
        if early := [self._early.pop(key) for key in wanted if key in self._early]:
            return early
        replies = list(self._grid.pull_messages(wanted))
        for metadata in (reply.metadata for reply in replies):
            vars(metadata)["_src_node_id"] = self._first.get(
                metadata.src_node_id, metadata.src_node_id
            )
        return replies
