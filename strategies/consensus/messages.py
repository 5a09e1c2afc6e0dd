"""The records of a consensus: a stage's request, a node's report, and relayed packets."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Any, ClassVar, Self

from flwr.app import ConfigRecord, MetricRecord, RecordDict
from pydantic import BaseModel, Field, ValidationError

from thinwire_link.common import records
from thinwire_link.common.errors import PayloadError
from thinwire_link.entropy.wire import Reader, sized, varint
from thinwire_link.protocol import frames

MESSAGE_TYPE = "train.peer"

TEST = "evaluate.test"
VALIDATE = "evaluate.validation"
MODEL = "evaluate.model"
"""These three ask a node for its own model's scores, or for that model."""
SKETCH = "sketch"
"""With a node's test scores: a few numbers from which the nodes' disagreement is estimated."""


class Stage(StrEnum):
    """What a node is asked to do, once it has taken the packets that came with the message."""

    TRAIN = "train"
    """Train, and publish."""
    MIX = "mix"
    MIX_AND_PUBLISH = "mix-and-publish"
    GRADIENTS = "gradients"
    """Return its gradients at the neighbours' models."""
    DESCEND = "descend"


class Record(BaseModel):
    """Values that travel as a Flower `ConfigRecord`, under `key`."""

    key: ClassVar[str]

    def into(self, content: RecordDict) -> RecordDict:
        """Put what differs from the defaults into `content`."""
        content[self.key] = ConfigRecord(self.model_dump(mode="json", exclude_defaults=True))
        return content

    @classmethod
    def of(cls, content: RecordDict) -> Self:
        """Read it from untrusted content."""
        try:
            return cls.model_validate(dict(content.get(cls.key, {})))
        except ValidationError:
            raise PayloadError(f"its {cls.key} cannot be read") from None


class StageRequest(Record):
    """Asks a node to run one stage of a round."""

    key: ClassVar[str] = "request"
    stage: Stage
    round: int
    neighbours: list[int] = []
    """The shards whose models it mixes in this round."""
    receivers: list[int] = []
    """The shards that it is to send to."""
    held: list[int] = []
    """The version of its public model that each of those has, or has coming."""
    gradients: bool = False
    """Whether to send gradients with the model, as in the two-stage form of CFA-GE."""
    allowance: int = 0
    """The longest packet that it and its receivers can afford, or 0 for any."""


class Report(Record):
    """What a node tells the server of one stage, if it is relayed, or else of one round."""

    key: ClassVar[str] = "report"
    metrics: dict[str, Any] = Field(default={}, exclude=True)
    """Those of its training. They travel as a record of their own."""
    refused: list[int] = []
    reasons: list[str] = []
    """The senders of packets that it could not use, and why."""
    staleness: int = 0
    finished: bool = False
    problem: str = ""
    """Why its own training was unusable."""
    seconds: float = 0.0
    """The time that it took, without that of training."""
    budget: int = 0
    needed: int = 0
    """As `Traffic.budget_bytes` and `Traffic.needed_bytes`, for the step that it has published."""

    carried: list[int] = []
    uncompressed: list[int] = []
    """Relayed, for each packet that it sends: its version or −1, and its length under `none`."""
    copies: list[int] = []
    versions: list[int] = []
    """Relayed: the shards of which it holds replicas, and the version of each."""

    senders: list[int] = []
    received: list[int] = []
    """Direct, for each answer with packets: who sent it, and their length. See `uncompressed`."""
    absent: list[int] = []
    """Direct: the neighbours that it stopped waiting for."""
    wire_bytes: int = 0
    dropped: bool = False

    def into(self, content: RecordDict) -> RecordDict:
        """Put the report and its metrics into `content`."""
        if self.metrics:
            content[records.METRICS] = MetricRecord(self.metrics)
        return super().into(content)

    @classmethod
    def of(cls, content: RecordDict) -> Self:
        """Read it from untrusted content."""
        report = super().of(content)
        report.metrics = dict(records.part(content, records.METRICS, MetricRecord))
        return report

    def add(self, stage: "Report") -> None:
        """Add the report of a later stage of the same round."""
        self.metrics |= stage.metrics
        self.refused += stage.refused
        self.reasons += stage.reasons
        self.staleness = max(self.staleness, stage.staleness)
        self.finished |= stage.finished
        self.problem = self.problem or stage.problem
        self.seconds += stage.seconds
        self.budget = max(self.budget, stage.budget)
        self.needed = max(self.needed, stage.needed)


Item = tuple[Sequence[int], bytes]
"""Shards and a packet: its receivers on the way from a node, and its sender on the way to one."""


def with_items(content: RecordDict, items: Iterable[Item]) -> RecordDict:
    """Return `content` with packets in it."""
    parts = [
        part
        for shards, packet in items
        for part in (varint(len(shards)), *map(varint, shards), sized(packet))
    ]
    return frames.with_frame(content, b"".join([*parts, varint(0)]))


def items_of(content: RecordDict, nodes: int) -> list[Item]:
    """Return the packets of untrusted content, unopened."""
    reader = Reader(frames.frame_of(content))
    items: list[Item] = []
    while count := reader.varint(nodes):
        shards = [reader.varint(nodes - 1) for _ in range(count)]
        items.append((shards, bytes(reader.sized())))
    reader.finish()
    return items
