import numpy as np
import pytest
from flwr.app import RecordDict

from strategies.consensus.peer.device import Device
from strategies.consensus.peer.mixing import PeerInfo
from strategies.consensus.peer.packets import Kind, Packet
from strategies.consensus.peer.rules import Rules
from tests.federations import link_of
from tests.link.test_contract import awkward
from tests.link.test_feedback import NEEDED, final_error
from tests.strategies.consensus.swarm import Swarm, peer_bytes
from thinwire_link import CODECS


def descending(codec, nodes=4, topology="ring", pace=0.15, **options):
    """Nodes that go `pace` of the way to goals which are 1 from the start, and 0.3 apart."""
    rng = np.random.default_rng(0)
    goals = rng.normal(size=(40, 25)) + 0.3 * rng.normal(size=(nodes, 40, 25))
    goals = goals.astype(np.float32)
    swarm = Swarm(
        nodes,
        lambda s, n, w: w + pace * (goals[s] - w),
        topology,
        codec,
        initial=0 * goals[0],
        **options,
    )
    swarm.error = lambda: np.mean(np.square(swarm.models - goals.mean(axis=0), dtype=float))
    return swarm


def assert_in_step(swarm):
    compared = 0
    for receiver in map(swarm.device, range(swarm.nodes)):
        for sender, version in receiver.versions().items():
            public = swarm.device(sender).model_packets(0).replica
            if version == public.version:
                assert receiver.replica(sender).model["w"].tobytes() == public.model["w"].tobytes()
                compared += 1
    assert compared


@pytest.mark.parametrize(
    "text", [*(NEEDED.get(name, name) for name in CODECS), "tests.own:Stochastic"]
)
def test_the_default_converges_with_every_codec(text):
    swarm = descending(text, 3)
    assert final_error(swarm, swarm.error, 20) < 0.8
    assert_in_step(swarm)


@pytest.mark.parametrize("text", ["topk(fraction=0.05)", "qsgd"])
def test_it_is_stable_where_plain_choco_is_not(text):
    plain, ours = (descending(text, pace=0.5, feedback=mode) for mode in ("on", "auto"))
    plain.run(30), ours.run(30)
    assert plain.error() > 5 > 0.8 > ours.error()


@pytest.mark.parametrize(
    "options",
    [
        {"topology": "random(neighbors=2)"},
        {"topology": "random(neighbors=2)", "max_copies": 0},
        {"message_loss": 0.3},
        {"link_loss": 0.3},
        {"active_nodes": 3},
        {"max_lag": 2, "seconds": [1, 1, 3, 1, 7], "message_loss": 0.2},
    ],
    ids=str,
)
def test_replicas_stay_in_step_and_the_repair_is_counted(options):
    swarm = descending("budget(bytes=150)", 5, **options)
    rounds = swarm.run(8)
    assert not any(outcome.reason for metrics in rounds for outcome in metrics.outcomes)
    assert_in_step(swarm)
    regular = descending("none", 5, **options).run(8)
    plain = sum(map(peer_bytes, regular))
    assert sum(n.bytes_uncompressed for m in rounds for n in m.traffic.values()) == pytest.approx(
        plain, rel=1e-3
    )
    assert sum(map(peer_bytes, rounds)) > 1.05 * 150 * plain / 4020


def test_without_faults_each_packet_is_within_the_budget():
    assert all(8 * 120 < peer_bytes(m) <= 8 * 150 for m in descending("budget(bytes=150)").run(5))


def test_a_node_that_lost_its_state_is_repaired_in_both_directions():
    swarm = descending("topk(k=600)")
    swarm.run(4)
    swarm.grid.context(1).state = RecordDict()
    rounds = swarm.run(3)
    assert peer_bytes(rounds[0]) + peer_bytes(rounds[1]) > 2 * peer_bytes(rounds[2])
    assert not any(outcome.reason for outcome in rounds[2].outcomes)
    assert swarm.device(0).versions() == {1: 3, 3: 7}
    assert swarm.device(1).versions() == {0: 7, 2: 7}
    assert_in_step(swarm)


@pytest.mark.parametrize(("codec", "most"), [("none", 1), ("sign", 3)])
def test_a_node_keeps_a_bounded_number_of_replicas(codec, most):
    swarm = descending(codec, 8, "random(neighbors=1)", max_copies=3)
    swarm.run(10)
    assert max(len(swarm.device(n).versions()) for n in range(8)) == most


@pytest.mark.parametrize("codec", ["none", "uniform(bits=4)", "budget(bytes=2000)"])
def test_shapes_and_dtypes_survive_and_integers_stay_a_nodes_own(codec):
    initial = {str(place): array for place, array in enumerate(awkward())}
    rules = Rules(link=link_of(codec))
    first, second = (Device(n, PeerInfo(), rules, initial, RecordDict()) for n in range(2))
    trained = {k: np.asarray(a + 1, a.dtype) for k, a in initial.items()}
    first.apply_training(initial, trained, 1, public=True)
    second.receive(0, first.model_packets(1).for_versions({1: 0})[0].data)
    assert second.mix(1, [0]) == 0
    for name, array in second.model.items():
        assert (array.shape, array.dtype) == (initial[name].shape, initial[name].dtype)
        assert array.dtype.kind == "f" or np.array_equal(array, initial[name])


def test_a_packet_is_pinned():
    packet, data = (
        Packet(Kind.FINAL_MODEL, PeerInfo(300, 2), b"ab"),
        bytes.fromhex("0101ac02026162"),
    )
    assert (packet.to_bytes(), Packet.from_bytes(data)) == (data, packet)
