"""Nodes that die, come late, restart or claim one shard."""

import numpy as np
import pytest
from flwr.app import RecordDict

from strategies import registry as registry_module
from strategies.registry import NodeRegistry
from tests.federations import Federation, link_of
from tests.linear import LINEAR
from tests.support import run_app, table
from thinwire_link.common.errors import FederationError
from thinwire_link.common.reports import Status

MODES = {
    "fedavg": {"downlink": "qsgd"},
    "asynchronous": {
        "strategy": "parameter-server",
        "asynchronous": True,
        "buffer_size": 4,
        "downlink": "qsgd",
    },
    "consensus": {"strategy": "consensus"},
}


def federation(**options):
    def train(shard, number, weights):
        return {"w": np.array([10.0 * number + shard])}

    return Federation({"w": np.zeros(1)}, train, 4, link_of(), examples=[1, 3, 5, 7], **options)


def test_a_round_is_weighted_over_those_who_replied_and_a_late_reply_never_counts():
    run, late = federation(quorum=2), []
    run.strategy.registry.wait(run.grid)
    run.grid.tamper = lambda shard, message, reply: reply if shard < 2 else late.append(reply)
    statuses = [outcome.status for outcome in run.round().outcomes]
    assert statuses == [Status.TRAINED, Status.TRAINED, Status.MISSING, Status.MISSING]
    assert run.weights["w"] == (10 + 3 * 11) / 4
    run.grid.leave(2)
    run.grid.tamper = lambda shard, message, reply: late[-1] if shard == 3 else reply
    assert run.round().outcomes[3].reason == "the update is from round 1"
    assert run.weights["w"] == (20 + 3 * 21) / 4


def test_a_round_below_the_quorum_changes_nothing():
    run = federation(quorum=2)
    run.strategy.registry.wait(run.grid)
    run.grid.tamper = lambda shard, message, reply: None if shard else reply
    first = run.round().outcomes[0]
    assert (first.status, first.reason) == (Status.UNUSED, "only 1 of a quorum of 2 replied")
    assert run.weights["w"] == 0


def test_a_missing_shard_is_named_in_time_and_late_ones_train_in_round_1(monkeypatch):
    run = federation(absent=[2])
    with pytest.raises(FederationError, match=r"no node connected for shards \[2\] within 0.01 s"):
        NodeRegistry(4, join_timeout=0.01).wait(run.grid)
    run, waiting = federation(absent=[1, 2, 3]), [1, 2, 3]
    monkeypatch.setattr(registry_module.time, "sleep", lambda _: run.grid.join(waiting.pop()))
    run.strategy.registry.wait(run.grid)
    assert {outcome.status for outcome in run.round().outcomes} == {Status.TRAINED}


def test_a_run_waits_for_its_quorum_but_not_forever():
    grid, registry = federation(absent=[1, 2]).grid, NodeRegistry(4, join_timeout=0.01)
    registry.wait(grid, enough=2)
    with pytest.raises(
        FederationError, match=r"no quorum of 3: no node connected for shards \[1, 2\]"
    ):
        registry.wait_for_quorum(grid, 3)


def test_a_node_that_missed_the_query_is_asked_again_and_holds_nobody_up():
    grid, registry, late = federation().grid, NodeRegistry(4), []
    grid.tamper = lambda shard, message, reply: reply if shard else late.append(reply)
    for _ in range(3):
        registry.refresh(grid)
    assert (sorted(registry.node_ids), len(late)) == ([1, 2, 3], 2)
    grid._replies[late[1].metadata.reply_to_message_id] = late[1]
    registry.refresh(grid)
    assert 0 in registry.node_ids


def test_a_second_node_gets_the_shard_only_once_the_first_has_gone():
    grid, registry = federation().grid, NodeRegistry(4)
    registry.wait(grid)
    first = registry.node_ids[3]
    grid.join(3)
    registry.refresh(grid)
    assert registry.node_ids[3] == first
    grid.leave(3)
    registry.refresh(grid)
    assert registry.node_ids[3] == grid.context(3).node_id != first


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_a_restart_and_a_silent_node_are_reported_and_the_run_goes_on(mode, tmp_path):
    def prepare(grid):
        trainings = []

        def tamper(shard, message, reply):
            if reply.has_content() and "num-examples" in reply.content.get("metrics", {}):
                trainings.append(shard)
                if shard == 3 and trainings.count(3) == 2:
                    grid.context(3).state = RecordDict()
                if shard == 1 and trainings.count(1) == 2:
                    return None
            return reply

        grid.tamper = tamper

    settings = {
        "model": LINEAR,
        "local_steps": 1,
        "round_timeout": 0.3,
        "uplink": "qsgd",
    }
    run_app(tmp_path, 4, prepare, num_server_rounds=5, **settings, **mode)
    nodes = table(tmp_path, "nodes")
    assert nodes[nodes.lost_state == 1].node.tolist() == [3]
    assert nodes[nodes.status == "missing"].node.tolist() == [1]
    assert set(nodes[(nodes["round"] > 3) & (nodes.status == "trained")].node) == {0, 1, 2, 3}
