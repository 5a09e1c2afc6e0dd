"""What leaves a private device, its ledger, and its owner's demands."""

import numpy as np
import pytest
from flwr.app import Message, RecordDict

from clients.privacy.accounting import epsilon
from fl_app.client.node import Node
from fl_app.client.peer_node import PeerNode
from fl_app.client.privacy_budget import read_ledger
from fl_app.client.worker import worker_for
from fl_app.federation.folders import DeviceFolder
from fl_app.run_folder import RunFolder
from simulations.analysis import load
from simulations.report import write
from tests.support import run_app, same_weights, table
from thinwire.device.checks import check
from thinwire_link.common.errors import FederationError, InputError

PRIVATE = {"privacy": "dp-sgd(epsilon=3)", "model": "table-mlp", "num_server_rounds": 2}
ON_JOINING = {"shard", "nodes", "examples", "digest", "work", "code"}
IN_A_ROUND = {"num-examples", "epsilon", "noise", "train-s", "finished", "spent"}


def demand(deploy, text):
    with (deploy.folder / "device0/device.toml").open("a") as file:
        file.write(text + "\n")


def fields(grid):
    found = {}
    for *_, reply in grid.log:
        for name, record in reply.content.items():
            found.setdefault(name, set()).update(record)
    return found


def test_the_fields_that_leave(deploy, tmp_path):
    deploy.federate(2, "-c", "shared-per-class=1")
    deploy(2, **PRIVATE, node_evaluation="all")
    assert fields(deploy.grid) == {
        "info": ON_JOINING,
        "metrics": IN_A_ROUND | {"load-s"},
        "link": {"f", "s"},
        "evaluation": {"loss", "seconds", "shared-loss", "shared-accuracy"},
    }
    assert table(tmp_path / "run", "nodes").loss.isna().all()
    assert table(tmp_path / "run", "shards").examples.isna().all()
    assert RunFolder(tmp_path / "run").info()["data"]["train"] > 1400
    write(load(tmp_path / "run"), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert ("Accuracy against epsilon" in page, "Label counts" in page) == (True, False)


def test_a_consensus_scores_only_the_servers_test_set(deploy):
    with pytest.raises(InputError, match="need the server's test set"):
        deploy(2, **PRIVATE, strategy="consensus")
    node = min(deploy.grid.contexts)
    [reply] = deploy.grid.send_and_receive([Message(RecordDict(), node, "evaluate.test")])
    assert not reply.content["evaluation"]


def test_a_server_gets_no_gradient_no_samples_and_no_say_in_the_state(deploy):
    deploy(1, **PRIVATE)
    context = deploy.grid.context(0)
    for kind in ("query.samples", "query.save", "query.restore"):
        [reply] = deploy.grid.send_and_receive([Message(RecordDict(), context.node_id, kind)])
        assert reply.has_error()
    with pytest.raises(InputError, match="a gradient without noise"):
        PeerNode(worker := worker_for(context), 0, context).gradient(worker.initial, 1)


def test_the_noise_does_not_follow_the_seed(deploy, tmp_path):
    for out in ("first", "second"):
        deploy(1, out=out, **PRIVATE)
    assert not same_weights(tmp_path / "first", tmp_path / "second")
    assert "earlier runs, which spent up to ε=3" in str(RunFolder(tmp_path / "second").info())


def test_a_killed_and_resumed_run_spends_no_less_than_it_sent(deploy, tmp_path):
    sent = []

    def watch(shard, message, reply):
        if message.metadata.message_type == "train" and "link" in reply.content:
            sent.append(reply)
            [steps] = read_ledger(deploy.folder / "device0").all_steps
            assert steps.count == 2 * len(sent)  # It is on the disk before the reply leaves.
            if len(sent) == 2:
                raise KeyboardInterrupt
        return reply

    settings = PRIVATE | {"num_server_rounds": 4, "checkpoint_share": 1, "tamper": watch}
    with pytest.raises(KeyboardInterrupt):
        deploy(1, **settings)
    for state in (deploy.folder / "device0/state").glob("run-*.zip"):
        state.unlink()
    deploy(1, resume=True, **settings)
    rounds, spent = table(tmp_path / "run", "rounds"), read_ledger(deploy.folder / "device0")
    assert (len(sent), rounds.nodes_trained.sum()) == (4, 3)
    assert rounds.epsilon.iloc[-1] == pytest.approx(epsilon(spent.all_steps, 1e-5))
    assert 2.9 < rounds.epsilon.iloc[-1] <= 3
    assert RunFolder(tmp_path / "run").info()["stopped_by"] == "privacy"


def test_an_owners_budget_holds_for_all_runs_together(deploy):
    deploy.federate(1)
    demand(deploy, 'privacy = "dp-sgd(epsilon=3.2)"')
    with pytest.raises(FederationError, match=r"device 0 demands dp-sgd\(epsilon=3.2"):
        deploy(1, out="plain", model="table-mlp")
    with pytest.raises(FederationError, match="has spent ε=0, so it cannot afford"):
        deploy(1, out="weak", **PRIVATE | {"privacy": "dp-sgd(epsilon=3, delta=0.01)"})
    deploy(1, **PRIVATE)
    with pytest.raises(FederationError, match=r"has spent ε=(3|2.9\d), so it cannot afford"):
        deploy(1, out="again", **PRIVATE)
    assert "the limit is ε=3.2" in check(DeviceFolder(deploy.folder / "device0")).privacy
    context = deploy.grid.context(0)  # A server that goes on regardless gets no more.
    asked = Node(worker := worker_for(context), 0, context)
    for number in range(5):
        asked.train(worker.initial, number + 1)
    assert epsilon(read_ledger(deploy.folder / "device0").all_steps, 1e-5) <= 3.2


def test_a_damaged_ledger_is_not_taken_for_an_empty_one(deploy):
    deploy(1, **PRIVATE)
    (deploy.folder / "device0/state/privacy.json").write_text("")
    with pytest.raises(FederationError, match=r"privacy.json is damaged"):
        deploy(1, out="again", **PRIVATE)


@pytest.mark.parametrize("line", ["accept-code = false", 'privacy = "dp-sgd"'])
@pytest.mark.parametrize("key", ["model", "uplink"])
def test_a_device_refuses_settings_that_name_code(deploy, line, key):
    deploy.federate(1)
    demand(deploy, line)
    own = {"model": "tests.own:small", "uplink": "tests.own:Stochastic"}[key]
    with pytest.raises(FederationError, match=f"{key}: it is not built in.*accept-code=true"):
        deploy(1, **PRIVATE | {key: own})


def test_an_error_in_a_devices_data_does_not_reach_the_server(deploy):
    deploy.federate(1, "--own-data")
    np.savez(deploy.folder / "device0/data.npz", x=np.zeros((5, 8, 8)), y=["secret"] * 5)
    with pytest.raises(FederationError, match="device 0 cannot read it") as refusal:
        deploy(1, **PRIVATE)
    assert "secret" not in str(refusal.value)


def test_secure_devices_equal_their_simulation_and_save_no_secret(deploy, tmp_path):
    codec = "summable(ratio=20)"
    settings = {
        "uplink": codec,
        "downlink": codec,
        "secure_aggregation": True,
        "model": "table-mlp",
    }

    def watch(shard, message, reply):
        for state in deploy.folder.glob("*/state/run-*.zip"):
            assert b"secure.secrets" not in state.read_bytes()
        return reply

    deploy(3, num_server_rounds=3, checkpoint_share=1, tamper=watch, **settings)
    run_app(tmp_path / "simulated", 3, num_server_rounds=3, local_steps=2, **settings)
    assert same_weights(tmp_path / "run", tmp_path / "simulated")
    assert same_weights(tmp_path / "run", deploy.folder / "device2")
    demand(deploy, 'uplink = "qsgd"')
    with pytest.raises(FederationError, match="a secure sum needs one codec"):
        deploy(3, out="again", **settings)
