"""Moves a copy that both ends hold towards a model. What one step drops is part of the next."""

from dataclasses import replace

from thinwire_link.common.records import Weights
from thinwire_link.protocol.channel import Channel, Received
from thinwire_link.protocol.damping import dot
from thinwire_link.protocol.feedback import Residual

_WELL_FITTED = 0.9


def approach(channel: Channel, model: Weights, copy: Weights, seed: int) -> tuple[bytes, Received]:
    """Return the payload Q(`model` − `copy`), and the copy after it.

    Under `auto`, a noisy codec's step is scaled down to where it leaves the least. Otherwise it
    could leave more than there was, and the copy would run away.
    """
    plain = replace(channel, feedback="off")

    def towards(target: Weights) -> tuple[bytes, Received]:
        sent = plain.transmit(target, copy, Residual(), seed, follow=True)
        assert sent.received
        return sent.payload, sent.received

    payload, received = towards(model)
    if channel.feedback == "auto" and (energy := dot(received.change, received.change)):
        wanted = channel.difference(model, copy)
        if (fit := max(dot(wanted, received.change) / energy, 0)) < _WELL_FITTED:
            return towards(channel.moved(model, [(fit - 1) * array for array in wanted]))
    return payload, received
