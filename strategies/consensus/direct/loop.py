"""A device's way through the rounds of a direct consensus, which needs no server."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from flwr.app import MetricRecord, RecordDict

from strategies.consensus.direct.fetching import Fetcher, Transport
from strategies.consensus.direct.outbox import Outbox
from strategies.consensus.direct.requests import STAGES, Request
from strategies.consensus.direct.schedule import PeerSchedule, Turn
from strategies.consensus.messages import Orders, Record, Stage
from strategies.consensus.peer.device import Device
from strategies.consensus.peer.packets import Kind
from strategies.consensus.peer.stages import Learner, StageOutput, Work, form_of, stages_of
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
class _Tally:
    metrics: dict[str, Any] = field(default_factory=dict)
    answers: list[tuple[int, int, int]] = field(default_factory=list)
    refusals: dict[int, str] = field(default_factory=dict)
    staleness: int = 0
    problem: str = ""
    seconds: float = 0.0
    ahead: int = 0
    """The round of a neighbour that no longer has what was asked for."""


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """A run's settings beside its `Rules`. The two functions play faults for an experiment."""

    gradient_exchange: str = "off"
    timeout: float = 3600
    drops_out: Callable[[int], bool] = lambda server_round: False
    loses: Callable[[int, int, str], bool] = lambda server_round, sender, purpose: False


class PeerLoop:
    """Does the stages that the relay would order, and fetches the packets that it would bring.

    `parts` makes the device and its learner anew, for so many neighbours. A device that its
    neighbours have left behind skips to their round.
    """

    def __init__(
        self,
        parts: Callable[[int], tuple[Device, Learner]],
        schedule: PeerSchedule,
        transport: Transport,
        conditions: Conditions,
    ) -> None:
        self._parts, self.schedule, self._conditions = parts, schedule, conditions
        self.halted = threading.Event()
        self.outbox = Outbox(conditions.timeout)
        self._fetcher = Fetcher(transport, conditions.timeout, self.halted)
        self._fetched: dict[int, int] = {}

    def halt(self) -> None:
        """Wait for nobody any more."""
        self.halted.set()
        self.outbox.close()

    def round(self, number: int) -> tuple[RecordDict, int]:
        """Make a round. Return its report, and the next round to make."""
        turn, tally = self.schedule.turn(number), _Tally()
        form = form_of(self._conditions.gradient_exchange, number)
        stages, finished = stages_of(form), self._parts(0)[0].finished
        dropped = turn.active and self._conditions.drops_out(number)
        if dropped or finished:
            past = Request(STAGES * (number + 1) - 1, STAGES * (number + 1))
            self._fetcher.fetch(dict.fromkeys(turn.senders, past))
        for place, stage in enumerate(stages):
            step, output = STAGES * number + place, StageOutput()
            listeners = turn.listeners if place + 1 < len(stages) else ()
            if turn.active and not dropped and not (finished and place):
                inbox = self._inbox(step - 1, stages[place - 1], turn, tally) if place else []
                orders = Orders(
                    stage=stage,
                    round=number,
                    hears=list(turn.hears),
                    listeners=list(listeners),
                    gradients=form == "two-stage",
                )
                output = self._work(orders, inbox, tally)
            self.outbox.post(step, listeners, output)
        return self._report(turn, tally, dropped), max(number + 1, tally.ahead)

    def _work(self, orders: Orders, inbox: list[tuple[int, bytes]], tally: _Tally) -> StageOutput:
        work = Work(*self._parts(len(orders.hears)), orders)
        output = work.do(inbox)
        tally.metrics |= work.metrics
        tally.refusals |= work.refusals
        tally.staleness = max(tally.staleness, work.staleness or 0)
        tally.problem = tally.problem or work.problem
        tally.seconds += work.coding_seconds
        return output

    def _inbox(self, step: int, stage: Stage, turn: Turn, tally: _Tally) -> list[tuple[int, bytes]]:
        device, number = self._parts(0)[0], step // STAGES
        held, oldest = device.copies.versions(), max(step - STAGES * device.rules.max_lag, 1)
        requests = {
            n: Request(step, step + 1)
            if device.copies.is_final(n)
            else Request(step, oldest, self._fetched.get(n, 0), held=held.get(n, 0))
            for n in turn.senders
        }
        inbox = []
        for sender, answer in self._fetcher.fetch(requests).items():
            if isinstance(answer, PayloadError):
                tally.refusals[sender] = str(answer)
            elif not answer.step and answer.latest // STAGES > number + 1:
                tally.ahead = max(tally.ahead, min(answer.latest // STAGES, self.schedule.rounds))
            elif answer.packets:
                self._fetched[sender] = min(answer.step, step)
                tally.answers.append((sender, sum(map(len, answer.packets)), answer.uncompressed))
                for packet in answer.packets:
                    purpose = stage + " gradient" * (packet[1:2] == bytes([Kind.GRADIENT]))
                    if not self._conditions.loses(number, sender, purpose):
                        inbox.append((sender, packet))
        for sender in self._fetcher.absent:
            self.outbox.give_up(sender)
        return inbox

    def _report(self, turn: Turn, tally: _Tally, dropped: bool) -> RecordDict:
        account = RoundReport(
            dropped=dropped,
            senders=[sender for sender, _, _ in tally.answers],
            received=[size for _, size, _ in tally.answers],
            uncompressed=[plain for _, _, plain in tally.answers],
            refused=list(tally.refusals),
            reasons=list(tally.refusals.values()),
            absent=sorted(self._fetcher.absent.intersection(turn.senders)),
            wire_bytes=self._fetcher.take_bytes(),
            staleness=tally.staleness,
            finished=self._parts(0)[0].finished,
            problem=tally.problem,
            seconds=tally.seconds,
        )
        return account.into(RecordDict({records.METRICS: MetricRecord(tally.metrics)}))
