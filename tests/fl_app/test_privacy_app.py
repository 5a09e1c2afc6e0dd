"""`privacy` and `secure-aggregation` in simulated runs."""

import pytest

from clients.privacy.accounting import Steps, epsilon
from fl_app.config import load_config, privacy
from fl_app.run_folder import RunFolder
from tests.support import run_app, same_results, saved_model, sensor_log, table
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
    assert rounds.accuracy.iloc[-1] > 0.35
    assert (rounds.epsilon[0], rounds.epsilon.is_monotonic_increasing) == (0, True)
    assert 5.9 < rounds.epsilon.iloc[-1] == nodes.epsilon.max() <= 6
    assert (rounds.nodes_trained.sum(), info["stopped_by"]) == (18, "rounds")
    assert nodes[["train_loss", "self_loss"]].isna().all(axis=None)
    assert "noise from the seed" in info["notes"][-1]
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


def test_a_resumed_simulation_repeats_its_lost_rounds_and_more_rounds_spend_nothing(tmp_path):
    def kill(grid):
        def tamper(shard, message, reply):
            if message.content.get("config", {}).get("server-round") == 4:
                raise KeyboardInterrupt
            return reply

        grid.tamper = tamper

    settings = PRIVATE | SECURE | {"checkpoint_share": 1}
    run_app(tmp_path / "whole", 3, **settings)
    with pytest.raises(KeyboardInterrupt):
        run_app(tmp_path / "killed", 3, kill, **settings)
    run_app(tmp_path / "killed", 3, resume=True, **settings)
    assert same_results(tmp_path / "whole", tmp_path / "killed")
    run_app(tmp_path / "killed", 3, resume=True, **settings | {"num_server_rounds": 9})
    rounds = table(tmp_path / "killed", "rounds")
    assert (rounds.nodes_trained.sum(), rounds.epsilon.iloc[-1]) == (18, rounds.epsilon[6])
    assert RunFolder(tmp_path / "killed").info()["stopped_by"] == "privacy"


def test_a_private_forecast_says_what_a_sample_is(tmp_path):
    sensor_log(0).to_csv(tmp_path / "log.csv", index=False)
    settings = {"dataset": str(tmp_path / "log.csv"), "target": "temperature", "horizon": 1}
    run_app(tmp_path / "run", 2, privacy="dp-sgd(delta=0.01)", window=8, **settings)
    notes = " ".join(RunFolder(tmp_path / "run").info()["notes"])
    assert ("up to 8 windows" in notes, "not below one over the samples of: 0, 1" in notes) == (
        1,
        1,
    )
    errors = table(tmp_path / "run", "rounds").mae
    assert errors.iloc[-1] < errors[0]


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
