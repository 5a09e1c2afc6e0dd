"""How a device moves its public model: the `Replica` of its own model that its neighbours hold."""

import numpy as np
from numpy.typing import NDArray

from strategies.consensus.peer.store import PUBLIC, Store
from thinwire_link import Link
from thinwire_link.common.records import Weights
from thinwire_link.protocol.damping import dot

_DECAY = 0.85


def publish(
    store: Store, link: Link, mixed: Weights, trained: Weights, server_round: int, header: int
) -> Weights:
    """Step the public model x̂ by Q(x − x̂), as CHOCO-SGD does (Koloskova et al., 2019). Return x̂.

    x is the model that was `trained` from the `mixed` one, plus the residual. Plain CHOCO keeps all
    that a step drops, and that includes the pull of the neighbours, which the next mixing finds
    again. The sum overshoots. So `auto` takes the unsent part of the pull out of the residual, and
    keeps 0.85 of the rest. `header` is the bytes that precede the frame in a packet.
    """
    if (down := link.down).is_identity:
        return publish_exactly(store, trained)
    public = store.replica(PUBLIC)
    target = down.moved(trained, residual) if (residual := store.residual()) else trained
    pull = down.difference(mixed, public.model)
    store.put_replica(PUBLIC, public := public.approach(link, target, server_round, header=header))
    dropped = down.difference(target, public.model)
    if (mode := link.error_feedback) == "auto":
        store.put_residual(list(map(_without_pull, dropped, pull)))
    else:
        share = {"on": 1.0, "off": 0.0}.get(str(mode), mode)
        store.put_residual([np.asarray(share * array) for array in dropped] if share else [])
    return public.model


def publish_exactly(store: Store, model: Weights) -> Weights:
    """Make `model` the public one, with no residual, and return it."""
    store.put_replica(PUBLIC, store.replica(PUBLIC).jump(model))
    store.put_residual([])
    return model


def _without_pull(dropped: NDArray, pull: NDArray) -> NDArray:
    unsent = dot([dropped], [pull]) / (dot([pull], [pull]) or np.inf)
    return np.asarray(_DECAY * (dropped - min(max(unsent, 0), 1) * pull))
