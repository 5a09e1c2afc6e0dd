"""With the noise held fixed, one changed row shows only in the clipped updates.

A run on the changed file is handed the update of the first run in place of its own. Nothing at all
may then differ, apart from times. The two updates themselves differ by at most two clips.
"""

import io
import json
import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest

from clients.data import DataOptions, load
from clients.data.brought import load_like
from clients.keras_learner import KerasLearner
from fl_app.checkpoints import state_file
from tests.support import run_app, saved_model, sensor_log

ROW, RATE = 50, 0.1
SETTINGS = {
    "privacy": "dp-sgd(noise=seed)",
    "batch-size": 200,
    "learning-rate": RATE,
    "local-steps": 1,
    "num-server-rounds": 1,
    "checkpoint-share": 1,
}
FORECAST = {"target": "temperature", "horizon": 1, "window": 4}
TASKS = {
    "forecast": FORECAST | {"validation-fraction": 0.2},
    "classes": {"target": "kind", "ignore": "time", "time": "none", "class-weights": "balanced"},
    "alarms": {"task": "reconstruction", "window": 3},
}
NEIGHBOURS = {
    "wild": {"temperature": -1e6, "pressure": -999, "kind": "rare", "room": "cellar"},
    "empty": {"temperature": None, "pressure": None, "kind": None, "room": None},
    "other": {"temperature": 21.5, "pressure": 900, "kind": "b", "room": "hall"},
}
_TIMES = ("started", "ended", "checkpoint_seconds", "date_saved", "key", "seconds", "load-s", "s")


def log(seed=0, **changes):
    table = sensor_log(seed, 150)
    table["time"] = pd.date_range("2026-01-01", periods=len(table), freq="h")
    table["kind"] = np.where(table.pop("warm"), "b", "a")
    table["room"] = np.where(table.pop("high"), "hall", "attic")
    for column, value in changes.items():
        table.loc[ROW, column] = value
    return table


@pytest.mark.parametrize("change", NEIGHBOURS)
@pytest.mark.parametrize("task", TASKS)
def test_neighbouring_files_give_neighbouring_samples_and_one_description(task, change, tmp_path):
    given = {k: (v,) if k in ("target", "ignore") else v for k, v in TASKS[task].items()}
    given = {key: value for key, value in given.items() if "-" not in key}
    options = DataOptions(horizons=(given.pop("horizon"),) if task == "forecast" else (), **given)
    log(1).to_csv(tmp_path / "example.csv", index=False)
    example = load(str(tmp_path / "example.csv"), options)
    read = []
    for name, table in (("first.csv", log()), ("second.csv", log(**NEIGHBOURS[change]))):
        table.to_csv(path := tmp_path / name, index=False)
        simulated = load(str(path), DataOptions(**vars(options) | {"is_private": True}))
        read.append((simulated, load_like(str(path), example, is_private=True)))
    for first, second in zip(*read, strict=True):
        assert (first.description(), first.notes) == (second.description(), second.notes)
        rows = [
            np.column_stack([d.x_train[:].reshape(len(d.y_train), -1), d.y_train])
            for d in (first, second)
        ]
        changed = np.flatnonzero(~np.isclose(*rows, 0, 0, equal_nan=True).all(axis=1))
        assert np.ptp(changed) < first.spacing
    assert len(first.y_train) == 150 - first.spacing + 1  # A device holds no row back.


def test_a_changed_label_moves_no_other_sample_of_an_array(tmp_path, rng):
    x, y = rng.random((60, 3)), rng.integers(3, size=60)
    read = []
    for label in (0, 1, 7):
        y[2] = label
        np.savez(path := tmp_path / f"{label}.npz", x=x, y=y)
        read.append(load(str(path), DataOptions(is_private=True)))
    assert all(each.description() == read[0].description() for each in read)
    assert all(np.array_equal(each.x_train, read[0].x_train) for each in read)
    labels = np.array([each.y_train for each in read])
    assert labels[:, np.ptp(labels, axis=0) > 0].tolist() == [[0], [1], [-1]]


def untimed(value):
    """Return anything that a run keeps or sends as plain values, without times and chance names."""
    if hasattr(value, "numpy"):
        value = value.numpy()
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if hasattr(value, "items"):
        kept = ((str(key), inner) for key, inner in value.items())
        return {
            k: untimed(v) for k, v in kept if k not in _TIMES and not k.endswith(("_seconds", "-s"))
        }
    return [untimed(item) for item in value] if isinstance(value, list | tuple) else repr(value)


def content_of(path):
    if path.suffix == ".json":
        return untimed(json.loads(path.read_text())) if path.name != "manifest.json" else None
    if path.suffix == ".csv":
        return pd.read_csv(path).filter(regex="^(simulated|(?!.*seconds))").to_csv()
    if path.suffix == ".keras":  # Keras numbers the layers of a process, and names objects by ids.
        text = zipfile.ZipFile(io.BytesIO(path.read_bytes())).read("config.json").decode()
        numbers = pd.Series([text]).str.findall(r"-?\d+\.\d+(?:e-?\d+)?")[0]
        return numbers, untimed(saved_model(path.parent).get_weights())
    if path.name.startswith("node"):
        with state_file.reading(path) as state:
            return untimed(dict(state))
    return path.stat().st_size > 0


def all_that_shows(grid, folder):
    messages = [(n, untimed(m.content), untimed(r.content)) for n, m, r in grid.log]
    files = {path.name: content_of(path) for path in folder.rglob("*") if path.is_file()}
    shutil.rmtree(folder)
    return {"messages": messages, **files}


@pytest.mark.parametrize(
    ("task", "where"), [*((task, "simulation") for task in TASKS), ("forecast", "device")]
)
def test_nothing_differs_but_the_clipped_update(task, where, tmp_path, deploy, monkeypatch):
    settings, out, updates = SETTINGS | TASKS[task], tmp_path / "run", []
    path = tmp_path / "log.csv" if where == "simulation" else deploy.folder / "device0/data.csv"
    if where == "device":
        log(1).to_csv(tmp_path / "example.csv", index=False)
        pairs = [f"{key}={value}" for key, value in FORECAST.items()]
        pairs.append(f"dataset={tmp_path / 'example.csv'}")
        deploy.federate(1, "--own-data", *(word for pair in pairs for word in ("-c", pair)))
    batch_sizes = []
    train = KerasLearner.train_privately

    def as_the_first(self, *arguments):
        updates.append(train(self, *arguments))
        batch_sizes.append(arguments[-1].batch_size)
        return updates[0]

    monkeypatch.setattr(KerasLearner, "train_privately", as_the_first)
    shown = []
    for table in (log(), log(**NEIGHBOURS["wild"])):
        table.to_csv(path, index=False)
        if where == "simulation":
            grid = run_app(out, 1, dataset=str(path), **settings)
        else:
            for stored in ("device0/state", "device0/models", "server/models"):
                shutil.rmtree(deploy.folder / stored, ignore_errors=True)
            deploy(1, **SETTINGS | {"model": "auto"})
            grid = deploy.grid
        shown.append(all_that_shows(grid, out))
    assert {"model.keras", "task.json", "run.json", "rounds.csv", "shards.csv"} < set(shown[0])
    assert [name for name in shown[0] if shown[0][name] != shown[1][name]] == []
    first, second = (np.concatenate(each.weights, axis=None) for each in updates)
    assert 0 < np.linalg.norm(first - second) <= 2 * RATE / batch_sizes[0] * (1 + 1e-4)
