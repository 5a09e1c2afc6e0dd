"""The Flower `Grid` over the device link."""

import itertools
import secrets
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

from flwr.app import Message, RecordDict

from fl_app.config import Config
from fl_app.grids import packing
from fl_app.grids.device_grid import WITHOUT_MODEL, DeviceGrid
from fl_app.grids.hub_client import Answer, HubClient, Result, RunStart
from thinwire_link.common import records
from thinwire_link.common.errors import one_line
from thinwire_link.common.flower_internals import make_message, set_metadata

FIRST_NODE_ID = 1000
_KEPT_ANSWERS = 4
"""How many of a node's answers wait to be pulled. Nobody pulls those that came too late."""
_LONGEST_WAIT = 0.25
_OF_THE_SERVER = ("output-dir", "launcher-dir", "label", "resume", "engine")
"""The settings that mean nothing to a device."""


class StreamGrid(DeviceGrid):
    """Sends through a running `thinwire server`. A device's node id follows from its shard.

    Args:
        app: A zip of the files that devices need, such as a user's model.
    """

    def __init__(self, hub: HubClient, app: bytes = b"") -> None:
        self._hub, self._app = hub, app
        # Neither may be mistaken for one of the last run, or for one in a checkpoint.
        self._numbers, self._prefix = itertools.count(secrets.randbits(30)), secrets.token_hex(8)
        self._sent: dict[int, Message] = {}
        self._answers: dict[str, tuple[Message, Answer]] = {}
        self._by_node: dict[int, deque[str]] = defaultdict(deque)
        self._is_fresh = False
        """Whether answers have been fetched since replies were last pulled."""

    def begin(self, key: bytes, config: Config, nodes: int) -> None:
        """Send the devices the settings that are not at their defaults, and the app."""
        super().begin(key, config, nodes)
        self._hub.call("begin", RunStart(key.hex(), nodes, _for_devices(config), self._app))
        self.limit_replies(WITHOUT_MODEL)

    def change_settings(self, config: Config) -> None:
        """Send the settings again."""
        self._hub.call("change_settings", _for_devices(config))

    def limit_replies(self, size: int) -> None:
        """Have the server cut off a device that announces a longer reply."""
        self._hub.call("limit", size)

    def take_link_bytes(self) -> int:
        """Return what the devices' sockets have carried since the last call."""
        return int(self._hub.call("link_bytes"))

    def note_trained(self, server_round: int, shards: list[int]) -> None:
        """Tell the server."""
        self._hub.call("trained", server_round, shards)

    def get_node_ids(self) -> Iterable[int]:
        """Return the devices that take part."""
        return [FIRST_NODE_ID + shard for shard in self._hub.call("shards")]

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        """Send."""
        ids = []
        for message in messages:
            number, metadata = next(self._numbers), message.metadata
            set_metadata(message, message_id=f"{self._prefix}{number}")
            self._sent[number] = make_message(metadata, RecordDict())
            packed = packing.pack(metadata.message_type, message.content)
            shard = metadata.dst_node_id - FIRST_NODE_ID
            self._hub.call("push", shard, number, *packed, self.life(message))
            ids.append(metadata.message_id)
        return ids

    def pause(self, seconds: float) -> None:
        """Wait for the next reply, at most long enough to notice a request to stop."""
        if not self._is_fresh:
            self._fetch(_LONGEST_WAIT)

    def _fetch(self, seconds: float) -> None:
        for answer in self._hub.call("pull", seconds):
            request, self._is_fresh = self._sent.pop(answer.number), True
            self._answers[request.metadata.message_id] = request, answer
            (kept := self._by_node[request.metadata.dst_node_id]).append(
                request.metadata.message_id
            )
            if len(kept) > _KEPT_ANSWERS:
                self._answers.pop(kept.popleft(), None)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """Return the replies that are whole."""
        if not self._is_fresh:
            self._fetch(0)
        self._is_fresh = False
        return [_reply(*self._answers.pop(key)) for key in message_ids if key in self._answers]


def _for_devices(config: Config) -> dict[str, Any]:
    values = config.as_run_config()
    return {name: values[name] for name in config.given() if name not in _OF_THE_SERVER}


def _reply(request: Message, answer: Answer) -> Message:
    if answer.result is Result.REPLY:
        return packing.unpack_reply(answer.head, answer.body, request)
    if answer.result is Result.LOST:
        return records.no_reply(request)
    stand_in = records.rejection if answer.result is Result.REJECTED else records.failure
    return stand_in(one_line(answer.head.decode(errors="replace")), request)
