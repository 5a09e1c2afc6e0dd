"""A secure federation on loopback: a real server, real devices, and their trainers.

The tests share it, in this order, and each also runs alone. A trainer takes six seconds to import
TensorFlow, so only two of the runs train a Keras model.
"""

import contextlib
import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from fl_app.federation import replay
from fl_app.run_folder import RunFolder
from simulations.engines.superlink import free_ports
from tests.commands import commands_in, settings
from tests.support import run_app, same_weights, saved_weights, table
from thinwire.cli import main

KERAS = {
    "num-server-rounds": 3,
    "model": "own:small(dropout=0.2)",
    "partition": "dirichlet(alpha=0.5)",
    "uplink": "qsgd",
    "downlink": "qsgd",
}
"""The model reaches devices as data, so this run has no code."""
WITH_CODE = KERAS | {"model": "linear:Linear", "downlink": "own:Stochastic"}


def flags(values):
    return settings(*(f"{key}={value}" for key, value in values.items()))


def printed_by(*arguments, code=0):
    """Run a command in this process, whose runs share one fork server."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        assert main(list(map(str, arguments))) == code, output.getvalue()
    return output.getvalue()


class Fleet:
    """The running federation `ours` in a user's folder. At first, device 1 accepts no code."""

    def __init__(self, folder, start):
        self.folder = folder
        self.start = start
        self.address, *peers = (f"127.0.0.1:{port}" for port in free_ports(3))
        self.places = ["--server", self.address, "--devices", ",".join(peers)]
        self.command("federate", "--out", "ours", *self.places, *flags(WITH_CODE))
        self.device_file = folder / "ours/device1/device.toml"
        self.with_code = self.device_file.read_text()
        self.device_file.write_text(self.with_code.replace("accept-code = true\n", ""))
        self.server = start("server", "ours")
        self.devices = [start("device", f"ours/device{shard}") for shard in (0, 1)]
        self.wait_for([0, 1])

    def accept_code(self):
        """Start device 1 again with `accept-code` and as another version, unless that is done."""
        if self.device_file.read_text() != self.with_code:
            self.devices[1].process.terminate()
            self.wait_for([0])
            self.devices[1].process.wait(30)
            self.device_file.write_text(self.with_code)
            (older := self.folder / "older/thinwire-0.0.1.dist-info").mkdir(parents=True)
            (older / "METADATA").write_text("Name: thinwire\nVersion: 0.0.1\n")
            self.devices[1] = self.start("device", "ours/device1", PYTHONPATH=str(older.parent))
            self.wait_for([0, 1])

    def command(self, *arguments, code=0):
        with contextlib.chdir(self.folder):
            return printed_by(*arguments, code=code)

    def run(self, out, *arguments, code=0):
        return self.command("run", "--federation", "ours", "--out", out, *arguments, code=code)

    def simulate(self, out, values):
        run_app(self.folder / out, 2, base_dir=str(self.folder), **values)

    def status(self):
        return json.loads(self.command("status", "ours", "--json"))

    def wait_for(self, shards):
        self.server.until(lambda: [d["node"] for d in self.status() if d["online"]] == shards)

    def same_weights(self, first, second):
        return same_weights(self.folder / first, self.folder / second)

    def holds(self, run):
        """Whether device 0 keeps a run's model as a version, whether it uses that or not."""
        number = RunFolder(self.folder / run).info()["version"]["number"]
        kept = replay.read_weights(self.folder / f"ours/device0/models/default/{number}/shared.npz")
        return all(map(np.array_equal, kept.values(), saved_weights(self.folder / run)))

    def table(self, run, name="rounds"):
        return table(self.folder / run, name)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("user")
    with commands_in(folder) as start:
        yield Fleet(folder, start)


@pytest.fixture(scope="module")
def summary(fleet):
    """What the real command prints as it makes the run `deployed`. `simulated` is its twin."""
    fleet.simulate("simulated", KERAS)
    command = fleet.start("run", "--federation", "ours", "--out", "deployed", *flags(KERAS))
    return command.finish(0)


def test_devices_train_as_their_simulation_does(fleet, summary):
    assert fleet.same_weights("deployed", "simulated")
    for name, columns in (("rounds", ["bytes_up", "bytes_down"]), ("classes", ["accuracy"])):
        deployed, simulated = (fleet.table(run, name) for run in ("deployed", "simulated"))
        assert deployed[columns].equals(simulated[columns])


def test_a_device_keeps_the_model_and_its_own_state(fleet, summary):
    assert fleet.same_weights("deployed", "ours/device1")
    assert list((fleet.folder / "ours/device0/state").glob("run-*.zip"))
    parts = (fleet.folder / "deployed/checkpoint").glob("*.zip")
    assert [path.name for path in parts] == ["server.3.zip"]


def test_the_sockets_bytes_are_counted(fleet, summary):
    assert "all that the sockets carried" in summary
    rounds = fleet.table("deployed")
    beyond = rounds.link_bytes - rounds.bytes_up - rounds.bytes_down
    assert 0 < beyond[2] < 2 * 600
    assert fleet.table("simulated").link_bytes.isna().all()


def test_the_status_has_each_devices_round_and_bytes(fleet, summary):
    assert [device["round"] for device in fleet.status()] == [3, 3]
    monthly = sum(device["bytes_this_month"] for device in fleet.status())
    assert monthly > fleet.table("deployed").link_bytes.sum()


def test_a_device_that_accepts_no_code_trains_a_users_model(fleet, summary):
    assert fleet.table("deployed").nodes_trained.tolist() == [0, 2, 2, 2]
    assert not list((fleet.folder / "ours/device1/state/app").rglob("*.py"))


def test_such_a_device_sits_out_a_run_with_code_and_is_named(fleet):
    cause = "the run sends code, and the device lacks accept-code=true"
    assert "Sat out:      device 1: " in fleet.run("without", "-c", "num-server-rounds=1")
    assert fleet.table("without", "nodes").status.tolist() == ["trained", "offline"]
    assert cause in fleet.status()[1]["note"]


def test_a_device_of_another_federation_is_refused(fleet):
    fleet.command("federate", "--out", "theirs", *fleet.places)
    output = fleet.start("device", "theirs/device0").finish(2, alone=True)
    assert "does not have this federation's certificate" in output


def test_a_copy_of_a_connected_device_is_refused(fleet):
    shutil.copytree(fleet.folder / "ours/device1", fleet.folder / "double")
    output = fleet.start("device", "double").finish(1, alone=True)
    assert "another device is connected as shard 1" in output


def test_a_consensus_over_direct_links_equals_a_relayed_one(fleet):
    consensus = {"strategy": "consensus", "uplink": "own:Stochastic"}
    fleet.accept_code()
    fleet.run("direct", *flags(consensus))
    fleet.simulate("relayed", WITH_CODE | consensus)
    assert RunFolder(fleet.folder / "direct").info()["status"] == "finished"
    assert fleet.same_weights("direct", "relayed")
    assert fleet.holds("direct")
    direct = fleet.table("direct")
    assert direct.bytes_peer.equals(fleet.table("relayed").bytes_peer)
    assert (direct.message_bytes[2:] < direct.bytes_peer[2:] + 50).all()


def test_a_saved_model_is_tuned_privately_and_an_older_device_runs_the_servers_code(fleet):
    fleet.accept_code()
    fleet.simulate("first", KERAS)
    private = {"privacy": "dp-sgd(epsilon=2)", "secure-aggregation": "true"}
    codecs = dict.fromkeys(("uplink", "downlink"), "summable(ratio=4)")
    summary = fleet.run("tuned", "--send-code", *flags(private | codecs), "-c", "model=first/")
    assert "ε=2 at δ=1e-05 for each sample of the worst node\n" in summary
    tuned = fleet.table("tuned")
    assert tuned.nodes_trained.tolist() == [0, 2, 2, 2]
    assert tuned.accuracy[0] == fleet.table("first").accuracy[3]
    assert tuned.link_bytes.sum() > 300_000 > 5 * tuned.link_bytes[1:].sum()  # The code.
    has_code = [(fleet.folder / f"ours/device{n}/state/app/fl_app").exists() for n in (0, 1)]
    assert has_code == [False, True]
    assert fleet.holds("tuned")


def test_a_device_joins_with_its_own_codec_another_is_removed_and_all_stop_cleanly(fleet):
    fleet.accept_code()
    fleet.command("federate", "--add", f"127.0.0.1:{free_ports(1)[0]}", "--out", "ours")
    with (fleet.folder / "ours/device2/device.toml").open("a") as file:
        file.write('uplink = "topk(k=10)"\nmonthly-megabytes = 50\n')
    added = fleet.start("device", "ours/device2")
    fleet.command("federate", "--remove", "0", "--out", "ours")
    assert "shard 0 has been removed" in fleet.devices[0].finish(2, alone=True)
    fleet.wait_for([1, 2])
    fleet.run("changed")
    nodes = fleet.table("changed", "nodes").query("round == 3")
    assert nodes.status.tolist() == ["offline", "trained", "trained"]
    assert 0 < nodes.bytes_up.iloc[2] < 80 < nodes.bytes_up.iloc[1]

    for service in (added, fleet.devices[1], fleet.server):
        service.process.terminate()
        service.process.wait(30)
        service.until(lambda service=service: not service.survivors())
        assert service.process.returncode == 0
    assert [(d["online"], d["round"]) for d in fleet.status()] == [(False, 3)] * 2


def test_an_idle_device_loads_no_large_library():
    code = "import sys, thinwire.cli, thinwire.device.program; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"flwr", "numpy"} & set(loaded)
