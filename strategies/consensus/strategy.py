"""Consensus as a Flower strategy. Flower has no link between nodes, so the server is a relay."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import networkx as nx
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from strategies.base import NamedStrategy, RunParts
from strategies.consensus import messages
from strategies.consensus.base import PeerStrategy
from strategies.consensus.direct.server import DirectConsensus
from strategies.consensus.graphs import topologies
from strategies.consensus.graphs.network import Network
from strategies.consensus.messages import Item, Report, Stage, StageRequest
from strategies.consensus.peer.stages import form_of, stages_of
from strategies.consensus.relay.links import SimulatedLinks
from strategies.registry import NodeRegistry
from strategies.simulated.clock import Clock
from thinwire_link.common import records
from thinwire_link.common.errors import PayloadError
from thinwire_link.common.reports import Outcome, RoundMetrics, Traffic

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
        scheduling: Those of `NamedStrategy`, such as `fraction_train` and `seed`.

    >>> strategy = Consensus(topology="grid(columns=3)", fraction_train=0.8)
    >>> strategy.start(grid, ArrayRecord(), num_rounds=30)  # doctest: +SKIP
    """

    SAVED = {
        **PeerStrategy.SAVED,
        "links": "links",
        "now": "_now",
        "active": "_active",
        "final_versions": "_final_versions",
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
        self.network = network or Network(graph, 0, self.seed)
        self.clock = clock or Clock()
        self.max_lag = max_lag
        self.gradient_exchange = gradient_exchange
        self.timeout = timeout
        self.links = SimulatedLinks()
        self._graph = nx.DiGraph()
        self._round = 0
        self._now = 0.0
        self._active: set[int] = set()
        self._final_versions: dict[int, int] = {}
        self._sent: dict[int, tuple[StageRequest, Message]] = {}
        self._reports: dict[int, Report] = {}
        self._faults: dict[int, Outcome] = {}
        self._traffic: dict[int, Traffic] = {}

    @classmethod
    def for_run(cls, run: RunParts) -> NamedStrategy:
        """Build the strategy from a run's settings. Devices with addresses need no relay."""
        config = run.config
        parts = (run.registry, run.network, run.clock)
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
        self._grid = grid
        self._round = server_round
        self._active = set(active)
        self._graph = self.network.graph(server_round, active)
        self._reports = defaultdict(Report)
        self._faults = {}
        self._traffic = defaultdict(Traffic)
        serving = [n for n in self.finished if n in self.registry.node_ids and self._receivers(n)]
        sent = self._messages(Stage.TRAIN, sorted([*active, *serving]), {})
        for message in sent if config else ():
            message.content[records.CONFIG] = config
        return sent

    def _allowance(self, shards: list[int]) -> int:
        """A device's allowance is for two frames a round, but it gets one from each neighbour."""
        infos = [self.registry.infos[n] for n in shards if n in self.registry.infos]
        metered = [info for info in infos if info.allowance]
        shares = (2 * i.allowance / (1 + self._graph.in_degree(i.shard)) for i in metered)
        return math.ceil(min(shares, default=0))

    def _receivers(self, shard: int) -> list[int]:
        receivers = (n for n in sorted(self._graph.successors(shard)) if n in self._active)
        return [
            n for n in receivers if self.links.held(shard, n) != self._final_versions.get(shard)
        ]

    def _messages(
        self, stage: Stage, shards: Sequence[int], inboxes: Mapping[int, list[Item]]
    ) -> list[Message]:
        self._sent = {}
        for shard in shards:
            receivers = [] if stage in (Stage.MIX, Stage.DESCEND) else self._receivers(shard)
            request = StageRequest(
                stage=stage,
                round=self._round,
                neighbours=sorted(self._graph.predecessors(shard)),
                receivers=receivers,
                held=[self.links.held(shard, receiver) for receiver in receivers],
                gradients=self._form == "two-stage",
                allowance=self._allowance([shard, *receivers]),
            )
            content = messages.with_items(request.into(RecordDict()), inboxes.get(shard, []))
            message = Message(content, self.registry.node_ids[shard], messages.MESSAGE_TYPE)
            self._sent[shard] = request, message
        return [message for _, message in self._sent.values()]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, RoundMetrics]:
        """Relay the packets, and run the round's remaining stages."""
        self._take_replies(replies)
        for stage in stages_of(self._form)[1:]:
            shards = sorted(self._active)
            since = server_round - self.max_lag
            inboxes = {
                n: self.links.deliver(n, self._graph.pred[n], since, wait=not self.max_lag)
                for n in shards
            }
            sent = self._messages(stage, shards, inboxes)
            self._take_replies(self._grid.send_and_receive(sent, timeout=self.timeout))
        self._sent = {}
        metrics = self._metrics_of(self._reports, self._faults, self._traffic)
        now = max(self.links.times.values(), default=0.0)
        metrics.simulated_seconds = now - self._now
        self._now = now
        return None, metrics

    def _take_replies(self, replies: Iterable[Message]) -> None:
        pairs = records.paired([message for _, message in self._sent.values()], replies)
        for (shard, (request, _)), (message, reply) in zip(self._sent.items(), pairs, strict=True):
            try:
                if reply.has_content():
                    self._take(shard, request, reply.content)
            except PayloadError as error:
                reply = records.rejection(error, message)
            if reply.has_error():
                self._active.discard(shard)
                self._reports.pop(shard, None)
                self._faults[shard] = Outcome.of_error(shard, self._node_id(shard), reply.error)

    def _take(self, shard: int, request: StageRequest, content: RecordDict) -> None:
        """Note a node's report of a stage, and pass its packets on."""
        report = Report.of(content)
        self._reports[shard].add(report)
        if request.stage is Stage.TRAIN and records.NUM_EXAMPLES in report.metrics:
            work = self.registry.infos[shard].work
            self.links.times[shard] += self.clock.training(shard, work, self._round)
        self.links.acknowledge(shard, dict(zip(report.copies, report.versions, strict=False)))
        items = messages.items_of(content, self.registry.nodes)
        receivers = [n for shards, _ in items for n in shards]
        asked = request.receivers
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
                self._final_versions[shard] = version
            for receiver in shards:
                purpose = request.stage + (" gradient" if version < 0 else "")
                self.links.send(
                    shard,
                    receiver,
                    None if self.network.loses(self._round, shard, receiver, purpose) else packet,
                    server_round=self._round,
                    version=None if version < 0 else version,
                    sending=self.clock.transfer(shard, up=len(packet)),
                    latency=self.clock.connection(shard).latency,
                )


class Local(Consensus):
    """The baseline in which each node trains alone: a `Consensus` on a graph without links.

    >>> Local(fraction_train=0.5).has_peers
    False
    """

    has_peers = False

    def __init__(self, *parts: Any, **options: Any) -> None:
        super().__init__(*parts, topology=topologies.ISOLATED, **options)
