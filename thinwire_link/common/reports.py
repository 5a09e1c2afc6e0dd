"""Each node's outcome and traffic in a round, which a strategy returns with its metrics."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from flwr.app import Error, MetricRecord

from thinwire_link.common.errors import one_line
from thinwire_link.common.records import DROPPED, FINISHED, REJECTED, UNANSWERED, UNUSED
from thinwire_link.common.saving import savable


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
