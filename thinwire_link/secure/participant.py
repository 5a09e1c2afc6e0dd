"""A node's end of the protocol, for one round."""

import secrets
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from thinwire_link.common.errors import PayloadError
from thinwire_link.entropy.wire import Reader
from thinwire_link.entropy.words import read_words
from thinwire_link.secure import Stage, primitives
from thinwire_link.secure.primitives import PUBLIC_BYTES, SEALED_BYTES, SECRET_BYTES

MAX_HOLDERS = 256
"""The most nodes in a neighbourhood, which is far more than `graph.degree` gives."""


def _secret() -> bytes:
    return secrets.token_bytes(SECRET_BYTES)


@dataclass
class Participant:
    """One round's secrets. Each stage is answered once and in order, or raises `PayloadError`.

    The fields are what a Flower `ConfigRecord` can hold. Lists have an entry for each node of the
    neighbourhood, among which this one has the `place`.
    """

    cipher_secret: bytes = field(default_factory=_secret)
    pair_secret: bytes = field(default_factory=_secret)
    own_secret: bytes = field(default_factory=_secret)
    stage: int = int(Stage.TRAIN)
    place: int = 0
    threshold: int = 0
    keys: list[bytes] = field(default_factory=list)
    shares: list[bytes] = field(default_factory=list)
    """Of each node, the share of its own secret and that of its pair secret; or nothing."""

    def public_keys(self) -> bytes:
        """Return the keys for encryption and for pairwise masks, and a check of the own secret."""
        keys = map(primitives.public_key, (self.cipher_secret, self.pair_secret))
        return b"".join([*keys, primitives.check_value(self.own_secret)])

    def _begin(self, stage: Stage) -> None:
        if stage != self.stage + 1:
            raise PayloadError(f"the stage {stage.name.lower()} of the secure sum is out of turn")
        self.stage = int(stage)

    def _present(self, reader: Reader) -> list[int]:
        """Read which nodes are left, and refuse to go on with too few."""
        places = np.flatnonzero(read_words(reader, len(self.keys), 1)).tolist()
        if len(places) < self.threshold or self.place not in places:
            raise PayloadError(f"a secure sum needs {self.threshold} nodes, this one among them")
        return list(places)

    def _channel(self, place: int) -> bytes:
        return primitives.agreed(self.cipher_secret, self.keys[place][:PUBLIC_BYTES])

    def share(self, reader: Reader, least: int = 2) -> bytes:
        """Read the threshold and the neighbours' keys. Return a box of two shares for each.

        No sum over fewer nodes than the threshold is unmasked, so that must be `least` or more.
        """
        self._begin(Stage.SHARE)
        holders = reader.varint(MAX_HOLDERS)
        self.threshold = reader.varint(holders)
        self.place = reader.varint(holders)
        self.keys = [bytes(reader.take(2 * PUBLIC_BYTES)) for _ in range(holders - 1)]
        self.keys.insert(self.place, self.public_keys()[: 2 * PUBLIC_BYTES])
        halves = {key[at : at + PUBLIC_BYTES] for key in self.keys for at in (0, PUBLIC_BYTES)}
        if self.threshold <= max(holders // 2, least - 1) or self.place == holders:
            raise PayloadError(
                f"the threshold of a secure sum must be a majority, and at least {least}"
            )
        if len(halves) != 2 * holders:
            raise PayloadError("two nodes of a secure sum have the same key")
        own, pair = (
            primitives.split(secret, self.threshold, holders)
            for secret in (self.own_secret, self.pair_secret)
        )
        self.shares = [b""] * holders
        self.shares[self.place] = own[self.place] + pair[self.place]
        sender = self.keys[self.place][:PUBLIC_BYTES]
        others = (n for n in range(holders) if n != self.place)
        return b"".join(
            primitives.sealed(self._channel(n), sender, own[n] + pair[n]) for n in others
        )

    def mask(self, reader: Reader, vector: NDArray) -> NDArray[np.uint64]:
        """Read the boxes of the neighbours that are left. Return `vector` masked, modulo 2⁶⁴."""
        self._begin(Stage.MASK)
        masked = vector.astype(np.uint64) + primitives.mask(self.own_secret, len(vector))
        for place in (n for n in self._present(reader) if n != self.place):
            keys = self.keys[place]
            box = bytes(reader.take(SEALED_BYTES))
            self.shares[place] = primitives.opened(self._channel(place), keys[:PUBLIC_BYTES], box)
            masked += primitives.pair_mask(self.pair_secret, keys[PUBLIC_BYTES:], len(vector))
        return masked

    def unmask(self, reader: Reader) -> bytes:
        """Read whose vectors the server has. Return one share of each node, and never both."""
        self._begin(Stage.UNMASK)
        survivors = self._present(reader)
        if not all(self.shares[place] for place in survivors):
            raise PayloadError("a survivor of the secure sum had dropped out before")
        return b"".join(
            both[:SECRET_BYTES] if place in survivors else both[SECRET_BYTES:]
            for place, both in enumerate(self.shares)
        )
