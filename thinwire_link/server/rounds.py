"""The server's end of a compressed link in synchronous rounds."""

import logging
from collections.abc import Iterable

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from thinwire_link.common import records
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import RoundMetrics
from thinwire_link.common.saving import Saved, State
from thinwire_link.link import Link
from thinwire_link.protocol.feedback import ErrorFeedback
from thinwire_link.replica import Replica
from thinwire_link.server.catching_up import CatchUp
from thinwire_link.server.exchange import Exchange


class CompressedRounds(Strategy, Saved):
    """Runs a strategy's training rounds over a link. `Compressed` adapts this to any Flower app.

    The strategy must step from the model that it is given, and read its replies once, as they are
    decoded. That model is the shared one, which the nodes hold. What the downlink's codec drops
    stays here, as a residual. A node that cannot reach the shared model from what it holds says so,
    and is sent all of it within the same round, for which it has `timeout` seconds.
    """

    SAVED = {
        "strategy": "strategy",
        "broadcast": "_broadcast_state",
        "_held": "_held",
        "bytes_up": "bytes_up",
        "bytes_down": "bytes_down",
        "catch_up": "_catch_up",
    }

    def __init__(self, strategy: Strategy, link: Link, *, timeout: float = 3600) -> None:
        self.strategy, self.link, self.timeout = strategy, link, timeout
        self.broadcast: Replica | None = None
        """The shared model, from the first round on."""
        self.feedback = ErrorFeedback()
        self.bytes_up = self.bytes_down = 0
        """The length of what all rounds so far have sent."""
        self._published: ArrayRecord | None = None
        self._held: dict[int, int] = {}
        self._catch_up = CatchUp()
        self._exchange: Exchange | None = None

    def summary(self) -> None:
        """Log the settings."""
        logging.getLogger("flwr").info("Up: %s. Down: %s.", self.link.uplink, self.link.downlink)
        self.strategy.summary()

    def restore(self, state: State) -> None:
        """Load a state. A round must then get the shared model of that state."""
        super().restore({"catch_up": CatchUp().snapshot()} | state)

    @property
    def _broadcast_state(self) -> State | None:
        """The shared model and its error feedback."""
        if (replica := self.broadcast) is None:
            return None
        state = {key: getattr(replica, key) for key in ("model", "version", "memory")}
        return state | {"steps": list(replica.steps), "residual": self.feedback}

    @_broadcast_state.setter
    def _broadcast_state(self, state: State | None) -> None:
        if state:
            model, self.feedback = state["model"], state["residual"]
            self.broadcast = Replica(model, state["version"], state["memory"], (*state["steps"],))
            self._published = records.to_record(model)

    def _is_published(self, arrays: ArrayRecord) -> bool:
        return arrays is self._published or arrays == self._published

    def _reset(self, model: Weights) -> None:
        """Start from a first model."""
        self.link.check_fits(model)
        self.broadcast, self.feedback = Replica(model).checked(), ErrorFeedback()
        self._held, self._catch_up = {}, CatchUp()

    def _whole(self) -> Weights:
        """Return the shared model with what the downlink still owes."""
        assert self.broadcast
        model, residual = self.broadcast.model, self.feedback.residual
        return self.link.down.moved(model, residual) if residual else model

    def _open(self, server_round: int, grid: Grid) -> Exchange:
        assert self.broadcast
        self._exchange = Exchange(
            number=server_round,
            grid=grid,
            timeout=self.timeout,
            link=self.link,
            replica=self.broadcast,
            whole=self._whole(),
            held=self._held,
            catch_up=self._catch_up,
        )
        return self._exchange

    def _close(self) -> Exchange:
        exchange, self._exchange = self._exchange, None
        if exchange is None:
            raise RuntimeError("aggregate_train needs configure_train first")
        return exchange

    def _step(self, target: Weights, server_round: int, *, exact: bool = False) -> Weights:
        """Move the shared model towards `target`, and return it."""
        old = self.broadcast
        assert old
        target = target | {name: old.model[name] for name in self.link.frozen}
        if exact:
            self.broadcast, self.feedback = old.jump(target), ErrorFeedback()
            self._catch_up.rejoin(self._held)
        else:
            self.broadcast, self.feedback = old.advance(
                self.link, target, server_round, self.feedback
            )
            self._catch_up.retire(self.link, old, self._held)
        return self.broadcast.model

    def _count(self, exchange: Exchange) -> None:
        self.bytes_up += sum(node.bytes_up for node in exchange.traffic.values())
        self.bytes_down += sum(node.bytes_down for node in exchange.traffic.values())

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Replace the model in each message by what its node lacks."""
        if self.broadcast is None or not self._is_published(arrays):
            self._reset(records.from_record(arrays))
            self._published = arrays
        messages = self.strategy.configure_train(server_round, arrays, config, grid)
        return self._open(server_round, grid).pack(messages, arrays, train=True)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, RoundMetrics]:
        """Decode the replies for the strategy, and publish its result."""
        exchange = self._close()
        arrays, metrics = self.strategy.aggregate_train(server_round, exchange.updates(replies))
        report = RoundMetrics.of(metrics)
        if arrays is not None:
            found, like = records.views(arrays), exchange.replica.model
            target = {name: records.cast(found[name], old.dtype) for name, old in like.items()}
            model = self._step(target, server_round, exact=report.exact)
            arrays = self._published = records.to_record(model)
        self._count(exchange)
        report.traffic = dict(exchange.traffic)
        return arrays, report

    def send_model(self, grid: Grid, server_round: int, nodes: Iterable[int], kind: str) -> None:
        """Send nodes the shared model in messages of a `kind` after which they forget it again."""
        if arrays := self._published:
            kept = self._held, self._catch_up
            self._held, self._catch_up = dict(self._held), self._catch_up.copy()
            self._open(server_round, grid)
            exchange, (self._held, self._catch_up) = self._close(), kept
            content = RecordDict({records.ARRAYS: arrays})
            messages = exchange.pack(
                [Message(content, n, kind) for n in nodes], arrays, train=False
            )
            exchange.evaluations(grid.send_and_receive(messages, timeout=self.timeout))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Pass the strategy's messages on."""
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Pass the replies on."""
        return self.strategy.aggregate_evaluate(server_round, replies)
