"""The ServerApp and the ClientApp together, on an in-process grid."""

import numpy as np
import pytest

from clients import data
from fl_app.client.worker import OPTIMIZER
from fl_app.run_folder import RunFolder
from strategies.aggregation import WeightedMean
from tests.linear import LINEAR
from tests.support import run_app, same_weights, saved_model, table
from thinwire.summary import print_summary
from thinwire_link.common import records
from thinwire_link.common.errors import FederationError, InputError
from thinwire_link.protocol import frames

SMALL = "tests.own:small"


def info(folder):
    return RunFolder(folder).info()


def digits_with(tmp_path, **changes):
    digits = data.load("digits")
    arrays = {key: getattr(digits, key) for key in ("x_train", "y_train", "x_test", "y_test")}
    np.savez(tmp_path / "digits.npz", **arrays | changes)
    return str(tmp_path / "digits.npz")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    codec = "uniform(bits=4)"
    options = {"partition": "classes(per_node=3)", "shared_per_class": 2, "num_server_rounds": 3}
    return folder, run_app(folder, uplink=codec, downlink=codec, **options)


def test_run_json(run):
    about = info(run[0])
    assert (about["format"], about["status"], about["nodes"]) == (3, "finished", 4)
    assert (about["config"]["model"], about["config"]["learning-rate"]) == ("mlp", 0.05)
    assert about["parameters"] == 65 * 300 + 301 * 100 + 101 * 10
    assert about["data"]["hash"] == data.load("digits").digest
    assert (about["data"]["validation"], about["target"], about["model_round"]) == (0, None, 3)
    assert about["versions"]["flwr"]


def test_the_saved_model_predicts_on_raw_data_with_the_recorded_accuracy(run):
    digits = data.load("digits")
    predicted = np.argmax(saved_model(run[0])(digits.x_test), axis=1)
    rounds = table(run[0], "rounds")
    assert rounds["round"].tolist() == [0, 1, 2, 3]
    assert np.mean(predicted == digits.y_test) == pytest.approx(rounds.accuracy[3], abs=1e-12)
    assert rounds.accuracy[3] > rounds.accuracy[0] + 0.2


def test_bytes_are_the_lengths_of_the_frames(run):
    folder, grid = run
    rounds, nodes = table(folder, "rounds"), table(folder, "nodes")
    for column, side in (("bytes_down", 1), ("bytes_up", 2)):
        sent = [len(frames.frame_of(entry[side].content)) for entry in grid.log[4:]]
        assert nodes[column].tolist() == sent
        assert rounds[column].tolist() == [0, *np.reshape(sent, (3, 4)).sum(axis=1)]
    overhead = (rounds.message_bytes - rounds.bytes_up - rounds.bytes_down)[1:] / 8
    assert overhead.between(200, 500).all()
    assert (rounds.eval_bytes[1:] > 0).all()


def test_nodes_judge_the_received_model_before_they_train(run):
    rounds, nodes, classes = (table(run[0], name) for name in ("rounds", "nodes", "classes"))
    assert len(classes) == 3 * 4 * 10
    assert classes.accuracy.isna().equals(classes.examples == 0)
    right = (classes.accuracy * classes.examples).groupby(classes["round"]).sum()
    np.testing.assert_allclose(right / 360, rounds.accuracy[:3])
    assert nodes[["accuracy", "self_accuracy", "self_loss", "shared_loss"]].notna().all(axis=None)
    assert (nodes.groupby("round").shared_loss.nunique() == 1).all()
    held = table(run[0], "shards").groupby("node").examples.sum()
    assert held.tolist() == nodes.examples[:4].tolist()


def test_a_table_with_words_for_labels_and_mixed_units(tmp_path, rng):
    kind = rng.integers(2, size=400)
    x = np.column_stack([0.001 * kind + rng.normal(0, 1e-4, 400), rng.normal(5e4, 1e4, 400)])
    np.savez(tmp_path / "table.npz", x=x, y=np.array(["tall", "=short"])[kind])
    run_app(tmp_path, 2, dataset=str(tmp_path / "table.npz"))
    names = np.array(info(tmp_path)["data"]["classes"])
    predicted = np.argmax(saved_model(tmp_path)(np.float32([[0, 5e4], [0.001, 5e4]])), axis=1)
    assert names[predicted].tolist() == ["tall", "=short"]
    assert set(table(tmp_path, "classes").name) == {"tall", "'=short"}


def test_batch_norm_statistics_are_averaged_exactly_under_two_bits(tmp_path, monkeypatch):
    seen, add = [], WeightedMean.add
    monkeypatch.setattr(WeightedMean, "add", lambda *a: seen.append(a[1]) or add(*a))
    codec, model = "uniform(bits=2)", f"{SMALL}(batch_norm=true)"
    grid = run_app(tmp_path, 3, model=model, uplink=codec, downlink=codec, num_server_rounds=4)
    saved = saved_model(tmp_path)
    variance = saved.get_weights()[5]
    on_nodes = [weights["5"] for weights in seen[-3:]]  # The three shards are of equal size.
    np.testing.assert_allclose(variance, np.mean(on_nodes, axis=0), rtol=1e-6)
    assert 1e-5 < variance.min() < variance.max() < 1e-3
    assert np.isfinite(saved(data.load("digits").x_test)).all()
    assert np.isfinite(table(tmp_path, "rounds").loss).all()
    upload = frames.frame_of(grid.log[-1][2].content)
    assert on_nodes[-1].tobytes() in upload
    assert table(tmp_path, "nodes").bytes_up.iloc[-1] == len(upload)
    for *_, reply in run_app(tmp_path / "again", 1, model=model, uplink=codec).log[1:]:
        assert len(frames.frame_of(reply.content)) > 2 * 16 * 4


def test_a_budget_holds_with_batch_norm_and_nodes_judge_the_shared_model(tmp_path):
    codec, model = "budget(bytes=250)", f"{SMALL}(batch_norm=true)"
    run_app(tmp_path, 2, model=model, uplink=codec, downlink=codec, num_server_rounds=4)
    nodes, rounds = table(tmp_path, "nodes"), table(tmp_path, "rounds")
    assert 2 * 16 * 4 < nodes.bytes_up.min() <= nodes[["bytes_up", "bytes_down"]].max().max() <= 250
    assert saved_model(tmp_path).get_weights()[5].min() > 0
    np.testing.assert_allclose(nodes.groupby("round").loss.mean(), rounds.loss[:-1], rtol=0.01)


def test_a_budget_too_small_fails_before_training_and_frozen_layers_take_none_of_it(tmp_path):
    model = "tests.own:partly_frozen"
    with pytest.raises(InputError, match=r"downlink: .* smallest that works is budget\(bytes=32\)"):
        run_app(tmp_path / "refused", 1, model=model, downlink="budget(bytes=9)")
    assert table(tmp_path / "refused", "rounds").nodes_trained.tolist() == [0]
    run_app(tmp_path / "least", 2, model=model, downlink="budget(bytes=32)")
    assert table(tmp_path / "least", "nodes").bytes_down.max() <= 32


def test_a_wrong_nested_decode_loses_no_update_and_rates_are_recorded(tmp_path):
    settings = {"partition": "classes(per_node=3)", "model": LINEAR, "record_rates": True}
    run_app(
        tmp_path,
        4,
        uplink="nested",
        num_server_rounds=3,
        evaluate_every=0,
        evaluate_last=2,
        **settings,
    )
    nodes, rounds = table(tmp_path, "nodes"), table(tmp_path, "rounds")
    assert set(nodes.status) == {"trained"}
    assert nodes.resent.tolist()[:4] == [0, 0, 1, 1]
    assert nodes.ideal_raw_bits.tolist() == pytest.approx([650 * np.log2(7) + 2 * 32] * 12)
    assert rounds.ideal_entropy_bits[1] == pytest.approx(nodes.ideal_entropy_bits[:4].sum())
    assert rounds.distortion[1] == pytest.approx(nodes.distortion[:4].mean())
    assert rounds.accuracy.notna().tolist() == [False, False, True, True]


def test_a_resting_node_keeps_its_own_residual_and_optimizer(tmp_path):
    states = []

    def watch(grid):
        def after(shard, message, reply):
            state = grid.context(2).state
            if OPTIMIZER in state:
                owed = state["link.residual"]["0"].data
                states.append((shard, int(state[OPTIMIZER]["0"].numpy()), owed))
            return reply

        grid.tamper = after

    schedule = "tests.own:fixed(rounds=[[2, 3], [0, 1], [3], [2]])"
    options = {"optimizer": "sgd(momentum=0.9)", "optimizer_state": "kept", "local_steps": 5}
    options |= {"uplink": "topk(k=9)", "num_server_rounds": 4}
    run_app(tmp_path, 4, watch, model=LINEAR, schedule=schedule, **options)
    assert [state[:2] for state in states] == [(2, 5), (3, 5), (0, 5), (1, 5), (3, 5), (2, 10)]
    assert len({owed for *_, owed in states[:-1]}) == 1
    assert table(tmp_path, "nodes").status[2::4].tolist() == ["trained", "idle", "idle", "trained"]


def test_fedsgd_is_one_step_on_the_pooled_data(tmp_path):
    options = {"model": SMALL, "local_steps": 1, "batch_size": 2000, "num_server_rounds": 3}
    run_app(tmp_path / "many", 5, partition="dirichlet(alpha=0.3)", **options)
    run_app(tmp_path / "one", 1, **options)
    many, one = (saved_model(tmp_path / name).get_weights()[0] for name in ("many", "one"))
    np.testing.assert_allclose(many, one, atol=1e-6)


def test_the_seed_decides_the_run(tmp_path):
    options = {"model": SMALL, "uplink": "tests.own:Stochastic", "fraction_train": 0.3}
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        run_app(tmp_path / name, 10, seed=seed, local_steps=1, **options)
    assert same_weights(tmp_path / "a", tmp_path / "b")
    assert not same_weights(tmp_path / "a", tmp_path / "c")
    assert not table(tmp_path / "a", "nodes").status.equals(table(tmp_path / "c", "nodes").status)


def test_a_target_that_is_reached_stops_the_run(tmp_path, capsys):
    run_app(tmp_path, model=LINEAR, target_accuracy=0.5, num_server_rounds=20, evaluate_every=0)
    rounds = table(tmp_path, "rounds")
    last = len(rounds) - 1
    assert (rounds.validation_accuracy >= 0.5).tolist() == [False] * last + [True]
    assert rounds.accuracy.notna().tolist() == [False] * last + [True]
    sent = (rounds.bytes_up + rounds.bytes_down).sum()
    assert info(tmp_path)["target"] == {"reached": True, "rounds": last, "bytes": sent}
    assert (
        table(tmp_path, "nodes").examples[:4].sum() + info(tmp_path)["data"]["validation"] == 1437
    )
    print_summary(RunFolder(tmp_path))
    assert f"reached on validation data in {last} rounds" in capsys.readouterr().out


def test_a_target_that_is_missed_has_no_rounds(tmp_path, capsys):
    run_app(tmp_path, model=LINEAR, target_accuracy=0.999, num_server_rounds=5)
    assert len(table(tmp_path, "rounds")) == 6
    assert info(tmp_path)["target"] == {"reached": False, "rounds": None, "bytes": None}
    print_summary(RunFolder(tmp_path))
    assert "not reached" in capsys.readouterr().out


def test_stopping_never_looks_at_the_test_set(tmp_path):
    wrong = digits_with(tmp_path, y_test=(data.load("digits").y_test + 1) % 10)
    run_app(tmp_path, dataset=wrong, model=LINEAR, target_accuracy=0.6, num_server_rounds=20)
    assert info(tmp_path)["target"]["reached"]
    assert table(tmp_path, "rounds").accuracy.iloc[-1] < 0.2


def test_patience(tmp_path):
    run_app(tmp_path, model=LINEAR, learning_rate=0, patience=2, num_server_rounds=20)
    assert (len(table(tmp_path, "rounds")), info(tmp_path)["stopped_by"]) == (4, "patience")


def test_odd_shards_and_odd_replies_are_visible(tmp_path, capsys):
    for node, index in enumerate([[], [1, 2], range(100), range(100, 200), [-1] * 50]):
        (tmp_path / "shards" / str(node)).mkdir(parents=True)
        np.save(tmp_path / "shards" / str(node) / "index.npy", list(index))

    def meddle(shard, message, reply):
        if frames.LINK in reply.content and shard == 2:
            return records.failure("=cmd|\x1b[31m\nout of memory", message)
        if frames.LINK in reply.content and shard == 3:
            reply.content["evaluation"].update({"correct": [99] * 10, "self-loss": [1.0]})
        return reply

    def tamper(grid):
        grid.tamper = meddle

    run_app(tmp_path, 5, tamper, model=LINEAR, shards=str(tmp_path / "shards"))
    nodes = table(tmp_path, "nodes")[:5]
    assert nodes.status.tolist() == ["empty", "trained", "failed", "trained", "trained"]
    assert nodes.examples.tolist() == [0, 2, 0, 100, 50]
    assert nodes.reason[2] == "'=cmd| [31m out of memory"
    assert set(table(tmp_path, "classes").node) == {1, 4}
    assert len(info(tmp_path)["notes"]) == 3
    print_summary(RunFolder(tmp_path))
    assert "2 failed; last, node 2 in round 2" in capsys.readouterr().out


def test_a_wrong_data_path_on_every_node_fails_before_training(tmp_path):
    def misdirect(grid):
        for context in grid.contexts.values():
            context.run_config = {"dataset": "/no/such.npz"}

    with pytest.raises(FederationError):
        run_app(tmp_path, 4, misdirect)
    assert info(tmp_path)["status"] == "failed"
    assert "dataset: /no/such.npz: no such file" in info(tmp_path)["error"]
    assert not (tmp_path / "rounds.csv").exists()


def test_a_node_with_other_data_is_named(tmp_path):
    def swap(grid):
        other = digits_with(tmp_path, x_test=data.load("digits").x_test + 1)
        grid.context(1).run_config = {"dataset": other}

    with pytest.raises(FederationError, match="node 1 has other data"):
        run_app(tmp_path, 2, swap)


def test_a_bad_key_leaves_a_failed_run(tmp_path):
    with pytest.raises(InputError):
        run_app(tmp_path, uplink="uniform(bits=0)")
    assert info(tmp_path)["status"] == "failed"
    assert info(tmp_path)["error"].startswith("uplink: uniform(bits=0)")


def test_divergence_fails_with_its_cause_and_keeps_the_last_model(tmp_path):
    with pytest.raises(FederationError, match=r"in 3 rounds; node 0: .*NaN.*learning-rate"):
        run_app(tmp_path, learning_rate=1e30, num_server_rounds=9)
    assert (info(tmp_path)["status"], info(tmp_path)["model_round"]) == ("failed", 3)
    assert all(np.isfinite(array).all() for array in saved_model(tmp_path).get_weights())


def test_a_stop_file_ends_the_run_with_its_last_model(tmp_path):
    def stop_in_round_three(grid):
        def after(shard, message, reply):
            if len(grid.log) == 3:
                (tmp_path / "STOP").touch()
            return reply

        grid.tamper = after

    run_app(tmp_path, 1, stop_in_round_three, model=LINEAR, num_server_rounds=9)
    assert (info(tmp_path)["status"], info(tmp_path)["model_round"]) == ("interrupted", 2)
    assert len(table(tmp_path, "rounds")) == 3
    assert not (tmp_path / "STOP").exists()


@pytest.mark.parametrize("every", [1, 0], ids=["scored", "not scored"])
def test_a_loss_of_nan_fails_the_run_in_its_round_and_keeps_the_last_sound_model(every, tmp_path):
    """The weights of round 2 are finite, so nothing but their loss shows the divergence."""
    settings = {"learning_rate": 1e12, "local_steps": 1, "node_evaluation": "none"}
    with pytest.raises(FederationError, match="diverged in round 2: the loss is NaN"):
        run_app(tmp_path, 2, num_server_rounds=3, evaluate_every=every, **settings)
    info = RunFolder(tmp_path).info()
    assert (info["status"], info["model_round"], len(table(tmp_path, "rounds"))) == ("failed", 1, 2)
    assert np.isfinite(saved_model(tmp_path)(data.load("digits").x_test)).all()


def test_a_node_of_a_consensus_keeps_its_last_sound_model(tmp_path):
    settings = {"learning_rate": 1e12, "local_steps": 1, "strategy": "consensus"}
    with pytest.raises(FederationError, match=r"from round 2 on, .*training diverged"):
        run_app(tmp_path, 2, num_server_rounds=2, **settings)
    assert np.isfinite(saved_model(tmp_path)(data.load("digits").x_test)).all()
