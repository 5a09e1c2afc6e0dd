"""`federate --add` and `--remove`, `status`, and a device's own settings, with no server up."""

import json
import shutil

import numpy as np
import pytest

from clients.shards.local_data import LocalData
from fl_app.config import load_config
from fl_app.experiment import Experiment
from fl_app.experiment.federated import ServerExperiment
from fl_app.experiment.on_device import DeviceExperiment
from fl_app.federation.folders import DeviceFolder, DeviceSettings, ServerSettings
from simulations.settings import gather
from tests.support import ROOT
from thinwire.cli import main
from thinwire.device.checks import check
from thinwire_link.common.errors import FederationError, InputError


@pytest.fixture
def lab(tmp_path, capsys):
    out = tmp_path / "lab"
    assert main(["federate", "--out", str(out), "--server", "laptop", "--devices", "a,b"]) == 0
    capsys.readouterr()
    return out


def change(folder, *arguments):
    return main(["federate", "--out", str(folder), *arguments])


def served(folder, **settings):
    return ServerExperiment(gather(None, {"federation": str(folder), **settings}, None)[0])


def test_an_added_device_gets_the_next_number_and_the_others_stay_as_they_are(lab):
    before = {path: path.read_bytes() for path in lab.glob("device*/*")}
    assert change(lab, "--remove", "0") == change(lab, "--add", "b") == 0
    assert before == {path: path.read_bytes() for path in lab.glob("device[01]/*")}
    settings = ServerSettings.read(lab / "server")
    assert (settings.nodes, settings.devices[2], settings.shut_out(lab / "server")) == (
        3,
        "b:9201",
        [0],
    )
    whole = Experiment(config := load_config({}))
    new = DeviceExperiment(config, DeviceFolder(lab / "device2"))
    assert np.array_equal(new.data.x_train, whole.data.x_train[whole.plan(3).shards[2].train])
    assert check(DeviceFolder(lab / "device2")).identity.shard == 2
    served(lab).admit(DeviceExperiment(config, DeviceFolder(lab / "device1"), 3).node_info(1, 3))
    with pytest.raises(InputError, match="only 2 devices are left"):
        served(lab, quorum=3).check(3)


def test_an_added_device_may_bring_its_own_data(lab):
    assert change(lab, "--add", "c", "--own-data") == 0
    assert DeviceSettings.read(lab / "device2").data == "data.npz"
    part = LocalData.read(lab / "device2", dict).data
    assert (len(part.y_train), len(part.y_test), part.num_classes) == (0, 0, 10)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--add", "a:9200"], "the address of another member"),
        (["--add", "c", "-c", "seed=1"], "--add takes only"),
        (["--remove", "2"], "the devices are 0 to 1, not 2"),
        (["--add", "c"], "authority.key is missing"),
    ],
)
def test_a_change_that_cannot_be_made_changes_nothing(lab, capsys, arguments, cause):
    if "authority" in cause:
        (lab / "authority.key").unlink()
    assert change(lab, *arguments) == 2
    assert cause in capsys.readouterr().err
    assert (ServerSettings.read(lab / "server").nodes, (lab / "device2").exists()) == (2, False)


def test_a_released_federation_has_a_status_and_can_change(tmp_path, capsys):
    shutil.unpack_archive(ROOT / "tests/released/stored/device-d4fd53f.zip", tmp_path)
    assert change(folder := tmp_path / "federation", "--remove", "1") == 0
    assert check(DeviceFolder(folder / "device0")).identity.shard == 0
    capsys.readouterr()
    assert main(["status", str(folder), "--json"]) == 0
    [row] = json.loads(capsys.readouterr().out)
    assert (row["node"], row["online"], row["last_seen"]) == (0, False, None)
    assert main(["status", str(folder)]) == 0
    assert "The server is not running." in capsys.readouterr().out


def add_line(lab, line):
    with (lab / "device0/device.toml").open("a") as file:
        file.write(line)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('uplink = "os:system"', "not a built-in codec"),
        ('uplink = "topk(kk=3)"', "uplink"),
        ("monthly-megabytes = 0", "monthly-megabytes"),
        ("monthly-megabytes = true", "monthly-megabytes"),
        ("monthly-megabyte = 5", "monthly-megabyte"),
        ("keep-alive = -1", "keep-alive"),
    ],
)
def test_a_bad_setting_of_a_device_is_named(lab, line, cause):
    add_line(lab, line)
    with pytest.raises(InputError, match=rf"device\.toml: .*{cause}"):
        check(DeviceFolder(lab / "device0"))


@pytest.mark.parametrize(
    ("own", "settings", "cause"),
    [
        ({"uplink": "os:system"}, {}, "not a built-in codec"),
        ({"uplink": "sign"}, {"strategy": "consensus"}, "neighbours must share one codec"),
        ({"metered": True}, {"strategy": "consensus"}, "set peer-links=relay"),
    ],
)
def test_own_settings_that_a_run_cannot_keep_are_refused(lab, own, settings, cause):
    info = DeviceExperiment(load_config({}), DeviceFolder(lab / "device0")).node_info(0, 2)
    with pytest.raises(FederationError, match=f"node 0.*{cause}"):
        served(lab, **settings).admit(info.model_copy(update=own))
