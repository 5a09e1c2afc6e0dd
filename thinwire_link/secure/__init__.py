"""Secure aggregation: SecAgg+ (Bell et al., 2020), for a server that follows the protocol.

After a node has trained and sent its public keys, a round has three more stages:

    SHARE   it splits its two secrets, and encrypts a share of each for each neighbour
    MASK    it sends its update, plus a mask of its own and one for each neighbour, which cancel
    UNMASK  it reveals shares: of each survivor's own mask, and of each drop-out's key

`participant` and `aggregator` are the two ends of that, for any vectors of integers. `vectors`
turns updates into such vectors. `node.secure` and `server.secure_rounds` put it all on a link.
"""

from enum import IntEnum


class Stage(IntEnum):
    """What a message of a secure round asks for."""

    TRAIN = 0
    SHARE = 1
    MASK = 2
    UNMASK = 3
