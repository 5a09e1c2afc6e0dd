"""The server's grid in deployment, where a reply may be slow, cut off, too long or corrupt."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from flwr.app import Message, MessageType
from flwr.common.serde import message_from_proto
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, PullObjectRequest
from flwr.proto.runtime_pb2 import PullAppMessagesRequest
from flwr.serverapp import Grid
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.superlink.grid import HttpGrid

from fl_app.config import Config
from fl_app.deployment import envelope
from fl_app.server.grid import PollingGrid
from thinwire_link.common import records
from thinwire_link.common.errors import PayloadError, describe
from thinwire_link.common.records import Weights

_WITHOUT_MODEL = 1 << 23
_SAMPLES = 1 << 31
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 10
"""Flower measures a message's life on the device's clock, which may be a little ahead."""


def largest_reply(config: Config, model: Weights, nodes: int) -> int:
    """Return the most bytes that a reply may have."""
    if config.pools_samples:
        return _SAMPLES
    packets = 2 * nodes if config.has_peers else 1
    return _WITHOUT_MODEL + packets * sum(2 * a.nbytes + 8 * a.size for a in model.values())


def _long_expired(message: Message) -> bool:
    return time.time() > message.metadata.created_at + 2 * message.metadata.ttl


@dataclass
class _Upload:
    """A reply whose objects are still coming."""

    message_id: str
    missing: list[str]
    objects: dict[str, bytes] = field(default_factory=dict)


class FleetGrid(PollingGrid):
    """Seals messages, and never blocks on a reply that is half there, as Flower's own grid does.

    A message that no node has taken within `timeout` seconds is dropped, so that a node that comes
    back does not work through old rounds. The first query to a node has `join_timeout`, if that is
    longer, since a device gets ready before it answers.
    """

    def __init__(self, grid: HttpGrid, key: bytes, timeout: float, join_timeout: float = 0) -> None:
        self.max_reply = _WITHOUT_MODEL
        self._http, self._key = grid, key
        self._timeout, self._join_timeout = timeout, max(timeout, join_timeout)
        self._out: dict[str, Message] = {}
        self._uploads: dict[str, _Upload] = {}
        self._polled = 0.0

    @classmethod
    def around(cls, grid: Grid, key: bytes, config: Config) -> "FleetGrid | None":
        """Wrap the grid of a deployment. Return None for that of a simulation."""
        if not isinstance(grid, HttpGrid):
            return None
        return cls(grid, key, config.round_timeout, config.join_timeout)

    def get_node_ids(self) -> Iterable[int]:
        """Return the connected nodes."""
        return self._http.get_node_ids()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        """Send."""
        sealed = [self._sealed(message) for message in messages]
        ids = list(self._http.push_messages(sealed))
        for message in sealed:
            message.content = type(message.content)()  # Only the address is needed from here on.
        self._out = {key: m for key, m in self._out.items() if not _long_expired(m)}
        self._uploads = {k: upload for k, upload in self._uploads.items() if k in self._out}
        self._out |= {key: message for key, message in zip(ids, sealed, strict=False) if key}
        return ids

    def _sealed(self, message: Message) -> Message:
        node, kind = message.metadata.dst_node_id, message.metadata.message_type
        life = self._join_timeout if kind == MessageType.QUERY else self._timeout
        content = envelope.sealed(message.content, self._key)
        return Message(content, node, kind, ttl=life + _GRACE_SECONDS)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """Collect the replies that are whole."""
        time.sleep(max(self._polled + _POLL_SECONDS - time.monotonic(), 0))
        wanted = [key for key in message_ids if key in self._out]
        replies = self._announced([key for key in wanted if key not in self._uploads])
        for key in (key for key in wanted if key in self._uploads):
            try:
                reply = self._completed(key)
            except PayloadError as error:
                reply = records.rejection(error, self._out[key])
            if reply:
                replies[key] = reply
                self._release(self._uploads.pop(key))
        for key in replies:
            del self._out[key]
        self._polled = time.monotonic()
        return list(replies.values())

    def _announced(self, ids: list[str]) -> dict[str, Message]:
        """Note the replies that have begun to come. Return the errors, which have no objects."""
        errors = {}
        found = self._http._runtime_client.PullMessages(PullAppMessagesRequest(message_ids=ids))
        for proto, tree in zip(found.messages_list, found.message_object_trees, strict=True):
            if (key := proto.metadata.reply_to_message_id) not in ids:
                continue
            upload = _Upload(tree.object_id, [part.object_id for part in iterate_object_tree(tree)])
            if proto.HasField("error"):
                errors[key] = Message(message_from_proto(proto).error, reply_to=self._out[key])
                self._release(upload)
            else:
                self._uploads[key] = upload
        return errors

    def _completed(self, key: str) -> Message | None:
        upload, grid = self._uploads[key], self._http
        while upload.missing:
            request = PullObjectRequest(
                node=grid.node, run_id=grid.run.run_id, object_id=upload.missing[0]
            )
            found = grid._runtime_client.PullObject(request)
            if not found.object_found:
                return records.no_reply(self._out[key])
            if not found.object_available:
                gone = self._out[key].metadata.dst_node_id not in grid.get_node_ids()
                return records.no_reply(self._out[key]) if gone else None
            upload.objects[upload.missing.pop(0)] = found.object_content
            if sum(map(len, upload.objects.values())) > self.max_reply:
                raise PayloadError(f"its reply has more than {self.max_reply} bytes")
        try:
            reply = inflate_object_from_contents(upload.message_id, upload.objects)
            assert isinstance(reply, Message)
            content = reply.content
        except Exception as error:
            raise PayloadError(f"its reply cannot be read: {describe(error)}") from None
        return Message(envelope.opened(content), reply_to=self._out[key])

    def _release(self, upload: _Upload) -> None:
        grid = self._http
        grid._runtime_client.ConfirmMessageReceived(
            ConfirmMessageReceivedRequest(
                node=grid.node, run_id=grid.run.run_id, message_object_id=upload.message_id
            )
        )
