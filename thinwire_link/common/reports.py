"""Each node's outcome and traffic in a round, which a strategy returns with its metrics."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from statistics import median_high, median_low
from typing import Any

from flwr.app import Error, MetricRecord

from thinwire_link.common.errors import one_line
from thinwire_link.common.records import DROPPED, FINISHED, REJECTED, UNANSWERED, UNUSED
from thinwire_link.common.saving import savable

_MOST_BYTES = 2**48


@savable("Status")
class Status(StrEnum):
    """A node's status in one round, as `nodes.csv` shows it."""

    TRAINED = "trained"
    IDLE = "idle"
    EMPTY = "empty"
    OFFLINE = "offline"
    MISSING = "missing"
    FAILED = "failed"
    REJECTED = "rejected"
    FINISHED = "finished"
    BUSY = "busy"
    DELAYED = "delayed"
    DROPPED = "dropped"
    STALE = "stale"
    UNUSED = "unused"


@savable("Outcome")
@dataclass(frozen=True)
class Outcome:
    """One node's status, metrics and examples in one round."""

    shard: int
    status: Status
    reason: str = ""
    node_id: int | None = None
    examples: int = 0
    metrics: Mapping[str, Any] = field(default_factory=dict)
    evaluation: Mapping[str, Any] = field(default_factory=dict)
    staleness: int = 0
    """The steps that the server took between sending the model and using this update."""

    @property
    def has_finished(self) -> bool:
        """Whether the node says that it has reached its target, or spent its privacy budget."""
        return self.metrics.get(FINISHED) == 1

    @classmethod
    def of_error(cls, shard: int, node_id: int, error: Error) -> "Outcome":
        """Return the outcome that an error reply stands for."""
        if error.code in UNANSWERED:
            return cls(shard, Status.MISSING, "no reply in time", node_id)
        if error.code == DROPPED:
            return cls(shard, Status.DROPPED, "", node_id)
        status = {REJECTED: Status.REJECTED, UNUSED: Status.UNUSED}.get(error.code, Status.FAILED)
        return cls(shard, status, one_line(error.reason or "no reason given"), node_id)


@savable("Traffic")
@dataclass
class Traffic:
    """The bytes that one node sent and received in one round."""

    bytes_up: int = 0
    bytes_down: int = 0
    bytes_uncompressed: int = 0
    """The length of the same exchange, both ways, with the codec `none`."""
    coding_seconds: float = 0.0
    resent: bool = False
    """The node was sent a whole model, or had to send its update again without assistance."""
    ideal_raw_bits: float | None = None
    """With `record_rates`: the update at the rates that papers count. Nothing is sent at those."""
    ideal_entropy_bits: float | None = None
    distortion: float | None = None
    """With `record_rates`: the update's relative squared error, as the node reports it."""
    bytes_peer: int = 0
    """What it sent to its neighbours, once for each of them."""
    further_trips: int = 0
    """The round trips of secure aggregation."""
    budget_bytes: int = 0
    """Under `budget` or `auto`: the largest budget of a message from it or to it."""
    needed_bytes: int = 0
    """If a limit has held such a message back: about the bytes that it needed."""

    def add_budget(self, budget: int, needed: int) -> None:
        """Note one message's budget, and what its untrusted sender says that it needed."""
        self.budget_bytes = max(self.budget_bytes, min(budget, _MOST_BYTES))
        self.needed_bytes = max(self.needed_bytes, min(needed, _MOST_BYTES))


def round_budget(traffic: Iterable[Traffic]) -> tuple[int, int]:
    """Return the largest budget of a round, and what a node's messages needed in the median."""
    nodes = [node for node in traffic if node.budget_bytes] or [Traffic()]
    needed = median_high(node.needed_bytes for node in nodes)
    return max(node.budget_bytes for node in nodes), needed


def needed_bytes(rounds: Sequence[int]) -> int:
    """Return what messages needed in the last third of these rounds, if most were held back.

    >>> needed_bytes([900, 0, 0]), needed_bytes([0] * 6 + [700, 0, 800])
    (0, 700)
    """
    return median_low(rounds[2 * len(rounds) // 3 :] or [0])


class RoundMetrics(MetricRecord):
    """Flower's aggregated metrics, with each shard's outcome and each node id's traffic."""

    def __init__(
        self, metrics: Mapping[str, Any] | None = None, outcomes: list[Outcome] | None = None
    ) -> None:
        super().__init__(dict(metrics or {}))
        self.outcomes = outcomes or []
        self.traffic: dict[int, Traffic] = {}
        self.simulated_seconds: float | None = None
        """Set by a strategy that keeps a clock of its own."""
        self.direct_bytes = 0
        """The content of the requests and answers that went straight from device to device."""
        self.server_trained = False
        """The server did the round's training itself."""
        self.all_finished = False
        """Every node that could train has reached its target."""

    @classmethod
    def of(cls, metrics: MetricRecord | None) -> "RoundMetrics":
        """Return any strategy's metrics as `RoundMetrics`."""
        return metrics if isinstance(metrics, cls) else cls(metrics)
