"""Which Flower node holds which shard of the data. Node ids are random, so each is asked."""

import logging
import time
from collections.abc import Callable, Collection, Mapping
from typing import Annotated

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid
from pydantic import BaseModel, Field, ValidationError

from thinwire_link.common import records
from thinwire_link.common.errors import FederationError, one_line
from thinwire_link.common.saving import Saved, savable
from thinwire_link.secure import MOST_DEMANDED

MAX_NODES = 100_000
_INFO = "info"
_POLL_SECONDS = 0.1
LATECOMER_SECONDS = 30.0
"""How long a run that has its quorum waits for one more node, before it starts without."""
_log = logging.getLogger("flwr")


@savable("NodeInfo")
class NodeInfo(BaseModel, frozen=True, strict=True):
    """A node's answer to the registry's query."""

    shard: int = Field(ge=0, lt=MAX_NODES)
    nodes: int = Field(ge=1, le=MAX_NODES)
    examples: int = Field(ge=0)
    digest: str = Field(default="", max_length=64)
    """A hash of the node's data."""
    work: int = Field(default=0, ge=0, lt=2**63)
    """The examples that it trains on in a round, repeats included: for the simulated clock."""
    labels: list[Annotated[int, Field(ge=0, lt=2**40)]] = []
    """Its examples of each class, where the server cannot know them."""
    newest_version: int = Field(default=0, ge=0, lt=2**30)
    """Of the run's model, among those that a device keeps."""
    uplink: str = Field(default="", max_length=200)
    """A device's own codec, in place of the run's."""
    metered: bool = False
    """Whether a device has a monthly allowance."""
    allowance: int = Field(default=0, ge=0, lt=2**62)
    """The longest frame with which that lasts the run."""
    epsilon: float = Field(default=0.0, ge=0)
    """What a device has spent in earlier private runs."""
    least_nodes: int = Field(default=0, ge=0, le=MOST_DEMANDED)
    """The fewest nodes in a secure sum, if a device's owner demands those."""

    def reply_to(self, message: Message) -> Message:
        """Return this as the reply to the query."""
        optional = ("labels", "newest_version", "uplink", "metered", "epsilon", "least_nodes")
        fields = self.model_dump(exclude={key for key in optional if not getattr(self, key)})
        if not self.metered:
            del fields["allowance"]
        return Message(RecordDict({_INFO: ConfigRecord(fields)}), reply_to=message)


class NodeRegistry(Saved):
    """The connected nodes, by shard.

    `nodes` is the number of shards; without it, the first node to answer says how many there are.
    `check` may refuse a node by raising `FederationError`. A node has `join_timeout` seconds to
    connect, by default `timeout`, and the longer of the two to answer.
    """

    SAVED = {"nodes": "nodes", "node_ids": "node_ids", "infos": "infos", "asked": "_asked"}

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
        """Called with the shards that are awaited, whenever they change."""
        self.removed: Collection[int] = ()
        """The shards that will never have a node."""
        self.on_refusal: Callable[[int, str], None] = lambda node, cause: None
        """Called with the id of each node that is refused, and the cause."""
        self._reported: list[int] = []
        self._asked: set[int] = set()
        self._duplicates: dict[int, NodeInfo] = {}
        self._queries: dict[str, tuple[int, float]] = {}

    def has_data(self, shard: int) -> bool:
        """Whether a connected shard has samples to train on."""
        return bool(self.infos[shard].examples)

    def ask(
        self, grid: Grid, kind: str, contents: Mapping[int, RecordDict], timeout: float
    ) -> dict[int, Message]:
        """Send each shard its content in a message of a `kind`, and return each one's reply."""
        messages = {n: Message(content, self.node_ids[n], kind) for n, content in contents.items()}
        return records.ask(grid, messages, timeout)

    @property
    def allowance(self) -> int:
        """The longest frame that every device can afford, or 0 for any."""
        return min((info.allowance for info in self.infos.values() if info.allowance), default=0)

    def wait(self, grid: Grid, enough: int = 0) -> None:
        """Return once every shard has a node, or `enough` have and no more seem to be coming.

        A refused node ends the run, unless `enough` others may still come.
        """
        changed = time.monotonic()
        deadline = changed + self._join_timeout
        count = 0
        refusals: list[str] = []
        while True:
            refusals += self._poll(grid, blocking=True)
            possible = self.nodes - len(self.removed) - len(refusals)
            if refusals and not 0 < enough <= possible:
                others = f" ({len(refusals) - 1} more nodes failed)" if refusals[1:] else ""
                raise FederationError(refusals[0] + others)
            self._report_absent(self._absent)
            if self.node_ids and not self._absent:
                return
            if len(self.node_ids) > count:
                changed = time.monotonic()
                count = len(self.node_ids)
            late = time.monotonic() > deadline
            is_quiet = time.monotonic() > changed + LATECOMER_SECONDS
            if 0 < enough <= count and (late or is_quiet or count >= possible):
                self._report_absent([])
                return
            if late:
                raise FederationError("; ".join([self._absence_message(), *refusals[:1]]))
            time.sleep(_POLL_SECONDS)

    def wait_for_quorum(self, grid: Grid, quorum: int) -> None:
        """Return once so many shards have a node."""
        deadline = time.monotonic() + self._join_timeout
        self.refresh(grid)
        while len(self.node_ids) < quorum:
            if time.monotonic() > deadline:
                raise FederationError(f"there is no quorum of {quorum}: {self._absence_message()}")
            self._report_absent(self._absent)
            time.sleep(_POLL_SECONDS)
            self.refresh(grid)
        self._report_absent([])

    @property
    def _absent(self) -> list[int]:
        return sorted(set(range(self.nodes)).difference(self.node_ids, self.removed))

    def _report_absent(self, shards: list[int]) -> None:
        if shards != self._reported:
            self._reported = shards
            self.on_absence(shards)

    def _absence_message(self) -> str:
        who = f"for shards {one_line(str(self._absent), 100)} " if self._absent else ""
        return f"no node connected {who}within {self._join_timeout:g} s"

    def refresh(self, grid: Grid) -> None:
        """Forget the nodes that left and admit new ones. Wait only if their number is unknown."""
        if not self.nodes:
            self.wait(grid)
        for refusal in self._poll(grid, blocking=not self.infos):
            _log.warning("Refused a node: %s", refusal)

    def _poll(self, grid: Grid, *, blocking: bool) -> list[str]:
        connected = set(grid.get_node_ids())
        self.node_ids = {shard: node for shard, node in self.node_ids.items() if node in connected}
        # A node that restarts under a new id is a duplicate until Flower misses the old one.
        self._duplicates = {n: info for n, info in self._duplicates.items() if n in connected}
        for node, info in list(self._duplicates.items()):
            if info.shard not in self.node_ids:
                self._register(node, self._duplicates.pop(node))
        self._asked &= connected
        new = connected - self._asked - {node for node, _ in self._queries.values()}
        queries = {node: Message(RecordDict(), node, MessageType.QUERY) for node in sorted(new)}
        if blocking:
            replies = records.ask(grid, queries, max(self._timeout, self._join_timeout))
        else:
            replies = self._ask_and_go_on(grid, queries)
        refusals = []
        for node, reply in replies.items():  # A node that has not answered is asked again.
            if not (reply.has_error() and reply.error.code in records.UNANSWERED):
                self._asked.add(node)
                try:
                    self._admit(node, reply)
                except FederationError as error:
                    refusals.append(str(error))
                    self.on_refusal(node, str(error))
        return sorted(refusals)

    def _ask_and_go_on(self, grid: Grid, queries: dict[int, Message]) -> dict[int, Message]:
        now = time.monotonic()
        for node, query in queries.items():
            for key in filter(None, grid.push_messages([query])):
                self._queries[key] = node, now + self._join_timeout
        replies = grid.pull_messages(list(self._queries)) if self._queries else ()
        found = {self._queries.pop(r.metadata.reply_to_message_id)[0]: r for r in replies}
        self._queries = {key: sent for key, sent in self._queries.items() if sent[1] > now}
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
            self._duplicates[node_id] = info
            raise FederationError(f"two nodes claim shard {info.shard}")
        self.nodes = nodes
        self._register(node_id, info)

    def _register(self, node_id: int, info: NodeInfo) -> None:
        self.node_ids[info.shard] = node_id
        self.infos[info.shard] = info


class NodesById(NodeRegistry):
    """A registry for apps that answer no query: it numbers the nodes in the order of their ids.

    It starts once `min_nodes` are connected. Later nodes get the next numbers.
    """

    def __init__(self, min_nodes: int) -> None:
        super().__init__()
        self._min_nodes = min_nodes
        self._shards: dict[int, int] = {}

    def has_data(self, shard: int) -> bool:
        """Assume so, as the nodes are not asked."""
        return True

    def _absence_message(self) -> str:
        return f"fewer than min_nodes={self._min_nodes} connected within {self._join_timeout:g} s"

    def _poll(self, grid: Grid, *, blocking: bool) -> list[str]:
        connected = sorted(grid.get_node_ids())
        self.node_ids = {}
        for node in connected if self.nodes or len(connected) >= self._min_nodes else ():
            shard = self._shards.setdefault(node, len(self._shards))
            self.nodes = len(self._shards)
            self._register(node, NodeInfo(shard=shard, nodes=self.nodes, examples=0))
        return []
