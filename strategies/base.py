"""The base class of all strategies, and what passes between a strategy and a run."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from strategies.registry import NodeRegistry, NodesById
from strategies.scheduling import schedules
from strategies.simulated.clock import Clock
from thinwire_link import Link
from thinwire_link.common.errors import FederationError, InputError, one_line
from thinwire_link.common.randomness import generator
from thinwire_link.common.records import NUM_EXAMPLES, Weights
from thinwire_link.common.reports import Outcome, RoundMetrics, Status
from thinwire_link.common.saving import Saved

FINAL_MODEL = "evaluate.final"
"""The type of the message that brings a device the model with which a run has ended."""


@dataclass(frozen=True, kw_only=True)
class RunParts:
    """What a run offers to the strategy that is built for it."""

    config: Any
    """The run's settings, as attributes."""
    registry: NodeRegistry
    scheduling: dict[str, Any]
    """The keyword arguments of `NamedStrategy`."""
    link: Link
    clock: Clock
    delayed_shards: range
    network: Any
    """The `Network` of a consensus."""
    peer_addresses: list[str]
    """Where devices listen for their neighbours. Empty if the server relays their packets."""
    sample: Weights
    """Arrays `x` and `y`, with the shape and dtype of one sample and of its label."""
    pooled_training: Any
    """Called with all samples and labels, it returns a `centralized.Training`."""
    scratch: Path
    """A folder for temporary files."""
    deployed: bool

    @property
    def has_real_order(self) -> bool:
        """Whether an asynchronous server takes updates as they really arrive."""
        order = self.config.arrival_order
        return bool(self.deployed if order == "auto" else order == "real")


class NamedStrategy(Strategy, Saved):
    """A strategy that can be a row of `STRATEGIES`. Its class attributes say what it needs.

    It picks the nodes of each round by a seeded schedule.

    Args:
        registry: Knows each node's shard. Without one, nodes are numbered in the order of their
            ids, and the first round waits until `min_nodes` are connected.
        fraction_train: The share of the nodes that train in a round.
        active_nodes: Above 0, their number, in place of `fraction_train`.
        schedule: Which nodes those are: `random`, `window`, `round-robin`, or a function.
        seed: Seeds the schedule and the codecs.
    """

    runs_without_server: bool = False
    """Whether the nodes go on training when the server has stopped."""
    own_models: ClassVar[bool] = False
    """Each node keeps a model of its own, and there is no global one."""
    has_peers: ClassVar[bool] = False
    """Nodes exchange packets with their neighbours in a graph."""
    pools_samples: ClassVar[bool] = False
    """Nodes send their samples to the server, and do not train."""
    aggregates: ClassVar[bool] = False
    """The server sends the nodes its model, and combines their updates."""
    node_targets: ClassVar[bool] = False
    """Each node stops by itself when it reaches `target-loss`."""

    SAVED: ClassVar[Mapping[str, str]] = {"finished": "finished"}

    def __init__(
        self,
        registry: NodeRegistry | None = None,
        *,
        fraction_train: float = 1.0,
        active_nodes: int = 0,
        schedule: schedules.Schedule | str | None = None,
        min_nodes: int = 2,
        seed: int = 0,
    ) -> None:
        if not 0 < fraction_train <= 1:
            raise InputError(f"fraction_train: should be above 0 and at most 1: {fraction_train}")
        self.registry = registry or NodesById(min_nodes)
        self.fraction_train = fraction_train
        self.active_nodes = active_nodes
        self.seed = seed
        schedule = schedule or "random"
        self.schedule = schedules.parse(schedule) if isinstance(schedule, str) else schedule
        self.finished: set[int] = set()
        """The shards that have reached their target, and train no more."""

    @classmethod
    def for_run(cls, run: RunParts) -> "NamedStrategy":
        """Build the strategy from a run's settings."""
        raise NotImplementedError

    @classmethod
    def conflicts(cls, config: Any) -> Iterator[str]:
        """Yield a message for each combination of its settings that cannot work."""
        yield from ()

    def start(self, *args: Any, **kwargs: Any) -> Result:
        """Run as `Strategy.start` does. Raise `FederationError` if every update was unusable."""
        result = super().start(*args, **kwargs)
        rounds = map(RoundMetrics.of, result.train_metrics_clientapp.values())
        outcomes = [outcome for metrics in rounds for outcome in metrics.outcomes]
        faults = [f"node {o.shard}: {o.reason}" for o in outcomes if o.reason]
        if faults and not any(outcome.status is Status.TRAINED for outcome in outcomes):
            raise FederationError(f"no usable update in any round; {faults[0]}")
        for fault in dict.fromkeys(faults):
            logging.getLogger("flwr").warning(fault)
        return result

    def replies_to_save(self, *, deployed: bool) -> list[str]:
        """Return the ids of the messages whose replies a checkpoint must wait for and store."""
        return []

    def reported_scores(self, kind: str) -> dict[int, RecordDict] | None:
        """Return the scores that nodes have sent unasked, by shard, or None if they send none."""
        return None

    def send_final_model(self, grid: Grid, server_round: int) -> None:
        """Bring the nodes the shared model after the last round. No saved state changes."""

    def halt(self, grid: Grid, timeout: float) -> None:
        """Stop whatever the nodes do on their own, before the run ends."""

    def close(self) -> None:
        """Delete the strategy's temporary files."""

    def summary(self) -> None:
        """Log the strategy's name."""
        logging.getLogger("flwr").info(type(self).__name__)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Send nothing: nodes evaluate the model that they receive for training."""
        return []

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Return nothing, as nothing was sent."""
        return None

    def _idle_status(self, shard: int) -> Status:
        """Return the status of a shard that does not train in this round."""
        if shard in self.finished:
            return Status.FINISHED
        if shard not in self.registry.node_ids:
            return Status.OFFLINE
        return Status.IDLE if self.registry.has_data(shard) else Status.EMPTY

    def _available(self) -> list[int]:
        return [n for n in range(self.registry.nodes) if self._idle_status(n) is Status.IDLE]

    def _sample(self, server_round: int, available: list[int]) -> list[int]:
        """Return the shards that the schedule picks for a round, in ascending order."""
        if not available:
            return []
        nodes = self.registry.nodes
        count = self.active_nodes or schedules.active_count(self.fraction_train, nodes)
        rng = generator(self.seed, "schedule", server_round)
        picked = self.schedule(server_round, list(available), min(count, len(available)), rng)
        try:
            chosen = set(picked)
        except TypeError:
            raise InputError(f"schedule: it returned {one_line(repr(picked))}, no shards") from None
        unknown = chosen - set(range(nodes))
        if unknown:
            raise InputError(f"schedule: round {server_round} names unknown shards {unknown}")
        return [shard for shard in available if shard in chosen]

    def _idle_outcome(self, shard: int) -> Outcome:
        return Outcome(shard, self._idle_status(shard))

    def _round_metrics(self, outcomes: Iterable[Outcome]) -> RoundMetrics:
        """Return a round's metrics, with an outcome added for each shard that has none."""
        outcomes = list(outcomes)
        silent = set(range(self.registry.nodes)) - {outcome.shard for outcome in outcomes}
        outcomes = sorted([*outcomes, *map(self._idle_outcome, silent)], key=lambda o: o.shard)
        examples = sum(outcome.examples for outcome in outcomes if outcome.status is Status.TRAINED)
        metrics = RoundMetrics({NUM_EXAMPLES: examples}, outcomes)
        metrics.all_finished = bool(self.finished) and not self._available()
        return metrics
