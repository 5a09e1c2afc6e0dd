"""The Python API, on the local engine."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import thinwire
from clients import data
from clients.backend import keras
from clients.data.source import DataOptions
from tests.support import files_of, run_app, same_results, same_weights, sensor_log
from thinwire.inputs import Inputs

QUICK = {"nodes": 2, "workers": 1, "local_steps": 2, "node_evaluation": "none", "progress": False}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def arrays():
    digits = data.load("digits")
    return digits.x_train[:400] / 16, digits.y_train[:400], digits.x_test / 16, digits.y_test


def dense(*layers):
    return keras.Sequential([keras.Input((8, 8)), keras.layers.Flatten(), *layers])


def test_arrays_and_a_model_object_go_in_and_frames_and_a_model_come_out(arrays, tmp_path, capsys):
    x, y, x_test, y_test = arrays
    model = dense(keras.layers.Dense(10))
    model.set_weights([np.linalg.lstsq(x.reshape(-1, 64), np.eye(10)[y])[0], np.zeros(10)])
    before, rows = model.get_weights(), []
    own_accuracy = np.mean(np.argmax(model(x_test), 1) == y_test)
    settings = QUICK | {"num_server_rounds": 5, "uplink": "qsgd", "progress": True}
    run = thinwire.run(
        dataset=arrays,
        model=model,
        out=tmp_path / "mine",
        on_round=lambda row: rows.append(row) or row["round"] == 2,
        **settings,
    )
    assert (run.status, run.folder, run.config["uplink"]) == ("finished", tmp_path / "mine", "qsgd")
    assert run.rounds["round"].tolist() == [0, 1, 2]
    assert run.rounds.accuracy[0] == own_accuracy > 0.8
    told = pd.DataFrame(rows, index=[1, 2]).dropna(axis=1)
    pd.testing.assert_frame_equal(told, run.rounds.loc[1:, told.columns], check_dtype=False)
    assert run.nodes.node.tolist() == [0, 1, 0, 1]
    assert np.mean(np.argmax(run.model(x_test), 1) == y_test) == run.rounds.accuracy.iloc[-1]
    assert all(map(np.array_equal, before, model.get_weights()))
    assert thinwire.load("mine").rounds.equals(run.rounds)
    assert f"{run.rounds.accuracy.iloc[-1]:.2%} on 360 test samples" in capsys.readouterr().out

    # The run has its model, and the cache its arrays, so nothing is passed again.
    resumed = thinwire.resume(shutil.move("mine", "moved"), progress=False)
    assert resumed.rounds["round"].tolist() == [0, 1, 2, 3, 4, 5]
    model.save("first.keras")
    np.savez("data.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    del settings["workers"], settings["progress"]
    run_app(tmp_path / "whole", dataset="data.npz", model="first.keras", **settings)
    assert same_results(tmp_path / "whole", resumed.folder)


def test_a_function_is_passed_again_to_resume_and_so_are_arrays_that_have_gone(
    arrays, tmp_path, monkeypatch
):
    class Twice(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    def build(shape, classes, width=10):
        hidden = [keras.layers.Flatten(), Twice(), keras.layers.Dense(width)]
        return keras.Sequential([keras.Input(shape), *hidden, keras.layers.Dense(classes)])

    run = thinwire.run(dataset=arrays, model=build, num_server_rounds=1, out="run", **QUICK)
    assert isinstance(thinwire.load(run, custom_objects={"Twice": Twice}).model, keras.Model)
    before, longer = files_of(run.folder), {"num_server_rounds": 2, "workers": 1}
    assert not any(b"cloudpickle" in content for content in before.values())
    with pytest.raises(thinwire.ThinwireError, match=r"model: python:build .*pass it again"):
        thinwire.resume(run, **longer)
    with pytest.raises(thinwire.ThinwireError, match="model: its layers or shapes are not"):
        thinwire.resume(run, model=lambda shape, classes: build(shape, classes, 11), **longer)
    monkeypatch.setenv("THINWIRE_CACHE", str(tmp_path / "empty"))
    with pytest.raises(thinwire.ThinwireError, match=r"dataset: .*pass them again"):
        thinwire.resume(run, model=build, **longer)
    with pytest.raises(thinwire.ThinwireError, match="made with other data"):
        thinwire.resume(run, model=build, dataset=arrays[:2], **longer)
    assert files_of(run.folder) == before
    resumed = thinwire.resume(run, model=build, dataset=arrays, **longer)
    assert resumed.rounds.loss[:2].tolist() == run.rounds.loss.tolist()
    assert len(resumed.rounds) == 3


def test_a_model_object_with_a_layer_of_its_own_resumes_from_its_first_weights(arrays, tmp_path):
    class Twice(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    def failing(row):
        if row["round"] == 2:
            raise ZeroDivisionError

    first = dense(Twice(), keras.layers.Dense(10))
    settings = QUICK | {"dataset": arrays, "model": first, "num_server_rounds": 2}
    with pytest.raises(ZeroDivisionError):
        thinwire.run(out="cut", on_round=failing, **settings | {"num_server_rounds": 3})
    cut = thinwire.load("cut", custom_objects={"Twice": Twice})
    assert (cut.status, cut.info["model_round"]) == ("interrupted", 2)
    weights = cut.model.get_weights()
    with pytest.raises(thinwire.ThinwireError, match="code of your own; pass it again"):
        thinwire.resume("cut")
    rebuilt = dense(Twice(), keras.layers.Dense(10))
    again = thinwire.resume("cut", model=rebuilt, num_server_rounds=2, workers=1)
    assert all(map(np.array_equal, weights, again.model.get_weights()))


def test_a_sweep_takes_python_objects_and_a_report_takes_its_result(arrays, tmp_path):
    from tests.own import small

    settings = QUICK | {"dataset": arrays, "model": small, "num_server_rounds": 1}
    runs = thinwire.sweep(grid={"batch_size": np.array([8, 16])}, out="runs", **settings)
    assert runs.runs.batch_size.tolist() == [8, 16]
    assert runs.left_out.empty
    by_name = {"model": "tests.own:small", "dataset": runs.runs.dataset[0], "batch_size": 16}
    run_app(tmp_path / "named", 2, num_server_rounds=1, local_steps=2, **by_name)
    assert same_weights(tmp_path / "named", tmp_path / "runs" / runs.runs.run[1])
    assert "batch-size=16" in thinwire.report(runs, out="report.html").read_text()
    with pytest.raises(thinwire.ThinwireError, match="holds 2 runs"):
        thinwire.load("runs")


X, Y = np.zeros((20, 3)), np.arange(20) % 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rounds": 3}, "did you mean 'num-server-rounds'"),
        ({"learning_rat": 3}, "did you mean 'learning-rate'"),
        ({"nodes": 0}, "nodes: should be a whole number"),
        ({"workers": 1.5}, "workers: should be a whole number"),
        ({"dataset": 3}, r"dataset: should be a name, a path, a DataFrame, \(x, y\)"),
        ({"dataset": X}, "no targets; for an autoencoder, set task=reconstruction"),
        ({"dataset": pd.DataFrame(X)}, "target: name the column to predict"),
        ({"dataset": (X, X, Y, Y)}, "as train_test_split returns them"),
        ({"dataset": (X, Y[:5])}, "dataset: .*5"),
        ({"dataset": (X, ["a", None] * 10)}, "y cannot be used as an array: .*row 1 has no value"),
        ({"dataset": ([[1], [1, 2]], [0, 1])}, "x cannot be used as an array"),
        ({"model": 3}, "model: should be a name, a path, a keras.Model or a function"),
        ({"model": "absent.keras"}, "absent.keras: no such file"),
        ({"model": lambda shape, n: None, "ray_address": "auto"}, "would not reach other machines"),
        ({"on_round": 3}, "on_round: should be a function"),
    ],
)
def test_bad_arguments_are_named_and_leave_nothing(arguments, message, tmp_path):
    with pytest.raises(thinwire.ThinwireError, match=message):
        thinwire.run(**arguments)
    assert not list(tmp_path.iterdir())


def test_arrays_in_any_usual_form_are_the_same_data_set():
    from thinwire.inputs import Inputs

    labels = np.array(["cat", "dog"])[Y]
    forms = [
        (X, labels, X, labels),
        ((X, labels), (X, labels)),
        [X.tolist(), labels.tolist(), pd.DataFrame(X), pd.Series(labels)],
    ]
    [name] = {Inputs().settings({"dataset": form})["dataset"] for form in forms}
    assert data.load(name).class_names == ["cat", "dog"]


def test_importing_changes_nothing_in_the_users_process():
    script = """
import os, sys
before = dict(os.environ)
import thinwire
assert "flwr" not in sys.modules
import simulations.analysis, simulations.sweep, clients.data, strategies
thinwire.run, thinwire.load, thinwire.ThinwireError
assert not {"tensorflow", "keras", "ray"} & set(sys.modules)
print({key for key, value in os.environ.items() if before.get(key) != value})
"""
    own = {k: v for k, v in os.environ.items() if not k.startswith("TF_")} | {
        "KERAS_BACKEND": "jax"
    }
    found = subprocess.run([sys.executable, "-c", script], env=own, capture_output=True, text=True)
    # Flower and scikit-learn set defaults for their own libraries as they are imported.
    assert found.returncode == 0, found.stderr
    assert not any(prefix in found.stdout for prefix in ("KERAS", "TF_", "FLWR", "RAY", "NUMBA"))


def test_a_frame_is_the_same_data_as_its_file(tmp_path):
    times = pd.date_range("2025-01-01", periods=400, freq="h", name="time")
    frame = sensor_log(0).round(3).set_axis(times).assign(mode=["eco", "full"] * 200)
    frame.to_csv(tmp_path / "log.csv")
    options = DataOptions(target=("pressure",), window=3, horizons=(1,))
    given = data.load(Inputs().settings({"dataset": frame})["dataset"], options)
    assert given.sample_shape == (3, 10)  # Two cycles, four numbers and two categories.
    assert given.digest == data.load(str(tmp_path / "log.csv"), options).digest
