"""The records of a relayed consensus: a stage's request, its report, and their packets."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import ClassVar, Self

from flwr.app import ConfigRecord, RecordDict
from pydantic import BaseModel, ConfigDict, ValidationError

from thinwire_link.common.errors import PayloadError
from thinwire_link.entropy.wire import Reader, sized, varint
from thinwire_link.protocol import frames

MESSAGE_TYPE = "train.peer"


class Stage(StrEnum):
    """What a node is asked to do, once it has taken the packets that came with the message."""

    TRAIN = "train"
    """Train, and publish."""
    MIX = "mix"
    MIX_AND_PUBLISH = "mix-and-publish"
    GRADIENTS = "gradients"
    """Return its gradients at the neighbours' models."""
    DESCEND = "descend"


def sent_as(**keys: str) -> ConfigDict:
    """Return the config of a pydantic model with fields that travel under other keys."""
    return ConfigDict(alias_generator=lambda name: keys.get(name, name), populate_by_name=True)


class Record(BaseModel, frozen=True):
    """Values that travel as a Flower `ConfigRecord`, under `key`."""

    key: ClassVar[str]

    def into(self, content: RecordDict) -> RecordDict:
        """Put what differs from the defaults into `content`."""
        values = self.model_dump(mode="json", exclude_defaults=True, by_alias=True)
        content[self.key] = ConfigRecord(values)
        return content

    @classmethod
    def of(cls, content: RecordDict) -> Self:
        """Read it from untrusted content."""
        try:
            return cls.model_validate(dict(content.get(cls.key, {})))
        except ValidationError:
            raise PayloadError(f"its {cls.key} cannot be read") from None


class StageRequest(Record, frozen=True):
    """Asks a node to run one stage of a round."""

    model_config = sent_as(neighbours="hears", receivers="listeners")
    key: ClassVar[str] = "orders"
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


class StageReport(Record, frozen=True):
    """A node's report of a stage, beside its packets."""

    model_config = sent_as(carried="brings")
    key: ClassVar[str] = "report"
    carried: list[int] = []
    uncompressed: list[int] = []
    """For each packet: the version that it carries, or −1, and its length with the codec `none`."""
    copies: list[int] = []
    versions: list[int] = []
    """The shards of which it holds replicas, and the version of each."""
    refused: list[int] = []
    reasons: list[str] = []
    """The senders of packets that it could not use, and why."""
    staleness: int | None = None
    finished: bool = False
    problem: str = ""
    """Why its own training was unusable."""
    seconds: float = 0.0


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
    reader, items = Reader(frames.frame_of(content)), list[Item]()
    while count := reader.varint(nodes):
        shards = [reader.varint(nodes - 1) for _ in range(count)]
        items.append((shards, bytes(reader.sized())))
    reader.finish()
    return items
