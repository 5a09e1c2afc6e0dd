"""Runs a direct consensus in a thread on a device, and answers the server's messages about it."""

import threading
from functools import partial
from typing import Any

from flwr.app import ConfigRecord, Context, RecordDict

from clients.faults import drops_out
from fl_app.client import device_state, failures
from fl_app.client.peer_links import PeerLinks
from fl_app.client.peer_node import PeerNode
from fl_app.client.worker import worker_for
from fl_app.experiment.on_device import DeviceExperiment
from fl_app.federation.folders import RESIDENT
from fl_app.grids.device_grid import largest_reply
from strategies.consensus.direct.loop import LoopConfig, PeerLoop
from strategies.consensus.direct.schedule import PeerSchedule
from strategies.consensus.direct.server import (
    MAX_REPORTS,
    PEER_SCHEDULE,
    REPORTS,
    PeerStatus,
    ReportRequest,
)
from strategies.consensus.graphs.network import Network
from strategies.consensus.graphs.topologies import ISOLATED
from strategies.consensus.messages import TEST, VALIDATE
from strategies.consensus.peer.device import Device
from thinwire_link.common import records
from thinwire_link.common.errors import FederationError, InputError

_LONGEST_WAIT = 120
"""The server's request for reports is held until there is one, and so needs no repeating."""
_KEPT_REPORTS = 200
"""Reports that the server already has are kept so long, in case it resumes from further back."""
_threads: dict[int, "PeerThread"] = {}


def answer(content: RecordDict, context: Context) -> RecordDict:
    """Return the reply to a message of `DirectConsensus`."""
    shard = int(context.node_config["partition-id"])
    if PEER_SCHEDULE in content:
        if old := _threads.pop(shard, None):
            old.close()
        data = content.config_records[PEER_SCHEDULE][PEER_SCHEDULE]
        assert isinstance(data, bytes)
        _threads[shard] = PeerThread(context, PeerSchedule.from_bytes(data))
        return RecordDict()
    request, thread = ReportRequest.of(content), _threads.get(shard)
    if thread and request.halt:
        thread.halt()
    if thread and thread.serves(context, request):
        return thread.reports(request.since)
    return PeerStatus(lost=not request.halt).into(RecordDict())


def close() -> None:
    """Halt whatever is under way, and save it."""
    while _threads:
        _threads.popitem()[1].close()


class PeerThread:
    """Runs the rounds of a `PeerLoop` from the first request on, and keeps a report of each."""

    def __init__(self, context: Context, schedule: PeerSchedule) -> None:
        self._context, self._worker = context, worker_for(context)
        worker, config, experiment = self._worker, self._worker.config, self._worker.experiment
        if not (worker.device and context.node_config.get(RESIDENT)):
            raise InputError("direct links need thinwire device; otherwise set peer-links=relay")
        assert isinstance(experiment, DeviceExperiment)
        self._shard = shard = experiment.settings.shard
        self._key = device_state.run_key(context)
        limit = largest_reply(config, worker.initial, nodes=1)
        self._links = PeerLinks(
            worker.device.folder, experiment.settings, self._key, schedule.addresses, limit
        )
        lossy = Network(ISOLATED, 0, config.seed, message_loss=config.message_loss)
        loop_config = LoopConfig(
            gradient_exchange=config.gradient_exchange,
            timeout=config.round_timeout,
            drops_out=partial(drops_out, config.drop_out_rate, config.seed, shard=shard),
            loses=lambda number, sender, purpose: lossy.loses(number, sender, shard, purpose),
        )
        self._loop = PeerLoop(self._build, schedule, self._links, loop_config)
        self._links.serve(self._loop.outbox, schedule.receivers)
        kept = context.state.get(REPORTS, ConfigRecord())
        self._reports: dict[int, Any] = {int(number): data for number, data in kept.items()}
        self._next = max(self._reports, default=0) + 1
        self._collected, self._failure = 0, ""
        self._change = threading.Condition()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def _build(self, degree: int) -> tuple[Device, PeerNode]:
        node = PeerNode(self._worker, self._shard, self._context, degree)
        return node.device, node

    def serves(self, context: Context, request: ReportRequest) -> bool:
        """Whether it is running the run that a request is about."""
        same = self._key == device_state.run_key(context) and not self._loop.halted.is_set()
        return same and request.rounds == self._loop.schedule.rounds

    def reports(self, since: int) -> RecordDict:
        """Return the reports from a round on, after a wait if there is none yet."""
        with self._change:
            self._collected = since
            if self._thread.ident is None:
                self._next = max(self._next, since)
                self._thread.start()
            wait = min(self._worker.config.round_timeout / 2, _LONGEST_WAIT)
            self._change.wait_for(lambda: self._next > since or self._failure, wait)
            if self._failure and self._next <= since:
                self._loop.halt()
                raise FederationError(self._failure)
            following = min(self._next, since + MAX_REPORTS)
            found = {
                str(n): self._reports[n] for n in range(since, following) if n in self._reports
            }
        return PeerStatus(following=following).into(RecordDict({REPORTS: ConfigRecord(found)}))

    def _run(self) -> None:
        loop, last = self._loop, self._loop.schedule.rounds
        try:
            while (number := self._next) <= last and not loop.halted.is_set():
                report, following = loop.round(number)
                self._keep(
                    number, records.to_bytes(self._scored(number, report.into(RecordDict())))
                )
                device_state.save(self._context, regardless=following > last)
                with self._change:
                    self._next = following
                    self._change.notify_all()
        except Exception as error:
            with self._change:
                self._failure = failures.told(error, self._context)
                self._change.notify_all()

    def _scored(self, number: int, report: RecordDict) -> RecordDict:
        """Any round may be the last of a run with a stopping rule, so each is then tested."""
        config, node = self._worker.config, self._build(0)[1]
        kinds = {TEST: config.tests_in(number) or config.validates, VALIDATE: config.validates}
        for kind in (kind for kind, wanted in kinds.items() if wanted):
            report.update({f"{kind}/{key}": record for key, record in node.shown(kind).items()})
        return report

    def _keep(self, number: int, report: bytes) -> None:
        with self._change:
            oldest = self._collected - _KEPT_REPORTS
            self._reports = {n: r for n, r in self._reports.items() if n >= oldest}
            self._reports[number] = report
        self._context.state[REPORTS] = ConfigRecord({str(n): r for n, r in self._reports.items()})

    def halt(self) -> None:
        """Return once the round that is under way has ended. Neighbours are still answered."""
        self._loop.halt()
        if self._thread.ident is not None:
            self._thread.join()
            device_state.save(self._context, regardless=True)

    def close(self) -> None:
        """Halt, and free the port."""
        self.halt()
        self._links.close()
