"""The server's end of a compressed link: a wrapper for a Flower strategy."""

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
from thinwire_link.protocol.feedback import ErrorFeedback
from thinwire_link.replica import Replica
from thinwire_link.server.exchange import Exchange

_log = logging.getLogger("flwr")


class Compressed(Strategy, Saved):
    """Wraps a Flower strategy so that models travel compressed. Nodes need `CompressionMod`.

    The wrapped strategy sees plain arrays, and only ever the shared model: the one that the nodes
    hold. What the downlink's codec drops stays here, as a residual. A node that cannot reach the
    shared model from what it holds says so, and is sent all of it within the same round.

    Args:
        strategy: A strategy of Flower's Message API.
        link: A `Link`, or as a text the codec of both directions. With a text, batch-norm
            statistics are looked for in the model, and bypass the codec.
        timeout: The seconds to wait for a node that has to be asked a second time.
        evaluation: Whether messages for evaluation are compressed too. By default, with a text.

    >>> from flwr.serverapp.strategy import FedAvg
    >>> strategy = Compressed(FedAvg(), "budget(ratio=500)")  # Then `start` it as any other.
    >>> strategy.bytes_up, strategy.bytes_down
    (0, 0)
    """

    SAVED = {
        "strategy": "strategy",
        "broadcast": "_broadcast_state",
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
        self.broadcast: Replica | None = None
        """The shared model, from the first round on."""
        self.feedback = ErrorFeedback()
        self.bytes_up = self.bytes_down = 0
        """The length of the frames of all rounds so far."""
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

    @property
    def _broadcast_state(self) -> State | None:
        """The shared model and its error feedback. After a restore, a round must get that model."""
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

    def _begin(self, server_round: int, arrays: ArrayRecord, grid: Grid) -> Exchange:
        if self.broadcast is None or not (arrays is self._published or arrays == self._published):
            model = records.from_record(arrays)
            if self._from_text:
                self.link = replace(self.link, exact=batch_norm_statistics(model))
            self.link.check_fits(model)
            self.broadcast, self.feedback = Replica(model).checked(), ErrorFeedback()
            self._published, self._held = arrays, {}
        self._exchange = Exchange(
            number=server_round,
            grid=grid,
            timeout=self.timeout,
            link=self.link,
            replica=self.broadcast,
            held=self._held,
            send_handshake=self._from_text,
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
        arrays, metrics = self.strategy.aggregate_train(server_round, exchange.updates(replies))
        report = RoundMetrics.of(metrics)
        if arrays is not None:
            shared = exchange.replica
            target = {
                name: old if name in self.link.frozen else _cast(arrays[name].numpy(), old)
                for name, old in shared.model.items()
            }
            if report.exact:
                shared, feedback = shared.jump(target), ErrorFeedback()
            else:
                shared, feedback = shared.advance(self.link, target, server_round, self.feedback)
            self.broadcast, self.feedback = shared, feedback
            arrays = self._published = records.to_record(shared.model)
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
