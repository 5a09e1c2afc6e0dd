"""Devices that train with LiteRT, alone or beside one with TensorFlow."""

import numpy as np
import pytest

import thinwire
from fl_app.experiment import programs
from fl_app.shelf import PROGRAM
from tests.fl_app.deployment.devices import Devices
from tests.fl_app.deployment.test_versions import boxes, shelf, uses  # noqa: F401
from tests.support import run_app, same_weights, saved_weights, sensor_log, table
from thinwire_link.common.errors import FederationError

SMALL = {"model": "table-mlp", "local_steps": 2, "node_evaluation": "none", "compression": "auto"}


def sent_programs(lab):
    """Return the bytes of each message that brings a program, or confirms it."""
    messages = (message for _, message, _ in lab.grid.log)
    asking = (m for m in messages if m.metadata.message_type == f"query.{programs.ACTION}")
    return [len(message.content[programs.ACTION][programs.ACTION]) for message in asking]


def without_tensorflow(monkeypatch, *shards):
    """Have the devices with these shards find no TensorFlow."""
    asked = {}
    plain = Devices.answer

    def answer(self, message, context):
        asked["shard"] = context.node_config["partition-id"]
        return plain(self, message, context)

    def find_spec(_):
        return asked["shard"] not in shards

    monkeypatch.setattr(Devices, "answer", answer)
    monkeypatch.setattr("fl_app.experiment.programs.find_spec", find_spec)


def test_a_simulation_equals_the_devices_bit_for_bit_and_tensorflow_nearly(deploy, tmp_path):
    deploy(2, runtime="litert", num_server_rounds=2, **SMALL)
    run_app(tmp_path / "simulated", 2, runtime="litert", **SMALL)
    assert same_weights(tmp_path / "run", tmp_path / "simulated")
    run_app(tmp_path / "keras", 2, **SMALL)
    assert not same_weights(tmp_path / "run", tmp_path / "keras")
    losses = (table(tmp_path / name, "rounds").loss for name in ("run", "keras"))
    np.testing.assert_allclose(*losses, rtol=1e-3)


def test_both_kinds_of_device_train_switch_and_predict_in_one_fleet(boxes, monkeypatch):  # noqa: F811
    boxes.run("1")
    without_tensorflow(monkeypatch, 0)
    rows = boxes.run("2", compression="auto", personal_epochs=1)
    assert {(row["status"], row["resent"]) for row in rows} == {("trained", "0")}
    [size] = sent_programs(boxes)
    assert 0 < size < 30_000
    assert set(uses(boxes, "2")) <= {"shared", "personal"}
    assert [(shelf(boxes, n).folder(2) / PROGRAM).exists() for n in (0, 1)] == [True, False]
    device = boxes.folder / "device0"
    assert saved_weights(device)
    answers = thinwire.load(device).predict(boxes.logs[0]).temp
    (shelf(boxes, 0).folder(2) / PROGRAM).unlink()
    np.testing.assert_allclose(
        answers, thinwire.load(device).predict(boxes.logs[0]).temp, rtol=1e-4
    )

    boxes.run("3")
    assert sent_programs(boxes) == [0]


def test_a_model_without_a_graph_is_refused_with_the_install_command(deploy, monkeypatch):
    without_tensorflow(monkeypatch, 0, 1)
    cause = r"layer bounded \(Dense\) has a constraint.*pip install './device\[tensorflow\]'"
    with pytest.raises(FederationError, match=cause):
        deploy(2, model="tests.own:bounded")


@pytest.mark.parametrize(
    "settings",
    [
        {"target": "warm,high", "task": "multilabel"},
        {"task": "reconstruction", "window": 4, "strategy": "consensus"},
        {"target": "pressure", "loss": "quantile(q=0.9)", "secure_aggregation": True},
    ],
    ids=["labels", "a reconstruction by consensus", "a quantile by secure sums"],
)
def test_each_task_has_tensorflows_losses(tmp_path, settings):
    sensor_log(0, 200).to_csv(log := tmp_path / "log.csv", index=False)
    for runtime in ("litert", "tensorflow"):
        run_app(tmp_path / runtime, 3, dataset=str(log), runtime=runtime, local_steps=2, **settings)
    losses = (table(tmp_path / runtime, "rounds").loss for runtime in ("litert", "tensorflow"))
    np.testing.assert_allclose(*losses, rtol=1e-3)
