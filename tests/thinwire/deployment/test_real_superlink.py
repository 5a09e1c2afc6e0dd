"""A federation's folders under Flower's own `flower-superlink` and `flower-supernode`."""

from fl_app.run_folder import RunFolder
from simulations.engines import bundle
from simulations.engines.environment import service_environment
from simulations.engines.superlink import free_ports, name_connection
from simulations.settings import gather
from tests.commands import THINWIRE
from tests.support import run_app, same_weights
from thinwire.cli import main

SETTINGS = {"num-server-rounds": 1, "uplink": "qsgd", "downlink": "qsgd"}


def test_flowers_own_commands_train_as_the_simulation_does(thinwire, tmp_path):
    port, node_port = free_ports(2)
    address, lab = f"127.0.0.1:{port}", tmp_path / "lab"
    assert main(["federate", "--out", str(lab), "--server", address, "--nodes", "1"]) == 0
    environment = service_environment(tmp_path / "flwr")
    name_connection(environment, {"address": address, "insecure": True})
    (tmp_path / "strategies.py").unlink()

    def start(program, *arguments):
        return thinwire(*arguments, program=THINWIRE.with_name(program), **environment)

    node = f"partition-id=0 num-partitions=1 device='{lab / 'device0'}'"
    place = ["--superlink", address, "--port", node_port, "--node-config", node]
    services = [
        start("flower-superlink", "--insecure", "--host", "127.0.0.1", "--port", port),
        start("flower-supernode", "--insecure", *place),
    ]
    try:
        given = {"federation": str(lab), "output-dir": str(tmp_path / "run"), **SETTINGS}
        bundle.write_app(tmp_path / "app", gather(None, given, None)[0].as_run_config())
        services[0].until(lambda: services[0].process.net_connections())
        start("flwr", "run", "app")
        run_app(tmp_path / "simulated", 1, **SETTINGS)
        services[0].until(lambda: RunFolder(tmp_path / "run").info().get("ended"))
    finally:
        for service in services:
            for process in [service.process, *service.survivors()]:
                process.kill()
    assert RunFolder(tmp_path / "run").info()["status"] == "finished"
    assert same_weights(tmp_path / "run", tmp_path / "simulated")
    assert same_weights(tmp_path / "run", lab / "device0")
