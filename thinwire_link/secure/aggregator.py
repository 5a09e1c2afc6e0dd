"""The server's end of the protocol, for one round."""

import secrets
from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import NDArray

from thinwire_link.common.errors import PayloadError
from thinwire_link.entropy.wire import Reader, varint
from thinwire_link.entropy.words import write_words
from thinwire_link.secure import graph, primitives
from thinwire_link.secure.primitives import CHECK_BYTES, PUBLIC_BYTES, SEALED_BYTES, SECRET_BYTES

_KEYS = 2 * PUBLIC_BYTES


class Abandoned(Exception):
    """A round cannot be summed. Its text says why."""


def checked_keys(data: bytes) -> bytes:
    """Return a node's `public_keys`, or raise `PayloadError` if they would fail its neighbours."""
    if len(data) != _KEYS + CHECK_BYTES:
        raise PayloadError("it sent no keys for the secure sum")
    for start in (0, PUBLIC_BYTES):
        primitives.agreed(bytes(SECRET_BYTES), data[start : start + PUBLIC_BYTES])
    return data


class Aggregator:
    """Makes each stage's requests, and takes its untrusted replies. Nodes are any integers.

    A reply that raises `PayloadError`, or is never added, makes its node a drop-out. Once too few
    are left, the next requests raise `Abandoned`.

    Args:
        keys: Each node's `checked_keys`.
        least: The fewest nodes whose sum may be unmasked.
        size: The length of the vectors.
        demanded: The lowest threshold that all nodes accept.
    """

    def __init__(self, keys: Mapping[int, bytes], least: int, size: int, demanded: int = 2) -> None:
        self._keys = keys
        self._least = max(least, demanded)
        self._ring = secrets.SystemRandom().sample(list(keys), len(keys))
        self._around = graph.neighbourhoods(self._ring)
        holders = graph.degree(len(keys)) + 1 if keys else 0
        self.threshold = max(holders // 2 + 1, self._least if holders == len(keys) else demanded)
        """The shares from which a secret is put together."""
        self._boxes: dict[int, dict[int, bytes]] = {}
        self.survivors: set[int] = set()
        """The nodes whose vectors are in the sum."""
        self._total = np.zeros(size, np.uint64)
        self._shares: dict[int, dict[int, bytes]] = defaultdict(dict)

    def _require(self, left: Collection[int], owners: Collection[int] = ()) -> None:
        if len(left) < self._least:
            raise Abandoned(f"it needs {self._least} nodes, and has {len(left)}")
        if any(sum(n in left for n in self._around[node]) < self.threshold for node in owners):
            raise Abandoned("most of one node's neighbours have dropped out")

    def _flags(self, node: int, left: Collection[int]) -> bytes:
        return write_words(np.array([n in left for n in self._around[node]]), 1)

    def _others(self, node: int) -> list[int]:
        return [other for other in self._around[node] if other != node]

    def share_requests(self) -> dict[int, bytes]:
        """Return for each node the threshold and its neighbours' keys."""
        self._require(self._keys)
        return {
            node: b"".join(map(varint, (len(around), self.threshold, around.index(node))))
            + b"".join(self._keys[other][:_KEYS] for other in self._others(node))
            for node, around in self._around.items()
        }

    def add_boxes(self, node: int, reader: Reader) -> None:
        """Take a node's encrypted shares."""
        boxes = {other: bytes(reader.take(SEALED_BYTES)) for other in self._others(node)}
        reader.finish()
        self._boxes[node] = boxes

    def mask_requests(self) -> dict[int, bytes]:
        """Return for each node that has shared the boxes that are meant for it."""
        left = self._boxes
        self._require(left, left)
        return {
            node: self._flags(node, left)
            + b"".join(left[other][node] for other in self._others(node) if other in left)
            for node in left
        }

    def add_vector(self, node: int, masked: NDArray) -> None:
        """Add a node's masked vector to the sum."""
        self._total += masked.astype(np.uint64)
        self.survivors.add(node)

    def unmask_requests(self) -> dict[int, bytes]:
        """Return for each survivor which of its neighbours have survived."""
        self._require(self.survivors, self._boxes)
        if not graph.is_connected(self._ring, self.survivors):
            raise Abandoned("the drop-outs have cut the nodes into separate groups")
        return {node: self._flags(node, self.survivors) for node in sorted(self.survivors)}

    def add_shares(self, node: int, reader: Reader) -> None:
        """Take the shares that a survivor reveals."""
        owners = [owner for owner in self._around[node] if owner in self._boxes]
        shares = {owner: bytes(reader.take(SECRET_BYTES)) for owner in owners}
        reader.finish()
        for owner, share in shares.items():
            self._shares[owner][self._around[owner].index(node)] = share

    def total(self) -> NDArray[np.uint64]:
        """Return the sum of the survivors' vectors, modulo 2⁶⁴."""
        total = self._total.copy()
        size = len(self._total)
        for node, secret in {node: self._secret(node) for node in self._boxes}.items():
            if node in self.survivors:
                total -= primitives.mask(secret, size)
                continue
            for other in self.survivors.intersection(self._others(node)):
                total += primitives.pair_mask(secret, self._keys[other][PUBLIC_BYTES:_KEYS], size)
        return total

    def _secret(self, node: int) -> bytes:
        """Put together a survivor's own secret, or a drop-out's pair secret."""
        shares = list(self._shares[node].items())
        if len(shares) < self.threshold:
            raise Abandoned(f"it needs the shares of {self.threshold} nodes, and has {len(shares)}")
        secret = primitives.combined(dict(shares[: self.threshold]))
        keys = self._keys[node]
        if node in self.survivors:
            is_right = primitives.check_value(secret) == keys[_KEYS:]
        else:
            is_right = primitives.public_key(secret) == keys[PUBLIC_BYTES:_KEYS]
        if not is_right:
            raise Abandoned("a node has sent a false share")
        return secret
