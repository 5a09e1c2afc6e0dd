"""A secure federation on loopback: a real SuperLink, two SuperNodes, and their trainers."""

import shutil
import ssl

import httpx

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


def test_devices_train_as_their_simulation_does(thinwire, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server, *peers = (f"127.0.0.1:{port}" for port in free_ports(3))
    pairs = settings(*(f"{key}={value}" for key, value in SETTINGS.items()))
    for out in ("ours", "theirs"):
        places = ["--server", server, "--devices", ",".join(peers)]
        assert main(["federate", "--out", out, *places, *pairs]) == 0
    services = [thinwire("server", "ours"), *(thinwire("device", f"ours/device{n}") for n in "01")]
    services[0].until((tmp_path / "ours/server/state/private-port").exists)

    thinwire("run", "--federation", "ours", "--out", "deployed").finish(0)
    run_app(tmp_path / "simulated", 2, **SETTINGS)
    assert same_weights(tmp_path / "deployed", tmp_path / "simulated")
    for name, columns in (("rounds", ["bytes_up", "bytes_down"]), ("classes", ["accuracy"])):
        deployed, simulated = (table(tmp_path / run, name) for run in ("deployed", "simulated"))
        assert deployed[columns].equals(simulated[columns])
    assert [path.name for path in (tmp_path / "deployed/checkpoint").glob("*.zip")] == [
        "server.3.zip"
    ]
    assert list((tmp_path / "ours/device0/state").glob("run-*.zip"))

    shutil.copytree("ours/device1", "double")
    shutil.copytree("ours/device1", "unregistered")
    shutil.copy("theirs/device1/node.key", "unregistered")
    for folder, code, cause in (
        ("theirs/device0", 2, "does not have this federation's certificate"),
        ("unregistered", 1, "refuses this device's key"),
        ("double", 1, "another device is connected as shard 1"),
    ):
        assert cause in thinwire("device", folder).finish(code, alone=True)
    trust = ssl.create_default_context(cafile="ours/server/ca.pem")
    assert httpx.post(f"https://{server}/v1/control/start-run", verify=trust).status_code == 404

    thinwire("run", "--federation", "ours", "--out", "direct", "-c", "strategy=consensus").finish(0)
    run_app(tmp_path / "relayed", 2, strategy="consensus", **SETTINGS)
    assert same_weights(tmp_path / "direct", tmp_path / "relayed")
    direct, relayed = (table(tmp_path / run, "rounds") for run in ("direct", "relayed"))
    assert direct.bytes_peer.equals(relayed.bytes_peer)
    assert (direct.message_bytes[2:] < direct.bytes_peer[2:] + 50).all()
    assert RunFolder(tmp_path / "direct").info()["status"] == "finished"

    for service in reversed(services):
        service.process.terminate()
        service.process.wait(30)
        service.until(lambda service=service: not service.survivors())
        assert service.process.returncode == 0
