"""The two ends of a link together, in synchronous rounds."""

import numpy as np
import pytest
from flwr.app import RecordDict

from tests.federations import Federation, link_of
from tests.own import fixed
from thinwire_link import Replica
from thinwire_link.protocol import frames
from thinwire_link.protocol.store import NodeStore
from thinwire_link.protocol.whole import checksum

HEADER = 64
"""The stated bound on an upload's header: 32 bytes, and 32 for each tensor."""


def zeros(size=400):
    return {"w": np.zeros(size, np.float32)}


def noisy_step(shard, number, weights):
    step = np.random.default_rng([shard, number]).normal(size=weights["w"].size)
    return {**weights, "w": weights["w"] + step.astype(np.float32)}


def by_shard(metrics):
    return {o.shard: metrics.traffic[o.node_id] for o in metrics.outcomes if o.node_id}


def on_the_wire(grid):
    """Return and forget the lengths of the frames that the grid carried, down and up."""
    log, grid.log = [entry for entry in grid.log if frames.LINK in entry[1].content], []
    down = sum(len(frames.frame_of(message.content)) for _, message, _ in log)
    replies = [reply for *_, reply in log if reply and reply.has_content()]
    return down, sum(len(frames.frame_of(reply.content)) for reply in replies)


def counted(metrics):
    traffic = metrics.traffic.values()
    return sum(node.bytes_down for node in traffic), sum(node.bytes_up for node in traffic)


def test_none_is_plain_fedavg_bit_for_bit():
    plain, packed = (Federation(zeros(), noisy_step, 3, link) for link in (None, link_of()))
    for _ in range(3):
        plain.round()
        packed.round()
    assert plain.weights["w"].tobytes() == packed.weights["w"].tobytes()


@pytest.mark.parametrize(
    ("text", "most"),
    [
        *((f"uniform(bits={bits})", 12_500 * bits) for bits in (32, 8, 4, 1)),
        *((text, 50_000) for text in ("qsgd(levels=7)", "scalefit(bits=4)", "sgq(bits=4)")),
        *((text, 12_500) for text in ("sign", "onebit", "budget(ratio=32)")),
    ],
)
def test_an_upload_is_as_short_as_its_bits_and_counted_as_sent(text, most):
    link = link_of(text)
    federation = Federation(zeros(100_000), noisy_step, 10, link, fraction_train=0.3)
    for _ in range(3):
        metrics = federation.round()
        uploads = [node.bytes_up for node in metrics.traffic.values()]
        assert len(uploads) == 3
        assert 0 < min(uploads) <= max(uploads) <= most + HEADER
        assert counted(metrics) == on_the_wire(federation.grid)


def test_no_arrays_cross_the_link_and_a_large_frame_travels_as_one():
    for size, expected in ((10, []), (300_000, ["link-data"])):
        federation = Federation(zeros(size), noisy_step, 1, link_of())
        federation.round()
        federation.round()
        _, message, reply = federation.grid.log[-1]
        assert list(message.content.array_records) == list(reply.content.array_records) == expected


def test_bytes_uncompressed_is_what_an_uncompressed_run_sends():
    plain, packed = (
        Federation(zeros(), noisy_step, 6, link, fraction_train=0.5)
        for link in (link_of(), link_of("topk(k=9)", "uniform(bits=3)"))
    )
    for _ in range(5):
        claimed = sum(node.bytes_uncompressed for node in packed.round().traffic.values())
        assert claimed == sum(counted(plain.round()))


def test_the_initial_model_is_sent_only_where_the_checksum_differs():
    federation = Federation(zeros(), noisy_step, 2, link_of())
    other = {"w": np.ones(400, np.float32)}
    NodeStore(federation.grid.context(1).state, "link.").put_replica("model", Replica(other))
    traffic = by_shard(federation.round())
    assert (traffic[0].bytes_down, traffic[0].resent) == (8, False)
    assert (traffic[1].bytes_down, traffic[1].resent) == (8 + 8 + 1605, True)
    assert not federation.received[1, 1]["w"].any()


def test_nodes_stay_in_step_through_absence_lateness_amnesia_and_loss():
    rounds = [[0, 2, 3] if number in (2, 3, 4) else range(5) for number in range(1, 10)]
    link = link_of("topk(k=20, bits=8)", "topk(k=20, bits=8)")
    federation = Federation(zeros(), noisy_step, 5, link, absent=[4], schedule=fixed(rounds))
    grid, history = federation.grid, {}

    def lose(shard, message, reply):
        return None if (federation.number, shard) == (7, 3) else reply

    grid.tamper = lose
    for number in range(1, 10):
        if number == 5:
            grid.join(4)
        if number == 6:
            grid.context(2).state = RecordDict()
        shared = checksum(federation.weights)
        metrics = history[number] = federation.round()
        held = {checksum(model) for (n, _), model in federation.received.items() if n == number}
        assert held == {shared}
        assert counted(metrics) == on_the_wire(grid)

    down = {n: {s: t.bytes_down for s, t in by_shard(m).items()} for n, m in history.items()}
    assert down[5][1] == down[5][4] == 8 + sum(down[n][0] - 8 for n in (2, 3, 4, 5))
    assert down[6][2] == down[6][0] + 8 + 1605
    assert down[8][3] == down[7][0] + down[8][0] - 8
    resent = [(n, s) for n, m in history.items() for s, t in by_shard(m).items() if t.resent]
    assert resent == [(6, 2)]
    assert [str(history[n].outcomes[3].status) for n in (7, 8)] == ["missing", "trained"]
    assert history[6].outcomes[2].status == "trained"


def test_a_lost_or_repeated_update_is_never_applied_twice():
    link = link_of("topk(k=1)", "topk(k=1)")
    federation = Federation(zeros(1), lambda s, n, w: {"w": w["w"] + 2 * s + 1}, 2, link)
    seen = []

    def lose_then_replay(shard, message, reply):
        if shard == 1 and frames.LINK in message.content:
            seen.append(reply.content)
            if federation.number == 2:
                return None
            if federation.number == 3:
                reply.content = seen[0]
        return reply

    federation.grid.tamper = lose_then_replay
    reasons = [federation.round().outcomes[1].reason for _ in range(4)]
    assert reasons == ["", "no reply in time", "the update is from round 1", ""]
    assert federation.weights["w"].tolist() == [2 + 1 + 1 + 2]


def test_a_long_absence_costs_one_model_and_the_server_keeps_no_more():
    rounds = [[0, 1], *[[0]] * 12, [0, 1]]
    link = link_of(downlink="uniform(bits=8)")
    federation = Federation(zeros(), noisy_step, 2, link, schedule=fixed(rounds))
    traffic = [by_shard(federation.round()) for _ in rounds][-1]
    assert (traffic[1].bytes_down, traffic[1].resent) == (8 + 1605, False)
    assert sum(map(len, federation.strategy.link.shared.steps)) < 1605


def test_the_downlink_sends_later_what_it_drops():
    step = np.array([3, 2], np.float32)
    link = link_of(downlink="topk(k=1)")
    federation = Federation(zeros(2), lambda s, n, w: {"w": w["w"] + step}, 2, link)
    models = [(federation.round(), federation.weights["w"].tolist())[1] for _ in range(3)]
    assert models == [[3, 0], [3, 4], [9, 4]]


def test_a_node_resumes_from_its_own_residual():
    steps = {0: [9, 0, 8], 1: [0, 7, 6], 2: [3, 2, 0], 3: [5, 0, 4]}
    rounds = [[0, 1, 2, 3], [0, 1], [3], [2]]

    def train(shard, number, weights):
        return {"w": weights["w"] + np.array(steps[shard], np.float32)}

    federation = Federation(zeros(3), train, 4, link_of("topk(k=1)"), schedule=fixed(rounds))
    for _ in range(3):
        federation.round()
    before = federation.weights["w"]
    federation.round()
    assert (federation.weights["w"] - before).tolist() == [0, 2 + 2, 0]


def test_no_two_nodes_or_rounds_share_rounding_noise():
    def payloads(seed):
        link = link_of("tests.own:Stochastic(step=1)", error_feedback="off", seed=seed)
        federation = Federation(zeros(), lambda s, n, w: {"w": w["w"] + 0.5}, 3, link)
        federation.round()
        federation.round()
        replies = [reply for *_, reply in federation.grid.log if frames.LINK in reply.content]
        return [frames.UpFrame.from_bytes(frames.frame_of(r.content)).payload for r in replies]

    assert payloads(0) == payloads(0)
    assert len({*payloads(0), *payloads(1)}) == 12


def test_exact_arrays_bypass_the_codec_and_travel_only_when_changed():
    initial = zeros() | {"variance": np.full(4, 1e-4, np.float32), "frozen": np.ones(9999)}

    def train(shard, number, weights):
        variance = np.array([1e-4, 1e-9, 3, shard], np.float32)
        return noisy_step(shard, number, weights) | {"variance": variance}

    link = link_of("uniform(bits=1)", "uniform(bits=1)", exact=frozenset({"variance", "frozen"}))
    federation = Federation(initial, train, 2, link)
    federation.round()
    assert max(counted(federation.round())) < 2 * 200
    assert (
        federation.received[2, 0]["variance"].tolist() == np.float32([1e-4, 1e-9, 3, 0.5]).tolist()
    )
    assert federation.received[2, 0]["frozen"].all()


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda frame: frame[:-3], "cut or altered"),
        (lambda frame: frame + bytes(100_000), "the limit is"),
        (lambda frame: b"\x07" + frame[1:], "has format 7"),
        (lambda frame: b"", "cut short"),
        (lambda frame: "text", "carries no payload"),
    ],
)
def test_a_damaged_upload_is_rejected_and_the_round_goes_on(damage, reason):
    def tamper(shard, message, reply):
        if shard == 0 and frames.LINK in reply.content:
            reply.content[frames.LINK]["f"] = damage(reply.content[frames.LINK]["f"])
        return reply

    federation = Federation(zeros(), noisy_step, 2, link_of("uniform(bits=4)"))
    federation.grid.tamper = tamper
    first, second = federation.round().outcomes
    assert (first.status, second.status) == ("rejected", "trained")
    assert reason in first.reason


@pytest.mark.parametrize("text", ["budget(ratio=1000)", "nested"])
def test_the_servers_memory_does_not_grow_with_the_number_of_updates(text, rng):
    model = {"w": rng.normal(size=(500, 400)).astype(np.float32)}
    few, many = (
        Federation({"w": 0 * model["w"]}, lambda *_: model, nodes, link_of(text)).aggregation_peak()
        for nodes in (4, 12)
    )
    assert many[0] < few[0] + model["w"].nbytes
    assert [outcome.status for outcome in many[1].outcomes] == ["trained"] * 12


def test_a_frame_with_extras_by_hand():
    frame = frames.DownFrame(1, 0, 0, whole=b"all", assisted=True, handshake=b"hi", memory=b"m")
    assert frame.to_bytes() == b"\x02\x0d\x01\x00\x00\x00\x00\x00\x02hi\x01m\x00all"
    assert frames.DownFrame.from_bytes(frame.to_bytes()) == frame


def test_frames_by_hand():
    down = frames.DownFrame(300, 2, 0x04030201, steps=(b"ab", b"c"))
    assert down.to_bytes() == b"\x01\xac\x02\x02\x01\x02\x03\x04\x03\x02ab\x01c"
    whole = frames.DownFrame(1, 0, 0, whole=b"all")
    assert whole.to_bytes() == b"\x01\x01\x00\x00\x00\x00\x00\x00all"
    assert [frames.DownFrame.from_bytes(f.to_bytes()) for f in (down, whole)] == [down, whole]
    assert frames.UpFrame(5, 3, b"xyz").to_bytes() == b"\x01\x05\x03xyz"
