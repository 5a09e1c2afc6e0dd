"""Frozen arrays travel only to a node that lacks them, and count in no ratio."""

import numpy as np
import pytest
from flwr.app import RecordDict

from strategies.consensus.peer.device import Device
from strategies.consensus.peer.mixing import PeerInfo
from strategies.consensus.peer.rules import Rules
from strategies.parameter_server import ParameterServer
from tests.federations import Asynchronous, Federation, link_of
from thinwire_link import PayloadError, Replica
from thinwire_link.protocol.store import NodeStore
from thinwire_link.protocol.whole import decode_whole, encode_whole, whole_size

HEAD = {"w": np.zeros((40, 25), np.float32)}
MODEL = {"base": np.linspace(1, 2, 30_000), **HEAD}
BASE = frozenset({"base"})


def frozen_link(codec):
    return link_of(codec, codec, exact=BASE, frozen=BASE, record_rates=True)


def train(shard, number, weights):
    step = np.random.default_rng([shard, number]).normal(size=(40, 25)).astype(np.float32)
    return weights | {"w": weights["w"] + step}


def in_rounds(link, model=MODEL, **options):
    return Federation(model, train, 3, link, **options)


def asynchronous(link, model=MODEL):
    return Asynchronous(model, train, [1, 1, 1], link, size=3)


def traffic(federation, rounds=3):
    return [node for _ in range(rounds) for node in federation.round().traffic.values()]


def sent(nodes):
    return sum(node.bytes_up + node.bytes_down for node in nodes)


def test_a_payload_without_the_frozen_arrays_has_format_3_and_the_earlier_one_is_read():
    payload = encode_whole(MODEL, BASE)
    assert payload == b"\x03" + encode_whole(HEAD)
    assert len(payload) == whole_size(MODEL, BASE) == 1 + 1 + 4000 + 4
    other = {name: array + 1 for name, array in MODEL.items()}
    np.testing.assert_equal(decode_whole(payload, other, BASE), other | HEAD)
    np.testing.assert_equal(decode_whole(encode_whole(MODEL), other, BASE), MODEL)
    with pytest.raises(PayloadError, match="format 3"):
        decode_whole(payload, MODEL)


@pytest.mark.parametrize("make", [in_rounds, asynchronous])
def test_the_uncompressed_bytes_are_those_of_a_run_that_leaves_the_base_out(make):
    plain, alone = make(frozen_link("none")), make(link_of(), HEAD)
    nodes, coded = traffic(plain), traffic(make(frozen_link("topk(k=9)")))
    assert sent(nodes) == sum(node.bytes_uncompressed for node in nodes)
    assert sent(nodes) == sum(node.bytes_uncompressed for node in coded)
    assert sent(nodes) == pytest.approx(sent(traffic(alone)), rel=1 / 4000)
    np.testing.assert_equal(plain.weights, MODEL | alone.weights)


def test_a_ratio_refers_to_the_arrays_that_are_not_frozen():
    nodes = traffic(in_rounds(frozen_link("budget(ratio=20)")), 2)
    assert 150 < max(max(node.bytes_up, node.bytes_down) for node in nodes) <= 4000 / 20


@pytest.mark.parametrize("make", [in_rounds, asynchronous])
@pytest.mark.parametrize("codec", ["none", "topk(k=9)"])
def test_a_node_with_another_base_is_sent_all_of_the_model_once(make, codec):
    federation = make(frozen_link(codec))
    traffic(federation, 2)
    store = NodeStore(federation.grid.context(1).state, "link.")
    held = store.replica("model", {})
    store.put_replica("model", Replica(held.model | {"base": 0 * MODEL["base"]}, held.version))
    assert sum(node.bytes_down > MODEL["base"].nbytes for node in traffic(federation)) == 1
    assert (store.arrays("model")["base"] == MODEL["base"]).all()


def test_a_hand_over_leaves_the_base_out():
    options = {"kind": ParameterServer, "hand_over": True, "finishes": lambda n, _: n == 1}
    nodes = traffic(in_rounds(frozen_link("sign"), **options), 2)
    assert 4000 < max(n.bytes_up for n in nodes) < max(n.bytes_down for n in nodes) < 4020


@pytest.mark.parametrize("codec", ["none", "topk(k=9)"])
def test_a_neighbour_gets_the_base_only_when_it_is_out_of_step(codec):
    rules, other = Rules(link=frozen_link(codec)), MODEL | {"base": 0 * MODEL["base"]}
    sender, same, different = (
        Device(shard, PeerInfo(), rules, initial, RecordDict())
        for shard, initial in enumerate([MODEL, MODEL, other])
    )
    sender.apply_training(MODEL, train(0, 1, MODEL), 1, public=True)
    (packet,) = sender.model_packets(1).for_versions({1: 0, 2: 0})
    assert len(packet.data) <= packet.uncompressed == 4 + 8 + 4006
    same.receive(0, packet.data)
    with pytest.raises(PayloadError):
        different.receive(0, packet.data)
    (packet,) = sender.model_packets(1).for_versions({2: different.versions()[0]})
    different.receive(0, packet.data)
    assert different.replica(0).checksum == same.replica(0).checksum
