"""Which Flower node holds which shard. Node ids are random, so each node is asked once."""

import logging
import time
from collections.abc import Callable
from typing import Annotated

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid
from pydantic import BaseModel, Field, ValidationError

from thinwire_link.common.errors import FederationError, one_line
from thinwire_link.common.records import UNANSWERED, paired
from thinwire_link.common.saving import Saved, savable

MAX_NODES = 100_000
_INFO = "hello"
_POLL_SECONDS = 0.1
_log = logging.getLogger("flwr")


@savable("Hello")
class NodeInfo(BaseModel, frozen=True, strict=True):
    """What a node says of itself."""

    shard: int = Field(ge=0, lt=MAX_NODES)
    nodes: int = Field(ge=1, le=MAX_NODES)
    examples: int = Field(ge=0)
    digest: str = Field(default="", max_length=64)
    """A hash of the node's data."""
    work: int = Field(default=0, ge=0, lt=2**63)
    """The examples that it trains on in a round, repeats included: for the simulated clock."""
    labels: list[Annotated[int, Field(ge=0, lt=2**40)]] = []
    """Its examples of each class, where the server cannot know them."""
    code: str = Field(default="", max_length=64)
    """A hash of a device's thinwire code."""

    def reply_to(self, message: Message) -> Message:
        """Return the answer to the roster's query."""
        said = self.model_dump(
            exclude={key for key in ("labels", "code") if not getattr(self, key)}
        )
        return Message(RecordDict({_INFO: ConfigRecord(said)}), reply_to=message)


class NodeRegistry(Saved):
    """The connected nodes, by shard.

    `nodes` is the number of shards; without it, the first node to answer says how many there are.
    `check` may refuse a node by raising `FederationError`. A node has `join_timeout` seconds to
    connect, by default `timeout`, and the longer of the two to answer.
    """

    SAVED = {"nodes": "nodes", "node_ids": "node_ids", "hellos": "infos", "_asked": "_asked"}

    def __init__(
        self,
        nodes: int = 0,
        *,
        timeout: float = 600,
        check: Callable[[NodeInfo], None] | None = None,
        join_timeout: float | None = None,
    ) -> None:
        self.nodes = nodes
        self.node_ids: dict[int, int] = {}
        self.infos: dict[int, NodeInfo] = {}
        self._timeout = timeout
        self._join_timeout = join_timeout or timeout
        self._check = check
        self.on_absence: Callable[[list[int]], None] = lambda shards: None
        """Is told which shards are awaited, whenever that changes."""
        self._awaiting: list[int] = []
        self._asked: set[int] = set()
        self._doubles: dict[int, NodeInfo] = {}
        self._greeted: dict[str, tuple[int, float]] = {}

    def wait(self, grid: Grid, enough: int = 0) -> None:
        """Return once every shard has a node, or at the timeout if `enough` of them have.

        A refused node ends the run.
        """
        deadline = time.monotonic() + self._join_timeout
        while True:
            if refusals := self._greet(grid, patiently=True):
                others = f" ({len(refusals) - 1} more nodes failed)" if refusals[1:] else ""
                raise FederationError(refusals[0] + others)
            self._await(self._absent)
            if self.nodes and len(self.node_ids) == self.nodes:
                return
            if time.monotonic() > deadline:
                if 0 < enough <= len(self.node_ids):
                    self._await([])
                    return
                raise FederationError(self._absence())
            time.sleep(_POLL_SECONDS)

    def wait_for_quorum(self, grid: Grid, quorum: int) -> None:
        """Return once so many shards have a node."""
        deadline = time.monotonic() + self._join_timeout
        self.refresh(grid)
        while len(self.node_ids) < quorum:
            if time.monotonic() > deadline:
                raise FederationError(f"there is no quorum of {quorum}: {self._absence()}")
            self._await(self._absent)
            time.sleep(_POLL_SECONDS)
            self.refresh(grid)
        self._await([])

    @property
    def _absent(self) -> list[int]:
        return [shard for shard in range(self.nodes) if shard not in self.node_ids]

    def _await(self, shards: list[int]) -> None:
        if shards != self._awaiting:
            self._awaiting = shards
            self.on_absence(shards)

    def _absence(self) -> str:
        who = f"for shards {one_line(str(self._absent), 100)} " if self._absent else ""
        return f"no node connected {who}within {self._join_timeout:g} s"

    def refresh(self, grid: Grid) -> None:
        """Forget the nodes that left and admit those that came, without waiting for them."""
        for refusal in self._greet(grid, patiently=not self.infos):
            _log.warning("Refused a node: %s", refusal)

    def _greet(self, grid: Grid, *, patiently: bool) -> list[str]:
        connected = set(grid.get_node_ids())
        self.node_ids = {shard: node for shard, node in self.node_ids.items() if node in connected}
        # A node that restarts under a new id is a double until Flower misses the old one.
        self._doubles = {node: said for node, said in self._doubles.items() if node in connected}
        for node, info in list(self._doubles.items()):
            if info.shard not in self.node_ids:
                self._register(node, self._doubles.pop(node))
        self._asked &= connected
        new = connected - self._asked - {node for node, _ in self._greeted.values()}
        queries = [Message(RecordDict(), node, MessageType.QUERY) for node in sorted(new)]
        refusals = []
        for node, reply in (self._awaited if patiently else self._arrived)(grid, queries):
            if not (reply.has_error() and reply.error.code in UNANSWERED):  # Or it is asked again.
                self._asked.add(node)
                try:
                    self._admit(node, reply)
                except FederationError as error:
                    refusals.append(str(error))
        return sorted(refusals)

    def _awaited(self, grid: Grid, queries: list[Message]) -> list[tuple[int, Message]]:
        replies = grid.send_and_receive(queries, timeout=max(self._timeout, self._join_timeout))
        return [(query.metadata.dst_node_id, reply) for query, reply in paired(queries, replies)]

    def _arrived(self, grid: Grid, queries: list[Message]) -> list[tuple[int, Message]]:
        now = time.monotonic()
        for query in queries:
            for key in filter(None, grid.push_messages([query])):
                self._greeted[key] = query.metadata.dst_node_id, now + self._join_timeout
        replies = grid.pull_messages(list(self._greeted)) if self._greeted else ()
        found = [(self._greeted.pop(r.metadata.reply_to_message_id)[0], r) for r in replies]
        self._greeted = {key: sent for key, sent in self._greeted.items() if sent[1] > now}
        return found

    def _admit(self, node_id: int, reply: Message) -> None:
        if reply.has_error():
            raise FederationError(f"a node could not start: {one_line(reply.error.reason or '')}")
        try:
            info = NodeInfo.model_validate(dict(reply.content.config_records.get(_INFO, {})))
        except ValidationError:
            raise FederationError(f"Flower node {node_id} did not name a valid shard") from None
        nodes = self.nodes or info.nodes
        if info.nodes != nodes or info.shard >= nodes:
            raise FederationError(
                f"node {info.shard} expects {info.nodes} nodes, but the run has {nodes}"
            )
        if self._check:
            self._check(info)
        if info.shard in self.node_ids:
            self._doubles[node_id] = info
            raise FederationError(f"two nodes claim shard {info.shard}")
        self.nodes = nodes
        self._register(node_id, info)

    def _register(self, node_id: int, info: NodeInfo) -> None:
        self.node_ids[info.shard] = node_id
        self.infos[info.shard] = info
