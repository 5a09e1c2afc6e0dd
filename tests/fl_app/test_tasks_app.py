"""Whole runs of each task on sensor logs, under each kind of strategy."""

import struct

import numpy as np
import pandas as pd
import pytest
from tensorboardX.proto.event_pb2 import Event

import thinwire
from fl_app.run_folder import RunFolder
from tests.support import run_app, same_results, sensor_log, table
from thinwire_link.common.errors import InputError

CODED = {"uplink": "budget(bytes=60)", "downlink": "budget(bytes=60)"}
STRATEGIES = {
    "fedavg": {**CODED, "server_optimizer": "momentum", "proximal_mu": 0.01},
    "asynchronous": {**CODED, "strategy": "parameter-server", "asynchronous": True},
    "consensus": {
        "strategy": "consensus",
        "uplink": "qsgd",
        "gradient_exchange": "on",
        "gradient_step": 0.02,
    },
    "local": {"strategy": "local"},
    "centralized": {"strategy": "centralized"},
}
TASKS = {
    "regression": {"target": "temperature,pressure", "horizon": 1, "window": 4},
    "multilabel": {"target": "warm,high", "class_weights": "balanced"},
    "reconstruction": {"task": "reconstruction", "features": "temperature,pressure", "window": 4},
}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    for device in range(2):
        sensor_log(device).to_csv(folder / f"device{device}.csv", index=False)
    usual = {"partition": "files", "optimizer": "adam", "learning_rate": 0.01}
    return {"dataset": str(folder), **usual}


@pytest.mark.parametrize(
    ("task", "strategy"),
    [
        *(("regression", strategy) for strategy in STRATEGIES),
        *((task, s) for task in list(TASKS)[1:] for s in ("fedavg", "consensus", "centralized")),
    ],
)
def test_each_task_is_learnt(task, strategy, logs, tmp_path):
    settings = logs | TASKS[task] | STRATEGIES[strategy] | {"local_epochs": 2}
    run_app(tmp_path, 2, model="tests.own:small", num_server_rounds=5, **settings)
    rounds = table(tmp_path, "rounds")
    assert RunFolder(tmp_path).info()["data"]["task"] == task
    assert rounds.loss.iloc[-1] < 0.7 * rounds.loss[0]
    assert rounds.accuracy.notna().any() == (task == "multilabel") != rounds.mae.notna().any()


def test_a_forecaster_answers_in_the_users_units_from_raw_rows_and_resumes(logs, tmp_path):
    settings = logs | {"target": "pressure", "window": 8, "horizon": 2, "tensorboard": True}
    run_app(tmp_path / "whole", 2, num_server_rounds=3, patience=5, **settings)
    run_app(tmp_path / "run", 2, num_server_rounds=2, patience=5, **settings)
    run_app(tmp_path / "run", 2, num_server_rounds=3, patience=5, resume=True, **settings)
    assert same_results(tmp_path / "run", tmp_path / "whole")
    run = thinwire.load(tmp_path / "run")
    assert run.config.model == "forecaster"
    errors = (run.predictions.prediction - run.predictions.truth).abs()
    assert errors.mean() == pytest.approx(run.rounds.mae.iloc[-1], rel=1e-4)
    assert run.nodes.mae.notna().any()

    new = sensor_log(7)
    forecast = run.predict(new[new.columns[::-1]]).pressure
    assert forecast.index.tolist() == list(range(7, len(new)))
    truth = new.pressure.shift(-2)
    assert (forecast - truth).abs().mean() < (new.pressure - truth).abs().mean()
    assert logged(run.folder, "mae") == pytest.approx(dict(enumerate(run.rounds.mae)))


def logged(folder, tag):
    """Read event files. A record is a length, its checksum, an event, and that one's checksum."""
    values = {}
    for path in sorted((folder / "tensorboard").iterdir()):
        rest = path.read_bytes()
        while rest:
            [length] = struct.unpack_from("<Q", rest)
            event, rest = Event.FromString(rest[12 : 12 + length]), rest[16 + length :]
            for found in (value for value in event.summary.value if value.tag == tag):
                values[event.step] = found.simple_value
    return values


def test_an_autoencoder_gives_an_anomaly_the_largest_error(logs, tmp_path):
    run_app(tmp_path, 2, **logs | TASKS["reconstruction"])
    run, new = thinwire.load(tmp_path), sensor_log(7)
    new.loc[100, "temperature"] += 15
    assert sorted(run.predict(new).error.nlargest(4).index) == [100, 101, 102, 103]
    assert len(run.errors) == run.info["data"]["test"]


def test_class_weights_find_a_rare_class_that_accuracy_hides(tmp_path):
    rng = np.random.default_rng(0)
    rare = np.arange(1500) % 50 == 0
    frame = pd.DataFrame({"a": rng.normal(2.5 * rare), "state": np.where(rare, "fault", "fine")})
    frame.to_parquet(path := tmp_path / "rare.parquet")
    found = {}
    for weights in ("none", "balanced"):
        settings = {"dataset": str(path), "target": "state", "model": "tests.own:small"}
        run_app(tmp_path / weights, 1, class_weights=weights, learning_rate=0.05, **settings)
        run = thinwire.load(tmp_path / weights)
        counts = run.confusion.set_index(["true", "predicted"]).examples
        found[weights] = counts["fault", "fault"], len(run.info["warnings"])
    assert found["none"] == (0, 1)
    assert found["balanced"] >= (4, 0)


@pytest.mark.parametrize("key", ["target_accuracy", "rebalance", "class_weights"])
def test_a_setting_for_classes_is_refused_for_a_regression(key, logs):
    value = {"target_accuracy": 0.9, "rebalance": True, "class_weights": "balanced"}[key]
    with pytest.raises(InputError, match=f"{key.replace('_', '-')}: .* task=regression"):
        thinwire.run(nodes=2, **logs, **TASKS["regression"], **{key: value})
