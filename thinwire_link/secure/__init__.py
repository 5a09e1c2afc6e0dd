"""Secure aggregation: SecAgg+ (Bell et al., 2020), for a server that follows the protocol.

After a node has trained and sent its public keys, a round has three more stages:

    SHARE   it splits its two secrets, and encrypts a share of each for each neighbour
    MASK    it sends its update, plus a mask of its own and one for each neighbour, which cancel
    UNMASK  it reveals shares: of each survivor's own mask, and of each drop-out's key

`participant` and `aggregator` are the two ends of that, for any vectors of integers. `vectors`
turns updates into such vectors. `node.secure` and `server.secure_rounds` put it all on a link.
"""

from enum import IntEnum

USUAL_LEAST_NODES = 3
MOST_DEMANDED = 40
"""A node may demand so many nodes in a sum. Its neighbourhood is larger, or has all nodes."""


def least_nodes(nodes: int) -> int:
    """Return the fewest nodes in a sum, in a federation of so many.

    Each of two nodes would learn the other's update, so only the smallest federations allow that.

    >>> [least_nodes(nodes) for nodes in (2, 3, 4, 100)]
    [2, 2, 3, 3]
    """
    return USUAL_LEAST_NODES if nodes > USUAL_LEAST_NODES else 2


class Stage(IntEnum):
    """What a message of a secure round asks for."""

    TRAIN = 0
    SHARE = 1
    MASK = 2
    UNMASK = 3
