"""How much the loss suffers from a squared error in each block, judged by the change alone.

An optimizer steps by Δ = −g/p, so an error e in the step costs g·e = −p·Δ·e of progress: the weight
of a squared error is p. That is 1 for SGD, and the root of the second moment for Adam. A link does
not see the gradient g. But a network's layers have gradients of about equal norms, which makes p
about 1/‖Δ‖ for a layer's change Δ, whatever the optimizer.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.lowrank.blocks import Block

_POWER = 1.25
"""Small layers have somewhat larger gradients than equal norms would give them."""
MAX_WEIGHT = 256.0


def of_blocks(blocks: Sequence[Block], change: Sequence[NDArray]) -> list[float]:
    """Return each block's weight, from 1 for the block that has changed most."""
    energies = [float(np.einsum("i,i", a.ravel(), a.ravel(), dtype=float)) for a in change]
    norms = np.sqrt([sum(energies[place] for place in block.places) for block in blocks])
    if not 0 < (largest := norms.max()) < np.inf:
        return [1.0] * len(blocks)
    return [1 / max(float(norm / largest) ** _POWER, 1 / MAX_WEIGHT) for norm in norms]
