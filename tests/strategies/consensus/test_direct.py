"""Devices in threads, whose requests go straight to each other's outboxes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from flwr.app import RecordDict

from strategies.consensus.direct.loop import LoopConfig, PeerLoop
from strategies.consensus.direct.outbox import KEPT, Outbox
from strategies.consensus.direct.requests import Answer, Request
from strategies.consensus.direct.schedule import PeerSchedule, RoundPlan
from strategies.consensus.direct.server import DirectConsensus
from strategies.consensus.messages import Report
from strategies.consensus.peer.device import Device
from strategies.consensus.peer.mixing import PeerInfo
from strategies.consensus.peer.stages import StageOutput
from strategies.registry import NodeRegistry
from tests.strategies.consensus.swarm import Swarm, peer_bytes
from thinwire_link.common.errors import FederationError, PayloadError

GOALS = np.random.default_rng(0).normal(size=(5, 16, 10)).astype(np.float32)


def swarm(*arguments, **options):
    def train(shard, number, w):
        return (w + GOALS[shard]) / 2

    options = {"slope": lambda shard, w: w - GOALS[shard], **options}
    return Swarm(5, train, *arguments, initial=0 * GOALS[0], **options)


class Direct:
    """The devices of a `Swarm` without its relay. `tamper` may change an answer, or raise."""

    def __init__(self, like, rounds, timeout=20):
        self.like, self.rounds, self.timeout, relay = like, rounds, timeout, like.strategy
        options = {"addresses": ["a:1"] * 5, "rounds": rounds, "active_nodes": relay.active_nodes}
        self.schedules = DirectConsensus(
            NodeRegistry(5), relay.network, relay.clock, **options
        )._schedules
        self.states = [RecordDict() for _ in range(5)]
        self.loops = [self.loop(shard) for shard in range(5)]
        self.reports = [{} for _ in range(5)]
        self.tamper = lambda requester, asked, answer: answer

    def device(self, shard, degree=0):
        like = self.like
        return Device(shard, PeerInfo(1, degree), like.rules, like.initial, self.states[shard])

    def loop(self, shard):
        relay, direct = self.like.strategy, self

        class Wire:
            def ask(self, asked, request, timeout):
                if (loop := direct.loops[asked]) is None:
                    raise FederationError("down")
                answer = loop.outbox.answer(shard, Request.from_bytes(request))
                return direct.tamper(shard, asked, answer.to_bytes())

        config = LoopConfig(
            gradient_exchange=relay.gradient_exchange,
            timeout=self.timeout,
            loses=lambda number, sender, why: relay.network.loses(number, sender, shard, why),
        )
        schedule = PeerSchedule.from_bytes(self.schedules[shard].to_bytes())
        build = lambda degree: (self.device(shard, degree), self.like.learner(shard))  # noqa: E731
        return PeerLoop(build, schedule, Wire(), config)

    def run_device(self, shard, number=1, last=None):
        while number <= (last or self.rounds):
            report, following = self.loops[shard].round(number)
            self.reports[shard][number], number = Report.of(report.into(RecordDict())), following

    def run(self, shards=range(5), **bounds):
        with ThreadPoolExecutor(5) as pool:
            list(pool.map(lambda shard: self.run_device(shard, **bounds), shards))
        return self

    @property
    def models(self):
        return np.array([self.device(shard).model["w"] for shard in range(5)])

    def peer_bytes(self, number):
        return sum(sum(own[number].received) for own in self.reports)


GRADIENTS = {"gradient_steps": {"w": 0.1}}
LOCKSTEP = {
    "ring": (["ring"], {}),
    "directed": (["directed-ring", "budget(bytes=100)"], {}),
    "changing": (["random(neighbors=2)", "qsgd"], {"max_copies": 2, "active_nodes": 4}),
    "lossy": (["complete", "topk(k=20)"], {"link_loss": 0.2, "message_loss": 0.2}),
    "gradients": (["line", "uniform(bits=4)"], {"gradient_exchange": "on", **GRADIENTS}),
}


@pytest.mark.parametrize(("arguments", "options"), LOCKSTEP.values(), ids=LOCKSTEP)
def test_in_lockstep_the_models_and_bytes_are_those_of_the_relay(arguments, options):
    relayed = swarm(*arguments, **options)
    direct, sent = Direct(relayed, 12).run(), list(map(peer_bytes, relayed.run(12)))
    assert direct.models.tobytes() == relayed.models.tobytes()
    assert [direct.peer_bytes(number) for number in range(1, 13)] == sent


def test_no_mixed_model_is_older_than_the_lag():
    direct = Direct(swarm("ring", "qsgd", max_lag=2), 20).run()
    reports = [report for own in direct.reports for report in own.values()]
    assert len(reports) == 100
    assert max(report.staleness for report in reports) <= 2
    assert not any(report.absent or report.refused for report in reports)


def test_a_finished_device_hands_its_model_on():
    like = swarm("line", hand_over=True, good=lambda w: np.abs(w - GOALS[:2].mean(0)).max() < 0.9)
    direct = Direct(like, 12).run()
    like.run(12)
    assert all(own[12].finished for own in direct.reports)
    assert direct.models.tobytes() == like.models.tobytes()


def test_the_others_go_on_without_a_dead_device_and_it_skips_to_their_round():
    direct = Direct(swarm("ring", "topk(k=40)"), 16, timeout=1).run(last=2)
    direct.loops[2], direct.states[2] = None, RecordDict()
    direct.run([0, 1, 3, 4], number=3, last=12)
    assert [own[12].absent for own in direct.reports if 12 in own] == [[], [2], [2], []]
    direct.loops[2] = direct.loop(2)
    direct.run_device(2, number=3, last=12)
    assert list(direct.reports[2]) == [1, 2, 3, 12]
    direct.run(number=13)
    assert not any(own[16].absent or own[16].refused for own in direct.reports)
    public = direct.device(2).model_packets(0).replica.model["w"]
    assert np.array_equal(direct.device(1).replica(2).model["w"], public)


@pytest.mark.parametrize("damage", [lambda a: a[:-3], lambda a: a[:-3] + b"abc", lambda a: b"\x09"])
def test_a_corrupt_answer_is_refused_and_the_replica_is_repaired(damage):
    direct = Direct(swarm("ring", "topk(k=40)"), 4).run(last=1)
    direct.tamper = lambda requester, asked, a: damage(a) if (requester, asked) == (0, 1) else a
    direct.run(number=2, last=2)
    direct.tamper = lambda requester, asked, answer: answer
    direct.run(number=3)
    assert [report.refused for report in direct.reports[0].values()] == [[], [1], [], []]
    assert direct.device(0).versions() == {1: 4, 4: 4}


def test_a_device_runs_only_so_far_ahead_of_a_receiver():
    outbox = Outbox(timeout=20)
    sender = threading.Thread(
        target=lambda: [outbox.put(n, [1], StageOutput()) for n in range(1, KEPT + 3)]
    )
    sender.start()
    assert outbox.answer(2, Request(KEPT + 2, KEPT + 2, wait=1)) == Answer(latest=KEPT + 1)
    assert outbox.answer(1, Request(2, 2)).step == 2
    sender.join()
    assert outbox.answer(1, Request(1, 1)) == Answer(latest=KEPT + 2)


def test_the_bytes_of_a_request_and_an_answer():
    assert Request(300, 292, 288, 20, -1).to_bytes().hex() == "01ac02a402a0021400"
    assert Answer(5, 4, 200, (b"ab",)).to_bytes().hex() == "010504c80101026162"
    with pytest.raises(PayloadError, match="limit of 20"):
        Request.from_bytes(Request(1, 1, wait=21).to_bytes())


def test_the_schedule_of_a_long_static_run_is_short():
    plan = RoundPlan(active=True, neighbours=(1, 2), senders=(1, 2), receivers=(1, 2))
    assert len(PeerSchedule.of([plan] * 10_000, ["a:1"] * 3).to_bytes()) < 200


def test_a_schedule_is_read_back():
    plan = RoundPlan(active=True, neighbours=(1,), senders=(1,), receivers=(2,))
    schedule = PeerSchedule.of([plan], ["a:0", "a:1"])
    assert PeerSchedule.from_bytes(schedule.to_bytes()) == schedule
