"""Gradient exchange, as in CFA-GE (Savazzi, Nicoli and Rampa, 2020)."""

from collections.abc import Collection

import numpy as np

from strategies.consensus.peer.rules import Rules
from strategies.consensus.peer.store import Store
from thinwire_link.codecs.codec import saturate
from thinwire_link.common.records import Weights
from thinwire_link.protocol.channel import Channel
from thinwire_link.protocol.feedback import ErrorFeedback
from thinwire_link.protocol.frames import UpFrame


class Gradients:
    """Encodes and applies gradients at neighbours' models. They get no error feedback."""

    def __init__(self, rules: Rules, like: Weights, store: Store) -> None:
        self._rules, self._store = rules, store
        self._zeros = {name: np.zeros_like(array) for name, array in like.items()}
        self._channel = Channel(
            rules.link.uplink, "off", rules.link.exact, frozen=rules.link.frozen
        )

    def encode(self, gradient: Weights, sender: int, to: int, number: int, header: int) -> bytes:
        """Return the frame of a gradient, which may leave out the arrays that are not trained."""
        head = UpFrame(number, to).to_bytes()
        channel = self._channel.given(
            server_round=number, rounds=self._rules.link.rounds, overhead=header + len(head)
        )
        seed = self._rules.link_of(sender).up_seed(number, to)
        return head + channel.send(self._zeros | gradient, self._zeros, ErrorFeedback(), seed)[0]

    def receive(self, sender: int, data: bytes) -> None:
        """Keep an untrusted frame's gradient for the next `descended`, or raise `PayloadError`."""
        frame = UpFrame.from_bytes(data)
        seed = self._rules.link_of(sender).up_seed(frame.server_round, frame.shard)
        gradient = self._channel.receive(frame.payload, self._zeros, seed)
        self._store.put(f"gradient.{sender}", gradient, round=frame.server_round)

    def descended(self, model: Weights, neighbours: Collection[int], *, smooth: bool) -> Weights:
        """Return w − Σⱼ μ ⊙ gⱼ. With `smooth`, mⱼ ← ρgⱼ + (1 − ρ)mⱼ takes the place of gⱼ.

        A neighbour's first mⱼ is its gⱼ, and is forgotten when it is no neighbour any more.
        """
        steps, rho, store = self._rules.gradient_steps, self._rules.smoothing, self._store
        sums = {name: model[name].astype(np.float64) for name in steps}
        for sender in store.shards("gradient"):
            gradient = store.model(f"gradient.{sender}")
            store.drop(f"gradient.{sender}")
            if smooth:
                old = store.model(f"smoothed.{sender}") or gradient
                gradient = {name: rho * gradient[name] + (1 - rho) * old[name] for name in steps}
                store.put(f"smoothed.{sender}", gradient, kept=True)
            for name, total in sums.items():
                total -= steps[name] * gradient[name].astype(np.float64)
        for sender in set(store.shards("smoothed")) - set(neighbours):
            store.drop(f"smoothed.{sender}")
        return model | {name: saturate(total, model[name].dtype) for name, total in sums.items()}
