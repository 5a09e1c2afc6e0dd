"""Gradient exchange, as in CFA-GE (Savazzi, Nicoli and Rampa, 2020)."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from strategies.consensus.peer.rules import Rules
from thinwire_link.codecs.codec import saturate
from thinwire_link.common.records import Weights
from thinwire_link.protocol.feedback import ErrorFeedback, send
from thinwire_link.protocol.frames import UpFrame
from thinwire_link.protocol.store import NodeStore


class Gradients:
    """Encodes and applies gradients at neighbours' models. They get no error feedback."""

    def __init__(self, rules: Rules, like: Weights, store: NodeStore) -> None:
        self._rules = rules
        self._store = store
        self._zeros = {name: np.zeros_like(array) for name, array in like.items()}
        layout = replace(rules.link.layout, statistics=())  # A gradient has none to quantize.
        self._channel = replace(rules.link.up, layout=layout)

    def encode(self, gradient: Weights, sender: int, to: int, number: int, header: int) -> bytes:
        """Return the frame of a gradient, which may leave out the arrays that are not trained."""
        head = UpFrame(number, to).to_bytes()
        channel = self._channel.given(server_round=number, overhead=header + len(head))
        seed = self._rules.link_of(sender).up_seed(number, to)
        outgoing = channel.outgoing(self._zeros | gradient, self._zeros)
        return head + send(channel, outgoing, seed, ErrorFeedback(), "off").payload

    def receive(self, sender: int, data: bytes) -> None:
        """Keep an untrusted frame's gradient for the next `descended`, or raise `PayloadError`."""
        frame = UpFrame.from_bytes(data)
        seed = self._rules.link_of(sender).up_seed(frame.server_round, frame.shard)
        change = self._channel.decode(frame.payload, self._zeros, seed).change
        gradient = self._channel.layout.applied(self._zeros, change)
        self._store.put(f"gradient.{sender}", gradient, round=frame.server_round)

    def descended(self, model: Weights, neighbours: Collection[int], *, smooth: bool) -> Weights:
        """Return w − Σⱼ μ ⊙ gⱼ. With `smooth`, mⱼ ← ρgⱼ + (1 − ρ)mⱼ takes the place of gⱼ.

        A neighbour's first mⱼ is its gⱼ, and is forgotten when it is no neighbour any more.
        """
        steps = self._rules.gradient_steps
        rho = self._rules.smoothing
        store = self._store
        sums = {name: model[name].astype(np.float64) for name in steps}
        for sender in store.numbers("gradient"):
            gradient = store.arrays(f"gradient.{sender}")
            store.drop(f"gradient.{sender}")
            if smooth:
                old = store.arrays(f"smoothed.{sender}") or gradient
                gradient = {name: rho * gradient[name] + (1 - rho) * old[name] for name in steps}
                store.put(f"smoothed.{sender}", gradient, kept=True)
            for name, total in sums.items():
                total -= steps[name] * gradient[name].astype(np.float64)
        for sender in set(store.numbers("smoothed")) - set(neighbours):
            store.drop(f"smoothed.{sender}")
        return model | {name: saturate(total, model[name].dtype) for name, total in sums.items()}
