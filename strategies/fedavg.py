"""Federated averaging over a compressed link."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from strategies.aggregation import Mean
from strategies.base import FINAL_MODEL, NamedStrategy, RunParts
from strategies.delay import Delay
from strategies.registry import NodeRegistry
from strategies.server import ServerStrategy
from thinwire_link.common import records
from thinwire_link.common.errors import InputError
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import Outcome, RoundMetrics, Status
from thinwire_link.secure import least_nodes
from thinwire_link.secure.vectors import can_be_summed
from thinwire_link.server.rounds import Round
from thinwire_link.server.secure_rounds import SecureRound
from thinwire_link.server.updates import Update


class QuantizedFedAvg(ServerStrategy):
    """FedAvg (McMahan et al., 2017) with a codec Q and error feedback on each link.

        node i sends      uᵢ = Q(wᵢ − w + eᵢ), and keeps what Q dropped as its residual eᵢ
        the server sends  d = Q(Σ nᵢuᵢ / Σ nᵢ + e), likewise, and all set w ← w + d

    The ClientApp needs `mods=[CompressionMod()]`, and a train function that reads the records
    "arrays" and "config", and replies with "arrays" and with "metrics" that hold `num-examples`.
    Updates are summed in shard order, so the result does not depend on who answers first. An
    unusable one is left out, and reported in the round's `RoundMetrics`.

    Args:
        quorum: A round with fewer usable updates changes nothing.
        delay: For experiments, nodes whose updates come late.
        options: Those of `ServerStrategy`, such as `uplink`, `downlink` and `fraction_train`.

    >>> strategy = QuantizedFedAvg(uplink="budget(ratio=100)", downlink="sign", fraction_train=0.5)
    >>> strategy.fraction_train, strategy.bytes_up
    (0.5, 0)
    >>> result = strategy.start(grid, initial_arrays, num_rounds=30)  # doctest: +SKIP
    """

    SAVED = {**ServerStrategy.SAVED, "delay": "delay"}

    def __init__(
        self,
        registry: NodeRegistry | None = None,
        *,
        quorum: int = 1,
        delay: Delay | None = None,
        **options: Any,
    ) -> None:
        super().__init__(registry, **options)
        self.quorum = quorum
        self.delay = delay or Delay()
        self._shards: list[int] = []
        self._sends_lossless = False
        if self.link.settings.secure and (self.aggregation != Mean() or self.delay.shards):
            raise InputError("secure_aggregation: the strategy must take the mean of each round")
        if self.link.settings.secure and not can_be_summed(self.link.settings.uplink):
            raise InputError("uplink: secure aggregation needs summable or none")

    @classmethod
    def for_run(cls, run: RunParts, **options: Any) -> NamedStrategy:
        """Build the strategy from a run's settings."""
        delay = Delay(run.delayed_shards, run.config.delay_rounds)
        return super().for_run(run, quorum=run.config.quorum, delay=delay, **options)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Send each node that the schedule picks what it lacks of the model."""
        self._refresh(grid)
        if not records.are_equal(records.views(arrays), self.link.shared.model):
            self._start_link(records.from_record(arrays))
        self._shards = self.delay.cohort(server_round, self._available(), self._sample)
        self._round = self._new_round(grid, server_round)
        config = ConfigRecord({**config, records.SERVER_ROUND: server_round})
        for shard in self._shards:
            content = RecordDict({records.ARRAYS: arrays, records.CONFIG: config})
            message = Message(content, self.registry.node_ids[shard], MessageType.TRAIN)
            self._round.add(message, senders=len(self._shards))
        return list(self._round.messages)

    def _new_round(self, grid: Grid, server_round: int) -> Round:
        if self.link.settings.secure:
            demanded = (info.least_nodes for info in self.registry.infos.values())
            least = max([least_nodes(self.registry.nodes), *demanded])
            return SecureRound(self.link, grid, server_round, self.timeout, self.quorum, least)
        return Round(self.link, grid, server_round, self.timeout)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, RoundMetrics]:
        """Aggregate the updates, and return the model as the nodes will have it."""
        outcomes, change = self._aggregate(server_round, replies)
        metrics = self._round_metrics(self._within_quorum(outcomes))
        target = self._next_model(change if metrics[records.NUM_EXAMPLES] else None)
        del change  # Coding needs its memory.
        model = target and self.link.publish(target, server_round, lossless=self._sends_lossless)
        metrics.traffic = self.link.take_traffic()
        return records.to_record(model) if model else None, metrics

    def _aggregate(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[list[Outcome], Weights | None]:
        total = self.aggregation(self.layout.unfrozen(self.link.shared.model))
        outcomes: list[Outcome] = []
        updates = self._round.updates(self._shards, replies)
        for update in self.delay.delivered(updates, server_round, self.link):
            self._note(update)
            outcomes += update.outcomes
            if update.change is not None:
                total.add(update.change, update.examples)
            del update  # Or it would stay in memory while the next one is decoded.
        return outcomes, total.result() if total.total_weight else None

    def _note(self, update: Update) -> None:
        """Stop asking a node whose privacy budget is spent."""
        self.finished |= {o.shard for o in update.outcomes if o.metrics.get(records.SPENT) == 1}

    def _within_quorum(self, outcomes: list[Outcome]) -> list[Outcome]:
        """Mark the usable updates as unused if they are too few."""
        usable = sum(outcome.status is Status.TRAINED for outcome in outcomes)
        quorum = min(self.quorum, self.registry.nodes - len(self.finished))
        reason = f"only {usable} of a quorum of {quorum} replied"
        return [
            replace(outcome, status=Status.UNUSED, reason=reason)
            if outcome.status is Status.TRAINED and usable < quorum
            else outcome
            for outcome in outcomes
        ]

    def _next_model(self, change: Weights | None, step: float = 1) -> Weights | None:
        """Return the shared model after the aggregate of the changes, if there is one."""
        if change is None:
            return None
        model = self.link.shared.model
        if self.optimizer:  # To it, a difference that is too small to move a weight is 0.
            change = self.layout.change(self.layout.applied(model, change), model)
            change |= self.optimizer.step(model, self.layout.coded(change))
        return self.layout.applied(model, change, step)

    def _idle_outcome(self, shard: int) -> Outcome:
        is_late = self.delay.holds_back(shard)
        return Outcome(shard, Status.DELAYED) if is_late else super()._idle_outcome(shard)

    def send_final_model(self, grid: Grid, server_round: int) -> None:
        """Send the last step, which in a longer run the next round would have brought."""
        last = Round(self.link.copy(), grid, server_round + 1, self.timeout)
        for node in self.registry.node_ids.values() if self.link.shared.model else ():
            last.add(Message(RecordDict(), node, FINAL_MODEL))
        last.confirmed(grid.send_and_receive(last.messages, timeout=self.timeout))
