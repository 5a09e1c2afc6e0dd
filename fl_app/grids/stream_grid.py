"""The Flower `Grid` over the device link."""

import io
import itertools
import secrets
import zipfile
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from flwr.app import Message, RecordDict

from fl_app.config import Config
from fl_app.federation import demands, installation
from fl_app.federation.parcel import Parcel, settings_for_devices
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


class StreamGrid(DeviceGrid):
    """Sends through a running `thinwire server`. A device's node id follows from its shard.

    Args:
        code: Returns the files of code by their paths, given the settings that name any.
        own_code: Returns thinwire's files, if devices with another version are to run those.
    """

    def __init__(
        self,
        hub: HubClient,
        code: Callable[[dict[str, Any]], dict[str, bytes]] = lambda _: {},
        own_code: Callable[[], dict[str, bytes]] = dict,
    ) -> None:
        self._hub = hub
        self._code = code
        self._own_code = own_code
        # Neither may be mistaken for one of the last run, or for one in a checkpoint.
        self._numbers, self._prefix = itertools.count(secrets.randbits(30)), secrets.token_hex(8)
        self._sent: dict[int, Message] = {}
        self._answers: dict[str, tuple[Message, Answer]] = {}
        self._by_node: dict[int, deque[str]] = defaultdict(deque)
        self._is_fresh = False
        """Whether answers have been fetched since replies were last pulled."""

    def begin(self, key: bytes, config: Config, parcels: Sequence[Parcel]) -> None:
        """Send the devices the settings, their parcels, and any code that they need."""
        super().begin(key, config, parcels)
        settings = settings_for_devices(config)
        code = self._code(
            {name: settings[name] for name in demands.naming_code(settings, parcels[0])}
        )
        own_code = self._own_code()
        others = self._hub.call("of_other_versions", installation.version()) if own_code else []

        @cache
        def files(parcel: Parcel, needs_own_code: bool) -> bytes:
            return _zipped(parcel.files() | code | (own_code if needs_own_code else {}))

        archives = [files(parcel, shard in others) for shard, parcel in enumerate(parcels)]
        self._hub.call("begin", RunStart(key.hex(), settings, archives))
        self.limit_replies(WITHOUT_MODEL)

    def change_settings(self, config: Config) -> None:
        """Send the settings again."""
        self._hub.call("change_settings", settings_for_devices(config))

    def limit_replies(self, size: int) -> None:
        """Have the server cut off a device that announces a longer reply."""
        self._hub.call("limit", size)

    def take_link_bytes(self) -> int:
        """Return what the devices' sockets have carried since the last call."""
        return int(self._hub.call("link_bytes"))

    def note_trained(self, server_round: int, shards: list[int]) -> None:
        """Tell the server."""
        self._hub.call("trained", server_round, shards)

    def note_refusal(self, node: int, cause: str) -> int:
        """Tell the server."""
        self._hub.call("refused", node - FIRST_NODE_ID, cause)
        return node - FIRST_NODE_ID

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


def _zipped(files: Mapping[str, bytes]) -> bytes:
    """Return an archive without dates, so that devices can tell files that they have."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 9)
    return data.getvalue() if files else b""


def _reply(request: Message, answer: Answer) -> Message:
    if answer.result is Result.REPLY:
        return packing.unpack_reply(answer.head, answer.body, request)
    if answer.result is Result.LOST:
        return records.no_reply(request)
    stand_in = records.rejection if answer.result is Result.REJECTED else records.failure
    return stand_in(one_line(answer.head.decode(errors="replace")), request)
