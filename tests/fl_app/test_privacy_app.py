"""`privacy` and `secure-aggregation` in simulated runs."""

import shutil

import numpy as np
import pytest

from clients.privacy.accounting import Steps, epsilon
from fl_app.checkpoints.timer import CheckpointTimer
from fl_app.config import load_config, privacy
from fl_app.experiment import Experiment
from fl_app.run_folder import RunFolder
from simulations import plots
from simulations.analysis import load, summarize, tables
from tests.support import run_app, same_results, same_weights, saved_model, sensor_log, table
from thinwire.summary import print_summary
from thinwire_link.common.errors import InputError

BASE = {"model": "tests.own:small(dropout=0.1)", "learning_rate": 1.0, "local_steps": 4}
PRIVATE = BASE | {"privacy": "dp-sgd(epsilon=6)", "num_server_rounds": 6}
SUMMABLE = dict.fromkeys(("uplink", "downlink"), "summable(ratio=5)")
SECURE = SUMMABLE | {"secure_aggregation": True}
ASYNCHRONOUS = {"strategy": "parameter-server", "asynchronous": True, "buffer_size": 3}
VARIANTS = {
    "fedavg": {"uplink": "budget(ratio=5)", "proximal_mu": 0.01, "class_weights": "balanced"},
    "secure": SECURE,
    "server": {"strategy": "parameter-server", "server_step": 0.9, "secure_aggregation": True},
    "asynchronous": ASYNCHRONOUS | SUMMABLE,
    "compensated": ASYNCHRONOUS | {"delay_compensation": 0.1},
    "consensus": {"strategy": "consensus", "uplink": "summable(ratio=5)"},
    "local": {"strategy": "local", "optimizer": "adam", "learning_rate": 0.05},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_every_strategy_learns_within_its_budget(name, tmp_path):
    run_app(tmp_path, 3, **PRIVATE | VARIANTS[name])
    rounds, nodes, info = (
        table(tmp_path, "rounds"),
        table(tmp_path, "nodes"),
        RunFolder(tmp_path).info(),
    )
    assert rounds.accuracy.iloc[-1] > 0.25
    assert (rounds.epsilon[0], rounds.epsilon.is_monotonic_increasing) == (0, True)
    assert 5.9 < rounds.epsilon.iloc[-1] == nodes.epsilon.max() <= 6
    assert (rounds.nodes_trained.sum(), info["stopped_by"]) == (18, "rounds")
    assert nodes[["train_loss", "self_loss"]].isna().all(axis=None)
    assert (info["privacy"]["simulated"], rounds.simulated_epsilon.count()) == ("", 0)
    last = nodes.iloc[nodes.epsilon.idxmax()]
    steps = Steps(rate=32 / last.examples, noise=last.noise_multiplier, count=24)
    assert last.epsilon == pytest.approx(epsilon([steps], 1e-5))


@pytest.mark.parametrize("name", ["secure", "asynchronous", "consensus"])
def test_a_spent_budget_ends_the_run_and_says_so(name, tmp_path, capsys):
    run_app(tmp_path, 3, **PRIVATE | VARIANTS[name] | {"privacy": "dp-sgd(epsilon=6, rounds=2)"})
    rounds = table(tmp_path, "rounds")
    assert (rounds.nodes_trained.sum(), RunFolder(tmp_path).info()["stopped_by"]) == (6, "privacy")
    assert 5.9 < rounds.epsilon.iloc[-1] <= 6
    print_summary(RunFolder(tmp_path))
    assert "spent, so the run ended early" in capsys.readouterr().out


def killing(number):
    def tamper(shard, message, reply):
        if message.content.get("config", {}).get("server-round") == number:
            raise KeyboardInterrupt
        return reply

    return lambda grid: setattr(grid, "tamper", tamper)


def test_noise_from_the_seed_repeats_and_is_called_simulated_everywhere(tmp_path, capsys):
    seeded = {"privacy": "dp-sgd(epsilon=6, noise=seed)", "checkpoint_share": 1}
    settings = PRIVATE | SECURE | seeded
    run_app(tmp_path / "whole", 3, **settings)
    with pytest.raises(KeyboardInterrupt):
        run_app(tmp_path / "killed", 3, killing(4), **settings)
    run_app(tmp_path / "killed", 3, resume=True, **settings)
    assert same_results(tmp_path / "whole", tmp_path / "killed")
    run_app(tmp_path / "killed", 3, resume=True, **settings | {"num_server_rounds": 9})
    rounds, nodes = (table(tmp_path / "killed", name) for name in ("rounds", "nodes"))
    spent = rounds.simulated_epsilon
    assert (rounds.nodes_trained.sum(), spent.iloc[-1]) == (18, spent[6])
    assert (rounds.epsilon.count(), nodes.epsilon.count()) == (0, 0)
    assert nodes.simulated_epsilon.max() == spent[6]
    assert RunFolder(tmp_path / "killed").info()["stopped_by"] == "privacy"
    print_summary(RunFolder(tmp_path / "whole"))
    assert "none, since the noise comes from the seed; the simulated ε=6" in capsys.readouterr().out
    runs = load(tmp_path / "whole")
    assert {"ε", "simulated ε"} & set(tables.presented(summarize(runs))) == {"simulated ε"}
    for figure in (plots.privacy(runs), plots.score(runs, "epsilon")):
        assert figure.axes[0].get_xlabel().endswith(", simulated")


def test_a_simulation_has_secret_noise_and_shows_no_round_that_a_resume_would_forget(
    tmp_path, monkeypatch
):
    saves = iter([True, True])  # Rounds 0 and 1.
    monkeypatch.setattr(CheckpointTimer, "is_due", lambda _: next(saves, False))
    settings = PRIVATE | {"num_server_rounds": 4}
    with pytest.raises(KeyboardInterrupt):
        run_app(tmp_path / "killed", 1, killing(4), **settings)
    assert table(tmp_path / "killed", "rounds")["round"].tolist() == [0, 1]
    assert RunFolder(tmp_path / "killed").info()["model_round"] == 1
    shutil.copytree(tmp_path / "killed", tmp_path / "copy")
    for name in ("killed", "copy"):
        run_app(tmp_path / name, 1, resume=True, **settings)
    assert not same_weights(tmp_path / "killed", tmp_path / "copy")
    assert 5.9 < table(tmp_path / "killed", "rounds").epsilon.iloc[-1] <= 6


def test_a_private_run_is_compared_with_the_plain_one_on_its_data(tmp_path):
    for name in ("none", "dp-sgd"):
        run_app(tmp_path / name, 1, **PRIVATE | {"privacy": name, "num_server_rounds": 1})
    runs = load(tmp_path)
    assert len({info["data"]["hash"] for info in runs.infos.values()}) == 2
    assert list(runs.groups) == ["digits"]


def test_a_private_run_is_not_resumed_on_other_samples_though_its_folder_cannot_tell(tmp_path):
    x, y = np.eye(12), np.arange(12) % 2
    settings = {"privacy": "dp-sgd(noise=seed)", "dataset": str(tmp_path / "data.npz"), **BASE}
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    run_app(tmp_path / "run", 1, num_server_rounds=1, **settings)
    np.savez(tmp_path / "data.npz", x_train=x, y_train=1 - y, x_test=x, y_test=y)
    with pytest.raises(InputError, match="made with other data"):
        run_app(tmp_path / "run", 1, resume=True, **settings)


@pytest.fixture
def forecast(tmp_path):
    sensor_log(0).to_csv(tmp_path / "log.csv", index=False)
    return {
        "dataset": str(tmp_path / "log.csv"),
        "target": "temperature",
        "horizon": 2,
        "window": 6,
    }


def test_a_private_forecast_accounts_for_a_row(forecast, tmp_path, capsys):
    """320 rows give 313 samples of 8 rows. A node's 157 or 149 are 20 or 19 that share none."""
    settings = {"privacy": "dp-sgd(delta=0.01)", "batch_size": 10, "num_server_rounds": 10}
    run_app(out := tmp_path / "run", 2, **forecast, **settings)
    last = table(out, "nodes").tail(2)
    assert last.examples.tolist() == [157, 149]
    for apart, row in zip((20, 19), last.itertuples(), strict=True):
        steps = Steps(rate=10 / apart, noise=row.noise_multiplier, count=20)
        assert row.epsilon == pytest.approx(epsilon([steps], 0.01))
    assert "not below one over the samples of: 0, 1" in str(RunFolder(out).info()["notes"])
    assert table(out, "rounds").mae.iloc[-1] < table(out, "rounds").mae[0]
    print_summary(RunFolder(out))
    assert "for each row of the worst node" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, ""),
        ({"partition": "blocks"}, ""),
        ({"partition": "dirichlet"}, "one row's windows to several nodes"),
        ({"partition": "dirichlet", "stride": 8}, ""),
        ({"noisy-nodes": 1}, "more than once"),
    ],
)
def test_epsilon_is_simulated_where_a_row_is_on_several_nodes(settings, cause, forecast):
    experiment = Experiment(config := load_config(forecast | settings | {"privacy": "dp-sgd"}))
    plan, x = experiment.plan(3), experiment.data.x_train
    found = privacy.guarantee(config, experiment.data, plan)["simulated"]
    assert (cause in found, bool(found)) == (True, bool(cause))
    starts = np.arange(len(x)) * config.stride
    rows = np.concatenate([np.unique(starts[s.train, None] + range(8)) for s in plan.shards])
    assert (len(np.unique(rows)) < len(rows)) == bool(cause)
    if cause:
        with pytest.raises(InputError, match="ε would not hold"):
            experiment.check(3, deployed=True)


def test_the_automatic_rate_suits_a_private_run(tmp_path):
    """The usual rate of 0.05 reaches 0.2 to 0.3 here."""
    settings = {"model": "tests.own:small", "privacy": "dp-sgd(noise=seed)", "num_server_rounds": 3}
    run_app(tmp_path, 4, local_epochs=2, **settings)
    assert table(tmp_path, "rounds").accuracy.iloc[-1] > 0.7
    assert RunFolder(tmp_path).info()["config"]["learning-rate"] == "auto"


def test_a_secure_sum_of_plain_updates_is_fedavg_also_with_batch_norm_and_drop_outs(tmp_path):
    settings = {"model": "tests.own:small(batch_norm=true)", "drop_out_rate": 0.15, "seed": 1}
    for secure in (False, True):
        run_app(tmp_path / str(secure), 5, secure_aggregation=secure, local_steps=2, **settings)
    assert "dropped" in set(table(tmp_path / "True", "nodes").status)
    plain, masked = (saved_model(tmp_path / name).get_weights() for name in ("False", "True"))
    assert all(a == pytest.approx(b, abs=2e-4) for a, b in zip(plain, masked, strict=True))
    times = [table(tmp_path / name, "rounds").simulated_seconds[1] for name in ("False", "True")]
    assert times[1] > times[0]


@pytest.mark.parametrize(
    ("settings", "rounds"),
    [({}, 60), ({"fraction-train": 0.3}, 26), ({"schedule": "tests.own:evens"}, 60)],
)
def test_a_budget_is_spread_over_the_rounds_that_a_node_can_expect(settings, rounds):
    config = load_config({"privacy": "dp-sgd", "num-server-rounds": 60, **settings})
    assert privacy.planned_rounds(config, 10) == rounds  # 26 is 18 + 2·√(60·0.3·0.7), rounded up.


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (PRIVATE | {"strategy": "centralized"}, "send their samples"),
        (PRIVATE | {"rebalance": True}, "which others train"),
        (PRIVATE | {"node_evaluation": "self"}, "get no noise"),
        (PRIVATE | {"strategy": "consensus", "gradient_exchange": "on"}, "get no noise"),
        (PRIVATE | {"model": "tests.own:small(batch_norm=true)"}, "is a batch norm"),
        (SECURE | {"aggregation": "median"}, "compares single updates"),
        (SECURE | ASYNCHRONOUS, "one by one"),
        (SECURE | {"strategy": "consensus"}, "no server that sums"),
        (SECURE | {"uplink": "budget(ratio=10)"}, "cannot be added"),
        (SECURE | {"active_nodes": 1}, "a sum over one node"),
    ],
)
def test_what_would_undo_either_is_refused_before_training(settings, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        run_app(tmp_path, 3, **settings)
    assert not (tmp_path / "rounds.csv").exists()
