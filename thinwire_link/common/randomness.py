"""Every random draw derives from (seed, purpose, round, shard), never from a global generator."""

import hashlib

import numpy as np


def derive_seed(seed: int, purpose: str, server_round: int = 0, shard: int = 0) -> int:
    """Return a 63-bit seed that is the same on every machine.

    >>> derive_seed(0, "uplink", 3, 1) == derive_seed(0, "uplink", 3, 2)
    False
    """
    key = f"{seed}/{purpose}/{server_round}/{shard}".encode()
    return int.from_bytes(hashlib.sha256(key).digest()[:8], "little") >> 1


def generator(
    seed: int, purpose: str, server_round: int = 0, shard: int = 0
) -> np.random.Generator:
    """Return a generator of its own for one purpose, round and shard."""
    return np.random.default_rng(derive_seed(seed, purpose, server_round, shard))
