"""What the strategies with a global model share: the link, the aggregation and the optimizer."""

import logging
from dataclasses import replace
from typing import Any

from flwr.app import ArrayRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from strategies import aggregation as aggregations
from strategies import server_optimizers
from strategies.base import NamedStrategy, RunParts
from strategies.registry import NodeRegistry
from thinwire_link import Link, ModelLayout, parse
from thinwire_link.common.errors import InputError
from thinwire_link.common.records import Weights
from thinwire_link.protocol import statistics
from thinwire_link.server.link import ServerLink


class ServerStrategy(NamedStrategy):
    """A strategy that sends its model over a `ServerLink`, and aggregates the nodes' updates.

    Args:
        uplink: The codec from the nodes, such as `budget(ratio=100)` or `qsgd(levels=4)`.
        downlink: The codec from the server. Batch-norm statistics bypass both.
        link: In place of both, a `Link`, which has further settings.
        secure_aggregation: The server learns only the sum of a round's updates.
        aggregation: `mean`, `median` or `trimmed-mean(fraction=0.2)`.
        server_optimizer: `none`, `momentum(…)`, `adam(…)` or `yogi(…)`: see `server_optimizers`.
        timeout: The seconds to wait for a node that the strategy asks by itself.
        scheduling: The arguments of `NamedStrategy`, such as `fraction_train` and `seed`.
    """

    aggregates = True
    asynchronous = False
    SAVED = {**NamedStrategy.SAVED, "link": "link", "optimizer": "optimizer"}

    def __init__(
        self,
        registry: NodeRegistry | None = None,
        *,
        uplink: str = "none",
        downlink: str = "none",
        link: Link | None = None,
        secure_aggregation: bool = False,
        aggregation: aggregations.Aggregation | str = "mean",
        server_optimizer: server_optimizers.ServerOptimizer | str | None = None,
        timeout: float = 3600,
        **scheduling: Any,
    ) -> None:
        super().__init__(registry, **scheduling)
        if link and (uplink, downlink) != ("none", "none"):
            raise InputError("link: it takes the place of uplink and downlink")
        self._finds_statistics = link is None
        link = link or Link(uplink=parse(uplink), downlink=parse(downlink), seed=self.seed)
        self.link = ServerLink(replace(link, secure=link.secure or secure_aggregation))
        self.aggregation = aggregations.parse(aggregation)
        self.timeout = timeout
        self._planned_rounds = 0
        rule = server_optimizers.parse(server_optimizer)
        self.optimizer = rule and server_optimizers.OptimizerState(rule, self.asynchronous)

    @classmethod
    def for_run(cls, run: RunParts, **options: Any) -> NamedStrategy:
        """Build the strategy from a run's settings."""
        config = run.config
        options |= {"aggregation": config.aggregation, "server_optimizer": config.server_optimizer}
        options |= run.scheduling
        return cls(run.registry, link=run.link, timeout=config.round_timeout, **options)

    @property
    def layout(self) -> ModelLayout:
        """Which of the model's arrays are coded, and which are not."""
        return self.link.settings.layout

    @property
    def bytes_up(self) -> int:
        """The bytes that the nodes have sent."""
        return self.link.bytes_up

    @property
    def bytes_down(self) -> int:
        """The bytes that the server has sent."""
        return self.link.bytes_down

    def downlink_steps(self) -> tuple[Link, tuple[bytes, ...]]:
        """Return the link's settings, and the steps that it has kept of the shared model."""
        return self.link.settings, self.link.shared.steps

    def start(
        self, grid: Grid, initial_arrays: ArrayRecord, num_rounds: int = 3, *args: Any, **kw: Any
    ) -> Result:
        """Run as any Flower strategy does, and log the bytes that were sent."""
        self._planned_rounds = num_rounds
        try:
            result = super().start(grid, initial_arrays, num_rounds, *args, **kw)
        finally:
            self.close()
        logging.getLogger("flwr").info("%d bytes up, %d down", self.bytes_up, self.bytes_down)
        return result

    def _refresh(self, grid: Grid) -> None:
        """Meet new nodes, and have the downlink keep within their allowances."""
        self.registry.refresh(grid)
        if self.registry.allowance:
            self.link.settings = replace(self.link.settings, allowance=self.registry.allowance)

    def _start_link(self, initial: Weights) -> None:
        settings = self.link.settings
        pairs = statistics.find(initial) if self._finds_statistics else settings.statistics
        rounds = settings.rounds or self._rounds_of_a_node()
        self.link.settings = replace(settings, statistics=pairs, rounds=rounds)
        self.link.settings.check_fits(initial)
        self.link.start(initial)

    def _rounds_of_a_node(self) -> int:
        return self._planned_rounds
