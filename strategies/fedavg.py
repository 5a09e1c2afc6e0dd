"""Federated averaging."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from strategies.aggregation import Aggregation, Mean
from strategies.base import ScheduledStrategy
from strategies.registry import NodeRegistry
from strategies.updates import MAX_EXAMPLES, Update, read_update
from thinwire_link.common import records
from thinwire_link.common.reports import Outcome, RoundMetrics, Status

__all__ = ["MAX_EXAMPLES", "FedAvg"]


class FedAvg(ScheduledStrategy):
    """FedAvg (McMahan et al., 2017): w ← Σ nᵢwᵢ / Σ nᵢ over the nodes that replied well.

    Replies are summed in shard order, so the result does not depend on who answers first. One that
    is unusable is left out, and reported in the round's `RoundMetrics`. `aggregation` may put a
    median in the place of the mean. A round with fewer usable replies than the `quorum` changes
    nothing. The other options are those of `ScheduledStrategy`.
    """

    def __init__(
        self,
        registry: NodeRegistry,
        *,
        aggregation: Aggregation | None = None,
        quorum: int = 1,
        **options: Any,
    ) -> None:
        super().__init__(registry, **options)
        self.aggregation = aggregation or Mean()
        self.quorum = quorum
        self._model: records.Weights = {}
        self._sent: dict[int, Message] = {}

    def summary(self) -> None:
        """Log the settings."""
        name = type(self).__name__
        logging.getLogger("flwr").info("%s, fraction_train=%g", name, self.fraction_train)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Address the model to the shards that the schedule picks, in shard order."""
        self.registry.refresh(grid)
        self._model = records.from_record(arrays)
        config = ConfigRecord({**config, records.SERVER_ROUND: server_round})
        self._sent = {
            shard: Message(
                RecordDict({records.ARRAYS: arrays, records.CONFIG: config}),
                self.registry.node_ids[shard],
                MessageType.TRAIN,
            )
            for shard in self._cohort(server_round)
        }
        return list(self._sent.values())

    def _cohort(self, server_round: int) -> list[int]:
        return self._sample(server_round, self._ready())

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, RoundMetrics]:
        """Average the usable replies. Without one, there is no new model."""
        model, metrics = self._aggregate(self._updates(replies))
        return None if model is None else records.to_record(model), metrics

    def _updates(self, replies: Iterable[Message]) -> Iterator[Update]:
        pairs = records.paired(self._sent.values(), replies)
        for shard, (message, reply) in zip(self._sent, pairs, strict=True):
            yield read_update(shard, message.metadata.dst_node_id, reply, self._model)

    def _aggregate(self, updates: Iterable[Update]) -> tuple[records.Weights | None, RoundMetrics]:
        total, outcomes = self.aggregation(self._model), []
        for update in updates:
            outcomes.append(update.outcome)
            if update.model is not None:
                total.add(update.model, update.outcome.examples)
            del update  # Or it would stay in memory while the next one is decoded.
        heard = {outcome.shard for outcome in outcomes}
        outcomes += [
            Outcome(n, self._rest(n)) for n in range(self.registry.nodes) if n not in heard
        ]
        outcomes.sort(key=lambda outcome: outcome.shard)
        usable = sum(outcome.status is Status.TRAINED for outcome in outcomes)
        if 0 < usable < (quorum := min(self.quorum, self.registry.nodes - len(self.finished))):
            unused = partial(
                replace,
                status=Status.UNUSED,
                reason=f"only {usable} of a quorum of {quorum} replied",
            )
            outcomes = [unused(o) if o.status is Status.TRAINED else o for o in outcomes]
            return None, RoundMetrics({records.NUM_EXAMPLES: 0}, outcomes)
        metrics = RoundMetrics({records.NUM_EXAMPLES: total.total_weight}, outcomes)
        return total.result() if total.total_weight else None, metrics
