"""A device's public model: the one that its neighbours hold, moved by differences."""

import numpy as np
from numpy.typing import NDArray

from strategies.consensus.peer.store import Store
from thinwire_link.common.records import Weights
from thinwire_link.link import Link
from thinwire_link.protocol.damping import dot
from thinwire_link.protocol.feedback import Residual
from thinwire_link.server.broadcast import Broadcast

_PUBLIC, _OWED = "public", "owed"
_KEPT = 0.85


class Publication:
    """Sends Q(x − x̂) for a public copy x̂, as CHOCO-SGD does (Koloskova et al., 2019).

    x is the device's model plus what it owes. Plain CHOCO owes all that a message drops, and that
    includes the pull of the neighbours, which the next mixing finds again. The sum overshoots. So
    `auto` takes the unsent part of the pull out of what is owed, and keeps 0.85 of the rest.
    """

    def __init__(self, link: Link, initial: Weights, store: Store) -> None:
        self.link, self._store = link, store
        notes = store.notes(_PUBLIC)
        self.broadcast = Broadcast(
            link,
            store.model(_PUBLIC) or initial,
            notes.get("version", 0),
            list(notes.get("steps", [])),
            memory=notes.get("memory", b""),
        )

    def advance(self, mixed: Weights, trained: Weights, server_round: int, header: int) -> Weights:
        """Publish what became of the `mixed` model in training. Return what the neighbours get."""
        broadcast, down = self.broadcast, self.link.down
        if down.is_identity:
            return self.jump(trained)
        target = down.moved(trained, owed) if (owed := residual(self._store).owed) else trained
        pull = down.difference(mixed, broadcast.model)
        broadcast.approach(target, server_round, header)
        left = self._kept(down.difference(target, broadcast.model), pull)
        self._store.put(_OWED, {str(place): array for place, array in enumerate(left)})
        return self._saved()

    def _kept(self, left: list[NDArray], pull: list[NDArray]) -> list[NDArray]:
        if (mode := self.link.error_feedback) != "auto":
            share = {"on": 1.0, "off": 0.0}.get(str(mode), mode)
            return [np.asarray(share * array) for array in left] if share else []
        kept = []
        for owed, mixing in zip(left, pull, strict=True):
            unsent = dot([owed], [mixing]) / (dot([mixing], [mixing]) or np.inf)
            kept.append(np.asarray(_KEPT * (owed - min(max(unsent, 0), 1) * mixing)))
        return kept

    def jump(self, model: Weights) -> Weights:
        """Publish a model exactly, and owe nothing."""
        self.broadcast.jump(model)
        self._store.drop(_OWED)
        return self._saved()

    def _saved(self) -> Weights:
        broadcast = self.broadcast
        notes = {"version": broadcast.version, "steps": broadcast.steps, "memory": broadcast.memory}
        self._store.put(_PUBLIC, broadcast.model, **notes)
        return broadcast.model


def residual(store: Store) -> Residual:
    """Return what a device has learnt and not yet been able to publish."""
    return Residual(list(store.model(_OWED).values()))
