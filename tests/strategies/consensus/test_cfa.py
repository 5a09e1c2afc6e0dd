import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strategies.consensus import messages
from strategies.consensus.messages import StageRequest
from strategies.consensus.peer.disagreement import disagreement, sketch
from strategies.consensus.peer.mixing import MIXINGS
from strategies.scheduling.schedules import Window
from tests.federations import Federation
from tests.strategies.consensus.swarm import Swarm, holding, peer_bytes
from thinwire_link.protocol import frames


def test_a_ring_of_four():
    swarm = holding([0, 3, 6, 9])
    swarm.round()
    assert swarm.models == pytest.approx([4, 3, 6, 5])
    swarm.run(12)
    assert swarm.models == pytest.approx([4.5] * 4, abs=1e-5)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [6, 12, 18]),
        ({"step": 0.5}, [3, 12, 21]),
        ({"mixing": MIXINGS["metropolis"]}, [4, 12, 20]),
        ({"mixing": MIXINGS["data-size"], "examples": [1, 3, 4]}, [9, 16.5, 132 / 7]),
    ],
)
def test_the_weights_by_hand_on_a_line(options, expected):
    swarm = holding([0, 12, 24], "line", **options)
    swarm.round()
    assert swarm.models == pytest.approx(expected)


def test_one_neighbour_gives_the_midpoint():
    swarm = holding([0, 2, 10], "directed-ring")
    swarm.round()
    assert swarm.models.tolist() == [5, 1, 6]


@settings(max_examples=15)
@given(
    st.lists(st.integers(-9, 9), min_size=2, max_size=6),
    st.sampled_from(["ring", "star", "grid", "random(neighbors=2)"]),
    st.sampled_from(list(MIXINGS)),
)
def test_equal_models_stay_and_others_stay_within_their_range(values, topology, mixing):
    swarm = holding([[value, 7] for value in values], topology, mixing=MIXINGS[mixing])
    swarm.run(2)
    assert (swarm.models[:, 1] == 7).all()
    assert min(values) <= swarm.models[:, 0].min() <= swarm.models[:, 0].max() <= max(values)


def test_metropolis_keeps_the_mean_and_shrinks_the_disagreement_by_the_second_eigenvalue(rng):
    swarm = holding(values := rng.normal(size=(5, 3)), "star", mixing=MIXINGS["metropolis"])
    for number in range(1, 6):
        swarm.round()
        np.testing.assert_allclose(swarm.models.mean(axis=0), values.mean(axis=0))
        # Each leaf keeps 4/5 of its own.
        assert swarm.models.std(axis=0).max() <= 0.8**number * values.std(axis=0).max()


def test_a_complete_graph_with_plain_means_is_unweighted_fedavg(rng):
    goals = rng.normal(size=(4, 6))
    swarm = Swarm(4, lambda s, n, w: np.tanh(w + goals[s]), "complete", initial=np.zeros(6))
    federation = Federation(
        {"w": np.zeros(6)}, lambda s, n, w: {"w": np.tanh(w["w"] + goals[s])}, 4
    )
    for _ in range(5):
        swarm.round(), federation.round()
    np.testing.assert_allclose(swarm.models, [federation.weights["w"]] * 4)


def test_an_idle_node_keeps_its_model_and_is_mixed_only_within_the_lag():
    options = {"active_nodes": 2, "schedule": Window()}
    for lag, expected in ((0, [3, 3, 3]), (1, [3, 2, 3])):
        swarm = Swarm(
            3,
            lambda s, n, w: [6.0 * s] if n == 1 else w + 3.0 * (s == 2),
            "line",
            max_lag=lag,
            **options,
        )
        _, second = swarm.run(2)
        assert swarm.models == pytest.approx(expected)
        assert [outcome.staleness for outcome in second.outcomes] == [0, lag, 0]


def test_a_node_without_data_passes_models_on():
    swarm = holding([9, 1000, 0], "line", examples=[1, 0, 1], mixing=MIXINGS["data-size"])
    assert [str(outcome.status) for outcome in swarm.round().outcomes][1] == "empty"
    assert swarm.models.tolist() == [9, 4.5, 0]


def test_nan_and_a_wrong_shape_are_left_out_and_recorded():
    values = [[1.0], [np.nan], [2.0], [5.0, 5.0], [9.0]]
    swarm = Swarm(5, lambda s, n, w: values[s], "complete")
    outcomes = swarm.round().outcomes
    assert swarm.models[[0, 2, 4]] == pytest.approx([4] * 3)
    assert {o.shard: (o.status, o.reason) for o in outcomes if o.reason} == {
        1: ("rejected", "array w holds NaN or infinity"),
        3: ("rejected", "array w has shape (2,), not (1,)"),
    }


@pytest.mark.parametrize("forged", [b"", b"\x07", b"\x01\x00\x01\x02" + b"\x01" * 40])
def test_a_neighbour_refuses_a_damaged_packet_and_names_its_sender(forged):
    swarm = holding([0, 3, 600], "complete")

    def tamper(shard, message, reply):
        if shard == 2 and frames.LINK in reply.content:
            items = [(to, forged) for to, _ in messages.items_of(reply.content, 3)]
            reply.content = messages.with_items(reply.content, items)
        return reply

    swarm.grid.tamper = tamper
    assert swarm.round().outcomes[2].reason.startswith("node 0 refused its packet: ")
    assert swarm.models[:2].tolist() == [1.5, 1.5]


def test_the_relay_carries_the_bytes_as_they_are_and_counts_each_link():
    swarm = holding(np.eye(4), "star")
    metrics = swarm.round()
    log = [(s, m, reply) for s, m, reply in swarm.grid.log if StageRequest.key in m.content]
    sent = {
        (s, n): data for s, _, r in log for to, data in messages.items_of(r.content, 4) for n in to
    }
    got = {(j, s): data for s, m, _ in log for (j,), data in messages.items_of(m.content, 4)}
    assert sent == got
    assert sorted(got) == [(0, 1), (0, 2), (0, 3), (1, 0), (2, 0), (3, 0)]
    assert peer_bytes(metrics) == sum(map(len, got.values()))


@pytest.mark.parametrize("lag", [0, 1, 3])
def test_no_mixed_model_is_older_than_the_lag(lag):
    """Node n publishes its round at place n, so node 0's mean shows which round it has of each."""

    def train(shard, number, w):
        return number * np.eye(3)[shard]

    swarm = Swarm(3, train, "complete", initial=np.zeros(3), max_lag=lag, seconds=[1, 1, 10])
    for number in range(1, 9):
        metrics = swarm.round()
        # Round 1 waits for the slow node. Its model then ages until it is `lag` rounds old.
        age = min(number - 1, lag)
        assert 3 * swarm.models[0] == pytest.approx([number, number, number - age])
        assert metrics.outcomes[0].staleness == age
        assert metrics.simulated_seconds == pytest.approx(10)
    assert swarm.strategy.links.times[0] == pytest.approx(10 * (8 - lag))


@pytest.mark.parametrize("codec", ["none", "sign"])
def test_a_finished_nodes_model_is_copied_bit_for_bit_down_a_line(codec, rng):
    best = 100 + rng.normal(size=20)
    swarm = Swarm(
        4,
        lambda s, n, w: 2 * best if s == 0 else 0 * w,
        "line",
        codec,
        initial=np.zeros(20),
        good=lambda w: w.mean() > 90,
        hand_over=True,
    )
    rounds = swarm.run(4)
    assert [metrics.all_finished for metrics in rounds] == [False] * 3 + [True]
    assert len({model.tobytes() for model in swarm.models}) == 1
    assert [str(o.status) for o in rounds[2].outcomes] == ["finished"] * 2 + ["trained"] * 2


def test_without_a_hand_over_a_finished_model_is_mixed_and_sent_once():
    swarm = holding([12, 0, 0], "line", good=lambda w: w[0] == 6)
    sent = [peer_bytes(metrics) for metrics in swarm.run(3)]
    assert swarm.models == pytest.approx([6, (6 + 10 / 3 + 2) / 3, (10 / 3 + 2) / 2])
    assert [4 * count / sent[0] for count in sent] == [4, 3, 2]


def test_lost_links_carry_nothing_and_lost_messages_count():
    whole, cut, lossy = (
        holding([0, 3, 6, 9], **options) for options in ({}, {"link_loss": 1}, {"message_loss": 1})
    )
    sent = [peer_bytes(swarm.round()) for swarm in (whole, cut, lossy)]
    assert sent[0] == sent[2] > sent[1] == 0
    assert cut.models.tolist() == lossy.models.tolist() == [0, 3, 6, 9]


def test_a_sketch_keeps_distances(rng):
    models = rng.normal(size=(4, 50_000)) + 30
    exact = np.sqrt(models.var(axis=0).sum())
    assert disagreement([sketch({"w": w}, 0) for w in models]) == pytest.approx(exact, rel=0.03)
