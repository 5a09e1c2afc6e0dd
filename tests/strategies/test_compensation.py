import numpy as np
import pytest

from strategies.asynchronous.staleness import Constant
from tests.federations import Asynchronous, link_of
from tests.link.test_node_replicas import assert_mirrored, noisy
from thinwire_link.common import records
from thinwire_link.protocol import frames

PLAIN = {"step": 1.0, "discount": Constant(), "balance": False}


def stepping(steps, seconds, strength, **options):
    def train(shard, number, weights):
        return {"w": weights["w"] + steps[shard]}

    return Asynchronous({"w": np.zeros(1)}, train, seconds, strength=strength, **PLAIN | options)


def models(federation, rounds):
    return [(federation.round(), federation.weights["w"][0])[1] for _ in range(rounds)]


def test_by_hand():
    # Node 1's δ = −2 meets a drift of 3, and becomes −2 − ¼·4·3. Node 0's next meets those −5.
    assert models(stepping([3.0, -2.0], [2, 3], 0.25), 3) == [3, -2, -2 + 3 + 0.25 * 9 * 5]


def test_without_strength_it_is_asynchronous_sgd():
    def descend(shard, number, weights):
        return {"w": weights["w"] + 0.25 * (shard - weights["w"])}

    plain, held = (
        models(Asynchronous({"w": np.ones(1)}, descend, [2, 3, 7], strength=strength, **PLAIN), 15)
        for strength in (None, 0.0)
    )
    assert held == pytest.approx(plain)


def test_what_arrives_during_an_upload_counts_towards_the_next_staleness():
    # Both ask for the drift at once. So node 1 trains on without node 0's first update.
    federation = stepping([1.0, 10.0], [1, 1], 0.0, rate=800)
    used = [o for _ in range(4) for o in federation.round().outcomes if o.status == "trained"]
    assert federation.received[2, 1]["w"] == 10
    assert [(o.shard, o.staleness) for o in used] == [(0, 0), (1, 1), (0, 1), (1, 2)]


def test_one_node_is_plain_sgd():
    federation = Asynchronous({"w": np.ones(1)}, lambda s, n, w: {"w": w["w"] / 2}, [1], strength=9)
    assert models(federation, 3) == [0.5, 0.25, 0.125]


def test_after_another_upload_the_next_reply_is_that_step_alone():
    link = link_of("topk(fraction=1)", "topk(fraction=1)")
    federation = stepping([3.0, -2.0], [2, 3], 0.0, link=link)
    models(federation, 3)
    sent = [m for shard, m, _ in federation.grid.log if shard == 0 and frames.LINK in m.content]
    found = [frames.DownFrame.from_bytes(frames.frame_of(message.content)) for message in sent]
    assert [(frame.echo, len(frame.steps)) for frame in found] == [(0, 0), (0, 0), (1, 0), (0, 1)]
    assert link.downlink.decode(found[3].steps[0], [np.zeros(1)], 0) == [-2]


def test_a_node_adds_its_own_step_with_the_weight_that_the_server_gave_it():
    federation = stepping([8.0], [1], 0.0, step=0.25)
    assert models(federation, 2) == [2, 4]
    assert federation.received[2, 0]["w"] == 2


@pytest.mark.parametrize("codec", ["none", "qsgd(levels=2)", "sgq", "budget(bytes=150)"])
@pytest.mark.parametrize("options", [{}, {"size": 2}, {"active_nodes": 2}])
def test_the_mirror_is_always_what_the_node_holds(codec, options):
    federation = noisy(link_of(codec, codec), strength=0.3, **options)
    for _ in range(8):
        assert not any(node.resent for node in federation.round().traffic.values())
        assert_mirrored(federation)


def test_a_node_that_has_lost_its_step_says_so_and_goes_on():
    federation = stepping([1.0, 10.0], [2, 3], 0.0)
    federation.round()
    federation.grid.context(1).state = records.RecordDict()
    outcomes = [outcome for _ in range(4) for outcome in federation.round().outcomes]
    assert [o.reason for o in outcomes if o.reason] == ["the node has lost the step that it held"]
    assert federation.weights["w"] > 10
