"""The baseline that federated learning avoids: all data goes to the server."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid
from numpy.typing import NDArray

from strategies.base import NamedStrategy, RunParts
from strategies.registry import NodeRegistry
from strategies.simulated.clock import Clock
from thinwire_link.common import records
from thinwire_link.common.errors import FederationError, PayloadError
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import Outcome, RoundMetrics, Status, Traffic
from thinwire_link.common.saving import Saved, State

MESSAGE_TYPE = "query.samples"


class Training(Saved, ABC):
    """The server's training on the pooled samples."""

    @abstractmethod
    def __call__(self, weights: Weights, server_round: int) -> tuple[Weights, int]:
        """Return the trained model, and the examples that it trained on."""


class Centralized(NamedStrategy):
    """The baseline in which the nodes send their samples in round 1, and the server trains alone.

    A node answers the message `query.samples` with the arrays `x` and `y`.

    Args:
        like: One sample as `x` and one label as `y`, against which the nodes' arrays are checked.
        prepare: Called once with all samples and labels. It returns the `Training`.
        speed: How many times as fast as a node of speed 1 the server is, on the `clock`.

    >>> like = {"x": np.zeros(64, "float32"), "y": np.int64(0)}
    >>> Centralized(NodeRegistry(10), Clock(), like, prepare=lambda x, y: ...).pools_samples
    True
    """

    pools_samples = True
    SAVED = {**NamedStrategy.SAVED, "samples": "_samples", "training": "_training"}

    def __init__(
        self,
        registry: NodeRegistry,
        clock: Clock,
        like: Weights,
        prepare: Callable[[NDArray, NDArray], Training],
        *,
        speed: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(registry, **options)
        self.clock = clock
        self.like = like
        self.prepare = prepare
        self.speed = speed
        self._training: Training | None = None
        self._samples: list[NDArray] = []
        self._model: Weights = {}
        self._sent: dict[int, Message] = {}

    @classmethod
    def for_run(cls, run: RunParts) -> NamedStrategy:
        """Build the strategy from a run's settings."""
        speed = run.config.server_speed
        return cls(run.registry, run.clock, run.sample, run.pooled_training, speed=speed)

    def restore(self, state: State) -> None:
        """Go on from a state, which holds the pooled samples."""
        if state["samples"]:
            self._training = self.prepare(*state["samples"])
        super().restore(state)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Ask for the samples, once."""
        self._model = records.from_record(arrays)
        nodes = self.registry.node_ids
        shards = [] if self._training else self._available()
        self._sent = {n: Message(RecordDict(), nodes[n], MESSAGE_TYPE) for n in shards}
        return list(self._sent.values())

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, RoundMetrics]:
        """Train for one round."""
        metrics = RoundMetrics({}, [self._idle_outcome(n) for n in range(self.registry.nodes)])
        metrics.simulated_seconds = 0.0
        self._training = self._training or self._pooled(replies, metrics)
        model, work = self._training(self._model, server_round)
        metrics.simulated_seconds += work * self.clock.seconds_per_example / self.speed
        metrics.server_trained = True
        if not all(np.isfinite(array).all() for array in model.values()):
            raise FederationError(
                f"training diverged in round {server_round}; try a lower learning-rate"
            )
        return records.to_record(model), metrics

    def _pooled(self, replies: Iterable[Message], metrics: RoundMetrics) -> Training:
        parts = []
        pairs = records.paired(self._sent.values(), replies)
        for shard, (message, reply) in zip(self._sent, pairs, strict=True):
            node = message.metadata.dst_node_id
            count = self.registry.infos[shard].examples
            like = {k: np.broadcast_to(a, (count, *a.shape)) for k, a in self.like.items()}
            try:
                if reply.has_error():
                    raise PayloadError(Outcome.of_error(shard, node, reply.error).reason)
                arrays = records.part(reply.content, records.ARRAYS, ArrayRecord)
                parts.append(records.screened(arrays, like))
            except PayloadError as error:
                raise FederationError(f"node {shard} did not send its samples: {error}") from None
            sent = sum(len(array.data) for array in arrays.values())
            metrics.traffic[node] = Traffic(bytes_up=sent, bytes_uncompressed=sent)
            metrics.outcomes[shard] = Outcome(shard, Status.IDLE, "", node, count)
            seconds = self.clock.transfer(shard, up=sent, round_trips=1)
            metrics.simulated_seconds = max(metrics.simulated_seconds or 0, seconds)
        self._samples = [np.concatenate([part[key] for part in parts]) for key in "xy"]
        return self.prepare(*self._samples)
