"""Mixing weights: how much of each neighbour's model a device takes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from thinwire_link.codecs.codec import saturate
from thinwire_link.common.records import Weights


@dataclass(frozen=True)
class PeerInfo:
    """What a device tells its neighbours of itself: its numbers of examples and of neighbours."""

    examples: int = 1
    degree: int = 0


Mixing = Callable[[PeerInfo, Sequence[PeerInfo]], list[float]]
"""Returns a weight for each neighbour. What they leave of 1 is the device's own."""


def plain_mean(own: PeerInfo, neighbours: Sequence[PeerInfo]) -> list[float]:
    """1/(m + 1) for each of m neighbours."""
    return [1 / (len(neighbours) + 1)] * len(neighbours)


def data_size(own: PeerInfo, neighbours: Sequence[PeerInfo]) -> list[float]:
    """nⱼ/(n + Σ nₖ), where n is the device's number of examples and nⱼ a neighbour's."""
    total = own.examples + sum(neighbour.examples for neighbour in neighbours)
    return [neighbour.examples / max(total, 1) for neighbour in neighbours]


def metropolis(own: PeerInfo, neighbours: Sequence[PeerInfo]) -> list[float]:
    """1/(1 + the larger degree), which is the same at both ends and so keeps the network's mean."""
    degree = max(own.degree, len(neighbours))
    return [1 / (1 + max(degree, neighbour.degree)) for neighbour in neighbours]


MIXINGS: dict[str, Mixing] = {"mean": plain_mean, "data-size": data_size, "metropolis": metropolis}


def mixed(own: Weights, others: Iterable[tuple[float, Weights]]) -> Weights:
    """Return ψ = w + Σ aⱼ(wⱼ − w), with all differences taken from the same w. Integers are kept.

    >>> mixed({"w": np.array([0.0])}, [(1 / 3, {"w": np.array([x])}) for x in (9.0, 3.0)])
    {'w': array([4.])}
    """
    sums = {
        name: array.astype(np.float64) for name, array in own.items() if array.dtype.kind == "f"
    }
    for weight, other in others:
        for name, total in sums.items():
            total += weight * (other[name].astype(np.float64) - own[name])
    return own | {name: saturate(total, own[name].dtype) for name, total in sums.items()}
