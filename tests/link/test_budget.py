import re

import numpy as np
import pytest
from flwr.app import RecordDict
from hypothesis import given
from hypothesis import strategies as st

from tests.federations import Federation, link_of
from tests.link.roundtrip import through
from tests.own import fixed
from thinwire_link import PayloadError, parse, shared_model
from thinwire_link.codecs.context import CodecContext
from thinwire_link.codecs.lowrank import importance, portable, threads
from thinwire_link.codecs.lowrank.blocks import blocks_of
from thinwire_link.common.errors import InputError
from thinwire_link.protocol import frames
from thinwire_link.protocol.whole import checksum

shapes = st.lists(st.lists(st.integers(1, 14), max_size=3).map(tuple), min_size=1, max_size=5)


def low_rank(rng, rows, columns, rank):
    return (rng.normal(size=(rows, rank)) @ rng.normal(size=(rank, columns))).astype(np.float32)


def error(sent, x):
    return np.sum((sent - x) ** 2) / np.sum(x**2)


def smallest(attempt):
    with pytest.raises(InputError, match="too small") as refusal:
        attempt()
    return int(re.search(r"bytes=(\d+)\)", str(refusal.value))[1])


@given(shapes, st.integers(0, 3000), st.sampled_from(["normal", "sparse", "constant", "uneven"]))
def test_any_budget_from_the_smallest_on_is_kept_and_makes_progress(shapes, extra, kind):
    rng = np.random.default_rng(extra)
    draw = {
        "normal": lambda shape: rng.normal(size=shape),
        "sparse": lambda shape: 1e-9 + (rng.random(shape) < 0.05),
        "constant": np.ones,
        "uneven": lambda shape: rng.standard_cauchy(shape) * 10.0 ** rng.integers(-9, 9),
    }[kind]
    arrays = [np.asarray(draw(shape), np.float32) for shape in shapes]
    least = smallest(lambda: parse("budget(bytes=1)").encode(arrays, 0))
    for limit in (least, least + extra // 100, least + extra):
        codec = parse(f"budget(bytes={limit})")
        payload = codec.encode(arrays, 0)
        sent = codec.decode(payload, arrays, 0)
        assert len(payload) <= limit
        flat = [np.concatenate(side, axis=None).astype(float) for side in (sent, arrays)]
        assert error(*flat) < 1


def test_more_bytes_give_less_error_and_are_used(rng):
    x = low_rank(rng, 120, 80, 80) * np.float32(0.9) ** np.arange(80, dtype=np.float32)
    errors = []
    for limit in (30, 100, 300, 1000, 3000, 10_000, 20_000):
        codec = parse(f"budget(bytes={limit})")
        payload = codec.encode([x], 0)
        assert 0.85 * limit - 4 <= len(payload) <= limit
        errors.append(error(codec.decode(payload, [x], 0)[0], x))
    assert errors == sorted(errors, reverse=True)
    assert np.array_equal(through("budget(bytes=38500)", x), x)


def test_a_ratio_is_of_the_raw_arrays(rng):
    x = low_rank(rng, 100, 100, 9)
    assert parse("budget(ratio=50)").encode([x], 0) == parse("budget(bytes=800)").encode([x], 0)


def test_on_white_noise_it_comes_near_the_rate_distortion_bound(rng):
    x = rng.normal(size=(200, 200)).astype(np.float32)
    assert error(through("budget(ratio=8)", x), x) < 2 * 2.0 ** (-2 * 4)


def test_the_bytes_go_where_the_error_is(rng):
    large, small = low_rank(rng, 90, 60, 2), 1e-3 * low_rank(rng, 90, 60, 2)
    first, second = through("budget(bytes=150)", small, large)
    assert not first.any()
    assert error(second, large) < 0.1


@pytest.mark.parametrize("on_link", [True, False])
def test_a_link_favours_small_layers_where_all_weights_move_alike(on_link, rng):
    arrays = [rng.normal(size=shape).astype(np.float32) for shape in ((400, 300), (30, 10))]
    codec = parse("budget(ratio=600)")
    payload = codec.given(CodecContext(change=arrays if on_link else ())).encode(arrays, 0)
    assert (error(codec.decode(payload, arrays, 0)[1], arrays[1]) < 0.1) == on_link


def test_a_layers_importance_falls_with_its_changes_norm_up_to_a_cap():
    arrays = [np.full((2, 2), value) for value in (16.0, 1.0, 1e-9, 0.0)]
    assert importance.of_blocks(blocks_of(arrays), arrays) == [1, 32, 256, 256]


@pytest.mark.parametrize("biased", [False, True])
def test_an_embedding_table_costs_only_the_rows_that_changed(biased, rng):
    rows, errors = low_rank(rng, 40, 32, 8), []
    for height in (2_000, 50_000):
        table = np.zeros((height, 32), np.float32)
        table[places := np.sort(rng.choice(height, 40, replace=False))] = rows
        sent = parse("budget(bytes=600)").round_trip(table, *[rows[0]] * biased)[0]
        assert not np.delete(sent, places, axis=0).any()
        errors.append(error(sent[places], rows))
    assert max(errors) < 2 * error(through("budget(bytes=500)", rows), rows) < 0.02


def test_threads_change_no_bit(rng, monkeypatch):
    arrays, codec = [low_rank(rng, 90, 60, 9) for _ in range(5)], parse("budget(bytes=900)")
    payload = codec.encode(arrays, 0)
    sent = codec.decode(payload, arrays, 0)
    monkeypatch.setattr(threads, "_MIN_VALUES", 0)
    monkeypatch.setattr(threads, "_count", lambda: 3)
    assert codec.encode(arrays, 0) == payload
    assert all(map(np.array_equal, codec.decode(payload, arrays, 0), sent))


@pytest.mark.parametrize("shape", [(3, 3, 8, 16), (16, 8, 3, 3)])
def test_kernels_of_keras_and_of_pytorch_share_a_term_with_their_bias(shape, rng):
    inputs, outputs = rng.normal(size=72), rng.normal(size=16)
    kernel = np.outer(inputs, outputs) if shape[0] == 3 else np.outer(outputs, inputs)
    arrays = [kernel.reshape(shape), outputs]
    assert [block.shape for block in blocks_of(arrays)] == [(73, 16)]
    sent = through("lowrank(rank=1, step=0.01)", *arrays)
    assert max(map(error, sent, arrays)) < 0.003


@pytest.mark.parametrize("rank", [1, 3])
def test_lowrank_has_its_rank_and_nearly_the_error_of_the_svd(rank, rng):
    x = low_rank(rng, 60, 40, 6).astype(float)
    sent, values = through(f"lowrank(rank={rank}, step=0.1)", x), np.linalg.svdvals(x)
    assert np.linalg.matrix_rank(sent, tol=1e-4) == rank
    assert error(sent, x) == pytest.approx(np.sum(values[rank:] ** 2) / np.sum(x**2), abs=0.005)


def test_memory_makes_old_directions_cheap(rng):
    left, right = rng.normal(size=(300, 4)), rng.normal(size=(4, 100))
    codec, memory = parse("budget(bytes=200)"), b""
    for seed in range(12):
        x = [left @ rng.normal(size=(4, 4)) @ right]
        in_context = codec.given(CodecContext(memory=memory))
        [sent], memory = in_context.decode_and_remember(in_context.encode(x, seed), x, seed)
    assert error(sent, x[0]) < error(through("budget(bytes=200)", x[0]), x[0]) / 4
    for damaged in (memory[:-1], memory + b"\0", memory[:1] + b"\xff" * (len(memory) - 1)):
        with pytest.raises(PayloadError):
            codec.given(CodecContext(memory=damaged)).encode(x, 0)


def test_products_do_not_depend_on_the_order_of_their_terms(rng):
    left, right, order = (
        rng.normal(size=(128, 40)),
        rng.normal(size=(128, 30)),
        rng.permutation(128),
    )
    product = portable.sum_of_products(left, right)
    assert product.tobytes() == portable.sum_of_products(left[order], right[order]).tobytes()
    np.testing.assert_allclose(product, left.T @ right, atol=1e-4)


def test_principal_rows_are_those_of_the_svd(rng):
    rows = rng.normal(size=(12, 50))
    rotated, norms = portable.principal_rows(rows)
    np.testing.assert_allclose(norms, np.linalg.svdvals(rows), rtol=1e-3)
    np.testing.assert_allclose(rotated.T @ rotated, rows.T @ rows, atol=1e-9)


def model():
    shapes = {"kernel": (60, 40), "bias": (40,), "variance": (8,), "frozen": (500,)}
    return {name: np.ones(shape, np.float32) for name, shape in shapes.items()}


def drift(shard, number, weights):
    rng = np.random.default_rng([shard, number])
    moved = {"kernel": low_rank(rng, 60, 40, 3), "bias": 1, "variance": np.float32(rng.random())}
    return {name: array + moved.get(name, 0) for name, array in weights.items()}


def budgeted(text, nodes=2, **options):
    bypass = {"exact": frozenset({"variance", "frozen"}), "frozen": frozenset({"frozen"})}
    return Federation(model(), drift, nodes, link_of(text, text, **bypass), **options)


def test_too_few_bytes_are_refused_before_training_and_too_high_a_ratio_takes_the_smallest():
    refused = budgeted("budget(bytes=9)")
    least = smallest(refused.round)
    assert not refused.received
    assert smallest(budgeted(f"budget(bytes={least - 1})").round) == least < 80
    for text in (f"budget(bytes={least})", "budget(ratio=1e9)"):
        federation = budgeted(text)
        assert all(node.bytes_up <= least for node in federation.round().traffic.values())
        assert (federation.weights["kernel"] != 1).any() or (federation.weights["bias"] != 1).any()


@pytest.mark.parametrize("limit", [75, 135, 400])
def test_no_regular_frame_exceeds_the_budget(limit):
    federation = budgeted(f"budget(bytes={limit})")
    federation.number = 122  # From round 128 on, a frame's header is longer.
    for _ in range(9):
        assert {outcome.status for outcome in federation.round().outcomes} == {"trained"}
    contents = [m.content for _, *pair in federation.grid.log for m in pair]
    sizes = [len(frames.frame_of(content)) for content in contents if frames.LINK in content]
    assert 0.9 * limit < max(sizes) <= limit


def test_a_model_with_batch_norm_is_trained_from_the_shared_one():
    federation = budgeted("budget(bytes=100)")
    federation.round()
    shared = checksum(federation.weights)
    federation.round()
    assert checksum(federation.received[2, 0]) == shared


def test_the_memory_stays_in_step_through_absence_lateness_lost_state_and_lost_replies():
    rounds = [[0, 2, 3] if number == 2 else range(5) for number in range(1, 10)]
    federation = budgeted("budget(bytes=200)", 5, absent=[4], schedule=fixed(rounds))
    grid = federation.grid
    grid.tamper = lambda shard, _, reply: None if (federation.number, shard) == (7, 3) else reply
    for number in range(1, 10):
        if number == 3:
            grid.join(4)
        if number == 6:
            grid.context(2).state = RecordDict()
        server = federation.strategy.link.shared
        expected = (checksum(federation.weights), server.memory)
        outcomes = federation.round().outcomes
        assert not [outcome for outcome in outcomes if outcome.status in ("rejected", "failed")]
        for context in (grid.context(o.shard) for o in outcomes if o.status == "trained"):
            assert (
                checksum(shared_model(context)),
                context.state["link.model.notes"]["memory"],
            ) == expected
    assert expected[1]


def away(codec="budget(bytes=300)", max_bytes=1e9):
    """Node 1 misses rounds 2 to 16, in which the model moves within a few directions."""
    rng = np.random.default_rng(0)
    left, right = rng.normal(size=(60, 3)), rng.normal(size=(3, 40))

    def train(shard, number, weights):
        turn = np.random.default_rng(number).normal(size=(3, 3))
        return {"w": (weights["w"] + left @ turn @ right).astype(np.float32)}

    rounds = [[0] if 1 < number < 17 else [0, 1] for number in range(1, 22)]
    first, link = {"w": np.zeros((60, 40), np.float32)}, link_of(codec, codec)
    federation = Federation(first, train, 2, link, schedule=fixed(rounds))
    federation.strategy.link.replicas.max_bytes = max_bytes
    for _ in range(16):
        federation.round()
    return federation


def downloaded(federation, shard=1):
    """Play a round, in which no node may fail. Return what the shard was sent."""
    start = len(federation.grid.log)
    assert not any(outcome.reason for outcome in federation.round().outcomes)
    return [frames.frame_size(m.content) for n, m, _ in federation.grid.log[start:] if n == shard]


def test_a_node_that_missed_16_steps_gets_one_of_4_budgets_and_then_keeps_up():
    federation = away()
    for limit in (4 * 300, 300, 300):
        server = federation.weights["w"]
        [size] = downloaded(federation)
        assert size <= limit
        assert error(shared_model(federation.grid.context(1))["w"], server) < 0.002


def test_a_node_with_a_replica_of_its_own_survives_a_lost_reply_and_a_lost_state():
    federation = away()
    federation.grid.tamper = lambda shard, _, reply: None if shard else reply
    federation.round()
    federation.grid.tamper = lambda shard, _, reply: reply
    assert len(downloaded(federation)) == 1
    federation.grid.context(1).state = RecordDict()
    shared = checksum(federation.weights)
    assert len(downloaded(federation)) == 2
    assert checksum(shared_model(federation.grid.context(1))) == shared


def test_beyond_the_limit_on_memory_a_node_gets_the_steps_that_it_missed():
    federation = away(max_bytes=0)
    shared = checksum(federation.weights)
    assert downloaded(federation)[0] > 12 * 300
    assert checksum(shared_model(federation.grid.context(1))) == shared


@pytest.mark.parametrize(
    ("feedback", "first", "share"), [("auto", 256, 0.6), ("auto", 0, 0.6), ("on", 256, 0)]
)
def test_a_node_trains_from_the_lookahead_and_nothing_is_lost(feedback, first, share, rng):
    step = low_rank(rng, 60, 40, 9)
    link = link_of("budget(bytes=120)", error_feedback=feedback)
    federation = Federation({"w": 0 * step + first}, lambda s, n, w: {"w": w["w"] + step}, 1, link)
    for number in range(1, 5):
        federation.round()
        shared = federation.weights["w"]
        [residual] = federation.grid.context(0).state["link.residual"].to_numpy_ndarrays()
        np.testing.assert_allclose(shared + residual - first, number * step, atol=2e-4)
    federation.round()
    if not first:  # The residual is then large beside the model, and counts only in part.
        share *= 0.08 * np.linalg.norm(shared) / np.linalg.norm(residual)
    np.testing.assert_allclose(federation.received[5, 0]["w"], shared + share * residual, atol=1e-4)
