"""How a device moves its public model: the `Replica` of its own model that its neighbours hold."""

import numpy as np
from numpy.typing import NDArray

from thinwire_link import Link, Replica
from thinwire_link.common.records import Weights
from thinwire_link.protocol.damping import dot

_DECAY = 0.85


def publish(
    link: Link,
    public: Replica,
    residual: list[NDArray],
    mixed: Weights,
    trained: Weights,
    server_round: int,
    header: int,
) -> tuple[Replica, list[NDArray]]:
    """Step the public model x̂ by Q(x − x̂), as CHOCO-SGD does (Koloskova et al., 2019).

    x is the model that was `trained` from the `mixed` one, plus the residual. Plain CHOCO keeps all
    that a step drops, and that includes the pull of the neighbours, which the next mixing finds
    again. The sum overshoots. So `auto` takes the unsent part of the pull out of the residual, and
    keeps 0.85 of the rest. `header` is the bytes that precede the frame in a packet.
    The result is the new x̂, and the new residual.
    """
    if link.down.is_identity:
        return public.jump(trained), []
    layout = link.layout
    target = layout.moved(trained, residual) if residual else trained
    pull = layout.differences(mixed, public.model)
    public = public.approach(link, target, server_round, header=header)
    dropped = layout.differences(target, public.model)
    if link.error_feedback == "auto":
        return public, list(map(_without_pull, dropped, pull))
    share = {"on": 1.0, "off": 0.0}.get(str(link.error_feedback), link.error_feedback)
    return public, [np.asarray(share * array) for array in dropped] if share else []


def _without_pull(dropped: NDArray, pull: NDArray) -> NDArray:
    unsent = dot([dropped], [pull]) / (dot([pull], [pull]) or np.inf)
    return np.asarray(_DECAY * (dropped - min(max(unsent, 0), 1) * pull))
