"""What the strategies with a server share: they pick shards, and address their nodes."""

from collections.abc import Iterable, Mapping
from typing import ClassVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from strategies.registry import NodeRegistry
from strategies.scheduling.schedules import Random, Schedule, active_count
from thinwire_link.common.errors import InputError, one_line
from thinwire_link.common.randomness import generator
from thinwire_link.common.reports import Status
from thinwire_link.common.saving import Saved


class RunHooks(Saved):
    """What a run asks of a strategy beyond Flower's `Strategy`. The defaults suit most."""

    runs_without_server: bool = False
    """Whether the nodes go on training when the server has stopped."""

    def replies_to_save(self, *, deployed: bool) -> list[str]:
        """Return the ids of the messages whose replies a checkpoint must wait for, and hold."""
        return []

    def reported_scores(self, kind: str) -> dict[int, RecordDict] | None:
        """Return the scores that nodes have sent unasked, by shard, or None if they send none."""
        return None

    def halt(self, grid: Grid, timeout: float) -> None:
        """Stop whatever the nodes do on their own, before the run ends."""


class ScheduledStrategy(Strategy, RunHooks):
    """A strategy whose `schedule` picks `active_nodes` shards, or else `fraction_train` of them.

    The pick derives from the seed and the round, and not from Flower's random node ids.
    """

    SAVED: ClassVar[Mapping[str, str]] = {"finished": "finished"}

    def __init__(
        self,
        registry: NodeRegistry,
        *,
        fraction_train: float = 1.0,
        active_nodes: int = 0,
        schedule: Schedule | None = None,
        seed: int = 0,
    ) -> None:
        self.registry = registry
        self.fraction_train = fraction_train
        self.active_nodes = active_nodes
        self.schedule = schedule or Random()
        self.seed = seed
        self.finished: set[int] = set()
        """The shards that have reached their target, and train no more."""

    def _rest(self, shard: int) -> Status:
        """Return the status of a shard that does not train."""
        if shard in self.finished:
            return Status.FINISHED
        if shard not in self.registry.node_ids:
            return Status.OFFLINE
        return Status.IDLE if self.registry.infos[shard].examples else Status.EMPTY

    def _ready(self) -> list[int]:
        return [shard for shard in range(self.registry.nodes) if self._rest(shard) is Status.IDLE]

    def _sample(self, server_round: int, ready: list[int]) -> list[int]:
        """Return the shards of a round, in their order."""
        if not ready:
            return []
        nodes = self.registry.nodes
        count = min(len(ready), self.active_nodes or active_count(self.fraction_train, nodes))
        rng = generator(self.seed, "schedule", server_round)
        picked = self.schedule(server_round, list(ready), count, rng)
        try:
            chosen = set(picked)
        except TypeError:
            raise InputError(f"schedule: it returned {one_line(repr(picked))}, no shards") from None
        if unknown := chosen - set(range(nodes)):
            raise InputError(f"schedule: round {server_round} names unknown shards {unknown}")
        return [shard for shard in ready if shard in chosen]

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
