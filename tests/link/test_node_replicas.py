import numpy as np
import pytest
from flwr.app import RecordDict

from strategies.asynchronous.staleness import Constant
from tests.federations import Asynchronous, link_of
from tests.link.test_contract import awkward
from tests.link.test_feedback import NEEDED, NOISY, distance, final_error
from thinwire_link import CODECS, Link, shared_model
from thinwire_link.common.errors import PayloadError
from thinwire_link.protocol import frames
from thinwire_link.protocol.frames import frame_size


def noisy(link, **options):
    def train(shard, number, weights):
        step = np.random.default_rng([shard, number]).normal(size=(20, 10))
        return {"w": weights["w"] + step.astype(np.float32)}

    return Asynchronous({"w": np.zeros((20, 10), np.float32)}, train, [1, 2, 3], link, **options)


def assert_mirrored(federation):
    for node, context in federation.grid.contexts.items():
        if context.state:
            replica = federation.strategy.link.replica_of(node).model
            assert shared_model(context)["w"].tobytes() == replica["w"].tobytes()


def down_frames(federation, shard):
    sent = [m for n, m, _ in federation.grid.log if n == shard and frames.LINK in m.content]
    return [frames.DownFrame.from_bytes(frames.frame_of(message.content)) for message in sent]


def test_the_replica_is_the_sum_of_the_replies_and_lacks_only_the_last_ones_error():
    def train(shard, number, weights):
        return {"w": weights["w"] + [3.0, 2.0]}

    link = link_of(downlink="topk(k=1)")
    federation = Asynchronous({"w": np.zeros(2)}, train, [1], link)
    for _ in range(4):
        federation.round()
    # The server has [3, 2], [6, 4] and [9, 6].
    held = [federation.received[number, 0]["w"].tolist() for number in (2, 3, 4)]
    assert held == [[3, 0], [3, 4], [9, 4]]


def descent(link, pace, updates=80, **options):
    """Return the squared distance, from 1, of two nodes that go `pace` of their way each time."""
    rng = np.random.default_rng(0)
    goals = (rng.normal(size=(40, 25)) + 0.1 * rng.normal(size=(2, 40, 25))).astype(np.float32)

    def descend(shard, number, weights):
        return {"w": weights["w"] + pace * (goals[shard] - weights["w"])}

    federation = Asynchronous({"w": 0 * goals[0]}, descend, [2, 3], link, **options)
    error = final_error(federation, lambda: distance(federation, goals), updates)
    assert_mirrored(federation)
    return error


@pytest.mark.parametrize("direction", ["uplink", "downlink"])
@pytest.mark.parametrize("text", [*(NEEDED.get(name, name) for name in CODECS), *NOISY])
def test_auto_converges_with_every_codec_on_either_link(text, direction):
    # A replica that gets 1% at a time is a hundred contacts behind.
    updates = 200 if text == "ternary" else 50
    assert descent(link_of(**{direction: text}), 0.15, updates) < 0.8


@pytest.mark.parametrize("text", ["topk(fraction=0.05)", "budget(bytes=60)", "qsgd"])
def test_auto_damps_where_lagging_or_noisy_replicas_would_diverge(text):
    assert descent(link_of(downlink=text, error_feedback="on"), 0.6, balance=False) > 40
    assert descent(link_of(downlink=text), 0.6, balance=False) < 0.5


@pytest.mark.parametrize("codec", ["none", "uniform(bits=4)", "tests.own:Stochastic"])
@pytest.mark.parametrize("strength", [None, 0.3])
def test_shapes_and_dtypes_survive(codec, strength):
    initial = {str(place): array for place, array in enumerate(awkward())}

    def train(shard, number, weights):
        return {
            k: np.asarray(a + 1 if a.dtype.kind != "b" else a, a.dtype) for k, a in weights.items()
        }

    federation = Asynchronous(initial, train, [1, 2], link_of(codec, codec), strength=strength)
    for _ in range(4):
        assert not any(outcome.reason for outcome in federation.round().outcomes)
    assert [(a.shape, a.dtype) for a in federation.weights.values()] == [
        (a.shape, a.dtype) for a in initial.values()
    ]


def test_each_count_is_the_length_of_frames_and_a_budget_holds_for_each():
    federation = noisy(link_of("budget(bytes=90)", "budget(bytes=70)"))
    traffic = [node for _ in range(12) for node in federation.round().traffic.values()]
    log = [(m, reply) for _, m, reply in federation.grid.log if frames.LINK in m.content]
    down, up = ([frame_size(pair[side].content) for pair in log] for side in (0, 1))
    assert sum(node.bytes_down for node in traffic) == sum(down)
    under_way = sum(frame_size(reply.content) for reply in federation.grid._replies.values())
    assert sum(up) - 2 * 90 <= sum(node.bytes_up for node in traffic) <= sum(up) - under_way
    assert (60 < max(down) <= 70, 80 < max(up) <= 90) == (True, True)


def test_uncompressed_bytes_are_those_of_the_uncompressed_run():
    plain, packed = (noisy(link_of(codec, codec)) for codec in ("none", "sign"))
    for _ in range(6):
        sent = sum(node.bytes_up + node.bytes_down for node in plain.round().traffic.values())
        assert sum(node.bytes_uncompressed for node in packed.round().traffic.values()) == sent


def test_no_two_nodes_share_rounding_noise():
    federation = noisy(link_of(downlink="qsgd(levels=9)"), size=3, active_nodes=3)
    federation.round(), federation.round(), federation.round()
    link = federation.strategy.link.settings
    assert len({link.down_seed(1, shard) for shard in (None, 0, 1, 2)}) == 4
    assert all(frame.private for frame in down_frames(federation, 0))


def test_the_loss_aware_downlink_is_weighted_by_the_decoded_steps():
    seen = []

    class Spy(link_of("lossaware").uplink.__class__):
        def write(self, vectors, seed):
            seen.append(self.context.curvature[0].tolist())
            return super().write(vectors, seed)

    def train(shard, number, weights):
        return {"w": weights["w"] + [10.0 * number, 0]}

    federation = Asynchronous({"w": np.zeros(2)}, train, [1], Link(downlink=Spy()), step=0.5)
    for _ in range(3):
        federation.round()
    np.testing.assert_allclose(np.square(seen), [[10, 0], [0.9 * 10 + 40, 0]])


def test_a_node_that_lost_its_state_or_was_replaced_catches_up():
    federation = noisy(link_of("budget(bytes=90)", "budget(bytes=90)"))
    for _ in range(6):
        federation.round()
    federation.grid.context(0).state = RecordDict()
    traffic = [node for _ in range(4) for node in federation.round().traffic.values()]
    assert [node.bytes_down > 800 for node in traffic if node.resent] == [True]
    federation.grid.leave(1)
    federation.grid.join(1)
    outcomes = [outcome for _ in range(8) for outcome in federation.round().outcomes]
    assert not any(outcome.reason for outcome in outcomes)
    assert federation.grid.context(1).state
    assert_mirrored(federation)


def test_a_damaged_update_is_rejected():
    federation = noisy(link_of("sign"))

    def damage(shard, message, reply):
        if shard == 0 and frames.LINK in reply.content:
            reply.content = frames.with_frame(reply.content, frames.frame_of(reply.content)[:-1])
        return reply

    federation.grid.tamper = damage
    first = federation.round().outcomes[0]
    assert (first.status, "checksum" in first.reason) == ("rejected", True)


def test_replicas_beyond_the_limit_go_to_disk_and_change_nothing(tmp_path):
    link = link_of("budget(bytes=90)", "budget(bytes=90)")
    free, tight = noisy(link), noisy(link, store={"max_bytes": 1700, "folder": tmp_path})
    for _ in range(14):
        free.round(), tight.round()
        assert tight.strategy.link.replicas.bytes_in_memory <= 1700
    assert free.strategy.link.replicas.bytes_in_memory > 1700
    assert tight.weights["w"].tobytes() == free.weights["w"].tobytes()
    assert list(tmp_path.glob("*/*"))
    tight.strategy.close()
    assert not list(tmp_path.iterdir())


def test_stale_updates_keep_a_variance_positive():
    def train(shard, number, weights):
        return {"w": weights["w"] + 1, "variance": weights["variance"] / 100}

    link = link_of("sign", "sign", exact=frozenset({"variance"}))
    initial = {"w": np.zeros(4), "variance": np.ones(4)}
    federation = Asynchronous(initial, train, [1, 1, 1], link, step=0.9, discount=Constant())
    for _ in range(6):
        federation.round()
        assert (federation.weights["variance"] > 0).all()


def test_a_private_frame_is_pinned_and_its_flags_belong_to_its_format():
    frame = frames.DownFrame(5, 2, 1, (b"ab",), private=True, keep=True, echo=0.5)
    data = bytes.fromhex("0330050201000000000000000000e03f02026162")
    assert (frame.to_bytes(), frames.DownFrame.from_bytes(data)) == (data, frame)
    with pytest.raises(PayloadError, match="above its limit"):
        frames.DownFrame.from_bytes(b"\x02" + data[1:])
