"""The batches and the noise of DP-SGD, from a cryptographic generator."""

import math
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from thinwire_link.common.keystream import KeyStream

_AT_ONCE = 12_288
"""So many pairs of values stay in the processor's cache."""


def fill_gaussian(values: NDArray[np.float32], deviation: float, stream: KeyStream) -> None:
    """Overwrite an even number of values with normal ones, by the transform of Box and Muller."""
    for start in range(0, len(values), 2 * _AT_ONCE):
        both = values[start : start + 2 * _AT_ONCE]
        both[:] = stream.words(len(both), "i4")
        radius, angle = both.reshape(2, -1)
        radius += 0.5
        radius *= 2.0**-31
        np.log(np.abs(radius, out=radius), out=radius)
        radius *= -2
        np.sqrt(radius, out=radius)
        radius *= deviation
        angle *= math.pi * 2.0**-31
        cosine = np.cos(angle)
        np.sin(angle, out=angle)
        angle *= radius
        radius *= cosine


def poisson_batches(examples: int, rate: float, steps: int, stream: KeyStream) -> list[NDArray]:
    """Return batches that each hold each example with the chance `rate`. A batch may be empty.

    The gaps between the successes of independent trials are geometric, so only those are drawn.

    >>> poisson_batches(3, 1.0, 2, KeyStream(bytes(16)))
    [array([0, 1, 2]), array([0, 1, 2])]
    """
    trials, scale = examples * steps, 1 / math.log1p(-rate) if rate < 1 else 0.0
    chosen = np.array([-1])
    while chosen[-1] < trials:
        uniform = ((stream.words(math.ceil(trials * rate) + 16, "u8") >> 11) + 1) / 2**53
        gaps = 1 + np.floor(np.log(uniform) * scale).astype(np.int64)
        chosen = np.concatenate([chosen, chosen[-1] + np.cumsum(gaps)])
    starts = np.searchsorted(chosen, examples * np.arange(steps + 1))
    return [chosen[start:end] % examples for start, end in pairwise(starts)]


def spaced_batches(
    examples: int, spacing: int, rate: float, steps: int, stream: KeyStream
) -> list[NDArray]:
    """Return `poisson_batches` of every `spacing`th example, from a new offset in each step.

    If examples that lie so far apart share no row, a row is in a batch at most once, and with the
    chance `rate`. The accounting for a sample then holds for a row.
    """
    batches = poisson_batches(math.ceil(examples / spacing), rate, steps, stream)
    if spacing == 1:
        return batches
    offsets = stream.words(steps, "u4") % min(spacing, examples)
    spread = [spacing * batch + offset for batch, offset in zip(batches, offsets, strict=True)]
    return [batch[batch < examples] for batch in spread]
