"""`auto`: each sender finds its own budget."""

import logging

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg

from tests.federations import Asynchronous, Federation, link_of
from tests.link.test_two_lines import GOAL, distance, federate, learn
from thinwire_link import Compressed
from thinwire_link.codecs.context import CodecContext
from thinwire_link.common.errors import InputError
from thinwire_link.common.reports import round_budget
from thinwire_link.protocol import steering
from thinwire_link.protocol.steering import Steering

LARGE = {"w": np.full((80, 60), 1000, np.float32)}
"""Beside this model every residual is small, so only the lag steers."""


def wandering(rank):
    """Return a training whose changes are new in each round, and of this rank."""

    def train(shard, number, weights):
        rng = np.random.default_rng([shard, number])
        change = rng.normal(size=(80, rank)) @ rng.normal(size=(rank, 60))
        return {"w": weights["w"] + change.astype(np.float32)}

    return train


def budgets(federation, rounds):
    return [round_budget(federation.round().traffic.values()) for _ in range(rounds)]


@pytest.mark.parametrize(
    ("context", "interval", "aim"),
    [
        (CodecContext(rounds=26, server_round=9), 1, 1.1),
        (CodecContext(rounds=52, server_round=30), 2, 1.1),
        (CodecContext(rounds=3, server_round=1), 1, 0.25),
        (CodecContext(rounds=1000, server_round=500), 1, 3),
        (CodecContext(rounds=1000, server_round=500, patience=4), 1, 0.495),
        (CodecContext(server_round=26), 1, 1.1),
    ],
)
def test_the_lag_that_is_aimed_for(context, interval, aim):
    assert Steering(interval=interval).excess(2 * aim, context) == pytest.approx(2)


@pytest.mark.parametrize("patience", [1, 2, 5, 10])
def test_what_was_waiting_is_sent_before_the_patience_runs_out(patience):
    context = CodecContext(rounds=10**6, server_round=10**5, patience=patience)
    lag = 1 / Steering().excess(1, context)
    assert (lag**2 / (1 + lag**2)) ** (patience + 1) < 0.05


def test_the_lag_of_nothing_is_none_and_that_of_an_empty_message_is_large():
    assert steering.lag([np.zeros(3)], [np.zeros(3)]) is None
    assert steering.lag([np.ones(3)], [np.zeros(3)]) == pytest.approx(100)


def test_richer_changes_and_shorter_runs_get_more_bytes():
    def last(rank, rounds):
        federation = Federation(LARGE, wandering(rank), 2, link_of("auto", "auto", rounds=rounds))
        found = budgets(federation, 6)
        assert not any(needed for _, needed in found)
        return found[-1][0]

    assert last(40, 10) > 1.5 * last(1, 10)
    assert last(40, 10) > 2 * last(40, 30)


def test_the_residual_settles_at_the_lag():
    federation = Federation(LARGE, wandering(20), 1, link_of(downlink="auto", rounds=26))
    budgets(federation, 11)
    before = federation.weights["w"]
    federation.round()
    [residual] = federation.strategy.link.feedback.residual
    lag = np.linalg.norm(residual) / np.linalg.norm(federation.weights["w"] - before)
    assert lag == pytest.approx(1.1, rel=0.2)


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize(
    ("text", "allowance"), [("auto(max_bytes=150)", 0), ("auto", 150), ("budget(bytes=150)", 0)]
)
def test_a_limit_holds_for_each_frame_and_is_reported(text, allowance, asynchronous):
    link = link_of(text, text, rounds=10, allowance=allowance)
    kind, nodes = (Asynchronous, [1]) if asynchronous else (Federation, 2)
    federation = kind(LARGE, wandering(20), nodes, link)
    for _ in range(4):
        traffic = federation.round().traffic.values()
        assert all(node.bytes_up <= 150 and node.bytes_down <= 150 for node in traffic)
    budget, needed = round_budget(traffic)
    assert 130 < budget <= 150
    assert needed >= 3 * 130


def test_replicas_on_disk_keep_their_steering(tmp_path):
    link = link_of("auto", "auto", rounds=20)
    stores = {}, {"max_bytes": 0, "folder": tmp_path}
    runs = [Asynchronous(LARGE, wandering(5), [2, 3], link, store=store) for store in stores]
    assert budgets(runs[0], 8) == budgets(runs[1], 8)


def test_a_node_that_changes_nothing_keeps_its_budget():
    def train(shard, number, weights):
        return weights if number < 3 else wandering(20)(shard, number, weights)

    found = budgets(Federation(LARGE, train, 1, link_of("auto", "auto", rounds=10)), 3)
    assert found[1][0] < 30
    assert found[2][0] > 500


@pytest.mark.parametrize(
    ("link", "message"),
    [
        (link_of("auto", error_feedback="off"), "uplink: auto .* needs error feedback"),
        (link_of(downlink="auto(max_bytes=9)"), r"downlink: .* is auto\(max_bytes=\d+\)"),
    ],
)
def test_what_cannot_work_is_refused(link, message):
    with pytest.raises(InputError, match=message):
        link.check_fits(LARGE)


@pytest.mark.parametrize(("codec", "is_held_back"), [((), False), (("auto(max_bytes=50)",), True)])
def test_two_lines_need_no_number_and_say_if_a_cap_holds_them_back(codec, is_held_back, caplog):
    strategy = Compressed(FedAvg(fraction_evaluate=0), *codec)
    with caplog.at_level(logging.WARNING, "flwr"):
        model, _ = federate({"kernel": 0 * GOAL}, learn, strategy)
    assert ("holds learning back" in caplog.text) == is_held_back
    assert is_held_back or distance(model["kernel"]) < 0.01
    assert strategy.bytes_up < 3 * 12 * GOAL.nbytes / 20


def test_what_is_unsent_stays_small_beside_the_model():
    model = {"w": np.full((80, 60), 10, np.float32)}
    federation = Federation(model, wandering(20), 1, link_of(downlink="auto", rounds=60))
    budgets(federation, 20)
    exact = model
    for number in range(1, 21):
        exact = wandering(20)(0, number, exact)
    unsent = np.linalg.norm(exact["w"] - federation.weights["w"]) / np.linalg.norm(exact["w"])
    assert unsent == pytest.approx(steering.DOWNLINK_RADIUS, rel=0.3)


@pytest.mark.parametrize(("residual", "lookahead"), [(5, 0.6 * 5), (50, 0.6 * 8)])
def test_a_lookahead_counts_a_residual_up_to_the_radius(residual, lookahead):
    start = link_of("budget(bytes=50)").start_of_training(
        {"w": np.float32([100, 0])}, [np.float32([0, residual])]
    )
    assert start["w"].tolist() == pytest.approx([100, lookahead])
