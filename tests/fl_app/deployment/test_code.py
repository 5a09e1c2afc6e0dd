"""A device runs no code of its server's, and a model travels as its configuration."""

import asyncio
import json
import traceback

import numpy as np
import pytest

from clients.backend import keras
from clients.models.configuration import Configuration
from fl_app.federation import demands
from fl_app.federation.folders import DeviceFolder, DeviceSettings
from fl_app.grids.stream_grid import _zipped
from tests.support import run_app, same_weights
from thinwire.cli import main
from thinwire.device.training_process import TrainingProcess, digest
from thinwire.stream.session import Kind, StreamMessage
from thinwire_link.common import notation
from thinwire_link.common.errors import InputError

L = keras.layers


def with_a_lambda(shape, classes):
    return keras.Sequential(
        [keras.Input(shape), L.Lambda(lambda x: x), L.Flatten(), L.Dense(classes)]
    )


def settings_of(deploy, number=0):
    return DeviceSettings.read(deploy.folder / f"device{number}")


def test_a_network_is_rebuilt_with_its_loss_and_only_its_own_weights_are_sent():
    inputs = keras.Input((6, 3))
    x = L.GRU(4, return_sequences=True)(inputs)[:, 1:]
    x = L.Dense(3, "gelu", kernel_regularizer="l2", trainable=False)(keras.ops.mean(x, axis=1) * 2)
    network = keras.Model(inputs, L.Dense(2)(x))
    network.loss = keras.losses.Huber(2.0)
    assert not Configuration.of(network).weights
    network.weights[-1].assign([1.0, 2.0])
    sent = Configuration.of(network)
    assert sent.weights == np.float32([1, 2]).tobytes()
    copy, x = sent.load(), np.ones((1, 6, 3))
    assert (np.array_equal(copy(x), network(x)), copy.loss.get_config()["delta"]) == (True, 2.0)


def test_a_network_keeps_what_a_layer_was_adapted_to():
    x = np.arange(6.0).reshape(3, 2)
    (normalization := L.Normalization()).adapt(x)
    network = keras.Sequential([keras.Input((2,)), normalization, L.Dense(1)])
    assert np.array_equal(Configuration.of(network).load()(x), network(x))


def of_class(module, name, **config):
    return {"module": module, "class_name": name, "config": config, "registered_name": None}


@pytest.mark.parametrize(
    "part",
    [
        of_class("keras.layers", "Lambda"),
        of_class("keras.layers", "TFSMLayer", filepath="saved"),
        of_class("keras.layers", "StringLookup", vocabulary="words.txt"),
        of_class("tests.own", "Stochastic"),
        of_class("keras.callbacks", "CSVLogger"),
        {"class_name": "Dense", "config": {}},
        {"class_name": "__lambda__", "config": {}},
        {"module": "keras.utils", "class_name": "function", "config": "set_random_seed"},
        {"module": "keras.activations", "class_name": "function", "config": "deserialize"},
    ],
)
def test_a_configuration_names_only_plain_layers(part):
    network = of_class("keras", "Sequential", layers=[of_class("keras.layers", "Dense", bias=part)])
    with pytest.raises(InputError, match="is code"):
        Configuration(json.dumps({"network": network}).encode()).load()


def test_a_users_function_trains_on_devices_that_never_import_it(deploy, tmp_path, monkeypatch):
    model = "tests.own:small(dropout=0.2)"
    run_app(tmp_path / "simulated", 1, model=model, local_steps=2)
    deploy.federate(1, "-c", f"model={model}")
    assert not settings_of(deploy).runs_code()
    lookup = notation.lookup

    def only_on_the_server(name, known):
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
        assert ":" not in name or "brief_errors" not in callers
        return lookup(name, known)

    monkeypatch.setattr(notation, "lookup", only_on_the_server)
    deploy(1, model=model, num_server_rounds=2)
    assert same_weights(tmp_path / "run", tmp_path / "simulated")
    assert (len(deploy.devices.parcel.network) < 4000, deploy.devices.parcel.weights) == (True, b"")
    deploy(1, model=str(tmp_path / "simulated"), out="further", num_server_rounds=1)
    assert len(deploy.devices.parcel.weights) == 4 * (64 * 10 + 10)
    deploy(1, model=str(tmp_path / "further"), out="held", num_server_rounds=1)
    assert (deploy.devices.parcel.weights, deploy.devices.parcel.steps) == (b"", b"")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ([], ""),
        (["-c", "topology=tests.own:pairs", "-c", "strategy=consensus"], ""),
        (["--accept-code"], "you gave --accept-code"),
        (["-c", "uplink=tests.own:Stochastic"], "uplink names code of your own"),
        (["-c", "loss=tests.own:halving"], "loss names code of your own"),
        (["-c", "model=tests.linear:Linear"], "the model needs it: it is no Keras model"),
        (["-c", f"model={__name__}:with_a_lambda"], "the model needs it: its Lambda is code"),
    ],
)
def test_federate_allows_code_where_it_is_needed_and_says_so(deploy, options, reason, capsys):
    deploy.federate(1, *options)
    said = capsys.readouterr().out
    assert (f"since {reason}." in said, "any code" in said) == (bool(reason), bool(reason))
    for flags in ([], ["--accept-code"]):
        assert main(["federate", "--out", str(deploy.folder), "--add", "b", *flags]) == 0
    accepts = [settings_of(deploy, number).runs_code() for number in range(3)]
    assert accepts == [bool(reason), bool(reason), True]


@pytest.mark.parametrize(
    ("lines", "runs_code"),
    [
        ("format = 3", False),
        ("format = 3\naccept-code = true", True),
        ("format = 1", True),
        ("format = 2", True),
        ("format = 2\naccept-code = false", False),
        ("format = 2\nprivacy = 'dp-sgd'", False),
    ],
)
@pytest.mark.parametrize(
    "named", [{"model": "own:small"}, {"model": "a.keras"}, {"loss": "own:f"}, {"uplink": "own:C"}]
)
def test_settings_that_name_code_need_a_folder_that_accepts_it(lines, runs_code, named, tmp_path):
    text = f"id = 'a'\nnodes = 1\nserver = 'a:1'\nshard = 0\npeer-port = 1\n{lines}"
    (tmp_path / "device.toml").write_text(text)
    given = named | {"privacy": "dp-sgd", "time": "a:b"}
    arguments = given, DeviceFolder(tmp_path, files=tmp_path), DeviceSettings.read(tmp_path)
    if runs_code:
        assert demands.accepted(*arguments) == given
        return
    with pytest.raises(InputError, match=rf"{min(named)}: it is not built in.*its device\.toml"):
        demands.accepted(*arguments)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (_zipped({"own.py": b""}), "the run sends code.*accept-code=true.*own.py"),
        (_zipped({"parcel/network": b"", "parcel/own.py": b""}), "the run sends code"),
        (_zipped({"parcel/weights": bytes(2000)}), "the run's files have over"),
        (b"no archive", "damaged"),
    ],
    ids=["module", "module in the parcel", "too large", "damaged"],
)
def test_a_device_unpacks_no_code(files, cause, tmp_path, monkeypatch):
    monkeypatch.setattr("thinwire.device.training_process._MOST_FILE_BYTES", 1000)
    head = json.dumps({"key": "00", "app": digest(files)}).encode()
    start = TrainingProcess(tmp_path, {})._handle(StreamMessage(Kind.START, head=head, body=files))
    with pytest.raises(OSError, match=cause):
        asyncio.run(start)
    assert not list((tmp_path / "app").iterdir())
