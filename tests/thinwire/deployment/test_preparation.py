import stat

import numpy as np
import pytest

from clients import data
from clients.data.brought import load_like
from clients.shards.local_data import LocalData
from fl_app.config import load_config
from fl_app.experiment import Experiment
from fl_app.experiment.federated import ServerExperiment
from fl_app.experiment.on_device import DeviceExperiment
from fl_app.federation.folders import DeviceFolder, DeviceSettings, ServerSettings
from simulations.settings import gather
from tests.support import sensor_log, toy_dataset
from thinwire.cli import main
from thinwire_link.common.errors import FederationError, InputError

DEALT = {
    "partition": "dirichlet(alpha=0.5)",
    "shared-per-class": 2,
    "noisy-nodes": 1,
    "patience": 2,
}


def federate(out, *arguments, **settings):
    pairs = [part for key, value in settings.items() for part in ("-c", f"{key}={value}")]
    return main(["federate", "--out", str(out), "--server", "laptop", *arguments, *pairs])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("federation")
    assert federate(out, "--devices", "pi, pi,10.0.0.7:99", **DEALT) == 0
    return out


def test_each_device_has_its_shard_and_nothing_else(folder):
    simulated = Experiment(config := load_config(DEALT))
    whole, plan = simulated.data, simulated.plan(3)
    for number, shard in enumerate(plan.shards):
        device = DeviceExperiment(config, DeviceFolder(folder / f"device{number}"))
        part, own = device.data, device.plan(3)
        assert np.array_equal(part.x_train, whole.x_train[shard.train])
        assert np.array_equal(own.shards[number].labels, shard.labels)
        assert np.array_equal(
            part.x_test[own.shards[number].evaluation], whole.x_test[shard.evaluation]
        )
        assert np.array_equal(
            part.x_test[own.shared_evaluation], whole.x_test[plan.shared_evaluation]
        )
        assert len(part.x_test) <= len(shard.evaluation) + 20
        assert device.scaling == simulated.scaling
    assert np.array_equal(
        LocalData.read(folder / "server", dict).data.x_train, whole.x_train[plan.validation]
    )


def test_keys_are_private_and_each_is_in_one_folder(folder):
    keys = list(folder.rglob("*.key"))
    assert len({path.read_bytes() for path in keys}) == len(keys) == 8
    assert {stat.S_IMODE(path.stat().st_mode) for path in keys} == {0o600}
    assert not any(b"PRIVATE" in path.read_bytes() for path in folder.rglob("*.pem"))
    settings = ServerSettings.read(folder / "server")
    assert (settings.server, settings.devices) == (
        "laptop:9092",
        ["pi:9200", "pi:9201", "10.0.0.7:99"],
    )
    assert DeviceSettings.read(folder / "device1").peer_port == 9201


def served(folder, **overrides):
    config, nodes = gather(None, {"federation": str(folder), **overrides}, None)
    (experiment := ServerExperiment(config)).check(nodes)
    return experiment


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"partition": "iid"}, r"partition: the devices' data was dealt with 'dirichlet"),
        ({"nodes": 4}, "nodes: the federation has 3, not 4"),
        ({"strategy": "consensus"}, "patience: the folders have no validation samples"),
        ({"quorum": 4}, "quorum: it is 4, but only 3"),
    ],
)
def test_a_run_that_the_folders_do_not_fit_is_refused(folder, overrides, message):
    with pytest.raises(InputError, match=message):
        served(folder, **overrides)


def test_the_server_admits_only_its_own_devices(folder):
    server = served(folder, uplink="sign")
    info = DeviceExperiment(server.config, DeviceFolder(folder / "device0")).node_info(0, 3)
    server.admit(info)
    assert server.training_samples(3) == info.examples
    with pytest.raises(FederationError, match="another federation"):
        server.admit(info.model_copy(update={"digest": "x"}))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--devices", "a,b", "--nodes", "3"], "--devices: it names 2, but there are 3"),
        (["--devices", "a:1,a:1"], "a:1 is given twice"),
        (["--server", "https://laptop"], "is not an address such as"),
        (["--server", "0.0.0.0"], "by which the devices reach it"),
    ],
)
def test_bad_addresses_write_nothing(tmp_path, capsys, arguments, message):
    assert federate(tmp_path / "out", *arguments) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_folder_is_never_overwritten(folder, capsys):
    assert federate(folder) == 2
    assert "nothing is overwritten" in capsys.readouterr().err


def test_devices_bring_their_own_data_and_the_server_has_none(tmp_path, capsys):
    digits = data.load("digits")
    np.savez(tmp_path / "test.npz", x=digits.x_test, y=digits.y_test)
    out = tmp_path / "out"
    assert federate(out, "--own-data", "--nodes", "2", dataset=tmp_path / "test.npz") == 0
    server = served(out).data
    assert (len(server.y_train), len(server.y_test)) == (0, 360)
    assert main(["device", str(out / "device0"), "--check"]) == 2
    assert "device0/data.npz: no such file" in capsys.readouterr().err
    sevens = digits.x_train[digits.y_train == 7][:50]
    np.savez(out / "device0" / "data.npz", x=sevens, y=np.full(50, 7.0))
    info = DeviceExperiment(load_config({}), DeviceFolder(out / "device0")).node_info(0, 2)
    assert info.labels == [0] * 7 + [40, 0, 0]


def test_a_device_reads_its_own_table_by_the_federations_columns_and_scales(tmp_path, capsys):
    logs = [sensor_log(seed).assign(mode=["eco", "full"] * 200) for seed in range(2)]
    logs[0].to_csv(tmp_path / "example.csv", index=False)
    settings = {
        "dataset": tmp_path / "example.csv",
        "target": "pressure",
        "window": 4,
        "horizon": 1,
    }
    out = tmp_path / "out"
    assert federate(out, "--own-data", "--nodes", "2", **settings) == 0
    assert not len(LocalData.read(out / "device0", dict).data.y_train)
    own = logs[1].assign(mode="full")
    own[own.columns[::-1]].to_csv(out / "device0" / "data.csv", index=False, sep=";", decimal=",")
    device = DeviceExperiment(load_config({}), DeviceFolder(out / "device0"))
    assert (device.scaling, device.data.task) == (served(out).scaling, served(out).data.task)
    first = np.column_stack([own.iloc[:4, :4], [0] * 4, [1] * 4])
    np.testing.assert_allclose(device.data.x_train[0], first, rtol=1e-6)
    assert device.data.y_train[0] == pytest.approx([own.pressure[4]])

    own.drop(columns="temperature").to_csv(out / "device1" / "data.csv", index=False)
    assert main(["device", str(out / "device1"), "--check"]) == 2
    assert "temperature" in capsys.readouterr().err


def brought(tmp_path, classes, labels, shape=(), **arrays):
    np.savez(
        path := tmp_path / "own.npz", x=np.zeros((10, *shape)), y=np.repeat(labels, 5, 0), **arrays
    )
    return sorted(set(load_like(str(path), toy_dataset(classes)).y_train))


def test_own_classes_are_matched_by_name(tmp_path):
    assert brought(tmp_path, [1, 2, 3], [1, 2]) == [0, 1]
    assert brought(tmp_path, ["car", "drone", "people"], ["people ", "car"]) == [0, 2]
    assert brought(
        tmp_path, ["car", "drone", "people"], [0, 1], class_names=["people", "drone"]
    ) == [1, 2]
    assert brought(tmp_path, ["car", "drone", "people"], [0, 2]) == [0, 2]
    assert brought(tmp_path, ["car", "drone", "people"], [3, 2]) == [1, 2]
    assert brought(tmp_path, [1, 2, 3], np.eye(3)[1:]) == [1, 2]


@pytest.mark.parametrize(
    ("classes", "labels", "shape", "message"),
    [
        ([1, 2, 3], [0, 1], (), "it has the class '0', but the federation's are 1, 2, 3"),
        (["a", "b", "c"], [1, 2], (), "could count the classes from 0 or from 1"),
        ([1, 2, 3], [1, 2], (4,), r"its samples have shape \(4,\)"),
    ],
)
def test_own_data_that_does_not_fit_is_refused(tmp_path, classes, labels, shape, message):
    with pytest.raises(InputError, match=rf"own\.npz: .*{message}"):
        brought(tmp_path, classes, labels, shape)
