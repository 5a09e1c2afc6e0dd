import numpy as np
import pytest

from strategies.registry import NodeRegistry
from tests.federations import Federation
from thinwire_link.common.errors import FederationError


def grid_of(nodes, absent=()):
    return Federation({"w": np.zeros(1)}, None, nodes, absent=absent).grid


def test_nodes_are_known_by_shard_and_asked_once():
    grid, registry = grid_of(3), NodeRegistry()
    registry.wait(grid)
    registry.refresh(grid)
    assert registry.node_ids == {shard: grid.context(shard).node_id for shard in range(3)}
    assert len(grid.log) == 3


def test_a_missing_shard_is_named():
    with pytest.raises(FederationError, match=r"shards \[2\]"):
        NodeRegistry(timeout=0).wait(grid_of(4, absent=[2]))


def test_a_run_starts_with_its_quorum_and_a_latecomer_joins(monkeypatch):
    monkeypatch.setattr("strategies.registry.LATECOMER_SECONDS", 0.01)
    grid, registry = grid_of(3, absent=[2]), NodeRegistry(3)
    registry.wait(grid, enough=2)
    assert sorted(registry.node_ids) == [0, 1]
    grid.join(2)
    registry.refresh(grid)
    assert sorted(registry.node_ids) == [0, 1, 2]


def test_nobody_waits_for_a_removed_shard():
    registry = NodeRegistry(3, timeout=5)
    registry.removed = [1]
    registry.wait(grid_of(3, absent=[1]))
    assert sorted(registry.node_ids) == [0, 2]


def test_a_second_claim_to_a_shard_is_refused():
    grid, registry = grid_of(2), NodeRegistry()
    registry.wait(grid)
    before = dict(registry.node_ids)
    grid.join(1)
    registry.refresh(grid)
    assert registry.node_ids == before
    with pytest.raises(FederationError, match="two nodes claim shard 1"):
        NodeRegistry().wait(grid)


def test_senseless_node_info_is_refused():
    def huge(shard, message, reply):
        reply.content["info"]["nodes"] = 10**12
        return reply

    grid = grid_of(1)
    grid.tamper = huge
    with pytest.raises(FederationError, match="did not name a valid shard"):
        NodeRegistry().wait(grid)
