"""A secure federation on loopback: a real server, real devices, and their trainers."""

import json
import shutil
import subprocess
import sys

import pytest

from fl_app.run_folder import RunFolder
from simulations.engines.superlink import free_ports
from tests.commands import settings
from tests.support import run_app, same_weights, table
from thinwire.cli import main

SETTINGS = {
    "num-server-rounds": 3,
    "model": "own:small(dropout=0.2)",
    "partition": "dirichlet(alpha=0.5)",
    "uplink": "qsgd",
    "downlink": "own:Stochastic",
}


def test_devices_train_as_their_simulation_does_while_the_fleet_changes(
    thinwire, tmp_path, monkeypatch, capsys
):
    def status():
        capsys.readouterr()
        assert main(["status", "ours", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    server, *peers, third = (f"127.0.0.1:{port}" for port in free_ports(4))
    pairs = settings(*(f"{key}={value}" for key, value in SETTINGS.items()))
    for out in ("ours", "theirs"):
        places = ["--server", server, "--devices", ",".join(peers)]
        assert main(["federate", "--out", out, *places, *pairs]) == 0
    services = [thinwire("server", "ours"), *(thinwire("device", f"ours/device{n}") for n in "01")]
    services[0].until(lambda: all(device["online"] for device in status()))

    printed = thinwire("run", "--federation", "ours", "--out", "deployed").finish(0)
    assert "all that the sockets carried" in printed
    run_app(tmp_path / "simulated", 2, **SETTINGS)
    assert same_weights(tmp_path / "deployed", tmp_path / "simulated")
    assert same_weights(tmp_path / "deployed", tmp_path / "ours/device1")
    for name, columns in (("rounds", ["bytes_up", "bytes_down"]), ("classes", ["accuracy"])):
        deployed, simulated = (table(tmp_path / run, name) for run in ("deployed", "simulated"))
        assert deployed[columns].equals(simulated[columns])
    rounds = table(tmp_path / "deployed", "rounds")
    beyond = rounds.link_bytes - rounds.bytes_up - rounds.bytes_down
    assert 0 < beyond[2] < 2 * 600
    assert table(tmp_path / "simulated", "rounds").link_bytes.isna().all()
    assert [device["round"] for device in status()] == [3, 3]
    assert sum(device["bytes_this_month"] for device in status()) > rounds.link_bytes.sum()
    assert [path.name for path in (tmp_path / "deployed/checkpoint").glob("*.zip")] == [
        "server.3.zip"
    ]
    assert list((tmp_path / "ours/device0/state").glob("run-*.zip"))

    shutil.copytree("ours/device1", "double")
    refused = [thinwire("device", folder) for folder in ("theirs/device0", "double")]
    assert "does not have this federation's certificate" in refused[0].finish(2, alone=True)
    assert "another device is connected as shard 1" in refused[1].finish(1, alone=True)

    thinwire("run", "--federation", "ours", "--out", "direct", "-c", "strategy=consensus").finish(0)
    run_app(tmp_path / "relayed", 2, strategy="consensus", **SETTINGS)
    assert same_weights(tmp_path / "direct", tmp_path / "relayed")
    assert same_weights(tmp_path / "direct", tmp_path / "ours/device0")
    direct, relayed = (table(tmp_path / run, "rounds") for run in ("direct", "relayed"))
    assert direct.bytes_peer.equals(relayed.bytes_peer)
    assert (direct.message_bytes[2:] < direct.bytes_peer[2:] + 50).all()
    assert RunFolder(tmp_path / "direct").info()["status"] == "finished"

    shutil.copy("deployed/model.keras", "saved.keras")
    private = settings("privacy=dp-sgd(epsilon=2)", "secure-aggregation=true")
    private += settings(*(f"{link}=summable(ratio=4)" for link in ("uplink", "downlink")))
    private += ["--send-code", *settings("model=saved.keras")]
    printed = thinwire("run", "--federation", "ours", "--out", "private", *private).finish(0)
    assert "ε=2 at δ=1e-05 for each sample of the worst node\n" in printed
    tuned = table(tmp_path / "private", "rounds")
    assert tuned.nodes_trained.tolist() == [0, 2, 2, 2]
    assert tuned.accuracy[0] == rounds.accuracy[3]
    assert tuned.link_bytes.sum() > 2 * 300_000 > 10 * rounds.link_bytes[1:].sum()  # The code.
    assert same_weights(tmp_path / "private", tmp_path / "ours/device0")

    assert main(["federate", "--add", third, "--out", "ours"]) == 0
    with (tmp_path / "ours/device2/device.toml").open("a") as file:
        file.write('uplink = "topk(k=10)"\nmonthly-megabytes = 50\n')
    services.append(thinwire("device", "ours/device2"))
    assert main(["federate", "--remove", "0", "--out", "ours"]) == 0
    assert "shard 0 has been removed" in services.pop(1).finish(2)
    services[0].until(lambda: [d["node"] for d in status() if d["online"]] == [1, 2])
    thinwire("run", "--federation", "ours", "--out", "changed").finish(0)
    nodes = table(tmp_path / "changed", "nodes").query("round == 3")
    assert nodes.status.tolist() == ["offline", "trained", "trained"]
    assert 0 < nodes.bytes_up.iloc[2] < 100 < nodes.bytes_up.iloc[1]

    services[-1].process.terminate()
    services.pop().process.wait(30)
    file = tmp_path / "ours/device2/device.toml"
    file.write_text(file.read_text().replace("accept-code = true\n", ""))
    services.append(thinwire("device", "ours/device2"))
    services[0].until(lambda: [d["node"] for d in status() if d["online"]] == [1, 2])
    refusal = thinwire("run", "--federation", "ours", "--out", "refused").finish(1)
    assert "the run sends code, and the device lacks accept-code=true" in refusal
    plain = settings("downlink=none", "num-server-rounds=1")  # The model is no code.
    thinwire("run", "--federation", "ours", "--out", "plain", *plain).finish(0)
    assert table(tmp_path / "plain", "rounds").nodes_trained[1] == 2
    assert not list((tmp_path / "ours/device2/state/app").rglob("*.py"))

    for service in reversed(services):
        service.process.terminate()
        service.process.wait(30)
        service.until(lambda service=service: not service.survivors())
        assert service.process.returncode == 0
    assert [(d["online"], d["round"]) for d in status()] == [(False, 1)] * 2


@pytest.mark.parametrize("library", ["flwr", "numpy"])
def test_an_idle_device_loads_no_large_library(library):
    code = f"import sys, thinwire.cli, thinwire.device.program; exit({library!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
