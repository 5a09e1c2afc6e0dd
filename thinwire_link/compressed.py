"""The server's end of a compressed link."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy
from numpy.typing import NDArray

from thinwire_link.codecs.catalog import parse
from thinwire_link.common import records
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import RoundMetrics
from thinwire_link.common.saving import Saved, State
from thinwire_link.link import Link
from thinwire_link.server.broadcast import Broadcast
from thinwire_link.server.exchange import Exchange

_log = logging.getLogger("flwr")


class Compressed(Strategy, Saved):
    """Wraps a strategy so that its models cross the link as packed bytes.

    The wrapped strategy sees plain arrays, and only ever the shared model: the one that the nodes
    hold. What the downlink's codec drops stays here, as a residual. Nodes need `CompressionMod`.

    A text for `link`, such as `budget(ratio=1000)`, is the codec of both directions; batch-norm
    statistics are then found in the model, and bypass it. With `evaluation`, which is the default
    for a text, messages for evaluation are packed too.

    A node is taken to have built the first model from the seed. One that finds, by the checksum,
    that it cannot reach the shared model says so, and is sent all of it within the same round.
    """

    SAVED = {
        "strategy": "strategy",
        "broadcast": "broadcast",
        "_held": "_held",
        "bytes_up": "bytes_up",
        "bytes_down": "bytes_down",
    }

    def __init__(
        self,
        strategy: Strategy,
        link: Link | str,
        *,
        timeout: float = 3600,
        evaluation: bool | None = None,
    ) -> None:
        self.strategy = strategy
        self.link = (
            Link(uplink=parse(link), downlink=parse(link)) if isinstance(link, str) else link
        )
        self.timeout = timeout
        self.broadcast: Broadcast | None = None
        self.bytes_up = self.bytes_down = 0
        """The frames of all rounds so far."""
        self._from_text = isinstance(link, str)
        self._evaluation = self._from_text if evaluation is None else evaluation
        self._published: ArrayRecord | None = None
        self._held: dict[int, int] = {}
        self._exchange: Exchange | None = None

    def summary(self) -> None:
        """Log the settings."""
        _log.info("Up: %s. Down: %s.", self.link.uplink, self.link.downlink)
        self.strategy.summary()

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        """Run as any Flower strategy does, and log the bytes that were sent."""
        self.link = replace(self.link, rounds=self.link.rounds or num_rounds)
        result = super().start(grid, initial_arrays, num_rounds, *args, **kwargs)
        _log.info("Compressed: %d bytes up, %d bytes down.", self.bytes_up, self.bytes_down)
        return result

    def restore(self, state: State) -> None:
        """Go on from a state. The next round must be given the shared model."""
        if published := state["broadcast"]:
            self.broadcast = Broadcast(self.link, published["model"])
            self._published = records.to_record(published["model"])
        super().restore(state)

    def _begin(self, server_round: int, arrays: ArrayRecord, grid: Grid) -> Exchange:
        if self.broadcast is None or not (arrays is self._published or arrays == self._published):
            model = records.from_record(arrays)
            if self._from_text:
                self.link = replace(self.link, exact=batch_norm_statistics(model))
            self.link.check_fits(model)
            self.broadcast, self._published, self._held = Broadcast(self.link, model), arrays, {}
        self._exchange = Exchange(
            number=server_round,
            grid=grid,
            timeout=self.timeout,
            broadcast=self.broadcast,
            held=self._held,
            introduce=self._from_text,
        )
        return self._exchange

    def _count(self, exchange: Exchange) -> None:
        self.bytes_up += sum(node.bytes_up for node in exchange.traffic.values())
        self.bytes_down += sum(node.bytes_down for node in exchange.traffic.values())

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Replace the model in each message by what its node lacks."""
        exchange = self._begin(server_round, arrays, grid)
        messages = self.strategy.configure_train(server_round, arrays, config, grid)
        return exchange.pack(messages, arrays, train=True)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, RoundMetrics]:
        """Decode the replies for the wrapped strategy, and publish its result."""
        exchange, self._exchange = self._exchange, None
        if exchange is None:
            raise RuntimeError("aggregate_train needs configure_train first")
        updates = exchange.updates(exchange.repaired(replies))
        arrays, metrics = self.strategy.aggregate_train(server_round, updates)
        report = RoundMetrics.of(metrics)
        if arrays is not None:
            broadcast = exchange.broadcast
            target = {
                name: old if name in self.link.frozen else _cast(arrays[name].numpy(), old)
                for name, old in broadcast.model.items()
            }
            if report.exact:
                broadcast.jump(target)
            else:
                broadcast.advance(target, server_round)
            arrays = self._published = records.to_record(broadcast.model)
        self._count(exchange)
        report.traffic = dict(exchange.traffic)
        return arrays, report

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Pack the wrapped strategy's messages as for training, or pass them on."""
        messages = self.strategy.configure_evaluate(server_round, arrays, config, grid)
        if not self._evaluation:
            return messages
        return self._begin(server_round, arrays, grid).pack(messages, arrays, train=False)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Pass the replies on."""
        if self._evaluation and (exchange := self._exchange):
            self._exchange, replies = None, exchange.evaluations(replies)
            self._count(exchange)
        return self.strategy.aggregate_evaluate(server_round, replies)


def batch_norm_statistics(model: Weights) -> frozenset[str]:
    """Guess the running means and variances: in Keras' lists of weights they have no names.

    They end a run of three or more float vectors of one length, the last of them all positive.

    >>> ones, zeros = np.ones(4), np.zeros(4)
    >>> sorted(batch_norm_statistics({"γ": ones, "β": zeros, "mean": zeros, "variance": ones}))
    ['mean', 'variance']
    """
    names, found = list(model), set()
    lengths = [a.size if a.ndim == 1 and a.dtype.kind == "f" else 0 for a in model.values()] + [0]
    for place in range(2, len(names)):
        first, second, last, following = lengths[place - 2 : place + 2]
        if 0 < first == second == last != following and (model[names[place]] > 0).all():
            found.update(names[place - 1 : place + 1])
    return frozenset(found)


def _cast(array: NDArray, like: NDArray) -> NDArray:
    """Flower's strategies turn integers into floats, and some widen floats."""
    whole = array.dtype.kind == "f" and like.dtype.kind != "f"
    return np.asarray(np.rint(array) if whole else array, like.dtype)
