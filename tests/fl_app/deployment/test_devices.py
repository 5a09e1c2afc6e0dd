"""The real apps on a federation's folders, with every message packed, in one process."""

import pytest
from flwr.app import Context, Message, RecordDict

from fl_app import client_app, server_app
from fl_app.deployment import packing
from fl_app.deployment.device_grid import DeviceGrid
from fl_app.deployment.folders import RUN_KEY
from fl_app.run_folder import RunFolder
from simulations.settings import gather
from tests.support import LocalGrid, run_app, same_weights, table
from thinwire.cli import main

SETTINGS = {"model": "tests.own:small", "local-steps": 2, "node-evaluation": "none"}


class Devices(DeviceGrid):
    """The last of the devices connects only once a round `late` has been trained."""

    def __init__(self, folder, nodes, settings, late):
        self.folder, self.late = folder, late
        self.inner = LocalGrid(self.answer, nodes, settings, absent=[nodes - 1] * bool(late))

    def answer(self, message, context):
        shard = context.node_config["partition-id"]
        context.node_config["device"] = str(self.folder / f"device{shard}")
        context.node_config[RUN_KEY] = self._key.hex()
        _, content = packing.unpack(*packing.pack("", message.content))
        reply = client_app.app(Message(content=content, metadata=message.metadata), context)
        return packing.unpack_reply(*packing.pack_reply(reply), message)

    def note_trained(self, server_round, shards):
        if self.late and server_round == self.late:
            self.inner.join(self.inner.nodes - 1)

    def get_node_ids(self):
        return self.inner.get_node_ids()

    def push_messages(self, messages):
        return self.inner.push_messages(messages)

    def pull_messages(self, message_ids):
        return self.inner.pull_messages(message_ids)


@pytest.fixture
def deploy(tmp_path, monkeypatch):
    monkeypatch.setattr("strategies.registry.LATECOMER_SECONDS", 0.01)

    def run(nodes, late=0, **settings):
        if not (lab := tmp_path / "lab").exists():
            assert (
                main(["federate", "--out", str(lab), "--server", "a", "--nodes", str(nodes)]) == 0
            )
        given = {"federation": str(lab), "output-dir": str(tmp_path / "run"), **SETTINGS}
        given |= {key.replace("_", "-"): value for key, value in settings.items()}
        config = gather(None, given, None)[0].as_run_config()
        server_app.app(Devices(lab, nodes, config, late), Context(1, 0, {}, RecordDict(), config))
        return table(tmp_path / "run", "nodes")

    return run


@pytest.mark.parametrize(
    "strategy",
    [{}, {"strategy": "parameter-server", "asynchronous": True}, {"strategy": "consensus"}],
    ids=["fedavg", "asynchronous", "consensus"],
)
def test_a_run_starts_without_a_device_that_joins_later(deploy, tmp_path, strategy):
    nodes = deploy(2, late=1, num_server_rounds=3, **strategy)
    late = nodes[nodes.node == 1].status.tolist()
    assert (late[0], "trained" in late) == ("offline", True)
    assert table(tmp_path / "run", "shards").examples.sum() == 1437
    assert RunFolder(tmp_path / "run").info()["data"]["train"] == 1437


def test_a_finished_run_goes_on_as_if_its_final_model_had_not_been_sent(deploy, tmp_path):
    codecs = {"uplink": "topk(k=50)", "downlink": "topk(k=50)"}
    deploy(1, num_server_rounds=2, **codecs)
    assert same_weights(tmp_path / "run", tmp_path / "lab/device0")
    assert main(["federate", "--out", str(tmp_path / "lab"), "--add", "b"]) == 0
    nodes = deploy(1, num_server_rounds=4, resume=True, **codecs)
    run_app(tmp_path / "simulated", 1, **SETTINGS, **codecs, num_server_rounds=4)
    assert same_weights(tmp_path / "run", tmp_path / "simulated")
    assert nodes.bytes_down.equals(table(tmp_path / "simulated", "nodes").bytes_down)
