"""Consensus as a Flower strategy. Flower has no link between nodes, so the server is a relay."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import networkx as nx
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from strategies.consensus import messages
from strategies.consensus.graphs.network import Network
from strategies.consensus.leaderless import Leaderless, blame
from strategies.consensus.messages import Item, Orders, Report, Stage
from strategies.consensus.peer.stages import form_of, stages_of
from strategies.consensus.relay.links import Links
from strategies.registry import NodeRegistry
from strategies.simulated.clock import Clock
from thinwire_link.common import records
from thinwire_link.common.errors import PayloadError, one_line
from thinwire_link.common.reports import Outcome, RoundMetrics, Status, Traffic

GradientExchange = Literal["off", "on", "four-stage", "two-stage"]


class Consensus(Leaderless):
    """Has the active nodes train, and carries their packets to their neighbours, who mix them.

    The server neither decodes nor averages a packet, and there is no global model: the arrays that
    it is given are ignored, and it returns none. Nodes answer through `Relayed`. With a `max_lag`,
    a node mixes what has arrived by the `clock`, and waits only for what would be too old.
    """

    SAVED = {
        **Leaderless.SAVED,
        "links": "links",
        "_now": "_now",
        "_active": "_active",
        "_final": "_final",
    }

    def __init__(
        self,
        registry: NodeRegistry,
        network: Network,
        clock: Clock,
        *,
        max_lag: int = 0,
        gradient_exchange: GradientExchange = "off",
        timeout: float = 3600,
        **options: Any,
    ) -> None:
        super().__init__(registry, **options)
        self.network, self.clock = network, clock
        self.max_lag = max_lag
        self.gradient_exchange = gradient_exchange
        self.timeout = timeout
        self.links = Links()
        self._grid: Grid | None = None
        self._graph = nx.DiGraph()
        self._number, self._now = 0, 0.0
        self._active: set[int] = set()
        self._final: dict[int, int] = {}
        self._sent: dict[int, tuple[Orders, Message]] = {}
        self._outcomes: dict[int, Outcome] = {}
        self._traffic: dict[int, Traffic] = {}

    def summary(self) -> None:
        """Log the settings."""
        logging.getLogger("flwr").info("Consensus on %s", self.network.topology)

    @property
    def _form(self) -> str:
        return form_of(self.gradient_exchange, self._number)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Ask the active nodes to train, and finished ones for a model that a neighbour lacks."""
        self.registry.refresh(grid)
        active = self._sample(server_round, self._ready())
        times = self.links.times
        start = min((times[shard] for shard in self._active), default=0.0)
        times.update({shard: max(times[shard], start) for shard in active})
        self._grid, self._number, self._active = grid, server_round, set(active)
        self._graph = self.network.graph(server_round, active)
        self._outcomes, self._traffic = {}, defaultdict(Traffic)
        serving = [n for n in self.finished if n in self.registry.node_ids and self._listeners(n)]
        return self._messages(Stage.TRAIN, sorted([*active, *serving]), {})

    def _listeners(self, shard: int) -> list[int]:
        listeners = (n for n in sorted(self._graph.successors(shard)) if n in self._active)
        return [n for n in listeners if self.links.held(shard, n) != self._final.get(shard)]

    def _messages(
        self, stage: Stage, shards: Sequence[int], inboxes: Mapping[int, list[Item]]
    ) -> list[Message]:
        self._sent = {}
        for shard in shards:
            listeners = [] if stage in (Stage.MIX, Stage.DESCEND) else self._listeners(shard)
            orders = Orders(
                stage=stage,
                round=self._number,
                hears=sorted(self._graph.predecessors(shard)),
                listeners=listeners,
                held=[self.links.held(shard, listener) for listener in listeners],
                gradients=self._form == "two-stage",
            )
            content = messages.with_items(orders.into(RecordDict()), inboxes.get(shard, []))
            message = Message(content, self.registry.node_ids[shard], messages.MESSAGE_TYPE)
            self._sent[shard] = orders, message
        return [message for _, message in self._sent.values()]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, RoundMetrics]:
        """Carry the packets, and see the round through its other stages."""
        if self._grid is None:
            raise RuntimeError("aggregate_train needs configure_train first")
        self._take(replies)
        for stage in stages_of(self._form)[1:]:
            shards, since = sorted(self._active), server_round - self.max_lag
            inboxes = {
                n: self.links.deliver(n, self._graph.pred[n], since, wait=not self.max_lag)
                for n in shards
            }
            sent = self._messages(stage, shards, inboxes)
            self._take(self._grid.send_and_receive(sent, timeout=self.timeout))
        self._sent = {}
        return None, self._metrics()

    def _take(self, replies: Iterable[Message]) -> None:
        pairs = records.paired([message for _, message in self._sent.values()], replies)
        refusals = []
        for (shard, (orders, _)), (message, reply) in zip(self._sent.items(), pairs, strict=True):
            node = message.metadata.dst_node_id
            try:
                if reply.has_error():
                    self._leave_out(Outcome.of_error(shard, node, reply.error))
                    continue
                report = Report.of(reply.content)
                self._note(shard, node, orders, report, reply.content)
                self._carry(
                    shard, orders, report, messages.items_of(reply.content, self.registry.nodes)
                )
                refusals += [
                    (shard, *pair) for pair in zip(report.refused, report.reasons, strict=False)
                ]
            except PayloadError as error:
                self._leave_out(Outcome(shard, Status.REJECTED, str(error), node))
        blame(self._outcomes, refusals)

    def _leave_out(self, outcome: Outcome) -> None:
        self._active.discard(outcome.shard)
        self._outcomes[outcome.shard] = outcome

    def _note(
        self, shard: int, node: int, orders: Orders, report: Report, content: RecordDict
    ) -> None:
        outcome = self._outcomes.get(shard) or Outcome(shard, self._rest(shard), node_id=node)
        metrics = dict(records.part(content, records.METRICS, MetricRecord))
        if orders.stage is Stage.TRAIN and isinstance(n := metrics.get(records.NUM_EXAMPLES), int):
            work = self.registry.infos[shard].work
            self.links.times[shard] += self.clock.training(shard, work, self._number)
            outcome = replace(outcome, status=Status.TRAINED, examples=n)
        if report.problem:
            outcome = replace(outcome, status=Status.REJECTED, reason=one_line(report.problem))
        staleness = max(outcome.staleness, report.staleness or 0)
        metrics = {**outcome.metrics, **metrics}
        self._outcomes[shard] = replace(outcome, metrics=metrics, staleness=staleness)
        self._traffic[node].coding_seconds += report.seconds
        self.links.acknowledge(shard, dict(zip(report.copies, report.versions, strict=False)))
        if report.finished:
            self.finished.add(shard)

    def _carry(self, shard: int, orders: Orders, report: Report, items: list[Item]) -> None:
        receivers, asked = [n for shards, _ in items for n in shards], orders.listeners
        described = len(items) == len(report.brings) == len(report.uncompressed)
        if not (described and set(receivers) <= set(asked) and len(receivers) <= 2 * len(asked)):
            raise PayloadError("it sent packets that were not asked for")
        traffic = self._traffic[self.registry.node_ids[shard]]
        for (shards, packet), version, plain in zip(
            items, report.brings, report.uncompressed, strict=True
        ):
            traffic.bytes_peer += len(shards) * len(packet)
            traffic.bytes_uncompressed += len(shards) * plain
            if report.finished:
                self._final[shard] = version
            for receiver in shards:
                purpose = orders.stage + (" gradient" if version < 0 else "")
                self.links.send(
                    shard,
                    receiver,
                    None if self.network.loses(self._number, shard, receiver, purpose) else packet,
                    server_round=self._number,
                    version=None if version < 0 else version,
                    sending=self.clock.transfer(shard, up=len(packet)),
                    latency=self.clock.connections[shard].latency,
                )

    def _metrics(self) -> RoundMetrics:
        metrics = self._round_metrics(self._outcomes)
        metrics.traffic = dict(self._traffic)
        before, self._now = self._now, max(self.links.times.values(), default=0.0)
        metrics.simulated_seconds = self._now - before
        return metrics
