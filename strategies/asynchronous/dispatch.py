"""An asynchronous server's exchanges with single nodes, from the model out to the update back."""

from dataclasses import dataclass, replace

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from strategies.asynchronous import compensation
from strategies.asynchronous.arrivals import Arrivals, VirtualOrder
from strategies.registry import NodeRegistry
from strategies.simulated.clock import Clock
from strategies.updates import Update, read_update
from thinwire_link.common import records
from thinwire_link.common.records import Weights
from thinwire_link.common.saving import Saved, savable
from thinwire_link.server.mirrors import Mirrors, frame_size


@dataclass(frozen=True)
class Arrival:
    """An update, the model that its node `held`, and the server's version that it trained from."""

    update: Update
    held: Weights
    version: int


@savable("_Errand")
@dataclass(frozen=True)
class _Errand:
    node: int
    number: int
    version: int
    config: ConfigRecord
    caught_up: int = 0
    """With delay compensation: the server's version when it sent the drift."""


@savable("_Echo")
@dataclass(frozen=True)
class _Echo:
    node: int
    own: Weights
    weight: float
    missed: int
    """The steps that the server took while the drift and the update were under way."""


class Dispatcher(Saved):
    """Sends through `mirrors`, and times each exchange by the `clock`.

    With a `delay_compensation` λ, even 0, the exchange is that of DC-QSGD, and nodes need
    `CompensationMod`. A node trains and says that it is ready. The server sends what has changed
    meanwhile, and the node its compensated step. Then both add that step to the node's model, with
    the weight that the server gave it, and the node trains on from there.
    """

    SAVED = {"mirrors": "mirrors", "arrivals": "arrivals", "_errands": "_errands", "_last": "_last"}

    def __init__(
        self,
        registry: NodeRegistry,
        clock: Clock,
        *,
        mirrors: Mirrors | None = None,
        arrivals: Arrivals | None = None,
        delay_compensation: float | None = None,
    ) -> None:
        self.registry = registry
        self.clock = clock
        self.mirrors = mirrors or Mirrors()
        self.arrivals = VirtualOrder() if arrivals is None else arrivals
        self.arrivals.upload = self._upload
        self.delay_compensation = delay_compensation
        self._errands: dict[int, _Errand] = {}
        self._last: _Echo | None = None

    def send(
        self,
        grid: Grid,
        shard: int,
        model: Weights,
        config: ConfigRecord,
        *,
        turn: int,
        version: int,
        exact: bool = False,
    ) -> None:
        """Ask a shard to train from the server's `version`.

        Its round, which selects its batches, is the schedule's `turn` or its next unused one.
        """
        node, before = self.registry.node_ids[shard], self._errands.get(shard)
        number = max(turn, before.number + 1 if before else 1)
        hold = {} if self.delay_compensation is None else {compensation.HOLD: True}
        config = ConfigRecord({**config, **hold, records.SERVER_ROUND: number})
        if before and before.node != node:
            self.mirrors.store.drop(before.node)
        if (echo := self._last) and echo.node == node and not exact:
            content = self.mirrors.echo(node, echo.own, echo.weight, number)
            version, self._last = version - echo.missed, None
        else:
            content = self.mirrors.pack(node, shard, model, number, exact=exact)
        self._errands[shard] = _Errand(node, number, version, config)
        self._push(grid, shard, content)

    def _push(self, grid: Grid, shard: int, content: RecordDict) -> None:
        errand, clock = self._errands[shard], self.clock
        content[records.CONFIG] = config = errand.config
        work = 0 if compensation.STRENGTH in config else self.registry.infos[shard].work
        ready = clock.training(shard, work, errand.number)
        ready += clock.transfer(shard, down=frame_size(content), round_trips=1)
        least = 0 if compensation.HOLD in config else self.mirrors.least_upload
        message = Message(content, errand.node, MessageType.TRAIN)
        self.arrivals.send(grid, shard, message, ready, ready + clock.transfer(shard, up=least))

    def _upload(self, shard: int, reply: Message) -> float:
        return self.clock.transfer(shard, up=0 if reply.has_error() else frame_size(reply.content))

    def receive(self, grid: Grid, model: Weights, version: int) -> Arrival:
        """Wait for the next exchange to end. `model` is the server's, for nodes that ask for it."""
        self._last = None
        while True:
            shard, message, reply = self.arrivals.next(grid)
            errand = self._errands[shard]
            if (whole := self.mirrors.again(errand.node, reply)) is not None:
                self._push(grid, shard, whole)
            elif compensation.HOLD in errand.config and _is_ready(reply):
                config = ConfigRecord({compensation.STRENGTH: float(self.delay_compensation or 0)})
                self._errands[shard] = replace(errand, config=config, caught_up=version)
                drift = self.mirrors.pack(errand.node, shard, model, errand.number, keep=True)
                self._push(grid, shard, drift)
            else:
                reply, held = self.mirrors.unpack(errand.node, message, reply)
                return Arrival(read_update(shard, errand.node, reply, model), held, errand.version)

    def applied(self, arrival: Arrival, weight: float, version: int) -> None:
        """Note that the last update went into the server's `version` with this weight."""
        errand, own = self._errands[arrival.update.outcome.shard], arrival.update.model
        if own and compensation.STRENGTH in errand.config:
            self._last = _Echo(errand.node, own, weight, version - errand.caught_up)


def _is_ready(reply: Message) -> bool:
    return reply.has_content() and set(reply.content) == {records.NO_UPDATE}
