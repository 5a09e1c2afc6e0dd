"""FedBuff: the asynchronous parameter server's rule, its buffer and its loop."""

import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid

from strategies.aggregation import Mean, Total
from strategies.asynchronous import staleness as discounts
from strategies.asynchronous.arrivals import RealOrder, VirtualOrder
from strategies.asynchronous.balancing import Balancer
from strategies.asynchronous.compensation import CompensatingDispatcher
from strategies.asynchronous.damping import ModelDamper
from strategies.asynchronous.dispatch import Dispatcher
from strategies.base import NamedStrategy, RunParts
from strategies.registry import NodeRegistry
from strategies.server import ServerStrategy
from strategies.simulated.clock import Clock
from thinwire_link.common import records
from thinwire_link.common.errors import InputError
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import Outcome, RoundMetrics, Status
from thinwire_link.common.saving import Saved, State
from thinwire_link.server.replica_store import ReplicaStore
from thinwire_link.server.updates import Update

_STALENESS_CAP = 20
"""The default cap, as a multiple of the steps that the server takes while a usual node trains."""


class FedBuff(ServerStrategy):
    """Buffered asynchronous aggregation (Nguyen et al., 2022): w ← w + (μ/K) Σⱼ s(τⱼ)·(nⱼ/n̄)·δⱼ.

    δⱼ is a node's update, τⱼ the steps that the server took while it was made, and nⱼ/n̄ the node's
    examples over the mean of all nodes. A Flower round is one step. A node gets the newest model
    as soon as its update has arrived, so the strategy sends its messages itself. The schedule
    moves on to its next round once as many replies have come as it names shards.

    Args:
        buffer_size: K.
        step: μ. By default, one update of each active node moves as far as a round of FedAvg.
        discount: s: `polynomial(a=0.5)`, `hinge(a, b)`, `constant`, or a function of τ.
        max_staleness: Drop an update with a higher τ. By default, 20 × active nodes / K.
        balance: With the mean and all nodes active, undo the lead of fast nodes: see `Balancer`.
        hand_over: Replace the model by that of the first node to finish, and drop older updates.
        delay_compensation: λ of DC-QSGD. The nodes then need `CompensationMod`.
        clock: The simulated time that each exchange takes.
        real_order: Take replies as they really arrive, and not by the `clock`.
        replica_bytes: The memory for copies of the nodes' models. The rest go to `scratch`.
        options: Those of `ServerStrategy`. A reply is lost after `timeout` real seconds. An
            `aggregation` other than `mean` ignores nⱼ/n̄. A server optimizer takes the step above
            as its Δ, and one update of each active node as a round.
    """

    asynchronous = True
    SAVED = {
        **ServerStrategy.SAVED,
        "dispatcher": "dispatcher",
        "version": "version",
        "buffer": "_buffer",
        "balancer": "_balancer",
        "damper": "_damper",
        "handed_over": "_handed_over",
        "schedule_round": "_schedule_round",
        "replies_left": "_replies_left",
        "active": "_active",
        "cohort": "_cohort",
        "last_arrival": "_last_arrival",
        "arrivals": "_arrivals",
        "examples": "_examples",
    }

    def __init__(
        self,
        registry: NodeRegistry | None = None,
        *,
        buffer_size: int = 1,
        step: float | None = None,
        discount: discounts.Discount | str = "polynomial",
        max_staleness: float | None = None,
        balance: bool = True,
        hand_over: bool = False,
        delay_compensation: float | None = None,
        clock: Clock | None = None,
        real_order: bool = True,
        replica_bytes: float = 1e9,
        scratch: Path | None = None,
        **options: Any,
    ) -> None:
        if buffer_size < 1:
            raise InputError(f"buffer_size: should be 1 or more, not {buffer_size}")
        super().__init__(registry, **options)
        if self.link.settings.secure:
            raise InputError("secure_aggregation: asynchronous updates are applied one by one")
        self.buffer_size = buffer_size
        self.step = step
        self.max_staleness = max_staleness
        self.discount = discounts.parse(discount) if isinstance(discount, str) else discount
        self.balance = balance
        self.hand_over = hand_over
        self.link.replicas = ReplicaStore(replica_bytes, scratch)
        in_flight = (RealOrder if real_order else VirtualOrder)(clock or Clock(), self.timeout)
        parts = (self.registry, self.link, in_flight)
        self.dispatcher = Dispatcher(*parts)
        if delay_compensation is not None:
            self.dispatcher = CompensatingDispatcher(*parts, strength=delay_compensation)
        self.version = 0
        """The steps taken so far."""
        self._config = ConfigRecord()
        self._model: Weights = {}
        self._buffer: Total | None = None
        self._balancer: Balancer | None = None
        self._damper: ModelDamper | None = None
        self._handed_over = self._schedule_round = self._replies_left = self._arrivals = 0
        self._active = 1
        self._cohort: list[int] = []
        self._last_arrival: dict[int, int] = {}
        self._examples: dict[int, int] = {}

    @classmethod
    def for_run(cls, run: RunParts, **options: Any) -> NamedStrategy:
        """Build the strategy from a run's settings."""
        config = run.config
        cap = config.max_staleness
        strength = config.delay_compensation
        return super().for_run(
            run,
            buffer_size=config.buffer_size,
            discount=config.staleness_discount,
            max_staleness={"auto": None, "none": math.inf}.get(cap, cap),
            balance=config.balance_speeds,
            delay_compensation=None if strength == "off" else strength,
            clock=run.clock,
            real_order=run.has_real_order,
            replica_bytes=1e6 * config.mirror_megabytes,
            scratch=run.scratch,
            **options,
        )

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Send the model to the nodes that are due, and leave Flower nothing to send."""
        self._refresh(grid)
        self._model = records.from_record(arrays)
        self._config = config
        self._grid = grid
        if not self.link.shared.model:
            self._start_link(self._model)
        self._dispatch(grid)
        return []

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, RoundMetrics]:
        """Take updates until the buffer is full. Many faults in a row end the round without one."""
        in_flight = self.dispatcher.in_flight
        start = in_flight.now
        faults = 0
        model = None
        outcomes = []
        while in_flight and model is None:
            update, version = self.dispatcher.receive(self._grid, self._model, self.version)
            outcome, model = self._take(update, version)
            outcomes.append(outcome)
            faults = faults + 1 if outcome.reason else 0
            if faults >= self._active:
                break
            if model is None:
                self._dispatch(self._grid)
        if self._buffer and model is None and not self._available():
            model = self._flush(self._buffer)
        metrics = self._round_metrics(outcomes)
        metrics.traffic = self.link.take_traffic()
        metrics.simulated_seconds = in_flight.now - start
        return None if model is None else records.to_record(model), metrics

    def _take(self, update: Update, version: int) -> tuple[Outcome, Weights | None]:
        """Return what became of an update, and the new model if it led to a step."""
        [outcome] = update.outcomes
        gap = self._count_arrival(outcome.shard)
        if outcome.has_finished:
            self.finished.add(outcome.shard)
        if update.change is None:
            return outcome, None
        outcome = replace(outcome, staleness=self.version - version)
        if self.hand_over and update.final_model and not self._handed_over:
            self.version += 1
            self._handed_over = self.version
            self._buffer = None
            if self.optimizer:
                self.optimizer.drop_momentum()
            return outcome, update.final_model
        if not self._is_fresh(version):
            return replace(outcome, status=Status.STALE), None
        weight = self._weight(outcome, gap)
        self.dispatcher.applied(outcome.shard, weight / self.buffer_size, self.version)
        change = update.change
        replica = self.link.replica_of(outcome.node_id or 0)
        if replica.steering.is_swamped and self._damper:
            change = self._damper.without_repeat(change, self._model, replica.model)
        proposal = self.layout.applied(self._model, change, weight)
        buffer = self._buffer = self._buffer or self.aggregation(self._model)
        buffer.add(self._balanced(outcome.shard, proposal, gap), 1)
        return outcome, self._flush(buffer) if buffer.total_weight >= self.buffer_size else None

    def _weight(self, outcome: Outcome, gap: int) -> float:
        """Return μ·s(τ)·n/n̄ for an update that came `gap` arrivals after its node's last."""
        discount = self._discount(outcome.staleness)
        usual = self._discount(max(round(self._active / self.buffer_size) - 1, 0))
        if (
            self._balancer
        ):  # Being fresher than usual must not give a fast node more than its share.
            discount = min(discount, usual) * Balancer.share(gap / max(len(self._cohort), 1))
        # Much more would overshoot: the next `_active` updates were all made without this one.
        step = self.step or min(self.buffer_size / self._active / (usual or 1), 1.0)
        return step * discount * self._data_share(outcome)

    def _balanced(self, shard: int, proposal: Weights, gap: int) -> Weights:
        if not self._balancer:
            return proposal
        self._balancer.keep_while(
            lambda n, version: self._is_fresh(version) and self._idle_status(n) is Status.IDLE
        )
        nodes = max(len(self._cohort), 1)
        return self._balancer.balanced(shard, self._model, proposal, gap, nodes, self.version)

    def _flush(self, buffer: Total) -> Weights:
        """Return the next model, from the aggregate of the models that the updates propose."""
        change = self.layout.change(buffer.result(), self._model)
        self._buffer = None
        self.version += 1
        if self.optimizer:
            share = min(self.buffer_size / self._active, 1)
            change |= self.optimizer.step(self._model, self.layout.coded(change), share)
        model = self.layout.applied(self._model, change)
        if self._damper:
            return self._damper.damped(self._model, model, self._schedule_round)
        return model

    def _discount(self, staleness: int) -> float:
        weight = self.discount(staleness)
        if not 0 <= weight <= 1:
            raise InputError(f"staleness-discount: it gave {weight!r}, not a weight from 0 to 1")
        return float(weight)

    def _data_share(self, outcome: Outcome) -> float:
        """Return n/n̄. A node's claim counts in the mean too, which bounds what a lie gains."""
        if self.aggregation != Mean():
            return 1.0
        self._examples[outcome.shard] = outcome.examples
        counts = (self._examples.get(n, info.examples) for n, info in self.registry.infos.items())
        return outcome.examples / fmean(count for count in counts if count)

    def _is_fresh(self, version: int) -> bool:
        """Whether an update that was trained from this version of the model still counts."""
        cap = self.max_staleness
        if cap is None:
            cap = _STALENESS_CAP * math.ceil(self._active / self.buffer_size)
        return self.version - version <= cap and version >= self._handed_over

    def _count_arrival(self, shard: int) -> int:
        """Return the number of arrivals since this shard's last."""
        self._arrivals += 1
        gap = self._arrivals - self._last_arrival.get(shard, 0)
        if shard not in self._last_arrival:  # All start together, so the first is not yet fast.
            gap = max(gap, len(self._cohort))
        self._last_arrival[shard] = self._arrivals
        self._replies_left -= 1
        if self._balancer:
            self._balancer.drop(shard)
        return gap

    def _dispatch(self, grid: Grid) -> None:
        """Give each free place to the scheduled shard that has waited longest."""
        in_flight = self.dispatcher.in_flight
        available = set(self._available())
        if self._replies_left <= 0 or not (available.intersection(self._cohort) or in_flight):
            self._schedule_round += 1
            self._cohort = self._sample(self._schedule_round, sorted(available))
            self._replies_left = len(self._cohort)
            self._active = max(self._active, len(self._cohort))
            if len(self._cohort) < len(available):  # The schedule then decides who counts.
                self._balancer = None
        cohort = [shard for shard in self._cohort if shard in available]
        idle = [shard for shard in cohort if shard not in in_flight]
        idle.sort(key=lambda shard: self._last_arrival.get(shard, 0))
        for shard in idle[: max(len(cohort) - len(in_flight), 0)]:
            self.dispatcher.send(
                grid,
                shard,
                self._model,
                self._config,
                schedule_round=self._schedule_round,
                version=self.version,
                lossless=0 < self._handed_over == self.version,
            )

    def _idle_outcome(self, shard: int) -> Outcome:
        status = Status.BUSY if shard in self.dispatcher.in_flight else self._idle_status(shard)
        return Outcome(shard, status, node_id=self.registry.node_ids.get(shard))

    def _start_link(self, initial: Weights) -> None:
        super()._start_link(initial)
        if self.balance and self.aggregation == Mean():
            self._balancer = Balancer(self.link.replicas, self.layout.coded(initial))
        if self.link.settings.error_feedback == "auto" and not self.link.settings.down.is_identity:
            self._damper = ModelDamper(self.layout, initial)
            self.dispatcher.on_sending = self._damper.note_sent

    def _rounds_of_a_node(self) -> int:
        return math.ceil(self._planned_rounds * self.buffer_size / max(self.registry.nodes, 1))

    def replies_to_save(self, *, deployed: bool) -> list[str]:
        """Return the messages in flight. In real order, a resumed deployment sends new ones."""
        in_flight = self.dispatcher.in_flight
        return [] if deployed and isinstance(in_flight, RealOrder) else in_flight.awaited

    def snapshot(self) -> State:
        """Return the state. A part-filled buffer of the user's own aggregation is left out."""
        return super().snapshot() | ({} if isinstance(self._buffer, Saved) else {"buffer": None})

    def restore(self, state: State) -> None:
        """Go on from a state."""
        if initial := state["link"]["shared"].model:
            self._start_link(initial)
            self._buffer = self.aggregation(initial) if state["buffer"] else None
            damper = self._damper and (state["damper"] or self._damper.snapshot())
            super().restore(state | {"damper": damper})  # The downlink may have changed.

    def close(self) -> None:
        """Delete the replicas that went to disk."""
        self.link.replicas.clear()
