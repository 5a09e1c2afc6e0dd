"""How an asynchronous server asks single nodes to train, and gets their updates."""

from collections.abc import Callable
from dataclasses import dataclass

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from strategies.asynchronous.arrivals import VirtualOrder
from strategies.registry import NodeRegistry
from thinwire_link.common import records
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import Outcome, Status
from thinwire_link.common.saving import Saved, savable
from thinwire_link.protocol.frames import frame_size
from thinwire_link.protocol.whole import whole_size
from thinwire_link.server.link import ServerLink
from thinwire_link.server.updates import Update


@savable("Assignment")
@dataclass(frozen=True)
class Assignment:
    """What a shard was last asked to do: train its own round `number` from a `version`."""

    node: int
    number: int
    version: int
    formats: str = ""
    """The link's `formats` at that time, which a resumed run may have changed."""


class Dispatcher(Saved):
    """Sends single nodes the server's model, and returns their updates in the order of arrival."""

    SAVED = {"in_flight": "in_flight", "assignments": "assignments"}

    def __init__(self, registry: NodeRegistry, link: ServerLink, in_flight: VirtualOrder) -> None:
        self.registry = registry
        self.link = link
        self.in_flight = in_flight
        self.assignments: dict[int, Assignment] = {}
        self.on_sending: Callable[[Weights], None] = lambda model: None
        """Called with the model that a step brings a node to."""

    def send(
        self,
        grid: Grid,
        shard: int,
        model: Weights,
        config: ConfigRecord,
        *,
        schedule_round: int,
        version: int,
        lossless: bool = False,
    ) -> None:
        """Ask a shard to train from the server's `version` of the `model`.

        Its round, which selects its batches, is the schedule's, or else its next unused one.
        """
        node = self.registry.node_ids[shard]
        before = self.assignments.get(shard)
        number = max(schedule_round, before.number + 1 if before else 1)
        if before and before.node != node:
            self.link.replicas.drop(before.node)
        self.assignments[shard] = Assignment(node, number, version, self.link.settings.formats)
        config = ConfigRecord({**config, records.SERVER_ROUND: number})
        self._push(grid, shard, self._request(shard, model, config, lossless=lossless))

    def _request(self, shard: int, model: Weights, config: ConfigRecord, **flags: bool) -> Message:
        """Return the message that brings a shard near the `model`."""
        assignment = self.assignments[shard]
        message = Message(RecordDict({records.CONFIG: config}), assignment.node, MessageType.TRAIN)
        message = self.link.send_own(message, assignment.number, shard, model, **flags)
        self.on_sending(self.link.replica_of(assignment.node).model)
        return message

    def _push(self, grid: Grid, shard: int, message: Message) -> None:
        clock = self.in_flight.clock
        work, least_upload = self._known_costs(shard, message)
        ready = clock.training(shard, work, self.assignments[shard].number)
        ready += clock.transfer(shard, down=frame_size(message.content), round_trips=1)
        earliest = ready + clock.transfer(shard, up=least_upload)
        self.in_flight.send(grid, shard, message, ready, earliest)

    def _known_costs(self, shard: int, message: Message) -> tuple[int, int]:
        """Return the examples that a message makes its node train on, and its least reply."""
        link = self.link.settings
        least = whole_size(self.link.shared.model, link.frozen) if link.up.is_identity else 0
        return self.registry.infos[shard].work, least

    def receive(self, grid: Grid, model: Weights, version: int) -> tuple[Update, int]:
        """Wait for the next update. Return it with the version that it was trained from.

        `model` and `version` are the server's present ones.
        """
        while True:
            shard, message, reply = self.in_flight.next(grid)
            asked = self.assignments[shard]
            if asked.formats not in ("", self.link.settings.formats):
                return Update([Outcome(shard, Status.UNUSED, node_id=asked.node)]), asked.version
            again = self.link.second_try(message, reply)
            again = again or self._follow_up(shard, message, reply, model, version)
            if again is None:
                return self._update(shard, message, reply), self.assignments[shard].version
            self._push(grid, shard, again)

    def _follow_up(
        self, shard: int, message: Message, reply: Message, model: Weights, version: int
    ) -> Message | None:
        """Return a further message, if a node needs one before it sends its update."""
        return None

    def _update(self, shard: int, message: Message, reply: Message) -> Update:
        return self.link.receive(shard, message, reply, self.assignments[shard].number)

    def applied(self, shard: int, weight: float, version: int) -> None:
        """Note that a shard's update went into the server's `version` with this weight."""
