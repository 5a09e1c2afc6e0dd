"""Faults that a node plays in an experiment. They derive from the seed, round and shard."""

from collections.abc import Collection

from thinwire_link.common.randomness import generator
from thinwire_link.common.records import Weights


def drops_out(rate: float, seed: int, server_round: int, shard: int) -> bool:
    """Whether a node gets a round's model, and never delivers its update."""
    return bool(generator(seed, "drop-out", server_round, shard).random() < rate)


def untrained(
    initial: Weights, kept: Collection[str], seed: int, server_round: int, shard: int
) -> Weights:
    """Return a fresh model: the initial one with each array shuffled, but for those `kept`.

    For initializers that draw each value alike, that is as good as another draw.
    """
    rng = generator(seed, "bad-node", server_round, shard)
    return {
        name: array if name in kept else rng.permutation(array.ravel()).reshape(array.shape)
        for name, array in initial.items()
    }
