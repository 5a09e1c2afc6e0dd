"""The real ServerApp and ClientApp as a parameter server, in one process."""

import numpy as np
import pytest

from fl_app.run_folder import RunFolder
from tests.linear import LINEAR
from tests.support import run_app, same_weights, saved_model, table
from thinwire_link.common.errors import FederationError, InputError

SERVER = {"strategy": "parameter-server", "model": LINEAR, "node_evaluation": "none"}
SERVER |= {"learning_rate": 0.5, "evaluate_every": 0}
ASYNCHRONOUS = SERVER | {"asynchronous": True}


def test_with_all_nodes_and_a_step_of_one_it_is_fedavg(tmp_path):
    settings = SERVER | {"model": "tests.own:small"}
    run_app(tmp_path / "a", **settings)
    run_app(tmp_path / "b", **settings | {"strategy": "fedavg"})
    assert same_weights(tmp_path / "a", tmp_path / "b")


def test_time_and_energy_follow_from_the_settings_and_the_recorded_bytes(tmp_path):
    (tmp_path / "plan.txt").write_text("0 1\n0\n")
    links = {"link_profile": "lora", "downlink_rate": "800,8000", "latency": 3, "uplink": "sign"}
    work = {"node_speeds": "1,0.01", "local_steps": 2, "batch_size": 5, "seconds_per_example": 0.5}
    run_app(
        tmp_path / "run", 2, base_dir=str(tmp_path), schedule="plan.txt", **SERVER, **links, **work
    )
    rounds, nodes = table(tmp_path / "run", "rounds"), table(tmp_path / "run", "nodes")
    assert nodes.status.tolist() == ["trained", "trained", "trained", "idle"]
    slow, fast = nodes.iloc[1], nodes.iloc[2]
    assert rounds.simulated_seconds.tolist() == pytest.approx(
        [
            0,
            500 + 6 + slow.bytes_down / 1000 + 8 * slow.bytes_up / 5470,
            5 + 6 + fast.bytes_down / 100 + 8 * fast.bytes_up / 5470,
        ]
    )
    sending = 8 * (rounds.bytes_up + 1.5 * rounds.bytes_down) / 50_000
    assert (rounds.joules - sending).tolist() == pytest.approx([0, 21.5, 11.5])
    assert rounds.carbon_kg.tolist() == pytest.approx((rounds.joules * 0.4 / 3.6e6).tolist())


@pytest.mark.parametrize("mode", [SERVER, ASYNCHRONOUS])
def test_nodes_stop_at_the_target_and_the_first_can_hand_its_model_to_the_rest(mode, tmp_path):
    settings = mode | {"target_loss": 0.5, "num_server_rounds": 200, "uplink": "sign"}
    run_app(tmp_path / "own", **settings)
    run_app(tmp_path / "handed", hand_over=True, downlink="sign", **settings)
    for name in ("own", "handed"):
        info, nodes = RunFolder(tmp_path / name).info(), table(tmp_path / name, "nodes")
        assert (info["stopped_by"], info["target"]["reached"]) == ("target", True)
        ends = nodes.dropna(subset="final_validation_loss").set_index("node")
        assert sorted(ends.index) == [0, 1, 2, 3]
        assert (ends.final_validation_loss <= 0.5).all()
        assert (nodes.status[nodes["round"] > ends["round"][nodes.node].values] == "finished").all()
    handed = table(tmp_path / "handed", "rounds").validation_loss.iloc[-1]
    assert handed == pytest.approx(ends.final_validation_loss.iloc[0], rel=1e-6)
    given = ends.final_validation_loss[ends.status == "finished"]
    assert given.tolist() == [ends.final_validation_loss.iloc[0]] * len(given) != []


def test_the_round_cap_is_not_the_target(tmp_path):
    run_app(tmp_path, target_loss=1e-9, hand_over=True, **SERVER)
    assert RunFolder(tmp_path).info()["target"]["reached"] is False
    assert (table(tmp_path, "nodes").status == "trained").all()


@pytest.mark.parametrize("strength", ["off", 0.3])
def test_asynchronous_with_batch_norm_a_budget_and_drop_outs(strength, tmp_path):
    codec = "budget(bytes=700)"
    run_app(
        tmp_path,
        **ASYNCHRONOUS | {"model": "tests.own:small(batch_norm=true)", "learning_rate": 0.1},
        num_server_rounds=12,
        buffer_size=2,
        node_speeds="1,1,1,0.2",
        uplink=codec,
        downlink=codec,
        drop_out_rate=0.2,
        delay_compensation=strength,
        mirror_megabytes=0,
    )
    rounds, nodes = table(tmp_path, "rounds"), table(tmp_path, "nodes")
    assert rounds.nodes_trained.tolist() == [0] + [2] * 12
    assert set(nodes.status) == {"trained", "busy", "dropped"}
    assert not nodes.resent.any()
    for column in ("bytes_up", "bytes_down"):
        assert nodes.groupby("round")[column].sum().tolist() == rounds[column].tolist()[1:]
    staleness = nodes.groupby("node").staleness.mean()
    assert staleness[3] > 3 * staleness[0] > 0
    assert rounds.accuracy.iloc[-1] > 0.6
    assert (saved_model(tmp_path).get_weights()[5] > 0).all()
    assert not list(tmp_path.glob(".*"))


def test_drop_outs_are_seeded_and_do_not_fail_a_run(tmp_path):
    for name in "ab":
        run_app(tmp_path / name, 1, drop_out_rate=0.8, num_server_rounds=15, **SERVER)
    first, second = (table(tmp_path / name, "nodes") for name in "ab")
    assert first.status.tolist() == second.status.tolist()
    assert "dropped" * 3 in "".join(first.status)
    assert ((first.bytes_up == 0) == (first.status == "dropped")).all()


def test_a_median_holds_against_bad_and_noisy_nodes(tmp_path):
    faults = {"bad_nodes": 2, "noisy_nodes": 1, "bad_examples": 5000, "num_server_rounds": 4}
    for defence in ("mean", "median"):
        run_app(tmp_path / defence, 10, aggregation=defence, **faults, **SERVER)
    assert table(tmp_path / "mean", "rounds").accuracy.iloc[-1] < 0.4
    assert table(tmp_path / "median", "rounds").accuracy.iloc[-1] > 0.7
    assert table(tmp_path / "mean", "nodes").examples.tolist()[8:10] == [5000, 5000]
    assert RunFolder(tmp_path / "mean").info()["notes"] == [
        "noisy shards, which train on wrong labels: 7",
        "bad shards, which send untrained models: 8, 9",
    ]


def test_a_round_does_not_wait_for_delayed_nodes(tmp_path):
    delay = {
        "delayed_nodes": 1,
        "delay_rounds": 2,
        "node_speeds": "1,0.001",
        "num_server_rounds": 3,
    }
    run_app(tmp_path, 2, **SERVER | {"strategy": "fedavg"}, **delay)
    late = table(tmp_path, "nodes").query("node == 1")
    assert late.status.tolist() == ["delayed", "delayed", "trained", "delayed"]
    np.testing.assert_array_equal(late.staleness, [np.nan, np.nan, 2, np.nan])
    assert (late.bytes_up > 0).tolist() == [True, False, False, True]
    assert table(tmp_path, "rounds").simulated_seconds.max() < 10


def test_an_asynchronous_run_that_diverges_fails_with_its_cause(tmp_path):
    settings = ASYNCHRONOUS | {"model": "mlp", "learning_rate": 1e30, "num_server_rounds": 50}
    with pytest.raises(FederationError, match="try a lower learning-rate"):
        run_app(tmp_path, **settings)


def test_settings_that_do_not_fit_the_nodes_are_refused_before_training(tmp_path):
    with pytest.raises(InputError, match="node-speeds: it has 3 values, but the run has 4 nodes"):
        run_app(tmp_path, node_speeds="1,1,0.1", **SERVER)
    assert not (tmp_path / "rounds.csv").exists()
