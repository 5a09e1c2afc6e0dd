"""The real ServerApp and ClientApp without a global model, and the baselines, in one process."""

import numpy as np
import pytest
from scipy.io import loadmat, whosmat

from clients import data
from fl_app.run_folder import RunFolder
from tests.linear import LINEAR
from tests.support import run_app, saved_model, saved_weights, shared_data, table
from thinwire.cli import main
from thinwire_link.common.errors import InputError

TASK = {"model": LINEAR, "learning_rate": 0.5, "partition": "classes(per_node=5)"}
TASK |= {"num_server_rounds": 4, "shared_per_class": 1}
CONSENSUS = TASK | {"strategy": "consensus"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for strategy in ("consensus", "local", "centralized", "fedavg"):
        run_app(folder / strategy, strategy=strategy, **TASK | {"model": "tests.own:small"})
    return folder


def node_models(folder, read=saved_model):
    return [read(folder, f"models/node{node}.keras") for node in range(4)]


def test_the_measures_are_those_of_the_saved_models(runs):
    folder, digits = runs / "consensus", data.load("digits")
    models, last = node_models(folder), table(folder, "rounds").iloc[-1]
    right = [np.argmax(model(digits.x_test), axis=1) == digits.y_test for model in models]
    assert table(folder, "nodes").accuracy.tail(4).tolist() == pytest.approx(np.mean(right, axis=1))
    assert (last.accuracy, last.worst_accuracy) == pytest.approx(
        (np.mean(right), np.mean(right, 1).min())
    )
    by_class = table(folder, "classes").query("round == 4 and node == 2").accuracy
    assert by_class.tolist() == pytest.approx(
        [right[2][digits.y_test == c].mean() for c in range(10)]
    )
    flat = [np.concatenate(model.get_weights(), axis=None) for model in models]
    assert last.disagreement == pytest.approx(np.sqrt(np.var(flat, axis=0).sum()), rel=1e-4)
    assert np.array_equal(np.concatenate(saved_model(folder).get_weights(), axis=None), flat[0])
    assert RunFolder(folder).info()["model_node"] == 0


def test_bytes_and_energy_of_each_strategy(runs):
    consensus, local, central = (
        table(runs / n, "rounds") for n in ("consensus", "local", "centralized")
    )
    assert not (consensus.bytes_up + consensus.bytes_down).any()
    assert consensus.bytes_peer[1:].between(8 * 2600, 8 * 2630).all()
    assert (consensus.bytes_uncompressed == consensus.bytes_peer).all()
    assert consensus.joules[1:].tolist() == pytest.approx(
        (40 + consensus.bytes_peer[1:] / 25e3).tolist()
    )
    assert (local.bytes_peer.sum(), local.joules.tolist()) == (0, [0, 40, 40, 40, 40])
    samples = table(runs / "centralized", "shards").examples.sum()
    assert central.bytes_up[1] > 64 * samples
    assert central.joules.tolist() == pytest.approx(
        [0, 15 + central.bytes_up[1] / 6250, 15, 15, 15]
    )


def test_neighbours_help_and_pooled_data_helps_more(runs):
    local, ring, central = (
        table(runs / name, "rounds").accuracy.iloc[-1]
        for name in ("local", "consensus", "centralized")
    )
    assert local + 0.1 < ring < central


def test_a_complete_graph_is_unweighted_fedavg(tmp_path):
    run_app(tmp_path / "a", topology="complete", **CONSENSUS)
    run_app(tmp_path / "b", aggregation="trimmed-mean(fraction=0)", **TASK)
    for ours, theirs in zip(*(saved_weights(tmp_path / n) for n in "ab"), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_gradient_exchange_with_batch_norm_a_budget_and_losses(tmp_path):
    settings = CONSENSUS | {"model": "tests.own:small(batch_norm=true, dropout=0.1)"}
    settings |= {
        "gradient_exchange": "on",
        "gradient_step": "0.1,0.1,0,0,0.2,0.2",
        "partition": "iid",
    }
    faults = {"message_loss": 0.1, "link_loss": 0.1, "drop_out_rate": 0.1, "num_server_rounds": 6}
    run_app(tmp_path, **settings | faults, uplink="budget(bytes=700)", evaluate_every=0)
    assert set(table(tmp_path, "nodes").status) == {"trained", "dropped"}
    assert table(tmp_path, "rounds").worst_accuracy.iloc[-1] > 0.5


def test_a_model_at_the_target_spreads_and_ends_the_run(tmp_path):
    settings = {"target_loss": 0.8, "hand_over": True, "num_server_rounds": 60, "topology": "star"}
    run_app(tmp_path, **CONSENSUS | settings, evaluate_every=0)
    assert RunFolder(tmp_path).info()["stopped_by"] == "target"
    losses = table(tmp_path, "nodes").final_validation_loss.dropna()
    assert (len(losses), losses.max() <= 0.8, losses.duplicated().any()) == (4, True, True)


def test_a_graph_that_never_connects_is_reported_and_a_stop_saves_the_models(tmp_path):
    def stop_in_round_two(grid):
        def tamper(shard, message, reply):
            if len(RunFolder(tmp_path).rows("rounds")) == 2:
                (tmp_path / "STOP").touch()
            return reply

        grid.tamper = tamper

    run_app(tmp_path, prepare_grid=stop_in_round_two, topology="tests.own:pairs", **CONSENSUS)
    info = RunFolder(tmp_path).info()
    assert info["notes"] == ["the graph never connects: it has 2 parts, and the smallest is 0, 1"]
    assert (info["status"], len(node_models(tmp_path, saved_weights))) == ("interrupted", 4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"topology": "directed-ring", "mixing": "metropolis"}, "mixing: it needs all links to go"),
        ({"topology": "random", "gradient_exchange": "on"}, "gradient-exchange: it needs all"),
        ({"max_lag": 1, "gradient_exchange": True}, "gradient-exchange: its four stages need"),
        ({"gradient_step": "1,2,3", "gradient_exchange": "on"}, "gradient-step: it has 3 values"),
        ({"uplink": "budget(bytes=20)"}, "uplink: a budget of 20 bytes is too small"),
        ({"topology": "absent.mat"}, "topology: .*absent.mat: No such file"),
        ({"aggregation": "median"}, "aggregation: it needs strategy=fedavg or parameter-server"),
    ],
)
def test_bad_settings_are_refused_before_training(settings, message, tmp_path):
    with pytest.raises(InputError, match=f"^{message}"):
        run_app(tmp_path, **CONSENSUS | settings)
    assert not (tmp_path / "rounds.csv").exists()


def exported(run, kind, out):
    assert main(["export", str(run), "--format", kind, "--out", str(out)]) == 0
    return sorted(path for path in out.rglob("*") if path.is_file())


def test_the_centralized_matlab_file_has_the_layout_of_the_real_one(runs, tmp_path):
    real = shared_data(
        "CL_samples_20000_devices_40_batches_5_size100_noniid0_run0_distribution0.mat"
    )
    [path] = exported(runs / "centralized", "mat", tmp_path)
    assert whosmat(path) == [("epoch_loss_history", (1, 4), "single"), *whosmat(real)[1:]]
    samples = table(runs / "centralized", "shards").examples.sum()
    assert (
        path.name
        == f"CL_samples_{samples}_devices_4_batches_46_size32_noniid1_run0_distribution1.mat"
    )


@pytest.mark.parametrize(
    ("strategy", "name"),
    [("consensus", "CFA_device_3_{}_neighbors_2"), ("fedavg", "FA_device_3_{}")],
)
def test_a_matlab_file_for_each_device(strategy, name, runs, tmp_path):
    files = exported(runs / strategy, "mat", tmp_path)
    found, samples = loadmat(files[3]), round(table(runs / strategy, "shards").examples.sum() / 4)
    start = name.format(f"samples_{samples}_devices_4_active_4")
    assert files[3].name == start + "_batches_12_size32_noniid1_run0_distribution1.mat"
    assert (found["federated"], found["parameter_server"]) == (
        strategy == "consensus",
        strategy == "fedavg",
    )
    own = table(runs / strategy, "nodes").query("node == 3").loss
    history = own if strategy == "consensus" else table(runs / strategy, "rounds").loss[1:]
    assert found["epoch_loss_history"][0] == pytest.approx(history.values)


def test_the_evaluation_text_files(runs, tmp_path, capsys):
    assert len(exported(runs / "fedavg", "eval-text", tmp_path)) == 12
    node = table(runs / "fedavg", "nodes").query("node == 0")
    for kind in ("self", "shared"):
        written = np.loadtxt(tmp_path / "model1" / f"{kind}_EVAL.txt")
        np.testing.assert_allclose(written, node[[f"{kind}_loss", f"{kind}_accuracy"]])
    classes = table(runs / "fedavg", "classes").query("node == 0").accuracy.fillna(200)
    written = np.loadtxt(tmp_path / "model1" / "node_EVAL_before_training.txt")
    np.testing.assert_allclose(written, classes.values.reshape(4, 10))
    assert (written == 200).sum() == 20
    for run, cause in (
        ("fedavg", "nothing is overwritten"),
        ("centralized", "no evaluations"),
        (".", "no run"),
    ):
        assert (
            main(["export", str(runs / run), "--format", "eval-text", "--out", str(tmp_path)]) == 2
        )
        assert cause in capsys.readouterr().err
