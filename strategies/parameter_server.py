"""The parameter server: FedAvg with a step size, in rounds or asynchronously."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from flwr.app import ArrayRecord, Message

from strategies import aggregation
from strategies.asynchronous.fedbuff import FedBuff
from strategies.base import NamedStrategy, RunParts, ScheduledStrategy
from strategies.fedavg import Delay, DelayedFedAvg, QuantizedFedAvg
from strategies.registry import NodeRegistry
from strategies.updates import Update
from thinwire_link import Link
from thinwire_link.common import records
from thinwire_link.common.errors import InputError
from thinwire_link.common.reports import RoundMetrics
from thinwire_link.common.stepping import stepped
from thinwire_link.server.rounds import CompressedRounds

__all__ = ["Delay", "ParameterServer", "SynchronousServer"]


class ParameterServer(QuantizedFedAvg):
    """A server that takes a step μ towards the nodes' models, with a codec on each link.

        in rounds       w ← w + μ(Σ nⱼwⱼ / Σ nⱼ − w), so μ = 1 is FedAvg: see `SynchronousServer`
        asynchronously  w ← w + (μ/K) Σⱼ s(τⱼ)·(nⱼ/n̄)·δⱼ (Nguyen et al., 2022): see `FedBuff`

    The ClientApp needs what `QuantizedFedAvg` says. In rounds and with no codec given, plain
    arrays travel, and it needs no mod. A node whose metrics hold `finished=1` is not asked again.

    Args:
        asynchronous: Apply updates as they arrive. A round is then one step of the server.
        step: μ. By default, one update of each active node moves as far as a round of FedAvg.
        hand_over: Take the model of the first node that finishes, and not the aggregate.
        options: Those of `QuantizedFedAvg`, and in asynchronous mode those of `FedBuff`.

    >>> ParameterServer(uplink="topk(fraction=0.01)", step=0.9).step
    0.9
    >>> strategy = ParameterServer(asynchronous=True, buffer_size=4, uplink="qsgd", downlink="qsgd")
    >>> result = strategy.start(grid, initial_arrays, num_rounds=300)  # doctest: +SKIP
    """

    node_targets = True

    def __init__(self, registry: NodeRegistry | None = None, **options: Any) -> None:
        if (step := options.get("step")) is not None and not 0 < step < math.inf:
            raise InputError(f"step: should be a number above 0, not {step}")
        self._plain = not {"uplink", "downlink", "link", "secure_aggregation"} & set(options)
        super().__init__(registry, **options)

    def _build(
        self, registry: NodeRegistry | None, link: Link, timeout: float, **options: Any
    ) -> tuple[ScheduledStrategy, CompressedRounds | ScheduledStrategy]:
        if options.pop("asynchronous", False):
            if link.secure:
                raise InputError("secure_aggregation: asynchronous updates are applied one by one")
            fedbuff = FedBuff(registry, link=link, timeout=timeout, **options)
            return fedbuff, fedbuff
        server = SynchronousServer(registry, **{"statistics": link.exact, **options})
        return server, server if self._plain else server.over(link, timeout)

    @classmethod
    def for_run(cls, run: RunParts, **options: Any) -> NamedStrategy:
        """Build the strategy from a run's settings."""
        config = run.config
        options["step"] = None if config.server_step == "auto" else config.server_step
        if config.asynchronous:
            cap, strength = config.max_staleness, config.delay_compensation
            order = config.arrival_order
            options |= {
                "asynchronous": True,
                "buffer_size": config.buffer_size,
                "discount": config.staleness_discount,
                "max_staleness": {"auto": None, "none": math.inf}.get(cap, cap),
                "balance": config.balance_speeds,
                "delay_compensation": None if strength == "off" else strength,
                "clock": run.clock,
                "real_order": run.deployed if order == "auto" else order == "real",
                "replica_bytes": 1e6 * config.mirror_megabytes,
                "scratch": run.scratch,
            }
        return super().for_run(run, hand_over=config.hand_over, **options)

    @classmethod
    def conflicts(cls, config: Any) -> Iterator[str]:
        """Refuse a robust aggregation of too few updates."""
        rule = aggregation.parse(config.aggregation)
        robust = isinstance(rule, aggregation.Median | aggregation.TrimmedMean)
        if robust and config.asynchronous and config.buffer_size < 3:
            yield "aggregation: it works within the buffer, so it needs a buffer-size of 3 or more"

    def replies_to_save(self, *, deployed: bool) -> list[str]:
        """Return the messages that an asynchronous server has in flight."""
        return self.server.replies_to_save(deployed=deployed)

    def close(self) -> None:
        """Delete an asynchronous server's temporary files."""
        self.server.close()


class SynchronousServer(DelayedFedAvg):
    """The parameter server's rounds, on plain arrays: w ← w + μ(Σ nⱼwⱼ / Σ nⱼ − w).

    With a server optimizer, μ multiplies the optimizer's step. The `statistics` never move past
    the nodes' values.
    """

    def __init__(
        self,
        registry: NodeRegistry | None = None,
        *,
        step: float | None = None,
        hand_over: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(registry, **options)
        self.step, self.hand_over = step or 1.0, hand_over
        self._handed_over: Update | None = None

    @property
    def _needs_single_updates(self) -> bool:
        return super()._needs_single_updates or self.hand_over

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, RoundMetrics]:
        """Step towards the aggregate of the usable replies."""
        self._handed_over = None
        target, metrics = self._aggregate(self._updates(server_round, replies))
        if self._handed_over:
            target, metrics.exact, self._late = self._handed_over.model, True, []
            if self.optimizer_state:
                self.optimizer_state.drop_momentum()
        elif target is not None:
            target = self._optimized(target)
        if target is None:
            return None, metrics
        model = stepped(self._model, target, self.step, statistics=self.statistics)
        return records.to_record(model), metrics

    def _updates(self, server_round: int, replies: Iterable[Message]) -> Iterator[Update]:
        for update in super()._updates(server_round, replies):
            if update.finishes:
                if self.hand_over and update.model is not None:
                    self._handed_over = self._handed_over or update
                self.finished.add(update.outcome.shard)
            yield update
            del update
