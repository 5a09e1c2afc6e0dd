"""A parameter server that waits for nobody."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from statistics import fmean
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid

from strategies.aggregation import Mean, Total
from strategies.asynchronous.arrivals import VirtualOrder
from strategies.asynchronous.balancing import Balancer
from strategies.asynchronous.dispatch import Arrival, Dispatcher
from strategies.asynchronous.fedbuff import FedBuff
from strategies.base import ScheduledStrategy
from strategies.registry import NodeRegistry
from thinwire_link.common import records
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import Outcome, RoundMetrics, Status
from thinwire_link.common.saving import Saved, State
from thinwire_link.common.stepping import stepped


class AsynchronousServer(ScheduledStrategy):
    """Applies updates as they arrive, and sends each node on at once. A round is one step.

    It does its own sending, through the `dispatcher`, so `configure_train` returns no messages. The
    schedule's round goes up once as many replies have come as it names shards. A free place goes to
    the one of those that has waited longest.

    With `hand_over`, the model of the first node to finish replaces the server's, and updates that
    were under way are dropped. The other options are those of `ScheduledStrategy`.
    """

    SAVED = {
        **ScheduledStrategy.SAVED,
        "dispatcher": "dispatcher",
        "version": "version",
        "_buffer": "_buffer",
        "_balancer": "_balancer",
        "_handed_over": "_handed_over",
        "_turn": "_turn",
        "_left_in_turn": "_left_in_turn",
        "_active": "_active",
        "_cohort": "_cohort",
        "_waiting_since": "_waiting_since",
        "_arrivals": "_arrivals",
        "_claims": "_claims",
    }

    def __init__(
        self,
        registry: NodeRegistry,
        dispatcher: Dispatcher,
        fedbuff: FedBuff | None = None,
        *,
        hand_over: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(registry, **options)
        self.dispatcher = dispatcher
        self.fedbuff = fedbuff or FedBuff()
        self.hand_over = hand_over
        self.version = 0
        """The steps taken so far."""
        self._grid: Grid | None = None
        self._config = ConfigRecord()
        self._initial: Weights = {}
        self._model: Weights = {}
        self._buffer: Total | None = None
        self._balancer: Balancer | None = None
        self._handed_over = 0
        self._turn, self._left_in_turn, self._active = 0, 0, 1
        self._cohort: list[int] = []
        self._waiting_since: dict[int, int] = {}
        self._arrivals = 0
        self._claims: dict[int, int] = {}

    def summary(self) -> None:
        """Log the settings."""
        logging.getLogger("flwr").info("AsynchronousServer, %s", self.fedbuff)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Take the model, and send it to the nodes that are due."""
        self.registry.refresh(grid)
        self._model, self._config = records.from_record(arrays), config
        if not self._initial:
            self._start(self._model)
        self._grid = grid
        self._fill(grid)
        return []

    def _start(self, initial: Weights) -> None:
        self._initial, mirrors, fedbuff = initial, self.dispatcher.mirrors, self.fedbuff
        mirrors.start(initial)
        if fedbuff.balance and isinstance(fedbuff.aggregation, Mean):
            self._balancer = Balancer(mirrors.store, initial, mirrors.link.exact)

    def replies_to_save(self, *, deployed: bool) -> list[str]:
        """Return the messages that are out. In real order, a resumed deployment asks anew."""
        arrivals = self.dispatcher.arrivals
        return arrivals.awaited if isinstance(arrivals, VirtualOrder) or not deployed else []

    def snapshot(self) -> State:
        """Return the state. A part-filled buffer of the user's own aggregation is left out."""
        buffer = {} if isinstance(self._buffer, Saved) else {"_buffer": None}
        return super().snapshot() | buffer | {"initial": self._initial}

    def restore(self, state: State) -> None:
        """Go on from a state."""
        if initial := state["initial"]:
            self._start(initial)
            self._buffer = self.fedbuff.aggregation(initial) if state["_buffer"] else None
            super().restore(state)

    def _fill(self, grid: Grid) -> None:
        out, ready = self.dispatcher.arrivals, set(self._ready())
        if self._left_in_turn <= 0 or not (ready.intersection(self._cohort) or out):
            self._turn += 1
            self._cohort = self._sample(self._turn, sorted(ready))
            self._left_in_turn = len(self._cohort)
            self._active = max(self._active, len(self._cohort))
            if len(self._cohort) < len(ready):  # The schedule then decides who counts.
                self._balancer = None
        cohort = [shard for shard in self._cohort if shard in ready]
        idle = [shard for shard in cohort if shard not in out]
        idle.sort(key=lambda shard: self._waiting_since.get(shard, 0))
        for shard in idle[: max(len(cohort) - len(out), 0)]:
            self.dispatcher.send(
                grid,
                shard,
                self._model,
                self._config,
                turn=self._turn,
                version=self.version,
                exact=0 < self._handed_over == self.version,
            )

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, RoundMetrics]:
        """Take updates until the buffer is full. A run of faults ends the round without a model."""
        if (grid := self._grid) is None:
            raise RuntimeError("aggregate_train needs configure_train first")
        out = self.dispatcher.arrivals
        start, faults, model = out.now, 0, None
        outcomes: list[Outcome] = []
        while out and model is None:
            arrival = self.dispatcher.receive(grid, self._model, self.version)
            outcome, model = self._take(arrival)
            outcomes.append(outcome)
            faults = faults + 1 if outcome.reason else 0
            if faults >= self._active:
                break
            if model is None:
                self._fill(grid)
        if self._buffer and model is None and not self._ready():
            model = self._flush()
        heard = {outcome.shard for outcome in outcomes}
        outcomes += [self._unheard(n) for n in range(self.registry.nodes) if n not in heard]
        outcomes.sort(key=lambda outcome: outcome.shard)
        used = sum(outcome.examples for outcome in outcomes if outcome.status is Status.TRAINED)
        metrics = RoundMetrics({records.NUM_EXAMPLES: used}, outcomes)
        metrics.traffic = self.dispatcher.mirrors.take_traffic()
        metrics.simulated_seconds = out.now - start
        metrics.all_finished = bool(self.finished) and not self._ready()
        return None if model is None else records.to_record(model), metrics

    def _unheard(self, shard: int) -> Outcome:
        status = Status.BUSY if shard in self.dispatcher.arrivals else self._rest(shard)
        return Outcome(shard, status, node_id=self.registry.node_ids.get(shard))

    def _take(self, arrival: Arrival) -> tuple[Outcome, Weights | None]:
        """Return what became of an update, and the new model if it led to a step."""
        update, fedbuff = arrival.update, self.fedbuff
        shard, staleness = update.outcome.shard, self.version - arrival.version
        self._arrivals += 1
        gap = self._arrivals - self._waiting_since.get(shard, 0)
        if shard not in self._waiting_since:  # All start together, so the first is not yet fast.
            gap = max(gap, len(self._cohort))
        self._waiting_since[shard], self._left_in_turn = self._arrivals, self._left_in_turn - 1
        if self._balancer:
            self._balancer.drop(shard)
        if update.finishes:
            self.finished.add(shard)
        if update.model is None:
            return update.outcome, None
        outcome = replace(update.outcome, staleness=staleness)
        if self.hand_over and update.finishes and not self._handed_over:
            self.version += 1
            self._handed_over, self._buffer = self.version, None
            return outcome, update.model
        if staleness > fedbuff.cap_for(self._active) or arrival.version < self._handed_over:
            return replace(outcome, status=Status.STALE), None
        self._buffered(arrival, update.model, staleness, gap)
        assert self._buffer
        return outcome, self._flush() if self._buffer.total_weight >= fedbuff.size else None

    def _buffered(self, arrival: Arrival, trained: Weights, staleness: int, gap: int) -> None:
        fedbuff, outcome, balancer = self.fedbuff, arrival.update.outcome, self._balancer
        worth, nodes = fedbuff.worth(staleness), max(len(self._cohort), 1)
        if balancer:  # Being fresher than usual must not give a fast node more than its share.
            worth = min(worth, fedbuff.usual_worth(self._active)) * balancer.share(gap / nodes)
        weight = fedbuff.step_for(self._active) * worth * self._share(outcome)
        model, statistics = self._model, self.dispatcher.mirrors.link.exact
        proposal = stepped(model, trained, weight, origin=arrival.held, statistics=statistics)
        if balancer:
            balancer.keep_while(self._still_counts)
            proposal = balancer.balanced(
                outcome.shard, model, proposal, gap=gap, nodes=nodes, version=self.version
            )
        self._buffer = self._buffer or fedbuff.aggregation(model)
        self._buffer.add(proposal, 1)
        self.dispatcher.applied(arrival, weight / fedbuff.size, self.version)

    def _still_counts(self, shard: int, version: int) -> bool:
        fresh = self.version - version <= self.fedbuff.cap_for(self._active)
        return fresh and version >= self._handed_over and self._rest(shard) is Status.IDLE

    def _share(self, outcome: Outcome) -> float:
        """Return nⱼ/n̄. A claim counts in the mean too, which bounds what a false one gains."""
        if not isinstance(self.fedbuff.aggregation, Mean):
            return 1.0
        self._claims[outcome.shard] = outcome.examples
        counts = (self._claims.get(n, info.examples) for n, info in self.registry.infos.items())
        return outcome.examples / fmean(count for count in counts if count)

    def _flush(self) -> Weights:
        assert self._buffer
        model, self._buffer = self._buffer.result(), None
        self.version += 1
        return self.dispatcher.mirrors.steadied(self._model, model, self._turn)
