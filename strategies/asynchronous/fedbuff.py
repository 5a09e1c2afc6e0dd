"""FedBuff: the asynchronous parameter server's rule, its buffer and its loop."""

import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid

from strategies.aggregation import Aggregation, Mean, Total, parse
from strategies.asynchronous import staleness as discounts
from strategies.asynchronous.balancing import Balancer
from strategies.asynchronous.dispatch import Arrival, Dispatcher, RealOrder, VirtualOrder
from strategies.base import OptimizingStrategy
from strategies.registry import NodeRegistry
from strategies.simulated.clock import Clock
from thinwire_link import Link
from thinwire_link.common import records
from thinwire_link.common.errors import InputError
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import Outcome, RoundMetrics, Status
from thinwire_link.common.saving import Saved, State
from thinwire_link.common.stepping import stepped
from thinwire_link.server.node_replicas import NodeReplicas

_STALENESS_CAP = 20
"""The default cap, as a multiple of the steps that the server takes while a usual node trains."""


class FedBuff(OptimizingStrategy):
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
        aggregation: Combines the buffer. One other than `mean` ignores nⱼ/n̄.
        balance: With the mean and all nodes active, undo the lead of fast nodes: see `Balancer`.
        hand_over: Replace the model by that of the first node to finish, and drop older updates.
        delay_compensation: λ of DC-QSGD. The nodes then need `CompensationMod`.
        clock: The simulated time that each exchange takes.
        real_order: Take replies as they really arrive, and not by the `clock`.
        timeout: The real seconds after which a reply counts as lost.
        replica_bytes: The memory for copies of the nodes' models. The rest go to `scratch`.
        options: Those of `OptimizingStrategy`. A server optimizer takes the step above as its Δ,
            and one update of each active node as a round.
    """

    asynchronous = True
    SAVED = {
        **OptimizingStrategy.SAVED,
        "dispatcher": "dispatcher",
        "version": "version",
        "_buffer": "_buffer",
        "_balancer": "_balancer",
        "_handed_over": "_handed_over",
        "_turn": "_schedule_round",
        "_left_in_turn": "_replies_left",
        "_active": "_active",
        "_cohort": "_cohort",
        "_waiting_since": "_last_arrival",
        "_arrivals": "_arrivals",
        "_claims": "_examples",
    }

    def __init__(
        self,
        registry: NodeRegistry | None = None,
        *,
        buffer_size: int = 1,
        step: float | None = None,
        discount: discounts.Discount | str = "polynomial",
        max_staleness: float | None = None,
        aggregation: Aggregation | str = "mean",
        balance: bool = True,
        hand_over: bool = False,
        delay_compensation: float | None = None,
        link: Link | None = None,
        clock: Clock | None = None,
        real_order: bool = True,
        timeout: float = 3600,
        replica_bytes: float = 1e9,
        scratch: Path | None = None,
        **options: Any,
    ) -> None:
        if buffer_size < 1:
            raise InputError(f"buffer_size: should be 1 or more, not {buffer_size}")
        super().__init__(registry, **options)
        self.buffer_size, self.step, self.max_staleness = buffer_size, step, max_staleness
        self.discount = discounts.parse(discount) if isinstance(discount, str) else discount
        self.aggregation, self.balance, self.hand_over = parse(aggregation), balance, hand_over
        self.link = link or Link()
        self.replicas = NodeReplicas(self.link, max_bytes=replica_bytes, folder=scratch)
        arrivals = (RealOrder if real_order else VirtualOrder)(clock or Clock(), timeout)
        self.dispatcher = Dispatcher(self.registry, self.replicas, arrivals, delay_compensation)
        self.version = 0
        """The steps taken so far."""
        self._grid: Grid | None = None
        self._config = ConfigRecord()
        self._initial: Weights = {}
        self._model: Weights = {}
        self._buffer: Total | None = None
        self._balancer: Balancer | None = None
        self._handed_over = self._schedule_round = self._replies_left = self._arrivals = 0
        self._active = 1
        self._cohort: list[int] = []
        self._last_arrival: dict[int, int] = {}
        self._examples: dict[int, int] = {}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Send the model to the nodes that are due, and leave Flower nothing to send."""
        self.registry.refresh(grid)
        self._model, self._config, self._grid = records.from_record(arrays), config, grid
        if not self._initial:
            self._start(self._model)
        self._dispatch(grid)
        return []

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, RoundMetrics]:
        """Take updates until the buffer is full. Many faults in a row end the round without one."""
        if (grid := self._grid) is None:
            raise RuntimeError("aggregate_train needs configure_train first")
        in_flight = self.dispatcher.arrivals
        start, faults, model, outcomes = in_flight.now, 0, None, []
        while in_flight and model is None:
            outcome, model = self._take(self.dispatcher.receive(grid, self._model, self.version))
            outcomes.append(outcome)
            faults = faults + 1 if outcome.reason else 0
            if faults >= self._active:
                break
            if model is None:
                self._dispatch(grid)
        if self._buffer and model is None and not self._available():
            model = self._flush()
        used = sum(outcome.examples for outcome in outcomes if outcome.status is Status.TRAINED)
        metrics = self._round_metrics(outcomes, used)
        metrics.traffic = self.dispatcher.take_traffic()
        metrics.simulated_seconds = in_flight.now - start
        return None if model is None else records.to_record(model), metrics

    def _take(self, arrival: Arrival) -> tuple[Outcome, Weights | None]:
        """Return what became of an update, and the new model if it led to a step."""
        update, staleness = arrival.update, self.version - arrival.version
        gap = self._count_arrival(shard := update.outcome.shard)
        if update.finishes:
            self.finished.add(shard)
        if update.model is None:
            return update.outcome, None
        outcome = replace(update.outcome, staleness=staleness)
        if self.hand_over and update.finishes and not self._handed_over:
            self.version += 1
            self._handed_over, self._buffer = self.version, None
            if self.optimizer_state:
                self.optimizer_state.drop_momentum()
            return outcome, update.model
        if not self._is_fresh(arrival.version):
            return replace(outcome, status=Status.STALE), None
        self._buffer = self._buffer or self.aggregation(self._model)
        self._buffer.add(self._proposal(arrival, update.model, staleness, gap), 1)
        return outcome, self._flush() if self._buffer.total_weight >= self.buffer_size else None

    def _proposal(self, arrival: Arrival, trained: Weights, staleness: int, gap: int) -> Weights:
        """Return w + μ·s(τ)·(n/n̄)·δ. The next model is the aggregate of K of these."""
        outcome, balancer, model = arrival.update.outcome, self._balancer, self._model
        discount, nodes = self._discount(staleness), max(len(self._cohort), 1)
        usual = self._discount(max(round(self._active / self.buffer_size) - 1, 0))
        if balancer:  # Being fresher than usual must not give a fast node more than its share.
            discount = min(discount, usual) * balancer.share(gap / nodes)
        # Much more would overshoot: the next `_active` updates were all made without this one.
        step = self.step or min(self.buffer_size / self._active / (usual or 1), 1.0)
        weight = step * discount * self._data_share(outcome)
        self.dispatcher.applied(arrival, weight / self.buffer_size, self.version)
        proposal = stepped(model, trained, weight, origin=arrival.held, statistics=self.link.exact)
        if not balancer:
            return proposal
        balancer.keep_while(lambda n, v: self._is_fresh(v) and self._idle_status(n) is Status.IDLE)
        return balancer.balanced(
            outcome.shard, model, proposal, gap=gap, nodes=nodes, version=self.version
        )

    def _flush(self) -> Weights:
        assert self._buffer
        model, self._buffer = self._buffer.result(), None
        if self.optimizer_state:
            share = min(self.buffer_size / self._active, 1)
            model = self.optimizer_state.apply(self._model, model, self.link.exact, share)
        model = model | {name: self._model[name] for name in self.link.frozen}
        self.version += 1
        return self.replicas.damped(self._model, model, self._schedule_round)

    def _discount(self, staleness: int) -> float:
        if not 0 <= (weight := self.discount(staleness)) <= 1:
            raise InputError(f"staleness-discount: it gave {weight!r}, not a weight from 0 to 1")
        return float(weight)

    def _data_share(self, outcome: Outcome) -> float:
        """Return n/n̄. A node's claim counts in the mean too, which bounds what a lie gains."""
        if not isinstance(self.aggregation, Mean):
            return 1.0
        self._examples[outcome.shard] = outcome.examples
        counts = (self._examples.get(n, info.examples) for n, info in self.registry.infos.items())
        return outcome.examples / fmean(count for count in counts if count)

    def _is_fresh(self, version: int) -> bool:
        """Whether an update that was trained from this version of the model still counts."""
        if (cap := self.max_staleness) is None:
            cap = _STALENESS_CAP * math.ceil(self._active / self.buffer_size)
        return self.version - version <= cap and version >= self._handed_over

    def _count_arrival(self, shard: int) -> int:
        """Return the number of arrivals since this shard's last."""
        self._arrivals += 1
        gap = self._arrivals - self._last_arrival.get(shard, 0)
        if shard not in self._last_arrival:  # All start together, so the first is not yet fast.
            gap = max(gap, len(self._cohort))
        self._last_arrival[shard], self._replies_left = self._arrivals, self._replies_left - 1
        if self._balancer:
            self._balancer.drop(shard)
        return gap

    def _dispatch(self, grid: Grid) -> None:
        """Give each free place to the scheduled shard that has waited longest."""
        in_flight, available = self.dispatcher.arrivals, set(self._available())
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
                exact=0 < self._handed_over == self.version,
            )

    def _idle_outcome(self, shard: int) -> Outcome:
        status = Status.BUSY if shard in self.dispatcher.arrivals else self._idle_status(shard)
        return Outcome(shard, status, node_id=self.registry.node_ids.get(shard))

    def _start(self, initial: Weights) -> None:
        self._initial, self.replicas.link = initial, self.link
        self.replicas.start(initial)
        if self.balance and isinstance(self.aggregation, Mean):
            self._balancer = Balancer(self.replicas.store, initial, self.link.exact)

    def replies_to_save(self, *, deployed: bool) -> list[str]:
        """Return the messages in flight. In real order, a resumed deployment sends new ones."""
        arrivals = self.dispatcher.arrivals
        return [] if deployed and isinstance(arrivals, RealOrder) else arrivals.awaited

    def snapshot(self) -> State:
        """Return the state. A part-filled buffer of the user's own aggregation is left out."""
        buffer = {} if isinstance(self._buffer, Saved) else {"_buffer": None}
        return super().snapshot() | buffer | {"initial": self._initial}

    def restore(self, state: State) -> None:
        """Go on from a state."""
        if initial := state["initial"]:
            self._start(initial)
            self._buffer = self.aggregation(initial) if state["_buffer"] else None
            super().restore(state)

    def close(self) -> None:
        """Delete the replicas that went to disk."""
        self.replicas.store.close()
