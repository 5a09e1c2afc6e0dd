"""A device's training loop in a direct consensus, which needs no server."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from strategies.consensus.direct.fetching import Fetcher, Transport
from strategies.consensus.direct.outbox import Outbox
from strategies.consensus.direct.requests import STAGES, Request
from strategies.consensus.direct.schedule import PeerSchedule, RoundPlan
from strategies.consensus.messages import Report, Stage, StageRequest
from strategies.consensus.peer.device import Device
from strategies.consensus.peer.packets import Kind
from strategies.consensus.peer.stages import Learner, StageOutput, StageRunner, form_of, stages_of
from thinwire_link.common.errors import PayloadError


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
        self._build = build
        self.schedule = schedule
        self._config = config
        self.halted = threading.Event()
        self.outbox = Outbox(config.timeout)
        self._fetcher = Fetcher(transport, config.timeout, self.halted)
        self._fetched: dict[int, int] = {}
        self._ahead = 0
        """The round of a neighbour that no longer has what was asked for."""

    def halt(self) -> None:
        """Stop waiting for neighbours."""
        self.halted.set()
        self.outbox.close()

    def round(self, number: int) -> tuple[Report, int]:
        """Run a round. Return its report, and the next round to run."""
        plan = self.schedule.plan(number)
        form = form_of(self._config.gradient_exchange, number)
        stages = stages_of(form)
        finished = self._build(0)[0].finished
        report = Report(dropped=plan.active and self._config.drops_out(number), finished=finished)
        self._ahead = 0
        if report.dropped or finished:
            past = Request(STAGES * (number + 1) - 1, STAGES * (number + 1))
            self._fetcher.fetch(dict.fromkeys(plan.senders, past))
        for place, stage in enumerate(stages):
            step = STAGES * number + place
            receivers = plan.receivers if place + 1 < len(stages) else ()
            output = StageOutput()
            if plan.active and not report.dropped and not (finished and place):
                inbox = self._inbox(step - 1, stages[place - 1], plan, report) if place else []
                request = StageRequest(
                    stage=stage,
                    round=number,
                    neighbours=list(plan.neighbours),
                    receivers=list(receivers),
                    gradients=form == "two-stage",
                )
                runner = StageRunner(*self._build(len(plan.neighbours)), request)
                output = runner.run(inbox)
                report.add(runner.report)
            self.outbox.put(step, receivers, output)
        report.absent = sorted(self._fetcher.absent.intersection(plan.senders))
        report.wire_bytes = self._fetcher.take_bytes()
        return report, max(number + 1, self._ahead)

    def _inbox(
        self, step: int, stage: Stage, plan: RoundPlan, report: Report
    ) -> list[tuple[int, bytes]]:
        """Fetch the packets that the neighbours have made in a step."""
        device = self._build(0)[0]
        number = step // STAGES
        held = device.versions()
        oldest = max(step - STAGES * device.rules.max_lag, 1)
        requests = {
            n: Request(step, step + 1)
            if device.is_final(n)
            else Request(step, oldest, self._fetched.get(n, 0), held=held.get(n, 0))
            for n in plan.senders
        }
        inbox = []
        for sender, answer in self._fetcher.fetch(requests).items():
            if isinstance(answer, PayloadError):
                report.add(Report(refused=[sender], reasons=[str(answer)]))
            elif not answer.step and answer.latest // STAGES > number + 1:
                self._ahead = max(self._ahead, min(answer.latest // STAGES, self.schedule.rounds))
            elif answer.packets:
                self._fetched[sender] = min(answer.step, step)
                report.senders.append(sender)
                report.received.append(sum(map(len, answer.packets)))
                report.uncompressed.append(answer.uncompressed)
                for packet in answer.packets:
                    is_gradient = packet[1:2] == bytes([Kind.GRADIENT])
                    purpose = f"{stage} gradient" if is_gradient else stage
                    if not self._config.loses(number, sender, purpose):
                        inbox.append((sender, packet))
        for sender in self._fetcher.absent:
            self.outbox.give_up(sender)
        return inbox
