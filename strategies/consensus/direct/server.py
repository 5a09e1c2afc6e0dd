"""The server's part in a direct consensus: it starts the devices, and collects their reports."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, ClassVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from strategies.consensus.base import PeerStrategy, mark_refused
from strategies.consensus.direct.loop import RoundReport
from strategies.consensus.direct.schedule import PeerSchedule, RoundPlan
from strategies.consensus.graphs.network import Network
from strategies.consensus.messages import Record
from strategies.registry import NodeRegistry
from strategies.simulated.clock import Clock
from thinwire_link.common import records
from thinwire_link.common.errors import PayloadError, one_line
from thinwire_link.common.reports import Outcome, RoundMetrics, Status, Traffic

START, ASK = "query.direct", "evaluate.direct"
PEER_SCHEDULE, REPORTS = "itinerary", "reports"
MAX_REPORTS = 50
"""The most rounds in one reply."""


class ReportRequest(Record, frozen=True):
    """Asks a device for its reports `since` a round, of a run with so many `rounds`."""

    key: ClassVar[str] = "call"
    since: int = 0
    rounds: int = 0
    halt: bool = False


class PeerStatus(Record, frozen=True):
    """A device's progress, which it sends with its reports."""

    key: ClassVar[str] = "whereabouts"
    following: int = 0
    """It has sent all reports that it has of the rounds before this one."""
    lost: bool = False
    """It has no `PeerSchedule`, and needs one."""


class DirectConsensus(PeerStrategy):
    """`Consensus` for devices that send their packets straight to each other's `addresses`.

    The devices get the schedule and the graphs of all `rounds` at once, and so go on without the
    server. Here, a round ends when each connected device has reported it.
    """

    runs_without_server = True

    def __init__(
        self,
        registry: NodeRegistry,
        network: Network,
        clock: Clock,
        *,
        addresses: list[str],
        rounds: int,
        timeout: float = 3600,
        **options: Any,
    ) -> None:
        super().__init__(registry, **options)
        self.network, self.clock, self.addresses = network, clock, addresses
        self.rounds, self.timeout = rounds, timeout
        self._grid: Grid | None = None
        self._reports: dict[int, dict[int, RecordDict]] = defaultdict(dict)
        self._following: dict[int, int] = defaultdict(int)
        self._current: dict[int, RecordDict] | None = None

    @cached_property
    def _schedules(self) -> list[PeerSchedule]:
        shards = list(range(self.registry.nodes))
        rounds: list[list[RoundPlan]] = [[] for _ in shards]
        for number in range(1, self.rounds + 1):
            active = self._sample(number, [n for n in shards if n not in self.registry.removed])
            graph, members = self.network.graph(number, active), set(active)
            for shard in shards:
                rounds[shard].append(RoundPlan.of(shard, graph, members))
        return [PeerSchedule.of(own, self.addresses) for own in rounds]

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Send nothing: the devices run their rounds by themselves."""
        self._grid = grid
        return []

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, RoundMetrics]:
        """Wait for the round's reports. A device may itself wait `timeout`, so it has double."""
        if (grid := self._grid) is None:
            raise RuntimeError("aggregate_train needs configure_train first")
        deadline, faults = time.monotonic() + 2 * self.timeout, dict[int, Outcome]()
        while True:
            self.registry.refresh(grid)
            behind = {n for n in self.registry.node_ids if self._following[n] <= server_round}
            if not behind - set(faults) or (left := deadline - time.monotonic()) <= 0:
                break
            faults |= self._collect(grid, sorted(behind - set(faults)), server_round, left)
        for shard in behind - set(faults):
            faults[shard] = Outcome(shard, Status.MISSING, "no report in time")
        self._current = self._reports.pop(server_round, {})
        return None, self._metrics(server_round, self._current, faults)

    def _collect(
        self, grid: Grid, shards: list[int], since: int, timeout: float
    ) -> dict[int, Outcome]:
        """Ask once, and send a schedule to the devices that lack one. Return who failed."""
        request, lost = ReportRequest(since=since, rounds=self.rounds), {}
        replies, faults = self._ask(
            grid, ASK, {n: request.into(RecordDict()) for n in shards}, timeout
        )
        for shard, content in replies.items():
            try:
                if self._take(shard, content, since).lost:
                    data = ConfigRecord({PEER_SCHEDULE: self._schedules[shard].to_bytes()})
                    lost[shard] = RecordDict({PEER_SCHEDULE: data})
            except PayloadError as error:
                faults[shard] = Outcome(shard, Status.REJECTED, str(error))
        return faults | self._ask(grid, START, lost, timeout)[1]

    def _ask(
        self, grid: Grid, kind: str, contents: Mapping[int, RecordDict], timeout: float
    ) -> tuple[dict[int, RecordDict], dict[int, Outcome]]:
        messages = [Message(c, self.registry.node_ids[n], kind) for n, c in contents.items()]
        pairs = records.paired(messages, grid.send_and_receive(messages, timeout=timeout))
        replies, faults = {}, {}
        for shard, (message, reply) in zip(contents, pairs, strict=True):
            if reply.has_error():
                faults[shard] = Outcome.of_error(shard, message.metadata.dst_node_id, reply.error)
            else:
                replies[shard] = reply.content
        return replies, faults

    def _take(self, shard: int, content: RecordDict, since: int) -> PeerStatus:
        status, reports = PeerStatus.of(content), content.get(REPORTS, ConfigRecord())
        for number, data in list(reports.items())[:MAX_REPORTS]:
            if number.isdecimal() and len(number) < 10 and since <= int(number) <= self.rounds:
                report = records.from_bytes(data)
                RoundReport.of(report)
                self._reports[int(number)][shard] = report
        self._following[shard] = status.following
        return status

    def _metrics(
        self, number: int, reports: Mapping[int, RecordDict], outcomes: dict[int, Outcome]
    ) -> RoundMetrics:
        summaries = {shard: RoundReport.of(report) for shard, report in reports.items()}
        # Traffic is kept by node id, which a sender that is cut off from the server lacks.
        ids = [self.registry.node_ids.get(n, -2 - n) for n in range(self.registry.nodes)]
        traffic: dict[int, Traffic] = defaultdict(Traffic)
        seconds, refusals = 0.0, []
        for shard, summary in summaries.items():
            outcomes[shard] = self._outcome(shard, ids[shard], summary, reports[shard])
            traffic[ids[shard]].coding_seconds = summary.seconds
            refusals += [
                (shard, *pair) for pair in zip(summary.refused, summary.reasons, strict=False)
            ]
            sizes = zip(summary.senders, summary.received, summary.uncompressed, strict=False)
            for sender, size, plain in (item for item in sizes if 0 <= item[0] < len(ids)):
                traffic[ids[sender]].bytes_peer += size
                traffic[ids[sender]].bytes_uncompressed += plain
                sending = (
                    self.clock.transfer(sender, up=size) + self.clock.connection(sender).latency
                )
                seconds = max(seconds, self._training(sender, number) + sending)
            if outcomes[shard].examples:
                seconds = max(seconds, self._training(shard, number))
        mark_refused(outcomes, refusals)
        for shard, summary in summaries.items():
            for other in (n for n in summary.absent if 0 <= n < len(ids) and n not in outcomes):
                outcomes[other] = Outcome(other, Status.MISSING, f"node {shard} could not reach it")
        metrics = self._peer_metrics(outcomes)
        metrics.traffic, metrics.simulated_seconds = dict(traffic), seconds
        metrics.direct_bytes = sum(summary.wire_bytes for summary in summaries.values())
        return metrics

    def _training(self, shard: int, number: int) -> float:
        return self.clock.training(shard, self.registry.infos[shard].work, number)

    def _outcome(self, shard: int, node: int, summary: RoundReport, report: RecordDict) -> Outcome:
        metrics = dict(records.part(report, records.METRICS, MetricRecord))
        examples = metrics.get(records.NUM_EXAMPLES)
        status = Status.DROPPED if summary.dropped else self._idle_status(shard)
        reason = one_line(summary.problem)
        if isinstance(examples, int):
            status = Status.REJECTED if reason else Status.TRAINED
        if summary.absent and not reason:
            reason = f"it mixed without shards {one_line(str(summary.absent), 100)}"
        if summary.finished:
            self.finished.add(shard)
        count = examples if isinstance(examples, int) else 0
        return Outcome(shard, status, reason, node, count, metrics, staleness=summary.staleness)

    def reported_scores(self, kind: str) -> dict[int, RecordDict] | None:
        """Return the records that the last round's reports have under `kind/`."""
        if self._current is None:
            return None
        start = f"{kind}/"
        found = {
            shard: {
                key.removeprefix(start): r for key, r in report.items() if key.startswith(start)
            }
            for shard, report in self._current.items()
        }
        return {shard: RecordDict(content) for shard, content in found.items() if content}

    def halt(self, grid: Grid, timeout: float) -> None:
        """Have the devices stop after the round that they are in."""
        request = ReportRequest(halt=True)
        self._ask(
            grid, ASK, {n: request.into(RecordDict()) for n in self.registry.node_ids}, timeout
        )
