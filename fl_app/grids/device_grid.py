"""The grids to real devices: what they offer a run, and the one over Flower's own SuperLink."""

from collections.abc import Iterable, Sequence

from flwr.app import Error, Message, MessageType
from flwr.serverapp import Grid

from fl_app.config import Config
from fl_app.federation.parcel import Parcel
from fl_app.grids import envelope
from fl_app.grids.run_grid import PollingGrid
from thinwire_link.common import records
from thinwire_link.common.errors import FederationError, PayloadError
from thinwire_link.common.flower_internals import is_deployment, make_message
from thinwire_link.common.records import Weights

WITHOUT_MODEL = 1 << 23
"""The most bytes of a reply, beside any model in it."""
_SAMPLES = 1 << 31
_GRACE_SECONDS = 10
"""Flower measures a message's life on the device's clock, which may be a little ahead."""


def largest_reply(config: Config, model: Weights, nodes: int) -> int:
    """Return the most bytes that a reply may have."""
    if config.pools_samples:
        return _SAMPLES
    packets = 2 * nodes if config.has_peers else 1
    return WITHOUT_MODEL + packets * sum(2 * a.nbytes + 8 * a.size for a in model.values())


class DeviceGrid(PollingGrid):
    """A grid whose nodes are devices, which keep their state under the run's key."""

    @staticmethod
    def of(grid: Grid) -> "DeviceGrid | None":
        """Return an engine's grid as a `DeviceGrid`, or None if it is that of a simulation."""
        if isinstance(grid, DeviceGrid):
            return grid
        return SuperLinkGrid(grid) if is_deployment(grid) else None

    def begin(self, key: bytes, config: Config, parcels: Sequence[Parcel]) -> None:
        """Start a run, before any message. A federation has a parcel for each shard."""
        self._key, self._config = key, config

    def change_settings(self, config: Config) -> None:
        """Give all devices other settings, before the first round."""
        raise FederationError(
            "a device's readings lie far outside the federation's example, and Flower's SuperLink "
            "cannot change the scale; run thinwire federate with an example that covers them"
        )

    def life(self, message: Message) -> float:
        """Return the seconds after which a message is dropped, so that no device does old rounds.

        The first query has `join-timeout`, if that is longer, since a device then gets ready.
        """
        is_first = message.metadata.message_type == MessageType.QUERY
        return max(self._config.round_timeout, is_first * self._config.join_timeout)

    def limit_replies(self, size: int) -> None:
        """Refuse replies of more than `size` bytes, before they take memory, if the grid can."""

    def take_link_bytes(self) -> int | None:
        """Return what the sockets have carried since the last call, if the grid knows."""
        return None

    def note_trained(self, server_round: int, shards: list[int]) -> None:
        """Pass on who has trained in a round, for `thinwire status`."""

    def note_refusal(self, node: int, cause: str) -> int | None:
        """Pass on why a node sits out, and return its shard if the grid knows that."""
        return None


class SuperLinkGrid(DeviceGrid):
    """Wraps the grid of a `flower-superlink`, and puts each message in an `envelope`."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def begin(self, key: bytes, config: Config, parcels: Sequence[Parcel]) -> None:
        """Send no parcel: Flower's own bundle has the model's code."""
        if any(parcel.description for parcel in parcels):
            raise FederationError(
                "privacy: the folders have the scale of the training samples, and Flower's "
                "SuperLink cannot change it; run thinwire federate with privacy"
            )
        super().begin(key, config, parcels)

    def get_node_ids(self) -> Iterable[int]:
        """Return the connected nodes."""
        return self._grid.get_node_ids()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        """Send."""
        return self._grid.push_messages(list(map(self._sealed, messages)))

    def _sealed(self, message: Message) -> Message:
        content, metadata = envelope.sealed(message.content, self._key), message.metadata
        life = self.life(message) + _GRACE_SECONDS
        return Message(content, metadata.dst_node_id, metadata.message_type, ttl=life)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """Return the replies that are there."""
        return list(map(_opened, self._grid.pull_messages(message_ids)))


def _opened(reply: Message) -> Message:
    if reply.has_error():
        return reply
    try:
        return make_message(reply.metadata, envelope.opened(reply.content))
    except PayloadError as error:
        return make_message(reply.metadata, error=Error(records.REJECTED, str(error)))
