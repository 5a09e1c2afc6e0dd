"""A real run that is killed, and goes on on a Ray cluster whose worker cannot see the data."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from clients import data
from fl_app.run_folder import RunFolder
from simulations.engines import supervisor
from simulations.engines.superlink import free_ports
from tests.commands import service_environment, settings
from tests.support import run_app, same_results
from thinwire.cli import main

SETTINGS = {
    "num-server-rounds": 9999,
    "model": "own:small",
    "local-steps": 1,
    "uplink": "topk(k=50)",
    "downlink": "own:Stochastic",
    "checkpoint-share": 1,
}


@pytest.fixture
def cluster(tmp_path):
    """A head without CPUs, and a second node to which the test's folder is empty."""
    if os.geteuid() or not shutil.which("unshare"):
        pytest.skip("hiding a folder from one Ray node needs root and unshare")
    [port], scratch = free_ports(1), subprocess.check_output(["mktemp", "-d"], text=True).strip()
    address = f"127.0.0.2:{port}"
    ray = "ray start --disable-usage-stats --object-store-memory 100000000 --node-ip-address"
    head = f"--head --port {port} --num-cpus 0 --include-dashboard false --temp-dir {scratch}"
    second = f"{ray} 127.0.0.3 --address {address} --num-cpus 1"
    script = f"""
        {ray} 127.0.0.2 {head}
        unshare --mount sh -c 'mount -t tmpfs none {tmp_path} && {second}'
        echo ready && sleep infinity"""

    def start():
        stack.append(
            subprocess.Popen(
                [sys.executable, "-P", supervisor.__file__, scratch, "sh", "-ec", script],
                env=service_environment(tmp_path) | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"},
                cwd=scratch,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
        )
        assert b"ready\n" in iter(stack[0].stdout.readline, b"")
        return address

    stack = []
    yield start
    for process in stack:
        process.communicate()


@pytest.mark.flower
def test_a_killed_run_leaves_no_process_and_is_resumed_on_a_cluster(
    thinwire, cluster, tmp_path, capsys
):
    digits = data.load("digits")
    np.savez(tmp_path / "mine.npz", x=digits.x_train, y=digits.y_train)
    given = SETTINGS | {"dataset": "mine.npz"}
    pairs = settings(*(f"{key}={value}" for key, value in given.items()))
    command = thinwire("run", "--nodes", 2, "--workers", 1, "--out", "cut", *pairs)
    folder = RunFolder(tmp_path / "cut")
    command.until(lambda: len(folder.rows("rounds")) > 3 or command.has_ended())
    command.descendants |= set(command.process.children(recursive=True))
    assert len(command.survivors()) == 3
    command.process.kill()
    command.until(lambda: not command.survivors())
    given["num-server-rounds"] = last = len(folder.rows("rounds")) + 3

    assert main(["run", "--resume", str(folder.path), "-c", "model=mlp"]) == 2
    refused = capsys.readouterr().err
    assert "model: the run has 'own:small', and cannot be resumed with 'mlp'" in refused
    pairs = settings(f"ray-address={cluster()}", f"num-server-rounds={last}")
    output = thinwire("run", "--resume", "cut", *pairs).finish(0)
    assert f"Finished after {last} rounds" in output
    run_app(tmp_path / "whole", 2, **given, base_dir=str(tmp_path))
    assert same_results(tmp_path / "whole", folder.path)
