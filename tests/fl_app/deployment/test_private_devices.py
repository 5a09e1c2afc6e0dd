"""What leaves a private device, its ledger, and its owner's demands."""

import json
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Message, RecordDict

from clients.privacy.accounting import epsilon
from fl_app.client import direct_node
from fl_app.client.node import Node
from fl_app.client.privacy_budget import PrivacyBudget, read_ledger
from fl_app.client.worker import worker_for
from fl_app.federation.folders import DeviceFolder
from fl_app.run_folder import RunFolder
from simulations.analysis import load
from simulations.report import write
from tests.support import run_app, same_weights, sensor_log, table
from thinwire.cli import main
from thinwire.device.checks import check
from thinwire_link.common import records
from thinwire_link.common.errors import FederationError, InputError

PRIVATE = {"privacy": "dp-sgd(epsilon=3)", "model": "table-mlp", "num_server_rounds": 2}
ON_JOINING = {"shard", "nodes", "examples", "digest", "work"}
IN_A_ROUND = {"num-examples", "epsilon", "noise", "train-s", "finished", "spent"}


def demand(deploy, text):
    with (deploy.folder / "device0/device.toml").open("a") as file:
        file.write(text + "\n")


def fields(grid):
    found = {}
    for *_, reply in grid.log:
        for name, record in reply.content.items() if reply.has_content() else ():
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
        "version": {"version"},
    }
    kept = [
        reply.content["version"] for _, _, reply in deploy.grid.log if "version" in reply.content
    ]
    assert kept == [{"version": '{"exact":[1]}'}] * 2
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
    for kind in ("query.samples", "query.save", "query.restore", "evaluate.model"):
        [reply] = deploy.grid.send_and_receive([Message(RecordDict(), context.node_id, kind)])
        assert reply.has_error()
    with pytest.raises(InputError, match="a gradient without noise"):
        worker_for(context).client(0).gradient([], 1)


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
    with pytest.raises(FederationError, match="the run has noise from the seed"):
        deploy(1, out="seeded", **PRIVATE | {"privacy": "dp-sgd(epsilon=3, noise=seed)"})
    deploy(1, **PRIVATE)
    with pytest.raises(FederationError, match=r"has spent ε=(3|2.9\d), so it cannot afford"):
        deploy(1, out="again", **PRIVATE)
    assert "the limit is ε=3.2" in check(DeviceFolder(deploy.folder / "device0")).privacy
    context = deploy.grid.context(0)  # A server that goes on regardless gets no more.
    asked = Node(worker := worker_for(context), 0, context)
    for number in range(5):
        asked.train(worker.initial, number + 1)
    assert epsilon(read_ledger(deploy.folder / "device0").all_steps, 1e-5) <= 3.2


def test_two_budgets_on_one_device_are_both_counted(deploy):
    deploy(1, **PRIVATE | {"privacy": "dp-sgd(rounds=5)", "num_server_rounds": 1})
    context = deploy.grid.context(0)
    first, second = (PrivacyBudget(worker_for(context), context) for _ in range(2))
    for budget in (first, second, first, second):
        budget.spend()
    assert [steps.count for steps in read_ledger(deploy.folder / "device0").all_steps] == [10]
    with pytest.raises(InputError, match="budget is spent"):
        first.spend()


def test_a_damaged_ledger_is_not_taken_for_an_empty_one(deploy):
    deploy(1, **PRIVATE)
    (deploy.folder / "device0/state/privacy.json").write_text("")
    with pytest.raises(FederationError, match=r"privacy.json is damaged"):
        deploy(1, out="again", **PRIVATE)


def test_an_error_in_a_devices_data_does_not_reach_the_server(deploy):
    deploy.federate(1, "--own-data")
    np.savez(deploy.folder / "device0/data.npz", x=np.zeros((5, 8, 8)), y=["secret"] * 5)
    with pytest.raises(FederationError, match="device 0 cannot read it") as refusal:
        deploy(1, **PRIVATE)
    assert "secret" not in str(refusal.value)


def test_a_librarys_error_is_withheld_in_a_round_and_in_a_direct_consensus(deploy, monkeypatch):
    def fail(*_):
        raise ValueError("the cell 73.4")

    monkeypatch.setattr(Node, "train", fail)
    with pytest.raises(FederationError, match=r"ValueError; the device's log has more$"):
        deploy(1, **PRIVATE)
    thread = object.__new__(direct_node.PeerThread)
    loop = SimpleNamespace(round=fail, schedule=SimpleNamespace(rounds=1), halted=threading.Event())
    vars(thread).update(_loop=loop, _next=1, _change=threading.Condition())
    thread._context = deploy.grid.context(0)
    thread._run()
    assert thread._failure == "ValueError; the device's log has more"


def test_folders_that_were_dealt_without_privacy_get_the_scale_of_the_test_samples(
    deploy, tmp_path
):
    deploy(1, **PRIVATE)
    pooled, public = (
        json.loads((folder / "task.json").read_text())
        for folder in (deploy.folder / "device0", tmp_path / "run")
    )
    experiment = worker_for(deploy.grid.context(0)).experiment
    with np.load(deploy.folder / "server/samples.npz") as samples:
        assert 1 / public["scaling"]["scale"] == pytest.approx(samples["x_test"].std())
    assert experiment.scaling.scale == public["scaling"]["scale"] != pooled["scaling"]["scale"]
    assert public["task"]["shares"] != pooled["task"]["shares"]
    assert pooled["digest"] not in (tmp_path / "run/run.json").read_text()


def test_a_table_that_is_dealt_with_privacy_trains_with_or_without_it(deploy, tmp_path):
    log = sensor_log(0)
    log.loc[20, "temperature"] = None
    log.to_csv(tmp_path / "log.csv", index=False)
    settings = [f"dataset={tmp_path / 'log.csv'}", "target=temperature", "horizon=1", "window=4"]
    deploy.federate(2, *(word for pair in [*settings, "privacy=dp-sgd"] for word in ("-c", pair)))
    for privacy, examples in (("dp-sgd", [158, 154]), ("none", [157, 154])):
        nodes = deploy(2, out=privacy, model="auto", privacy=privacy, num_server_rounds=1)
        assert (nodes.examples.tolist(), set(nodes.status)) == (examples, {"trained"})
    assert main(["federate", "--out", str(deploy.folder), "--add", "b"]) == 2


def test_a_table_that_was_dealt_without_privacy_is_refused(deploy, tmp_path):
    sensor_log(0).to_csv(tmp_path / "log.csv", index=False)
    deploy.federate(1, "-c", f"dataset={tmp_path / 'log.csv'}", "-c", "target=warm")
    with pytest.raises(InputError, match="come from the devices' samples; run thinwire federate"):
        deploy(1, **PRIVATE)


def test_an_owner_demands_secure_sums_over_enough_nodes(deploy):
    deploy.federate(3)
    demand(deploy, "secure-aggregation = true")
    secure = {"secure_aggregation": True, "num_server_rounds": 2}
    with pytest.raises(FederationError, match="secure-aggregation: device 0 demands it"):
        deploy(3, out="plain", quorum=3)
    nodes = deploy(3, out="few", active_nodes=2, **secure)
    assert set(nodes[nodes.node == 0].status) == {"offline"}
    troubles = RunFolder(deploy.parent / "few").info()["troubles"]
    assert "demands a sum over 3 nodes, but a round has 2" in troubles["device 0"]

    def lose(shard, message, reply):
        is_second = message.metadata.message_type == "train" and len(deploy.grid.log) > 3 + 4 * 3
        return records.no_reply(message) if shard == 2 and is_second else reply

    with pytest.raises(FederationError, match="sends no own scores"):
        deploy(3, out="scores", node_evaluation="self", quorum=3, **secure)
    statuses = deploy(3, tamper=lose, node_evaluation="all", **secure).status.tolist()
    sent = set().union(*fields(deploy.grid).values())
    assert not sent & {"labels", "self-loss", "correct"}
    assert table(deploy.parent / "run", "nodes").train_loss.isna().all()
    assert statuses == ["trained"] * 3 + ["unused", "unused", "missing"]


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
        deploy(3, out="again", quorum=3, **settings)
