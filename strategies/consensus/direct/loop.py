"""A device's training loop in a direct consensus, which needs no server."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from flwr.app import MetricRecord, RecordDict

from strategies.consensus.direct.fetching import Fetcher, Transport
from strategies.consensus.direct.outbox import Outbox
from strategies.consensus.direct.requests import STAGES, Request
from strategies.consensus.direct.schedule import PeerSchedule, RoundPlan
from strategies.consensus.messages import Record, Stage, StageRequest
from strategies.consensus.peer.device import Device
from strategies.consensus.peer.packets import Kind
from strategies.consensus.peer.stages import Learner, StageOutput, StageRunner, form_of, stages_of
from thinwire_link.common import records
from thinwire_link.common.errors import PayloadError


class RoundReport(Record, frozen=True):
    """What a device tells the server of one round."""

    key: ClassVar[str] = "account"
    dropped: bool = False
    senders: list[int] = []
    received: list[int] = []
    uncompressed: list[int] = []
    """For each answer with packets: who sent it, their length, and that with the codec `none`."""
    refused: list[int] = []
    reasons: list[str] = []
    absent: list[int] = []
    """The neighbours that it stopped waiting for."""
    wire_bytes: int = 0
    staleness: int = 0
    finished: bool = False
    problem: str = ""
    seconds: float = 0.0


@dataclass
class _Totals:
    metrics: dict[str, Any] = field(default_factory=dict)
    answers: list[tuple[int, int, int]] = field(default_factory=list)
    refusals: dict[int, str] = field(default_factory=dict)
    staleness: int = 0
    problem: str = ""
    seconds: float = 0.0
    ahead: int = 0
    """The round of a neighbour that no longer has what was asked for."""


@dataclass(frozen=True, kw_only=True)
class LoopConfig:
    """A `PeerLoop`'s settings beside its `Rules`. The two functions simulate faults."""

    gradient_exchange: str = "off"
    timeout: float = 3600
    drops_out: Callable[[int], bool] = lambda server_round: False
    loses: Callable[[int, int, str], bool] = lambda server_round, sender, purpose: False


class PeerLoop:
    """Runs a device's stages round by round, and fetches its neighbours' packets between them.

    `build` makes the device and its learner for a number of neighbours. A device that its
    neighbours have left behind skips to their round.
    """

    def __init__(
        self,
        build: Callable[[int], tuple[Device, Learner]],
        schedule: PeerSchedule,
        transport: Transport,
        config: LoopConfig,
    ) -> None:
        self._build, self.schedule, self._config = build, schedule, config
        self.halted = threading.Event()
        self.outbox = Outbox(config.timeout)
        self._fetcher = Fetcher(transport, config.timeout, self.halted)
        self._fetched: dict[int, int] = {}

    def halt(self) -> None:
        """Stop waiting for neighbours."""
        self.halted.set()
        self.outbox.close()

    def round(self, number: int) -> tuple[RecordDict, int]:
        """Run a round. Return its report, and the next round to run."""
        plan, totals = self.schedule.plan(number), _Totals()
        form = form_of(self._config.gradient_exchange, number)
        stages, finished = stages_of(form), self._build(0)[0].finished
        dropped = plan.active and self._config.drops_out(number)
        if dropped or finished:
            past = Request(STAGES * (number + 1) - 1, STAGES * (number + 1))
            self._fetcher.fetch(dict.fromkeys(plan.senders, past))
        for place, stage in enumerate(stages):
            step, output = STAGES * number + place, StageOutput()
            receivers = plan.receivers if place + 1 < len(stages) else ()
            if plan.active and not dropped and not (finished and place):
                inbox = self._inbox(step - 1, stages[place - 1], plan, totals) if place else []
                request = StageRequest(
                    stage=stage,
                    round=number,
                    neighbours=list(plan.neighbours),
                    receivers=list(receivers),
                    gradients=form == "two-stage",
                )
                output = self._run(request, inbox, totals)
            self.outbox.put(step, receivers, output)
        return self._report(plan, totals, dropped), max(number + 1, totals.ahead)

    def _run(
        self, request: StageRequest, inbox: list[tuple[int, bytes]], totals: _Totals
    ) -> StageOutput:
        runner = StageRunner(*self._build(len(request.neighbours)), request)
        output = runner.run(inbox)
        totals.metrics |= runner.metrics
        totals.refusals |= runner.refusals
        totals.staleness = max(totals.staleness, runner.staleness or 0)
        totals.problem = totals.problem or runner.problem
        totals.seconds += runner.coding_seconds
        return output

    def _inbox(
        self, step: int, stage: Stage, plan: RoundPlan, totals: _Totals
    ) -> list[tuple[int, bytes]]:
        device, number = self._build(0)[0], step // STAGES
        held, oldest = device.versions(), max(step - STAGES * device.rules.max_lag, 1)
        requests = {
            n: Request(step, step + 1)
            if device.is_final(n)
            else Request(step, oldest, self._fetched.get(n, 0), held=held.get(n, 0))
            for n in plan.senders
        }
        inbox = []
        for sender, answer in self._fetcher.fetch(requests).items():
            if isinstance(answer, PayloadError):
                totals.refusals[sender] = str(answer)
            elif not answer.step and answer.latest // STAGES > number + 1:
                totals.ahead = max(totals.ahead, min(answer.latest // STAGES, self.schedule.rounds))
            elif answer.packets:
                self._fetched[sender] = min(answer.step, step)
                totals.answers.append((sender, sum(map(len, answer.packets)), answer.uncompressed))
                for packet in answer.packets:
                    purpose = stage + " gradient" * (packet[1:2] == bytes([Kind.GRADIENT]))
                    if not self._config.loses(number, sender, purpose):
                        inbox.append((sender, packet))
        for sender in self._fetcher.absent:
            self.outbox.give_up(sender)
        return inbox

    def _report(self, plan: RoundPlan, totals: _Totals, dropped: bool) -> RecordDict:
        report = RoundReport(
            dropped=dropped,
            senders=[sender for sender, _, _ in totals.answers],
            received=[size for _, size, _ in totals.answers],
            uncompressed=[plain for _, _, plain in totals.answers],
            refused=list(totals.refusals),
            reasons=list(totals.refusals.values()),
            absent=sorted(self._fetcher.absent.intersection(plan.senders)),
            wire_bytes=self._fetcher.take_bytes(),
            staleness=totals.staleness,
            finished=self._build(0)[0].finished,
            problem=totals.problem,
            seconds=totals.seconds,
        )
        return report.into(RecordDict({records.METRICS: MetricRecord(totals.metrics)}))
