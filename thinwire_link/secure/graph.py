"""Who shares with whom: a Harary graph on the nodes in a random order (Bell et al., 2020)."""

import math
from collections.abc import Collection, Sequence
from functools import cache
from itertools import groupby

COLLUDING = 0.1
DROPPING = 0.1
"""The shares of the nodes, chosen beforehand, for which a sparse graph is dimensioned."""
_INSECURE = 2.0**-40
_ABANDONED = 2.0**-30
"""The chances of failure that the paper allows."""


def _tail(others: int, marked: int, drawn: int, least: int) -> float:
    """Return the hypergeometric chance that at least `least` of the `drawn` are marked."""
    ways = (
        math.comb(marked, k) * math.comb(others - marked, drawn - k)
        for k in range(least, drawn + 1)
    )
    return sum(ways) / math.comb(others, drawn)


@cache
def degree(nodes: int) -> int:
    """Return how many neighbours a node has: all others, or the fewest that meet both chances.

    A secret's threshold is a majority of its node and the neighbours.

    >>> [degree(nodes) for nodes in (10, 100, 1000, 10_000)]
    [9, 42, 54, 64]
    """
    colluding = int(COLLUDING * nodes)
    dropping = int(DROPPING * nodes)
    for half in range(1, (nodes - 1) // 2 + 1):
        cut = (COLLUDING + DROPPING) ** half
        exposed = _tail(nodes - 1, colluding, 2 * half, half + 1)
        lost = _tail(nodes - 1, dropping, 2 * half, half)
        if nodes * (exposed + cut) < _INSECURE and nodes * lost < _ABANDONED:
            return 2 * half
    return nodes - 1


def neighbourhoods(ring: Sequence[int]) -> dict[int, list[int]]:
    """Return each node with its neighbours: those that are nearest to it on the `ring`."""
    count = len(ring)
    half = degree(len(ring)) // 2
    if degree(count) == count - 1:
        return {node: list(ring) for node in ring}
    offsets = range(-half, half + 1)
    return {node: [ring[(at + k) % count] for k in offsets] for at, node in enumerate(ring)}


def is_connected(ring: Sequence[int], survivors: Collection[int]) -> bool:
    """Whether the survivors are one group. Of two groups, the server would learn each one's sum."""
    first = next(at for at, node in enumerate(ring) if node in survivors)
    runs = groupby([*ring[first:], *ring[:first]], lambda node: node in survivors)
    gaps = [len(list(nodes)) for alive, nodes in runs if not alive]
    reach = degree(len(ring))
    return reach == len(ring) - 1 or sum(gap >= reach // 2 for gap in gaps) < 2
