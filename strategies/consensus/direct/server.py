"""The server's part in a direct consensus: it starts the devices, and collects their reports."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, ClassVar

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from strategies.consensus.base import PeerStrategy
from strategies.consensus.direct.schedule import PeerSchedule, RoundPlan
from strategies.consensus.graphs.network import Network
from strategies.consensus.messages import Record, Report
from strategies.registry import NodeRegistry
from strategies.simulated.clock import Clock
from thinwire_link.common import records
from thinwire_link.common.errors import PayloadError
from thinwire_link.common.reports import Outcome, RoundMetrics, Status, Traffic

START = "query.direct"
ASK = "evaluate.direct"
PEER_SCHEDULE = "schedule"
REPORTS = "reports"
MAX_REPORTS = 50
"""The most rounds in one reply."""


class ReportRequest(Record):
    """Asks a device for its reports `since` a round, of a run with so many `rounds`."""

    key: ClassVar[str] = "request"
    since: int = 0
    rounds: int = 0
    halt: bool = False


class PeerStatus(Record):
    """A device's progress, which it sends with its reports."""

    key: ClassVar[str] = "status"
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
        self.network = network
        self.clock = clock
        self.addresses = addresses
        self.rounds = rounds
        self.timeout = timeout
        self._reports: dict[int, dict[int, RecordDict]] = defaultdict(dict)
        self._following: dict[int, int] = defaultdict(int)
        self._current: dict[int, RecordDict] | None = None

    @cached_property
    def _schedules(self) -> list[PeerSchedule]:
        shards = list(range(self.registry.nodes))
        rounds: list[list[RoundPlan]] = [[] for _ in shards]
        for number in range(1, self.rounds + 1):
            active = self._sample(number, [n for n in shards if n not in self.registry.removed])
            graph = self.network.graph(number, active)
            members = set(active)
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
        deadline = time.monotonic() + 2 * self.timeout
        faults: dict[int, Outcome] = {}
        while True:
            self.registry.refresh(self._grid)
            behind = [n for n in self.registry.node_ids if self._following[n] <= server_round]
            awaited = sorted(set(behind) - set(faults))
            left = deadline - time.monotonic()
            if not awaited or left <= 0:
                break
            faults |= self._collect(awaited, server_round, left)
        faults |= {n: Outcome(n, Status.MISSING, "no report in time") for n in awaited}
        self._current = self._reports.pop(server_round, {})
        reports = {shard: Report.of(content) for shard, content in self._current.items()}
        return None, self._metrics(server_round, reports, faults)

    def _collect(self, shards: list[int], since: int, timeout: float) -> dict[int, Outcome]:
        """Ask once, and send a schedule to the devices that lack one. Return who failed."""
        request = ReportRequest(since=since, rounds=self.rounds).into(RecordDict())
        replies = self.registry.ask(self._grid, ASK, dict.fromkeys(shards, request), timeout)
        faults = {}
        lost = {}
        for shard, reply in replies.items():
            try:
                if reply.has_content() and self._take(shard, reply.content, since).lost:
                    data = ConfigRecord({PEER_SCHEDULE: self._schedules[shard].to_bytes()})
                    lost[shard] = RecordDict({PEER_SCHEDULE: data})
            except PayloadError as error:
                faults[shard] = Outcome(shard, Status.REJECTED, str(error))
        replies |= self.registry.ask(self._grid, START, lost, timeout)
        errors = {shard: reply.error for shard, reply in replies.items() if reply.has_error()}
        return faults | {n: Outcome.of_error(n, self._node_id(n), e) for n, e in errors.items()}

    def _take(self, shard: int, content: RecordDict, since: int) -> PeerStatus:
        status = PeerStatus.of(content)
        reports = records.part(content, REPORTS, ConfigRecord)
        for number, data in list(reports.items())[:MAX_REPORTS]:
            if number.isdecimal() and len(number) < 10 and since <= int(number) <= self.rounds:
                report = records.from_bytes(data)
                Report.of(report)
                self._reports[int(number)][shard] = report
        self._following[shard] = status.following
        return status

    def _metrics(
        self, number: int, reports: Mapping[int, Report], faults: Mapping[int, Outcome]
    ) -> RoundMetrics:
        traffic: dict[int, Traffic] = defaultdict(Traffic)
        trained = (n for n, report in reports.items() if records.NUM_EXAMPLES in report.metrics)
        ends = [self._training(shard, number) for shard in trained]
        for report in reports.values():
            sizes = zip(report.senders, report.received, report.uncompressed, strict=False)
            for sender, size, plain in (each for each in sizes if each[0] in self.registry.infos):
                traffic[self._node_id(sender)].bytes_peer += size
                traffic[self._node_id(sender)].bytes_uncompressed += plain
                sending = self.clock.transfer(sender, up=size)
                latency = self.clock.connection(sender).latency
                ends.append(self._training(sender, number) + (sending + latency))
        metrics = self._metrics_of(reports, faults, traffic)
        metrics.simulated_seconds = max(ends, default=0.0)
        metrics.direct_bytes = sum(report.wire_bytes for report in reports.values())
        return metrics

    def _training(self, shard: int, number: int) -> float:
        return self.clock.training(shard, self.registry.infos[shard].work, number)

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
        request = ReportRequest(halt=True).into(RecordDict())
        self.registry.ask(grid, ASK, dict.fromkeys(self.registry.node_ids, request), timeout)
