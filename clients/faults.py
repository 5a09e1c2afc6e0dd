"""Simulated faults of nodes. Each is determined by the seed, the round and the shard."""

from collections.abc import Collection

from thinwire_link.common.randomness import generator
from thinwire_link.common.records import Weights


def drops_out(rate: float, seed: int, server_round: int, shard: int) -> bool:
    """Whether a node gets a round's model, and never delivers its update."""
    return bool(generator(seed, "drop-out", server_round, shard).random() < rate)


def untrained(
    initial: Weights, kept: Collection[str], seed: int, server_round: int, shard: int
) -> Weights:
    """Return an untrained model: `initial` with each array shuffled, except those in `kept`.

    For initializers with i.i.d. values, that has the distribution of a new draw.
    """
    rng = generator(seed, "bad-node", server_round, shard)
    return {
        name: array if name in kept else rng.permutation(array.ravel()).reshape(array.shape)
        for name, array in initial.items()
    }
