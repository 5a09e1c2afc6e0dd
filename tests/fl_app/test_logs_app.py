"""Whole runs on sensor logs with default settings: forecasts, baselines, saved rounds, alarms."""

import numpy as np
import pandas as pd
import pytest

import thinwire
from clients.learner import Score
from fl_app.run_folder import RunFolder
from fl_app.server.best_round import BestRound
from tests.fl_app.deployment.devices import Lab
from tests.support import run_app, same_results, table
from thinwire.inputs import Inputs
from thinwire.summary import print_summary


def run(folder, dataset, nodes=2, **settings):
    given = {"dataset": dataset, "num_server_rounds": 5, "node_evaluation": "none"} | settings
    run_app(folder, nodes, **Inputs().settings(given))
    return thinwire.load(folder)


def log(rng, rows=1500):
    wave = 20 + 5 * np.sin(np.arange(rows) * np.pi / 12) + rng.normal(0, 0.2, rows)
    return pd.DataFrame({"time": pd.date_range("2024-01-01", periods=rows, freq="h"), "temp": wave})


def test_a_meters_total_at_two_horizons_scores_what_predict_reaches(rng, tmp_path, capsys):
    meter = log(rng).assign(kwh=lambda rows: 50_000 + np.cumsum(rows.temp / 20))
    result = run(tmp_path, meter, target="kwh", horizon="1,6")
    assert (result.config.model, result.config.window) == ("forecaster", 24)
    truth = pd.DataFrame({f"kwh+{n}": meter.kwh.shift(-n) for n in (1, 6)})
    tested = slice(1200 + 23, 1493)
    errors = (result.predict(meter) - truth).loc[tested].abs()
    last_value = truth.sub(meter.kwh, axis=0).loc[tested].to_numpy().mean()
    assert result.info["score"]["mae"] == pytest.approx(errors.to_numpy().mean(), rel=0.02)
    assert result.info["baseline"]["mae"] == pytest.approx(last_value, rel=0.02)
    assert result.rounds.mae[0] == pytest.approx(result.info["baseline"]["mae"])
    assert result.rounds.mae.iloc[-1] < last_value / 10
    print_summary(RunFolder(tmp_path))
    assert capsys.readouterr().out.startswith("Finished")


def test_a_quantile_has_its_share_of_the_truth_below_it(rng, tmp_path):
    walk = pd.DataFrame({"level": np.cumsum(rng.normal(size=4000))})
    result = run(tmp_path, walk, target="level", horizon=1, loss="quantile(q=0.9)")
    below = result.predictions.truth < result.predictions.prediction
    assert below.mean() == pytest.approx(0.9, abs=0.04)
    assert result.info["baseline"]["compared_by"] == "loss"


def test_spikes_keep_their_size_and_a_value_beyond_the_limit_is_named(rng, tmp_path):
    shock = np.where(rng.random(6000) < 0.004, rng.uniform(20, 200, 6000), rng.normal(size=6000))
    rows = pd.DataFrame({"shock": shock, "damage": 2 * shock})
    result = run(tmp_path, rows, target="damage", local_epochs=4)
    answers = result.predict(pd.DataFrame({"shock": [20, 50, 200.0]})).damage
    np.testing.assert_allclose(answers, [40, 100, 400], rtol=0.2)
    with pytest.warns(UserWarning, match="shock: some values lie far beyond"):
        result.predict(pd.DataFrame({"shock": [1e6]}))


def test_a_ruinous_run_saves_an_earlier_round_says_so_first_and_resumes(rng, tmp_path, capsys):
    walk = pd.DataFrame({"level": np.cumsum(rng.normal(size=600))})
    settings = {"target": "level", "horizon": 1, "optimizer": "adam", "learning_rate": 1}
    settings |= {"checkpoint_share": 1}
    result = run(tmp_path / "whole", walk, num_server_rounds=2, **settings)
    assert result.rounds.mae.iloc[-1] > 1.1 * result.rounds.mae[0]
    assert result.info["model_round"] == 0
    assert np.allclose(result.predict(walk).level, walk.level[23:], atol=1e-5)
    print_summary(RunFolder(result.folder))
    assert capsys.readouterr().out.startswith("The model is no better than its baseline, the last")
    run(tmp_path / "run", walk, num_server_rounds=1, **settings)
    run(tmp_path / "run", walk, num_server_rounds=2, resume=True, **settings)
    assert same_results(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize(
    ("losses", "accuracy", "preferred"),
    [([2, 2, 2, 3], 0.4, True), ([2, 2, 2, 3], 0.6, False), ([0, 0, 0, 5], 0.4, False)],
)
def test_an_earlier_round_is_preferred_only_if_it_is_clearly_better(losses, accuracy, preferred):
    best = BestRound("accuracy", lower_is_better=False)
    for number, (each, score) in enumerate((([1, 1, 1, 1], 0.5), (losses, accuracy))):
        best.consider(number, {}, Score(0, {"accuracy": score}, np.zeros(4), np.array(each)))
    assert (best.number, best.is_preferred) == (0, preferred)


def test_frames_are_matched_by_name_and_keep_their_index(rng, tmp_path):
    x = pd.DataFrame(rng.normal(size=(600, 3)), columns=list("abc"), index=range(1000, 1600))
    y = np.where(x.a > 0.5, "up", "down")
    result = run(tmp_path, (x, y), model="tests.own:small")
    assert result.info["baseline"]["name"] == "commonest class"
    assert result.info["baseline"]["accuracy"] == pytest.approx(np.mean(y == "down"), abs=0.01)
    answers = result.predict(x[list("cba")].assign(b=None, other=1))
    assert answers.index.equals(x.index)
    assert np.mean(answers["class"] == y) > 0.85
    assert answers.probability.notna().all()


def test_a_state_that_lasts_has_the_last_class_as_its_baseline(rng, tmp_path):
    rows = pd.DataFrame({"state": np.repeat(["on", "off"] * 10, 25), "x": rng.normal(size=500)})
    result = run(tmp_path, rows, target="state", horizon=1, window=1, num_server_rounds=1)
    assert result.info["baseline"]["name"] == "last class"
    assert result.info["baseline"]["accuracy"] == pytest.approx(96 / 99, abs=0.011)


def machine(rng, level, rows=400):
    return pd.DataFrame({"flow": rng.normal(level, 0.1, rows), "heat": rng.normal(60, 1, rows)})


def test_each_machine_alarms_by_its_own_scale(rng, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    for node, level in enumerate((10, 90)):
        machine(rng, level).to_csv(logs / f"pump{node}.csv", index=False)
    settings = {"task": "reconstruction", "partition": "files", "window": 8}
    result = run(tmp_path / "run", logs, **settings)
    assert (result.errors.error < 1).all()
    new = machine(rng, 90)
    new.loc[200:, "flow"] += 0.5  # An eightieth of the deviation over both machines.
    for node in (1, None):
        answers = result.predict(new, node=node)
        assert not answers.alarm.loc[:199].any()
        assert answers.alarm.loc[210:].all()
        assert set(answers.cause.loc[210:]) == {"flow"}
    assert result.predict(new, node=0).alarm.all()


def test_a_federation_learns_from_a_device_far_outside_its_example(rng, tmp_path):
    def rows(level):
        load = rng.normal(level, 2, 500)
        return pd.DataFrame({"load": load, "heat": 3 * np.abs(load - 30) + rng.normal(size=500)})

    rows(20).to_csv(tmp_path / "example.csv", index=False)
    lab = Lab(tmp_path)
    lab.federate(2, "--own-data", "-c", f"dataset={tmp_path}/example.csv", "-c", "target=heat")
    for node, level in enumerate((20, 200)):
        rows(level).to_csv(lab.folder / f"device{node}" / "data.csv", index=False)
    lab(2, model="auto", local_steps=30, num_server_rounds=8)
    result, far = thinwire.load(tmp_path / "run"), rows(200)
    assert (result.predict(far).heat - far.heat).abs().mean() < 10
    assert table(tmp_path / "run", "rounds").mae.iloc[-1] < 10


def test_a_simulated_node_answers_with_its_personal_model_where_that_wins(tmp_path):
    """The two nodes' targets follow the same feature in opposite ways."""
    (logs := tmp_path / "logs").mkdir()
    x = np.random.default_rng(0).uniform(-1, 1, 300)
    for node, slope in enumerate((10, -10)):
        pd.DataFrame({"x": x, "y": slope * x}).to_csv(logs / f"{node}.csv", index=False)
    settings = {"dataset": str(logs), "target": "y", "partition": "files", "personal_epochs": 20}
    run_app(tmp_path / "run", 2, **settings)
    devices = table(tmp_path / "run", "devices")
    assert devices.uses.tolist() == ["personal"] * 2
    assert (devices.personal < devices.shared / 3).all()
    run = thinwire.load(tmp_path / "run")
    answers = [run.predict(pd.DataFrame({"x": [0.5]}), node=node).y[0] for node in (0, 1)]
    assert answers == pytest.approx([5, -5], abs=1)
