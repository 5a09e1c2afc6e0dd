import numpy as np
import pytest

from strategies.aggregation import Median
from strategies.asynchronous import staleness
from strategies.scheduling.schedules import RoundRobin
from tests.federations import Asynchronous, Federation, link_of
from thinwire_link.common import records
from thinwire_link.common.errors import InputError

PLAIN = {"step": 1.0, "discount": staleness.Constant(), "balance": False}


def adding(seconds, link=None, **options):
    """Node i adds 10ⁱ to what it is sent."""
    return Asynchronous(
        {"w": np.zeros(1)}, lambda s, n, w: {"w": w["w"] + 10.0**s}, seconds, link, **options
    )


def history(federation, rounds):
    """Return each round's seconds, (shard, status, staleness) of those that came, and model."""
    found = []
    for _ in range(rounds):
        metrics = federation.round()
        came = [o for o in metrics.outcomes if o.status not in ("busy", "idle")]
        events = [(o.shard, str(o.status), o.staleness) for o in came]
        found.append((pytest.approx(metrics.simulated_seconds), events, federation.weights["w"][0]))
    return found


def test_updates_count_in_the_order_of_the_clock_and_nodes_go_on_at_once():
    federation = adding([2, 5], **PLAIN)
    assert history(federation, 5) == [
        (2, [(0, "trained", 0)], 1),
        (2, [(0, "trained", 0)], 2),
        (1, [(1, "trained", 2)], 12),
        (1, [(0, "trained", 1)], 13),
        (2, [(0, "trained", 0)], 14),
    ]
    sent = {key: model["w"][0] for key, model in federation.received.items()}
    assert sent == {(1, 0): 0, (1, 1): 0, (2, 0): 1, (3, 0): 2, (2, 1): 12, (4, 0): 13}


def test_a_discount_and_the_example_counts_weigh_an_update():
    federation = adding([2, 7], step=0.5, examples=[1, 3], balance=False)
    # Node 1 comes fourth, three steps late: 0.5 · (1 + 3)^−½ · 3/2 · 10.
    assert [weight for *_, weight in history(federation, 4)] == [0.25, 0.5, 0.75, 0.75 + 3.75]


def test_an_update_above_the_cap_is_recorded_and_dropped():
    assert history(adding([2, 5], max_staleness=1, **PLAIN), 3)[2] == (
        2,
        [(0, "trained", 0), (1, "stale", 2)],
        3,
    )


def test_a_buffer_takes_the_mean_and_may_hold_one_node_twice():
    assert history(adding([2, 5], size=2, **PLAIN), 2) == [
        (4, [(0, "trained", 0), (0, "trained", 0)], 1),
        (2, [(0, "trained", 0), (1, "trained", 1)], 6.5),
    ]


def test_a_median_works_within_the_buffer():
    federation = adding([1, 1, 1], size=3, aggregation=Median(), examples=[1, 1, 500], **PLAIN)
    assert history(federation, 1)[0][2] == 10


def test_one_full_buffer_of_equal_nodes_is_a_round_of_fedavg(rng):
    models, examples = rng.normal(size=(3, 9)), [1, 2, 7]
    arguments = ({"w": rng.normal(size=9)}, lambda s, n, w: {"w": models[s]})
    ours = Asynchronous(*arguments, [1, 1, 1], size=3, examples=examples)
    theirs = Federation(*arguments, 3, examples=examples)
    ours.round(), theirs.round()
    np.testing.assert_allclose(ours.weights["w"], theirs.weights["w"])


@pytest.mark.parametrize("nodes", [2, 10, 40])
def test_the_default_step_is_stable_even_if_a_node_goes_all_the_way(nodes):
    federation = Asynchronous({"w": np.ones(1)}, lambda s, n, w: {"w": 0 * w["w"]}, [1] * nodes)
    assert abs(history(federation, 12 * nodes)[-1][2]) < 0.1


def test_balancing_by_hand():
    # Node 0 comes every half cycle, and counts 0.625. Node 1 takes two cycles, and so counts once
    # more, in thirds, over the three arrivals until it is back.
    federation = adding([2, 7], **PLAIN | {"balance": True})
    steps = np.diff([0, *(weight for *_, weight in history(federation, 6))])
    assert steps == pytest.approx([1, 0.625, 0.625, 10, 1 + 10 / 3, 0.625 + 10 / 3])


def test_among_equally_fast_nodes_balancing_changes_nothing():
    plain, balanced = (adding([1, 1, 1], **PLAIN | {"balance": on}) for on in (False, True))
    assert history(plain, 9) == history(balanced, 9)


@pytest.mark.parametrize(("balance", "expected"), [(True, 0.44), (False, 0.1)])
def test_balancing_gives_a_slow_node_its_share(balance, expected):
    def descend(shard, number, weights):
        return {"w": weights["w"] + 0.05 * (shard - weights["w"])}

    options = {"balance": balance, "discount": staleness.Constant()}
    federation = Asynchronous({"w": np.zeros(1)}, descend, [1, 9], **options)
    assert history(federation, 300)[-1][2] == pytest.approx(expected, abs=0.02)


def test_the_last_update_of_a_node_that_has_finished_is_not_repeated():
    options = PLAIN | {"balance": True, "finishes": lambda shard, number: shard == 1}
    weights = [weight for *_, weight in history(adding([2, 7], **options), 7)]
    assert np.diff(weights)[2:].tolist() == pytest.approx([10, 1, 1, 1])


def test_a_false_count_gains_at_most_the_weight_of_all_nodes():
    assert history(adding([9, 1], examples=[1, 10**9], **PLAIN), 1)[0][2] == pytest.approx(20)


def test_the_schedule_limits_who_trains_at_a_time():
    federation = adding([1, 1, 1, 1], active_nodes=2, schedule=RoundRobin(stride=2), **PLAIN)
    order = []
    for _ in range(8):
        outcomes = federation.round().outcomes
        assert sum(outcome.status == "busy" for outcome in outcomes) == 1
        order += [outcome.shard for outcome in outcomes if outcome.status == "trained"]
    # The schedule names shards 0 and 1, 2 and 3, 1 and 2, 3 and 0, each for two arrivals.
    assert order == [0, 1, 0, 2, 1, 3, 0, 2]


def test_measured_bytes_decide_who_arrives_first():
    def train(shard, number, weights):
        return {"w": np.arange(200.0) * (shard == 0)}

    link = link_of("uniform(bits=16)")
    federation = Asynchronous({"w": np.zeros(200)}, train, [1, 2], link, rate=800)
    metrics = federation.round()
    assert [str(outcome.status) for outcome in metrics.outcomes] == ["busy", "trained"]
    sent = metrics.traffic[metrics.outcomes[1].node_id]
    assert metrics.simulated_seconds == pytest.approx(2 + (sent.bytes_down + sent.bytes_up) / 100)


def test_the_result_does_not_depend_on_when_replies_really_come(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)

    def run(seed):
        def train(shard, number, weights):
            return {"w": weights["w"] + np.random.default_rng([shard, number]).normal(size=40)}

        link = link_of("qsgd(levels=3)", "dithered(levels=3)")
        federation = Asynchronous({"w": np.zeros(40)}, train, [1, 1, 3, 2], link, rate=500, size=2)
        pull, chance = federation.grid.pull_messages, np.random.default_rng(seed)
        federation.round()
        federation.grid.pull_messages = lambda ids: pull([n for n in ids if chance.random() < 0.3])
        return history(federation, 12)

    assert run(0) == run(1)


def test_all_nodes_are_at_work_while_the_server_waits_for_one():
    federation, waits = adding([3, 1, 2]), []
    pull = federation.grid.pull_messages

    def watched(ids):
        waits.append((len(ids), len(federation.strategy.dispatcher.in_flight)))
        return pull(ids)

    federation.round()
    federation.grid.pull_messages = watched
    history(federation, 6)
    assert [wait for wait in waits if wait[0]] == [(1, 3)] * 6


def test_in_real_order_the_first_to_answer_counts_first():
    federation = adding([1, 100], real_order=True, **PLAIN)
    federation.strategy.registry.wait(grid := federation.grid)
    pull, slow = grid.pull_messages, federation.strategy.registry.node_ids[0]
    grid.pull_messages = lambda ids: pull(
        [n for n in ids if grid._replies[n].metadata.src_node_id != slow]
    )
    assert [events for _, events, _ in history(federation, 2)] == [[(1, "trained", 0)]] * 2


@pytest.mark.parametrize("real_order", [False, True])
def test_a_lost_reply_is_given_up_and_the_node_goes_on(real_order):
    federation = adding([1], real_order=real_order, timeout=0.02, **PLAIN)
    federation.round()
    federation.grid.tamper = lambda shard, message, reply: None
    assert history(federation, 1)[0][1:] == ([(0, "missing", 0)], 1)
    federation.grid.tamper = lambda shard, message, reply: reply
    assert history(federation, 1)[0][1:] == ([(0, "trained", 0)], 2)


def test_in_real_order_a_silent_node_is_given_up_while_others_keep_answering():
    federation = adding([1, 1], real_order=True, timeout=0, **PLAIN)
    federation.strategy.registry.wait(federation.grid)
    federation.grid.tamper = lambda shard, message, reply: reply if shard else None
    assert (0, "missing", 0) in [e for _, events, _ in history(federation, 2) for e in events]


def test_nan_is_rejected_and_the_others_go_on():
    def train(shard, number, weights):
        return {"w": weights["w"] + (1 if shard else np.nan)}

    federation = Asynchronous({"w": np.zeros(1)}, train, [2, 3], **PLAIN)
    assert history(federation, 1) == [(3, [(0, "rejected", 0), (1, "trained", 0)], 1)]


def test_a_hand_over_replaces_the_model_exactly_and_drops_what_was_under_way(rng):
    models = rng.normal(size=(2, 30))
    federation = Asynchronous(
        {"w": np.zeros(30)},
        lambda s, n, w: {"w": models[s]},
        [2, 3],
        link_of("sign", "sign"),
        hand_over=True,
        finishes=lambda shard, number: number == 2,
    )
    events = [events for _, events, _ in history(federation, 3)]
    assert events[2] == [(0, "trained", 1)]
    assert federation.weights["w"].tobytes() == models[0].tobytes()
    assert federation.round().all_finished
    assert federation.weights["w"].tobytes() == models[0].tobytes()


def test_flowers_own_start_runs_it():
    federation = adding([1, 1], **PLAIN)
    result = federation.strategy.start(federation.grid, federation.arrays, num_rounds=4)
    assert records.from_record(result.arrays)["w"] == 22


def test_discounts():
    rules = ("constant", "polynomial(a=2)", "hinge(a=1, b=1)", "tests.own:halving")
    assert [staleness.parse(rule)(4) for rule in rules] == [1, 1 / 25, 1 / 4, 1 / 16]
    with pytest.raises(InputError, match="staleness-discount: it gave 2"):
        adding([1], discount=lambda staleness: 2).round()
