"""The parameter server: FedAvg with a step size, in rounds or asynchronously."""

import math
from collections.abc import Iterator
from typing import Any

from flwr.serverapp import Grid

from strategies import aggregation
from strategies.asynchronous.fedbuff import FedBuff
from strategies.base import NamedStrategy, RunParts
from strategies.fedavg import QuantizedFedAvg
from strategies.registry import NodeRegistry
from thinwire_link.common.errors import InputError
from thinwire_link.common.records import Weights
from thinwire_link.server.rounds import PlainRound, Round
from thinwire_link.server.updates import Update


class ParameterServer(QuantizedFedAvg):
    """A server that takes a step μ towards the nodes' models, with a codec on each link.

        in rounds       w ← w + μ(Σ nⱼwⱼ / Σ nⱼ − w), so μ = 1 is FedAvg
        asynchronously  w ← w + (μ/K) Σⱼ s(τⱼ)·(nⱼ/n̄)·δⱼ (Nguyen et al., 2022): see `FedBuff`

    The ClientApp needs what `QuantizedFedAvg` says. In rounds and with no codec given, plain
    arrays travel, and it needs no mod. A node whose metrics hold `finished=1` is not asked again.
    With a server optimizer, μ multiplies the optimizer's step.

    Args:
        asynchronous: Return a `FedBuff`, which applies updates as they arrive.
        step: μ. By default, one update of each active node moves as far as a round of FedAvg.
        hand_over: Take the model of the first node that finishes, and not the aggregate.
        options: Those of `QuantizedFedAvg`, and in asynchronous mode those of `FedBuff`.

    >>> ParameterServer(uplink="topk(fraction=0.01)", step=0.9).step
    0.9
    >>> strategy = ParameterServer(asynchronous=True, buffer_size=4, uplink="qsgd", downlink="qsgd")
    >>> result = strategy.start(grid, initial_arrays, num_rounds=300)  # doctest: +SKIP
    """

    node_targets = True

    def __new__(cls, *args: Any, asynchronous: bool = False, **options: Any) -> Any:
        step = options.get("step")
        if step is not None and not 0 < step < math.inf:
            raise InputError(f"step: should be a number above 0, not {step}")
        return FedBuff(*args, **options) if asynchronous else super().__new__(cls)

    def __init__(
        self,
        registry: NodeRegistry | None = None,
        *,
        asynchronous: bool = False,
        step: float | None = None,
        hand_over: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(registry, **options)
        if hand_over and self.link.settings.secure:
            raise InputError("secure_aggregation: hand_over needs one node's model")
        self.step = step or 1.0
        self.hand_over = hand_over
        self._is_plain = not {"uplink", "downlink", "link", "secure_aggregation"} & set(options)
        self._handed_over: Weights | None = None

    @classmethod
    def for_run(cls, run: RunParts, **options: Any) -> NamedStrategy:
        """Build the strategy from a run's settings."""
        config = run.config
        options["step"] = None if config.server_step == "auto" else config.server_step
        options["hand_over"] = config.hand_over
        return (FedBuff.for_run if config.asynchronous else super().for_run)(run, **options)

    @classmethod
    def conflicts(cls, config: Any) -> Iterator[str]:
        """Refuse a robust aggregation of too few updates."""
        rule = aggregation.parse(config.aggregation)
        robust = isinstance(rule, aggregation.Median | aggregation.TrimmedMean)
        if robust and config.asynchronous and config.buffer_size < 3:
            yield "aggregation: it works within the buffer, so it needs a buffer-size of 3 or more"

    def _new_round(self, grid: Grid, server_round: int) -> Round:
        self._handed_over = None
        if self._is_plain:
            return PlainRound(self.link, grid, server_round, self.timeout)
        return super()._new_round(grid, server_round)

    def _note(self, update: Update) -> None:
        """Stop asking a node that has finished, and keep the first one's model for a hand-over."""
        self.finished |= {outcome.shard for outcome in update.outcomes if outcome.has_finished}
        if self.hand_over:
            self._handed_over = self._handed_over or update.final_model

    def _next_model(self, change: Weights | None, step: float = 1) -> Weights | None:
        model = self._handed_over
        self._sends_lossless = model is not None
        if model is None:
            return super()._next_model(change, self.step)
        self.delay.late.clear()
        if self.optimizer:
            self.optimizer.drop_momentum()
        if self.step == 1:
            return model
        return self.layout.stepped(self.link.shared.model, model, self.step)
