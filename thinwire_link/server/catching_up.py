"""Brings a node that has missed many synchronous rounds up to date in one step of its own."""

from collections.abc import Mapping
from dataclasses import replace

from thinwire_link.codecs.lowrank.budget import Filling
from thinwire_link.common.records import Weights
from thinwire_link.common.saving import Saved
from thinwire_link.protocol.link import Link
from thinwire_link.protocol.replica import Replica
from thinwire_link.server.replica_store import ReplicaStore, size_of

MIN_BEHIND = 3
"""A node that lacks fewer steps gets those, and so keeps the shared model bit for bit."""


class CatchUp(Saved):
    """Gives a node that has fallen behind a replica Mᵢ of its own, and sends it Q(S − Mᵢ).

    The steps of k rounds mostly refine the same directions, so one step of √k times the budget
    comes about as near the server's model S. What it drops is still in the next difference. This
    needs a `Filling` downlink. The node cannot tell such a step from a shared one. Nodes get the
    steps that they have missed once the `replicas` have no memory left, and under secure
    aggregation, which needs all to hold the same model.
    """

    SAVED = {"old_versions": "old_versions", "follows": "follows", "unconfirmed": "unconfirmed"}

    def __init__(self, replicas: ReplicaStore) -> None:
        self._replicas = replicas
        self.old_versions: dict[int, Replica] = {}
        """The earlier versions of the shared model that nodes hold."""
        self.follows: dict[int, int] = {}
        """For each node with its own replica: the version that it last stepped towards."""
        self.unconfirmed: set[int] = set()
        """The nodes that may or may not have applied their last frame."""

    def retire(self, link: Link, old: Replica, held: Mapping[int, int]) -> None:
        """Keep the versions that nodes hold, now that the shared model has left `old`."""
        if isinstance(link.downlink, Filling) and not link.secure:
            wanted = {0, *(version for node, version in held.items() if node not in self.follows)}
            self.old_versions = {v: each for v, each in self.old_versions.items() if v in wanted}
            if old.version in wanted and self._has_room(old):
                self.old_versions[old.version] = replace(old, steps=())

    def _has_room(self, like: Replica) -> bool:
        count = len(self.old_versions) + len(self.follows) + 1
        return count * size_of(replace(like, steps=())) <= self._replicas.max_bytes

    def prepare(
        self, node: int, held: int, shared: Replica, link: Link, target: Weights, server_round: int
    ) -> None:
        """Step a node's own replica, or give it one if the version `held` is far behind."""
        is_doubtful = node in self.unconfirmed
        self.unconfirmed.add(node)
        own = self._replicas.get(node)
        if own is None:
            is_near = shared.version - held < MIN_BEHIND
            own = self.old_versions.get(held)
            if is_near or is_doubtful or own is None or not self._has_room(shared):
                return
        behind = shared.version - self.follows.get(node, held)
        if behind and isinstance(link.downlink, Filling):
            wider = replace(link, downlink=link.downlink.enlarged(behind**0.5))
            own = own if is_doubtful else replace(own, steps=())
            self._replicas.put(node, own.approach(wider, target, server_round - 1))
            self.follows[node] = shared.version
