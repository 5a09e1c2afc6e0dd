import io

import numpy as np
import pytest
from flwr.app import Array

from tests.federations import Federation, link_of
from tests.own import fixed
from thinwire_link.common.errors import InputError

ZEROS = {"w": np.zeros(3, np.float32)}


def to_shard(shard, number, weights):
    return {"w": np.full(3, shard, np.float32)}


def statuses(metrics):
    return [str(outcome.status) for outcome in metrics.outcomes]


@pytest.mark.parametrize("link", [None, link_of(), link_of("uniform(bits=8)", "float16")])
def test_nan_and_a_wrong_shape_are_rejected_with_node_and_reason(link):
    def train(shard, number, weights):
        bad = {1: np.array([1, np.nan, 1], np.float32), 3: np.ones(1, np.float32)}
        return {"w": bad[shard]} if shard in bad else to_shard(shard, number, weights)

    federation = Federation(ZEROS, train, 5, link, examples=[1, 50, 2, 50, 5])
    outcomes = federation.round().outcomes
    assert federation.weights["w"].tolist() == [(0 * 1 + 2 * 2 + 4 * 5) / 8] * 3
    assert {o.shard: (o.status, o.reason) for o in outcomes if o.reason} == {
        1: ("rejected", "array w holds NaN or infinity"),
        3: ("rejected", "array w has shape (1,), not (3,)"),
    }


def claims_a_terabyte():
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (2**38,)}
    )
    return Array("float32", (3,), "numpy.ndarray", header.getvalue())


@pytest.mark.parametrize(
    ("record", "key", "value", "reason"),
    [
        ("metrics", "num-examples", 0, "num-examples"),
        ("metrics", "num-examples", -5, "num-examples"),
        ("metrics", "num-examples", float("nan"), "num-examples"),
        ("metrics", "num-examples", [1], "num-examples"),
        ("metrics", "num-examples", 10**18, "num-examples"),
        ("arrays", "w", Array(np.zeros(3)), "dtype float64"),
        ("arrays", "w", Array("float32", (3,), "numpy.ndarray", b"junk"), "not a NumPy array"),
        ("arrays", "w", claims_a_terabyte(), "wrong number of bytes"),
        ("arrays", "w", Array(np.zeros(4, np.float32)), "has shape"),
        ("arrays", "extra", Array(np.zeros(3)), "2 arrays are not the model's 1"),
    ],
)
def test_a_malformed_reply_is_left_out(record, key, value, reason):
    def tamper(shard, message, reply):
        if shard == 0 and record in reply.content:
            reply.content[record][key] = value
        return reply

    federation = Federation(ZEROS, to_shard, 2)
    federation.grid.tamper = tamper
    assert reason in federation.round().outcomes[0].reason
    assert federation.weights["w"].tolist() == [1, 1, 1]


def test_replies_are_summed_in_shard_order():
    # In float64, (1e17 - 1e17) + 3 is 3, and (3 - 1e17) + 1e17 is 0.
    values = [1e17, -1e17, 3.0]
    federation = Federation({"w": np.zeros(1)}, lambda s, n, w: {"w": np.array([values[s]])}, 3)
    federation.round()
    assert federation.weights["w"].tolist() == [1.0]


def test_without_a_usable_reply_the_model_stays():
    federation = Federation(ZEROS, lambda s, n, w: {"w": w["w"] + np.inf}, 2, link_of())
    assert statuses(federation.round()) == ["rejected", "rejected"]
    assert federation.weights["w"].tolist() == [0, 0, 0]


def test_sampling_follows_the_seed_and_not_the_node_ids():
    def schedule(seed):
        federation = Federation(ZEROS, to_shard, 10, fraction_train=0.3, seed=seed)
        return [statuses(federation.round()) for _ in range(5)]

    assert schedule(0) == schedule(0) != schedule(1)
    assert [row.count("trained") for row in schedule(0)] == [3] * 5
    assert len(set(map(tuple, schedule(0)))) > 1


def test_empty_and_absent_shards_are_not_sampled():
    federation = Federation(ZEROS, to_shard, 4, examples=[0, 1, 1, 1], absent=[2])
    assert statuses(federation.round()) == ["empty", "trained", "offline", "trained"]
    assert federation.weights["w"].tolist() == [2, 2, 2]


def test_a_schedule_may_not_name_a_shard_that_does_not_exist():
    with pytest.raises(InputError, match="schedule: round 1 names unknown shards"):
        Federation(ZEROS, to_shard, 2, schedule=fixed([[0, 7]])).round()


def test_flowers_own_loop_can_drive_it():
    federation = Federation(ZEROS, lambda s, n, w: {"w": w["w"] + 1}, 2, link_of("float16"))
    result = federation.strategy.start(federation.grid, federation.arrays, num_rounds=3)
    assert result.arrays["w"].numpy().tolist() == [3, 3, 3]
