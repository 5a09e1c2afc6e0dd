"""A federation's folders under Flower's own `flower-superlink` and `flower-supernode`."""

import pytest
from cryptography.hazmat.primitives import serialization

from fl_app.run_folder import RunFolder
from fl_app.server import bundle
from simulations.engines.superlink import free_ports, name_connection
from simulations.settings import gather
from tests.commands import THINWIRE, service_environment
from tests.support import run_app, same_weights
from thinwire.cli import main

SETTINGS = {"num-server-rounds": 1, "uplink": "qsgd", "downlink": "qsgd"}


@pytest.mark.flower
def test_flowers_own_commands_with_tls_train_as_the_simulation_does(thinwire, tmp_path):
    port, node_port = free_ports(2)
    address, lab = f"127.0.0.1:{port}", tmp_path / "lab"
    assert main(["federate", "--out", str(lab), "--server", address, "--nodes", "1"]) == 0
    environment = service_environment(tmp_path / "flwr")
    server, device = lab / "server", lab / "device0"
    name_connection(environment, {"address": address, "root-certificates": str(server / "ca.pem")})
    key = serialization.load_ssh_private_key((device / "node.key").read_bytes(), None).public_key()
    (tmp_path / "device0.pub").write_bytes(
        key.public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
    )
    (tmp_path / "strategies.py").unlink()

    def start(program, *arguments):
        return thinwire(*arguments, program=THINWIRE.with_name(program), **environment)

    node = f"partition-id=0 num-partitions=1 device='{device}'"
    place = ["--superlink", address, "--port", node_port, "--node-config", node]
    place += ["--root-certificates", device / "ca.pem"]
    files = {"ca-certfile": "ca.pem", "certfile": "certificate.pem", "keyfile": "tls.key"}
    secure = ["--enable-supernode-auth", *(f"--ssl-{k}={server / v}" for k, v in files.items())]
    services = [start("flower-superlink", *secure, "--host", "127.0.0.1", "--port", port)]
    try:
        given = {"federation": str(lab), "output-dir": str(tmp_path / "run"), **SETTINGS}
        bundle.write_app(tmp_path / "app", gather(None, given, None)[0].as_run_config())
        services[0].until(lambda: services[0].process.net_connections())
        start("flwr", "supernode", "register", "device0.pub").finish(0, alone=True)
        node_key = ["--auth-supernode-private-key", device / "node.key"]
        services.append(start("flower-supernode", *place, *node_key))
        start("flwr", "run", "app")
        run_app(tmp_path / "simulated", 1, **SETTINGS)
        services[0].until(lambda: RunFolder(tmp_path / "run").info().get("ended"))
    finally:
        for service in services:
            for process in [service.process, *service.survivors()]:
                process.kill()
    assert RunFolder(tmp_path / "run").info()["status"] == "finished"
    assert same_weights(tmp_path / "run", tmp_path / "simulated")
    assert same_weights(tmp_path / "run", device)
