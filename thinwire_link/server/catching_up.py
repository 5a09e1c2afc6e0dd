"""Brings a node that has missed many rounds up to date in one step of its own."""

from dataclasses import dataclass, replace

from thinwire_link.codecs.context import Budgeted
from thinwire_link.common.records import Weights
from thinwire_link.common.saving import Saved, savable
from thinwire_link.link import Link
from thinwire_link.replica import ANY_VERSION, Replica

MIN_BEHIND = 3
"""A node that lacks fewer steps gets those, and so keeps the shared model bit for bit."""
MAX_BYTES = 1e9
"""The most memory that the replicas take. Further nodes get the steps that they have missed."""


@savable("OwnReplica")
@dataclass(frozen=True)
class _Own:
    """A node's own replica, and the version of the shared model that it last stepped towards."""

    replica: Replica
    follows: int


class CatchUp(Saved):
    """Keeps a replica Mᵢ of its own for a node that has fallen behind, and sends it Q(S − Mᵢ).

    The steps of k rounds mostly refine the same directions, so one step of √k times the budget
    comes about as near the server's model S. What it drops is still in the next difference. This
    needs a `Budgeted` downlink. The node cannot tell such a step from a shared one. A secure
    sum needs all nodes to hold the same model, so there they get the steps.
    """

    SAVED = {"versions": "_versions", "own": "_own", "unconfirmed": "_unconfirmed"}

    def __init__(self) -> None:
        self._versions: dict[int, Replica] = {}
        self._own: dict[int, _Own] = {}
        self._unconfirmed: dict[int, bool] = {}

    def copy(self) -> "CatchUp":
        """Return one that can change without changing this one."""
        other = CatchUp()
        other.restore({key: dict(value) for key, value in self.snapshot().items()})
        return other

    def retire(self, link: Link, old: Replica, held: dict[int, int]) -> None:
        """Keep the versions of the shared model that nodes hold, now that it has left `old`."""
        if isinstance(link.downlink, Budgeted) and not link.secure:
            wanted = {0, *(version for node, version in held.items() if node not in self._own)}
            self._versions = {v: replica for v, replica in self._versions.items() if v in wanted}
            if old.version in wanted and self._has_room(old):
                self._versions[old.version] = replace(old, steps=())

    def _has_room(self, replica: Replica) -> bool:
        size = replica.whole_size + len(replica.memory)
        return (len(self._versions) + len(self._own) + 1) * size <= MAX_BYTES

    def replica_for(
        self, node: int, held: int, shared: Replica, link: Link, target: Weights, server_round: int
    ) -> Replica:
        """Return the replica to which a node that holds version `held` is to be brought."""
        own, doubtful = self._own.get(node), node in self._unconfirmed
        self._unconfirmed[node] = True
        if own is None:
            near = shared.version - held < MIN_BEHIND
            if near or doubtful or held not in self._versions or not self._has_room(shared):
                return shared
            own = _Own(self._versions[held], held)
        if behind := shared.version - own.follows:
            assert isinstance(link.downlink, Budgeted)
            wider = replace(link, downlink=link.downlink.enlarged(behind**0.5))
            replica = own.replica if doubtful else replace(own.replica, steps=())
            own = _Own(replica.approach(wider, target, server_round - 1), shared.version)
            self._own[node] = own
        return own.replica

    def confirm(self, node: int) -> None:
        """Note that a node has applied its last frame."""
        self._unconfirmed.pop(node, None)

    def rejoin(self, held: dict[int, int], *nodes: int) -> None:
        """Have nodes, or by default all, get the whole shared model in place of their own."""
        if not nodes:
            self._versions = {}
        for node in nodes or list(self._own):
            if self._own.pop(node, None):
                held[node] = ANY_VERSION
