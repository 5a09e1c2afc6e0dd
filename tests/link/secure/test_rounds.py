"""Secure aggregation on a link, with NumPy nodes."""

from dataclasses import replace

import numpy as np
import pytest
from flwr.app import Message, RecordDict
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from strategies import ParameterServer, QuantizedFedAvg
from tests.federations import Federation, link_of
from thinwire_link.common.errors import InputError
from thinwire_link.entropy.wire import Reader, varint
from thinwire_link.protocol import frames
from thinwire_link.protocol.replica import Replica
from thinwire_link.secure import Stage
from thinwire_link.secure.vectors import Parts, Scales

SUMMABLE = "summable(ratio=20)"
INITIAL = {
    "w": np.zeros((60, 40), np.float32),
    "variance": np.ones(3, np.float32),
    "count": np.array(2**60),
    "fixed": np.ones(2),
}
KINDS = {"exact": frozenset({"variance", "fixed"}), "frozen": frozenset({"fixed"})}


def stepping(shard, number, weights):
    steps = {"w": 0.01 * (shard + 1), "variance": 2.0 * shard, "count": 4 * shard, "fixed": 0}
    return {name: np.asarray(array + steps[name], array.dtype) for name, array in weights.items()}


def secure(nodes=5, codecs=(), train=stepping, **options):
    return Federation(INITIAL, train, nodes, link_of(*codecs, secure=True, **KINDS), **options)


def stage_of(message):
    return frames.note(message.content, frames.STAGE, int)


def silence(federation, gone):
    federation.grid.tamper = lambda shard, message, reply: (
        None if shard in gone and gone[shard] == stage_of(message) else reply
    )


def test_the_model_is_the_weighted_mean_of_the_survivors_by_hand():
    federation = secure(9, examples=[50, 50, 50, 1, 2, 3, 1, 2, 1])
    silence(federation, dict(enumerate(Stage)))
    statuses = [outcome.status for outcome in federation.round().outcomes]
    assert statuses == ["missing"] * 3 + ["trained"] * 6
    mean = (3 * 1 + 4 * 2 + 5 * 3 + 6 * 1 + 7 * 2 + 8 * 1) / 10
    np.testing.assert_allclose(federation.weights["w"], 0.01 * (mean + 1), atol=5e-6)
    np.testing.assert_allclose(federation.weights["variance"], 1 + 2 * mean, atol=5e-6)
    assert federation.weights["count"] == 2**60 + 22


@pytest.mark.parametrize("stage", Stage)
@pytest.mark.parametrize(("quorum", "gone"), [(1, 3), (5, 1)])
def test_below_the_threshold_a_round_is_abandoned_and_the_next_one_works(stage, quorum, gone):
    federation = secure(quorum=quorum)
    silence(federation, dict.fromkeys(range(gone), stage))
    last = federation.round().outcomes[-1]
    assert (last.status, last.metrics) == ("unused", {"num-examples": 1})
    assert "the secure sum was abandoned" in last.reason
    assert not federation.weights["w"].any()
    assert max(stage_of(message) or 0 for _, message, _ in federation.grid.log) == stage
    silence(federation, {})
    federation.round()
    np.testing.assert_allclose(federation.weights["w"], 0.03, atol=1e-5)


@pytest.mark.parametrize("codecs", [(), (SUMMABLE, SUMMABLE)])
def test_a_masked_message_is_uniform_and_fresh_though_the_update_is_zero(codecs):
    federation = secure(3, codecs, lambda shard, number, weights: weights)
    for _ in range(4):
        federation.round()
    log = federation.grid.log
    sent = [frames.frame_of(r.content) for n, m, r in log if n == 0 and stage_of(m) == Stage.MASK]
    second, fourth = (np.frombuffer(sent[n], np.uint8) for n in (1, 3))
    assert stats.chisquare(np.bincount(list(b"".join(sent)), minlength=256)).pvalue > 1e-9
    assert np.mean(second == fourth) < 0.05
    keys = [frames.frame_of(r.content)[-72:] for _, m, r in log if stage_of(m) == Stage.TRAIN]
    assert len(set(keys)) == len(keys) == 12


def test_every_byte_of_every_stage_is_counted_and_no_secret_is_kept():
    federation = secure(3, (SUMMABLE, SUMMABLE))
    traffic = federation.round().traffic.values()
    _, messages, replies = zip(*federation.grid.log, strict=True)
    assert sum(t.bytes_down for t in traffic) == sum(frames.frame_size(m.content) for m in messages)
    assert sum(t.bytes_up for t in traffic) == sum(frames.frame_size(r.content) for r in replies)
    assert not [key for key in federation.grid.context(0).state if "secure" in key]


@given(
    examples=st.lists(st.integers(1, 10**9), min_size=2, max_size=17),
    sign=st.sampled_from([-1, 1]),
    bits=st.integers(2, 12),
    first=st.booleans(),
)
def test_the_sum_cannot_overflow(examples, sign, bits, first):
    parts = Parts(link_of(f"summable(ratio=20, bits={bits})", **KINDS), Replica(INITIAL), 1)
    scales = Scales(
        parts, len(examples), sum(examples), () if first else (1e-3,) * len(parts.sizes)
    )
    huge = [np.full(size, sign * 1e30) for size in parts.sizes]
    total = sum(scales.vector(huge, count) for count in examples)
    assert scales.read_vector(Reader(scales.write_vector(total))).tolist() == total.tolist()
    assert (np.sign(total[: sum(parts.sizes)]) == sign).all()


@pytest.mark.parametrize("downlink", [SUMMABLE, "none", "budget(ratio=20)"])
@pytest.mark.parametrize("scale", [1e-4, 1e3])
def test_nodes_that_come_and_go_reach_their_mean_at_any_scale(downlink, scale, rng):
    target = scale * (rng.normal(size=(60, 2)) @ rng.normal(size=(2, 40))).astype(np.float32)

    def train(shard, number, weights):
        return weights | {"w": weights["w"] + np.float32(0.3) * (target - weights["w"])}

    federation = secure(5, (SUMMABLE, downlink), train, active_nodes=3)
    for _ in range(25):
        assert not any(outcome.reason for outcome in federation.round().outcomes)
    assert np.linalg.norm(federation.weights["w"] - target) < 0.1 * np.linalg.norm(target)


@pytest.mark.parametrize("stage", Stage)
def test_a_damaged_reply_is_a_drop_out(stage):
    def cut(shard, message, reply):
        if shard == 4 and stage_of(message) == stage:
            reply.content = frames.with_frame(reply.content, frames.frame_of(reply.content)[:-1])
        return reply

    (federation := secure()).grid.tamper = cut
    is_in = stage is Stage.UNMASK
    assert federation.round().outcomes[4].status == ("trained" if is_in else "rejected")
    np.testing.assert_allclose(federation.weights["w"], 0.03 if is_in else 0.025, atol=1e-5)


def asked(federation, stage, change):
    """Make a round in which the server changes its requests of one stage. Return the outcomes."""
    app = federation.grid.app

    def changed(message, context):
        if stage_of(message) == stage:
            shard = context.node_config["partition-id"]
            request = change(shard, Reader(frames.frame_of(message.content)))
            message.content = frames.with_frame(message.content, request)
            frames.add_note(message.content, frames.STAGE, int(stage))
        return app(message, context)

    federation.grid.app = changed
    return federation.round().outcomes


@pytest.mark.parametrize("inflated", [10**9, 5])
def test_a_node_takes_its_own_count_whatever_the_server_names(inflated):
    def change(shard, reader):
        check, nodes, _, levels, own = (reader.varint() for _ in range(5))
        numbers = (check, nodes, inflated, levels, own if shard else inflated)
        return b"".join(map(varint, numbers)) + bytes(reader.rest())

    outcomes = asked(federation := secure(), Stage.MASK, change)
    if inflated > 5:
        assert all("1 examples do not fit a sum over" in outcome.reason for outcome in outcomes)
    np.testing.assert_allclose(federation.weights["w"], 0.03 * (inflated == 5), atol=1e-5)


@pytest.mark.parametrize(("nodes", "demanded", "least"), [(5, 0, 3), (3, 3, 3), (5, 4, 4)])
def test_a_node_refuses_too_small_a_group(nodes, demanded, least):
    def change(shard, reader):
        _ = [reader.varint() for _ in range(3)]
        return bytes([least - 1, least - 1, 0]) + bytes(reader.take(64 * (least - 2)))

    federation = secure(nodes)
    federation.grid.app._mods[0].least_nodes = demanded
    outcomes = asked(federation, Stage.SHARE, change)
    assert all(f"and at least {least}" in outcome.reason for outcome in outcomes)


def test_neither_a_handshake_nor_a_bare_model_gets_round_a_demand():
    federation = Federation(INITIAL, stepping, 3, link_of())
    federation.grid.app._mods[0].least_nodes = 3
    federation.strategy = QuantizedFedAvg()
    assert {outcome.status for outcome in federation.round().outcomes} == {"rejected"}
    federation.strategy = ParameterServer()
    assert all("only into a secure sum" in each.reason for each in federation.round().outcomes)


def test_a_secure_node_gives_a_plain_server_no_update():
    federation = secure(3)
    federation.strategy = QuantizedFedAvg(
        link=replace(federation.strategy.link.settings, secure=False)
    )
    assert {outcome.status for outcome in federation.round().outcomes} == {"rejected"}
    assert max(frames.frame_size(reply.content) for *_, reply in federation.grid.log) < 80
    frames.add_note(content := frames.with_frame(RecordDict(), b"\x07"), frames.STAGE, 3)
    [reply] = federation.grid.send_and_receive(
        [Message(content, min(federation.grid.contexts), "train")]
    )
    assert "out of turn" in reply.error.reason


@pytest.mark.parametrize(
    "options",
    [{"aggregation": "median"}, {"uplink": "qsgd"}, {"asynchronous": True}, {"hand_over": True}],
)
def test_the_strategies_refuse_what_needs_single_updates(options):
    with pytest.raises(InputError, match=r"secure.aggregation"):
        ParameterServer(secure_aggregation=True, **options)


def test_nodes_need_no_settings_for_it():
    class Unaware(Federation):
        def _strategy(self, registry, link):
            return QuantizedFedAvg(registry, secure_aggregation=True)

    federation = Unaware(INITIAL, stepping, 3, link_of())
    federation.round()
    np.testing.assert_allclose(federation.weights["w"], 0.02, atol=1e-5)
    assert stage_of(federation.grid.log[-1][1]) == Stage.UNMASK
