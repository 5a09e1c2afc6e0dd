"""Federated averaging, with and without compression."""

import logging
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from strategies.aggregation import Aggregation, parse
from strategies.base import (
    FINAL_MODEL,
    NamedStrategy,
    OptimizingStrategy,
    RunParts,
    ScheduledStrategy,
)
from strategies.registry import NodeRegistry
from strategies.updates import MAX_EXAMPLES, Update, read_update
from thinwire_link import Link
from thinwire_link import parse as parse_codec
from thinwire_link.common import records
from thinwire_link.common.errors import InputError
from thinwire_link.common.reports import Outcome, RoundMetrics, Status
from thinwire_link.common.saving import State
from thinwire_link.protocol import statistics as batch_norm
from thinwire_link.server.rounds import CompressedRounds
from thinwire_link.server.secure_rounds import SecureRounds

__all__ = ["MAX_EXAMPLES", "Delay", "DelayedFedAvg", "FedAvg", "QuantizedFedAvg"]


class FedAvg(OptimizingStrategy):
    """FedAvg on plain arrays (McMahan et al., 2017): w ← Σ nᵢwᵢ / Σ nᵢ.

    Replies are summed in shard order, so the result does not depend on who answers first. An
    unusable one is left out, and reported in the round's `RoundMetrics`. `QuantizedFedAvg`
    describes the arguments. `statistics` names the arrays that are not trained.
    """

    def __init__(
        self,
        registry: NodeRegistry | None = None,
        *,
        aggregation: Aggregation | str | None = None,
        quorum: int = 1,
        statistics: Collection[str] = (),
        **options: Any,
    ) -> None:
        super().__init__(registry, **options)
        self.statistics = statistics
        self.aggregation, self.quorum = parse(aggregation or "mean"), quorum
        self._model: records.Weights = {}
        self._sent: dict[int, Message] = {}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Send the model to the shards that the schedule picks."""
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

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, RoundMetrics]:
        """Average the usable replies. Below the quorum, there is no new model."""
        model, metrics = self._aggregate(self._updates(server_round, replies))
        return None if model is None else records.to_record(self._optimized(model)), metrics

    def over(self, link: Link, timeout: float) -> CompressedRounds:
        """Return the strategy that runs this one over a link."""
        if not link.secure:
            return CompressedRounds(self, link, timeout=timeout)
        if self._needs_single_updates:
            raise InputError("secure_aggregation: the strategy must take the mean of each round")
        return SecureRounds(self, link, timeout=timeout, quorum=self.quorum)

    @property
    def _needs_single_updates(self) -> bool:
        return self.aggregation != parse("mean")

    def _optimized(self, aggregate: records.Weights) -> records.Weights:
        """Return where the server optimizer goes, given the aggregate of the nodes' models."""
        state = self.optimizer_state
        return state.apply(self._model, aggregate, self.statistics) if state else aggregate

    def _cohort(self, server_round: int) -> list[int]:
        return self._sample(server_round, self._available())

    def _updates(self, server_round: int, replies: Iterable[Message]) -> Iterator[Update]:
        pairs = records.paired(self._sent.values(), replies)
        for shard, (message, reply) in zip(self._sent, pairs, strict=True):
            yield read_update(shard, message.metadata.dst_node_id, reply, self._model)

    def _aggregate(self, updates: Iterable[Update]) -> tuple[records.Weights | None, RoundMetrics]:
        total, outcomes = self.aggregation(self._model), []
        for update in updates:
            outcomes.append(update.outcome)
            if update.outcome.metrics.get(records.SPENT) == 1:
                self.finished.add(update.outcome.shard)
            if update.model is not None:
                total.add(update.model, update.outcome.examples)
            del update  # Or it would stay in memory while the next one is decoded.
        usable = sum(outcome.status is Status.TRAINED for outcome in outcomes)
        if 0 < usable < (quorum := min(self.quorum, self.registry.nodes - len(self.finished))):
            reason = f"only {usable} of a quorum of {quorum} replied"
            outcomes = [
                replace(o, status=Status.UNUSED, reason=reason) if o.status is Status.TRAINED else o
                for o in outcomes
            ]
            return None, self._round_metrics(outcomes, 0)
        metrics = self._round_metrics(outcomes, total.total_weight)
        return total.result() if total.total_weight else None, metrics


class QuantizedFedAvg(NamedStrategy):
    """FedAvg (McMahan et al., 2017) with a codec Q and error feedback on each link.

        node i sends      uᵢ = Q(wᵢ − w + eᵢ), and keeps what Q dropped as its residual eᵢ
        the server sends  d = Q(Σ nᵢuᵢ / Σ nᵢ + e), likewise, and all set w ← w + d

    `FedAvg` above does the averaging, and `CompressedRounds` the coding. The ClientApp
    needs `mods=[CompressionMod()]`, and a train function that reads the records "arrays" and
    "config", and replies with "arrays" and with "metrics" that hold `num-examples`.

    Args:
        uplink: The codec from the nodes, such as `budget(ratio=100)` or `qsgd(levels=4)`.
        downlink: The codec from the server. Batch-norm statistics bypass both.
        link: In place of both, a `Link`, which has further settings.
        secure_aggregation: The server learns only the sum of the updates: see `SecureRounds`.
        aggregation: `mean`, `median` or `trimmed-mean(fraction=0.2)`.
        server_optimizer: `none`, `momentum(…)`, `adam(…)` or `yogi(…)`: see `server_optimizers`.
        quorum: A round with fewer usable replies changes nothing.
        timeout: The seconds to wait for a node that has to be sent the model again.
        options: Those of `ScheduledStrategy`, such as `fraction_train`, `min_nodes` and `seed`.

    >>> strategy = QuantizedFedAvg(uplink="budget(ratio=100)", downlink="sign", fraction_train=0.5)
    >>> strategy.fraction_train, strategy.bytes_up
    (0.5, 0)
    >>> result = strategy.start(grid, initial_arrays, num_rounds=30)  # doctest: +SKIP
    """

    aggregates = True

    def __init__(
        self,
        registry: NodeRegistry | None = None,
        *,
        uplink: str = "none",
        downlink: str = "none",
        link: Link | None = None,
        secure_aggregation: bool = False,
        timeout: float = 3600,
        **options: Any,
    ) -> None:
        if link and (uplink, downlink) != ("none", "none"):
            raise InputError("link: it takes the place of uplink and downlink")
        self._finds_statistics = link is None
        link = link or Link(
            uplink=parse_codec(uplink), downlink=parse_codec(downlink), seed=options.get("seed", 0)
        )
        link = replace(link, secure=True) if secure_aggregation else link
        self.bytes_up = self.bytes_down = 0
        """What all rounds so far have sent."""
        self.server: ScheduledStrategy
        """The algorithm on plain arrays. Its attributes can be read on this object too."""
        self._coded: CompressedRounds | ScheduledStrategy
        self.server, self._coded = self._build(registry, link, timeout, **options)

    def _build(
        self, registry: NodeRegistry | None, link: Link, timeout: float, **options: Any
    ) -> tuple[ScheduledStrategy, CompressedRounds | ScheduledStrategy]:
        """Return the algorithm, and the strategy that runs it over the link."""
        kind = DelayedFedAvg if "delay" in options else FedAvg
        server = kind(registry, **{"statistics": link.exact, **options})
        return server, server.over(link, timeout)

    @classmethod
    def for_run(cls, run: RunParts, **options: Any) -> NamedStrategy:
        """Build the strategy from a run's settings."""
        config = run.config
        if run.delayed_shards:
            options["delay"] = Delay(run.delayed_shards, config.delay_rounds)
        if not config.asynchronous:
            options["quorum"] = config.quorum
        options |= {"aggregation": config.aggregation, "timeout": config.round_timeout}
        options["server_optimizer"] = config.server_optimizer
        return cls(run.registry, link=run.link, **options, **run.scheduling)

    def start(
        self, grid: Grid, initial_arrays: ArrayRecord, num_rounds: int = 3, *args: Any, **kw: Any
    ) -> Result:
        """Run as any Flower strategy does, and log the bytes that were sent."""
        self._adjust_link(rounds=num_rounds)
        try:
            result = super().start(grid, initial_arrays, num_rounds, *args, **kw)
        finally:
            self.close()
        logging.getLogger("flwr").info("%d bytes up, %d down", self.bytes_up, self.bytes_down)
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Send each node of the round what it lacks of the model."""
        if self._finds_statistics:
            self._finds_statistics = False
            pairs = batch_norm.find(records.views(arrays))
            self._adjust_link(exact=frozenset(sum(pairs, ())), statistics=pairs)
        return self._coded.configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Decode and combine the updates. Return the model as the nodes will have it."""
        arrays, metrics = self._coded.aggregate_train(server_round, replies)
        for node in RoundMetrics.of(metrics).traffic.values():
            self.bytes_up += node.bytes_up
            self.bytes_down += node.bytes_down
        return arrays, metrics

    def send_final_model(self, grid: Grid, server_round: int) -> None:
        """Send the last step, which in a longer run the next round would have brought."""
        if isinstance(self._coded, CompressedRounds):
            nodes = self.server.registry.node_ids.values()
            self._coded.send_model(grid, server_round + 1, nodes, FINAL_MODEL)

    def _adjust_link(self, **known: Any) -> None:
        """Fill in what the link has left open."""
        coded: Any = self._coded
        if link := getattr(coded, "link", None):
            coded.link = replace(link, **{k: v for k, v in known.items() if not getattr(link, k)})
        if isinstance(server := self.server, FedAvg) and (link or server.optimizer_state):
            server.statistics = server.statistics or known.get("exact", ())

    def snapshot(self) -> State:
        """Return the state of the link and of the algorithm."""
        return self._coded.snapshot()

    def restore(self, state: State) -> None:
        """Go on from that state."""
        self._coded.restore(state)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "server"), name)


@dataclass(frozen=True)
class Delay:
    """Shards that train in rounds 1, 1 + D, 1 + 2D, …, and whose results count D `rounds` later."""

    shards: Collection[int] = ()
    rounds: int = 1

    def is_due(self, server_round: int) -> bool:
        """Whether the last results count in this round, and the next training starts."""
        return (server_round - 1) % self.rounds == 0


class DelayedFedAvg(FedAvg):
    """FedAvg with a simulated fault: the shards of `delay` train off schedule and deliver late."""

    SAVED = {**FedAvg.SAVED, "_late": "_late"}

    def __init__(
        self, registry: NodeRegistry | None = None, *, delay: Delay | None = None, **options: Any
    ) -> None:
        super().__init__(registry, **options)
        self.delay = delay or Delay()
        self._late: list[Update] = []

    @property
    def _needs_single_updates(self) -> bool:
        return super()._needs_single_updates or bool(self.delay.shards)

    def _cohort(self, server_round: int) -> list[int]:
        available = self._available()
        delayed = set(self.delay.shards).intersection(available)
        prompt = self._sample(server_round, [shard for shard in available if shard not in delayed])
        return sorted({*prompt, *delayed}) if self.delay.is_due(server_round) else prompt

    def _updates(self, server_round: int, replies: Iterable[Message]) -> Iterator[Update]:
        if self.delay.is_due(server_round):
            late, self._late = self._late, []
            yield from late
        for update in super()._updates(server_round, replies):
            outcome = update.outcome
            if outcome.shard in self.delay.shards and update.model is not None:
                stale = replace(outcome, staleness=self.delay.rounds)
                self._late.append(Update(stale, update.model))
                update = Update(Outcome(outcome.shard, Status.DELAYED, node_id=outcome.node_id))
            yield update
            del update

    def _idle_outcome(self, shard: int) -> Outcome:
        if any(update.outcome.shard == shard for update in self._late):
            return Outcome(shard, Status.DELAYED)
        return super()._idle_outcome(shard)
