"""Consensus as a Flower strategy. Flower has no link between nodes, so the server is a relay."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import networkx as nx
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from strategies.base import NamedStrategy, RunParts
from strategies.consensus import messages
from strategies.consensus.base import PeerStrategy, mark_refused
from strategies.consensus.direct.server import DirectConsensus
from strategies.consensus.graphs import topologies
from strategies.consensus.graphs.network import Network
from strategies.consensus.messages import Item, Stage, StageReport, StageRequest
from strategies.consensus.peer.stages import form_of, stages_of
from strategies.consensus.relay.links import SimulatedLinks
from strategies.registry import NodeRegistry
from strategies.simulated.clock import Clock
from thinwire_link.common import records
from thinwire_link.common.errors import PayloadError, one_line
from thinwire_link.common.reports import Outcome, RoundMetrics, Status, Traffic

GradientExchange = Literal["off", "on", "four-stage", "two-stage"]


class Consensus(PeerStrategy):
    """Consensus-based federated averaging, or CFA (Savazzi, Nicoli and Rampa, 2020).

    Each node trains its own model, sends it to its neighbours in a graph, and mixes theirs in:

        wᵢ ← wᵢ + ε Σⱼ aᵢⱼ(wⱼ − wᵢ), over the neighbours j of node i

    `peer.device.Device` does that on the node. This class only relays the packets, unopened. There
    is no global model: it ignores the arrays that it is given, and returns none. The ClientApp
    needs `add_consensus`, which also takes the first model, the codec, aᵢⱼ and ε.

    Args:
        topology: `ring`, `complete`, `random(neighbors=2)` or another of `TOPOLOGIES`, or a file.
        network: In place of that, a `Network`, which can also lose packets.
        max_lag: How many rounds old a mixed model may be. A node mixes what has arrived by the
            `clock`, and waits only for what would be too old.
        gradient_exchange: CFA-GE, in which neighbours also return gradients at each other's models.
        timeout: The seconds to wait for the nodes in each later stage of a round.
        scheduling: Those of `ScheduledStrategy`, such as `fraction_train` and `seed`.

    >>> strategy = Consensus(topology="grid(columns=3)", fraction_train=0.8)
    >>> strategy.network.topology
    Grid(columns=3)
    >>> strategy.start(grid, ArrayRecord(), num_rounds=30)  # doctest: +SKIP
    """

    SAVED = {
        **PeerStrategy.SAVED,
        "links": "links",
        "_now": "_now",
        "_active": "_active",
        "_final": "_final",
    }

    def __init__(
        self,
        registry: NodeRegistry | None = None,
        network: Network | None = None,
        clock: Clock | None = None,
        *,
        topology: topologies.Topology | str = "ring",
        max_lag: int = 0,
        gradient_exchange: GradientExchange = "off",
        timeout: float = 3600,
        **scheduling: Any,
    ) -> None:
        super().__init__(registry or NodeRegistry(), **scheduling)
        graph = topologies.parse(topology) if isinstance(topology, str) else topology
        self.network, self.clock = network or Network(graph, 0, self.seed), clock or Clock()
        self.max_lag = max_lag
        self.gradient_exchange = gradient_exchange
        self.timeout = timeout
        self.links = SimulatedLinks()
        self._grid: Grid | None = None
        self._graph = nx.DiGraph()
        self._round, self._now = 0, 0.0
        self._active: set[int] = set()
        self._final: dict[int, int] = {}
        self._sent: dict[int, tuple[StageRequest, Message]] = {}
        self._outcomes: dict[int, Outcome] = {}
        self._traffic: dict[int, Traffic] = {}

    @classmethod
    def for_run(cls, run: RunParts) -> NamedStrategy:
        """Build the strategy from a run's settings. Devices with addresses need no relay."""
        config, parts = run.config, (run.registry, run.network, run.clock)
        options = {"timeout": config.round_timeout, **run.scheduling}
        if addresses := run.peer_addresses:
            rounds = config.num_server_rounds
            return DirectConsensus(*parts, addresses=addresses, rounds=rounds, **options)
        exchange: GradientExchange = config.gradient_exchange if cls.has_peers else "off"
        return cls(*parts, max_lag=config.max_lag, gradient_exchange=exchange, **options)

    @classmethod
    def conflicts(cls, config: Any) -> Iterator[str]:
        """Refuse a lag where nodes must wait for each other within a round."""
        if config.max_lag and config.gradient_exchange in ("on", "four-stage"):
            yield "gradient-exchange: its four stages need max-lag=0; choose two-stage"

    @property
    def _form(self) -> str:
        return form_of(self.gradient_exchange, self._round)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Ask the active nodes to train, and finished ones for a model that a neighbour lacks."""
        self.registry.refresh(grid)
        if not self.network.nodes:
            self.network = replace(self.network, nodes=self.registry.nodes)
        active = self._sample(server_round, self._available())
        times = self.links.times
        start = min((times[shard] for shard in self._active), default=0.0)
        times.update({shard: max(times[shard], start) for shard in active})
        self._grid, self._round, self._active = grid, server_round, set(active)
        self._graph = self.network.graph(server_round, active)
        self._outcomes, self._traffic = {}, defaultdict(Traffic)
        serving = [n for n in self.finished if n in self.registry.node_ids and self._listeners(n)]
        sent = self._messages(Stage.TRAIN, sorted([*active, *serving]), {})
        for message in sent if config else ():
            message.content[records.CONFIG] = config
        return sent

    def _listeners(self, shard: int) -> list[int]:
        listeners = (n for n in sorted(self._graph.successors(shard)) if n in self._active)
        return [n for n in listeners if self.links.held(shard, n) != self._final.get(shard)]

    def _messages(
        self, stage: Stage, shards: Sequence[int], inboxes: Mapping[int, list[Item]]
    ) -> list[Message]:
        self._sent = {}
        for shard in shards:
            listeners = [] if stage in (Stage.MIX, Stage.DESCEND) else self._listeners(shard)
            orders = StageRequest(
                stage=stage,
                round=self._round,
                neighbours=sorted(self._graph.predecessors(shard)),
                receivers=listeners,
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
        """Relay the packets, and run the round's remaining stages."""
        if self._grid is None:
            raise RuntimeError("aggregate_train needs configure_train first")
        self._take_replies(replies)
        for stage in stages_of(self._form)[1:]:
            shards, since = sorted(self._active), server_round - self.max_lag
            inboxes = {
                n: self.links.deliver(n, self._graph.pred[n], since, wait=not self.max_lag)
                for n in shards
            }
            sent = self._messages(stage, shards, inboxes)
            self._take_replies(self._grid.send_and_receive(sent, timeout=self.timeout))
        self._sent = {}
        return None, self._metrics()

    def _take_replies(self, replies: Iterable[Message]) -> None:
        pairs = records.paired([message for _, message in self._sent.values()], replies)
        refusals = []
        for (shard, (orders, _)), (message, reply) in zip(self._sent.items(), pairs, strict=True):
            node = message.metadata.dst_node_id
            try:
                if reply.has_error():
                    self._leave_out(Outcome.of_error(shard, node, reply.error))
                    continue
                report = StageReport.of(reply.content)
                self._record_report(shard, node, orders, report, reply.content)
                self._relay(
                    shard, orders, report, messages.items_of(reply.content, self.registry.nodes)
                )
                refusals += [
                    (shard, *pair) for pair in zip(report.refused, report.reasons, strict=False)
                ]
            except PayloadError as error:
                self._leave_out(Outcome(shard, Status.REJECTED, str(error), node))
        mark_refused(self._outcomes, refusals)

    def _leave_out(self, outcome: Outcome) -> None:
        self._active.discard(outcome.shard)
        self._outcomes[outcome.shard] = outcome

    def _record_report(
        self, shard: int, node: int, orders: StageRequest, report: StageReport, content: RecordDict
    ) -> None:
        outcome = self._outcomes.get(shard) or Outcome(
            shard, self._idle_status(shard), node_id=node
        )
        metrics = dict(records.part(content, records.METRICS, MetricRecord))
        if orders.stage is Stage.TRAIN and isinstance(n := metrics.get(records.NUM_EXAMPLES), int):
            work = self.registry.infos[shard].work
            self.links.times[shard] += self.clock.training(shard, work, self._round)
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

    def _relay(
        self, shard: int, orders: StageRequest, report: StageReport, items: list[Item]
    ) -> None:
        receivers, asked = [n for shards, _ in items for n in shards], orders.receivers
        described = len(items) == len(report.carried) == len(report.uncompressed)
        if not (described and set(receivers) <= set(asked) and len(receivers) <= 2 * len(asked)):
            raise PayloadError("it sent packets that were not asked for")
        traffic = self._traffic[self.registry.node_ids[shard]]
        for (shards, packet), version, plain in zip(
            items, report.carried, report.uncompressed, strict=True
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
                    None if self.network.loses(self._round, shard, receiver, purpose) else packet,
                    server_round=self._round,
                    version=None if version < 0 else version,
                    sending=self.clock.transfer(shard, up=len(packet)),
                    latency=self.clock.connection(shard).latency,
                )

    def _metrics(self) -> RoundMetrics:
        metrics = self._peer_metrics(self._outcomes)
        metrics.traffic = dict(self._traffic)
        before, self._now = self._now, max(self.links.times.values(), default=0.0)
        metrics.simulated_seconds = self._now - before
        return metrics


class Local(Consensus):
    """The baseline in which each node trains alone: a `Consensus` on a graph without links.

    >>> Local(fraction_train=0.5).network.topology
    Isolated()
    """

    has_peers = False

    def __init__(self, *parts: Any, **options: Any) -> None:
        super().__init__(*parts, topology=topologies.Isolated(), **options)
