"""How far the devices' models are apart, measured without moving the models."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from thinwire_link.common.randomness import derive_seed
from thinwire_link.common.records import Weights

SKETCH_SIZE = 4096
THIN_SKETCH_SIZE = 128
"""For real links. It keeps distances to about 6%."""


def sketch(model: Weights, seed: int, size: int = SKETCH_SIZE) -> NDArray:
    """Return a count sketch: the floats with shared random signs, summed into `size` buckets.

    By default it keeps distances to about 1%, and those of smaller models exactly.
    """
    floats = [array for array in model.values() if array.dtype.kind == "f"]
    values = np.concatenate([np.zeros(0), *floats], axis=None)
    noise = np.random.PCG64(derive_seed(seed, "sketch")).random_raw(values.size // 64 + 1)
    values *= 1.0 - 2.0 * np.unpackbits(noise.astype("<u8").view(np.uint8), count=values.size)
    return np.asarray(np.pad(values, (0, -values.size % size)).reshape(-1, size).sum(0))


def disagreement(sketches: Sequence[NDArray]) -> float:
    """Return the root of the mean squared distance from the models' mean.

    >>> disagreement([sketch({"w": np.array([x, 4.0])}, 0) for x in (0.0, 6.0)])
    3.0
    """
    size = min(map(len, sketches))
    folded = [each.reshape(-1, size).sum(0) for each in sketches]
    return math.sqrt(np.var(folded, axis=0, dtype=np.float64).sum())
