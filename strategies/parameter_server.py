"""A parameter server that works in rounds."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from flwr.app import ArrayRecord, Message

from strategies.fedavg import FedAvg
from strategies.registry import NodeRegistry
from strategies.updates import Update
from thinwire_link.common import records
from thinwire_link.common.reports import Outcome, RoundMetrics, Status
from thinwire_link.common.stepping import stepped


@dataclass(frozen=True)
class Delay:
    """Shards that train in rounds 1, 1 + D, 1 + 2D, …, and whose results join D `rounds` later."""

    shards: Collection[int] = ()
    rounds: int = 1

    def is_due(self, server_round: int) -> bool:
        """Whether the last results join in this round, and the next training starts."""
        return (server_round - 1) % self.rounds == 0


class ParameterServer(FedAvg):
    """w ← w + μ(Σ pⱼwⱼ − w) over the active nodes, where μ is `step`. μ = 1 is FedAvg.

    A node that says it has finished is not asked again. With `hand_over`, the server moves towards
    the first such node's model alone. `statistics` names the arrays that are no trained weights.
    """

    SAVED = {**FedAvg.SAVED, "_late": "_late"}

    def __init__(
        self,
        registry: NodeRegistry,
        *,
        step: float = 1.0,
        hand_over: bool = False,
        delay: Delay | None = None,
        statistics: Collection[str] = (),
        **options: Any,
    ) -> None:
        super().__init__(registry, **options)
        self.step = step
        self.hand_over = hand_over
        self.delay = delay or Delay()
        self.statistics = statistics
        self._late: list[Update] = []
        self._first: Update | None = None

    def _cohort(self, server_round: int) -> list[int]:
        ready, delayed = self._ready(), set(self.delay.shards)
        prompt = self._sample(server_round, [shard for shard in ready if shard not in delayed])
        return sorted(
            {*prompt, *(delayed.intersection(ready) if self.delay.is_due(server_round) else ())}
        )

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, RoundMetrics]:
        """Move towards the aggregate of the usable replies, and of delayed ones that are due."""
        self._first = None
        target, metrics = self._aggregate(self._noted(self._on_time(server_round, replies)))
        waiting = {update.outcome.shard for update in self._late}
        metrics.outcomes = [
            replace(o, status=Status.DELAYED) if o.shard in waiting and o.node_id is None else o
            for o in metrics.outcomes
        ]
        if self._first:
            target, metrics.exact, self._late = self._first.model, True, []
        metrics.all_finished = bool(self.finished) and not self._ready()
        if target is None:
            return None, metrics
        model = stepped(self._model, target, self.step, statistics=self.statistics)
        return records.to_record(model), metrics

    def _on_time(self, server_round: int, replies: Iterable[Message]) -> Iterator[Update]:
        """Yield the results that count in this round, and put those of delayed shards aside."""
        if self.delay.is_due(server_round):
            late, self._late = self._late, []
            yield from late
        for update in self._updates(replies):
            outcome = update.outcome
            if outcome.shard in self.delay.shards and update.model is not None:
                self._late.append(
                    Update(replace(outcome, staleness=self.delay.rounds), update.model)
                )
                update = Update(Outcome(outcome.shard, Status.DELAYED, node_id=outcome.node_id))
            yield update
            del update

    def _noted(self, updates: Iterable[Update]) -> Iterator[Update]:
        for update in updates:
            if update.finishes:
                if self.hand_over and update.model is not None:
                    self._first = self._first or update
                self.finished.add(update.outcome.shard)
            yield update
            del update
