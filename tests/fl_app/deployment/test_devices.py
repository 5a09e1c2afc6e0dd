"""Runs on a federation's devices, in one process."""

import numpy as np
import pytest

from fl_app.federation import replay
from fl_app.run_folder import RunFolder
from tests.fl_app.deployment.devices import SETTINGS
from tests.linear import LINEAR
from tests.support import run_app, same_weights, saved_weights, table
from thinwire.cli import main


@pytest.mark.parametrize(
    "strategy",
    [{}, {"strategy": "parameter-server", "asynchronous": True}, {"strategy": "consensus"}],
    ids=["fedavg", "asynchronous", "consensus"],
)
def test_a_run_starts_without_a_device_that_joins_later(deploy, tmp_path, strategy):
    nodes = deploy(2, late=1, model=LINEAR, num_server_rounds=3, **strategy)
    late = nodes[nodes.node == 1].status.tolist()
    assert (late[0], "trained" in late) == ("offline", True)
    assert table(tmp_path / "run", "shards").examples.sum() == 1437
    assert RunFolder(tmp_path / "run").info()["data"]["train"] == 1437


def test_a_finished_run_goes_on_as_if_its_final_model_had_not_been_sent(deploy, tmp_path):
    codecs = {"uplink": "topk(k=50)", "downlink": "topk(k=50)"}
    deploy(1, num_server_rounds=2, **codecs)
    held = replay.read_weights(tmp_path / "lab/device0/models/default/1/shared.npz")
    assert all(map(np.array_equal, held.values(), saved_weights(tmp_path / "run")))
    assert main(["federate", "--out", str(tmp_path / "lab"), "--add", "b"]) == 0
    nodes = deploy(1, num_server_rounds=4, resume=True, **codecs)
    run_app(tmp_path / "simulated", 1, **SETTINGS, **codecs, num_server_rounds=4)
    assert same_weights(tmp_path / "run", tmp_path / "simulated")
    assert nodes.bytes_down.equals(table(tmp_path / "simulated", "nodes").bytes_down)
