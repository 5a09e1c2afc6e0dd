"""Speed balancing: each node counts by its data, and not by how often its updates arrive."""

from collections.abc import Callable

import numpy as np

from thinwire_link import Replica
from thinwire_link.codecs.codec import saturate
from thinwire_link.common.records import Weights
from thinwire_link.common.saving import Saved
from thinwire_link.server.replica_store import ReplicaStore

_LEEWAY = 1.25
"""A node that arrives within this factor of once a cycle is left as it is."""


class Balancer(Saved):
    """Makes each node count once in a cycle, which is as many arrivals as there are nodes.

    The update of a node that arrives more often is scaled down. That of a node that took r cycles
    counts once on arrival, and is repeated r − 1 times, in even parts, while the node trains again.
    Those parts are kept in the `store`, and have only the arrays of `coded`.
    """

    SAVED = {"sum": "_sum", "versions": "_versions"}

    def __init__(self, store: ReplicaStore, coded: Weights) -> None:
        self._store = store
        self._sum = {name: np.zeros(array.shape) for name, array in coded.items()}
        self._versions: dict[int, int] = {}

    @staticmethod
    def share(cycles: float) -> float:
        """Return what an update counts at once, if its node took so many cycles.

        >>> Balancer.share(0.4), Balancer.share(0.9), Balancer.share(7)
        (0.5, 1.0, 1.0)
        """
        return min(cycles * _LEEWAY, 1.0)

    def keep_while(self, counts: Callable[[int, int], bool]) -> None:
        """Drop each repeated update for which `counts(shard, version)` no longer holds."""
        for shard in [n for n, version in self._versions.items() if not counts(n, version)]:
            self.drop(shard)

    def balanced(
        self, shard: int, model: Weights, proposal: Weights, gap: int, nodes: int, version: int
    ) -> Weights:
        """Return the `proposal` plus the repeated updates, `gap` arrivals after its node's last."""
        result = dict(proposal)
        for name, total in self._sum.items() if self._versions else ():
            result[name] = saturate(proposal[name] + total, model[name].dtype)
        if gap > _LEEWAY * nodes:
            part = (gap / nodes - 1) / (gap - 1)
            repeated = {}
            for name, total in self._sum.items():
                update = proposal[name].astype(np.float64) - model[name]
                repeated[name] = saturate(part * update, model[name].dtype)
                total += repeated[name]
            self._store.put(_key(shard), Replica(repeated))
            self._versions[shard] = version
        return result

    def drop(self, shard: int) -> None:
        """Stop repeating a node's last update. Call this at each of its arrivals, usable or not."""
        self._versions.pop(shard, None)
        if repeated := self._store.get(_key(shard)):
            self._store.drop(_key(shard))
            for name, total in self._sum.items():
                total -= repeated.model[name]


def _key(shard: int) -> str:
    return f"repeated-{shard}"
