import numpy as np
import pytest

from strategies.delay import Delay
from strategies.parameter_server import ParameterServer
from strategies.scheduling.schedules import RoundRobin
from tests.federations import Federation, link_of


def server(train, nodes, link=None, size=1, **options):
    return Federation({"w": np.zeros(size)}, train, nodes, link, kind=ParameterServer, **options)


def statuses(metrics):
    return [(outcome.shard, str(outcome.status)) for outcome in metrics.outcomes]


def test_the_step_by_hand():
    federation = server(
        lambda s, n, w: {"w": np.array([4.0 + 8 * s])}, 2, examples=[3, 1], step=0.5
    )
    federation.round()
    assert federation.weights["w"] == 3
    federation.round()
    assert federation.weights["w"] == 4.5


@pytest.mark.parametrize("link", [None, link_of("qsgd(levels=4)", "topk(k=9)")])
def test_a_step_of_one_is_fedavg_bit_for_bit(link):
    def train(shard, number, weights):
        return {"w": weights["w"] + np.random.default_rng([shard, number]).normal(size=30)}

    examples = [5, 1, 2]
    ours = server(train, 3, link, 30, examples=examples)
    theirs = Federation({"w": np.zeros(30)}, train, 3, link, examples)
    for _ in range(3):
        ours.round(), theirs.round()
    assert ours.weights["w"].tobytes() == theirs.weights["w"].tobytes()


def test_the_order_of_the_models_does_not_matter():
    for values in ([1.0, 2.0, 9.0], [9.0, 1.0, 2.0]):
        federation = server(lambda s, n, w, v=values: {"w": np.array([v[s]])}, 3, step=0.99)
        federation.round()
        assert federation.weights["w"] == 0.99 * 4


def test_a_finished_node_rests_and_the_last_one_ends_the_run():
    federation = server(
        lambda s, n, w: {"w": w["w"] + 1}, 2, finishes=lambda shard, number: number > 2 * shard
    )
    rounds = [federation.round() for _ in range(3)]
    assert statuses(rounds[1]) == [(0, "finished"), (1, "trained")]
    assert [metrics.all_finished for metrics in rounds] == [False, False, True]


@pytest.mark.parametrize("link", [None, link_of("sign", "topk(k=1)")])
def test_the_first_to_finish_hands_over_its_model_bit_for_bit_through_any_codec(link, rng):
    models = rng.normal(size=(3, 50))
    options = {"hand_over": True, "finishes": lambda shard, number: number == 2 and shard > 0}
    federation = server(lambda s, n, w: {"w": models[s]}, 3, link, 50, **options)
    rounds = [federation.round() for _ in range(3)]
    assert federation.received[3, 0]["w"].tobytes() == models[1].tobytes()
    if link:
        assert max(node.bytes_up for node in rounds[1].traffic.values()) > 400
        assert [node.bytes_down > 400 for node in rounds[2].traffic.values()] == [True]


def test_a_hand_over_moves_by_the_step():
    options = {"hand_over": True, "step": 0.75, "finishes": lambda shard, number: shard == 1}
    federation = server(lambda s, n, w: {"w": np.array([100.0 - 96 * s])}, 2, **options)
    federation.round()
    assert federation.weights["w"] == 3


@pytest.mark.parametrize(
    ("period", "expected"),
    [(1, [1, 6, 9, 13, 16.5]), (2, [1, 2, 6.5, 7.5, 10.25])],
)
def test_a_delayed_result_joins_later_with_its_full_weight(period, expected):
    """Node 0 adds 1 to what it gets, and the delayed node 1 adds 10."""
    federation = server(lambda s, n, w: {"w": w["w"] + 1 + 9 * s}, 2, delay=Delay([1], period))
    rounds = [(federation.round(), federation.weights["w"][0]) for _ in range(5)]
    assert [weight for _, weight in rounds] == expected
    assert statuses(rounds[period - 1][0]) == [(0, "trained"), (1, "delayed")]
    assert statuses(joined := rounds[period][0]) == [(0, "trained"), (1, "trained"), (1, "delayed")]
    assert joined.outcomes[1].staleness == period


def test_the_schedule_is_for_the_nodes_that_are_not_delayed():
    options = {"delay": Delay([2], 3), "active_nodes": 1, "schedule": RoundRobin()}
    federation = server(lambda s, n, w: w, 3, **options)
    for _ in range(4):
        federation.round()
    assert sorted(federation.received) == [(1, 0), (1, 2), (2, 1), (3, 0), (4, 1), (4, 2)]
