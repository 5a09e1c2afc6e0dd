"""TensorFlow's stateless random numbers, in NumPy: Philox 4×32-10 (Salmon et al., 2011).

Uniform values have TensorFlow's bits. A normal one may differ in its last bit, but is the same on
every machine, since its functions are taken in double precision and then rounded.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

_MULTIPLIERS = np.array([[0xD2511F53], [0xCD9E8D57]], np.uint64)
_KEY_STEP = np.array([[0x9E3779B9], [0xBB67AE85]], np.uint32)
_SEEDING_KEY = np.array([[0x3EC8F720], [0x02461E29]], np.uint32)
_CHUNK = 1 << 13
_BLOCKS_FOR_GROUP, _BLOCKS_DRAWN = 256, 3
"""Each four truncated values have so many blocks of their own, of which the first few suffice."""


def _blocks(counters: NDArray, key: NDArray) -> NDArray:
    """Return four random words for each column of four words of a counter."""
    even = counters[0::2]
    odd = counters[1::2]
    for _ in range(10):
        products = (even * _MULTIPLIERS)[::-1]
        even = (products >> 32).astype(np.uint32) ^ odd ^ key
        odd = products.astype(np.uint32)
        key = key + _KEY_STEP
    return np.stack([even[0], odd[0], even[1], odd[1]], axis=1)


def _fractions(seed: Sequence[int], places: NDArray) -> NDArray[np.float32]:
    """Return the four values from 0 to 1 at each of these places in a seed's stream."""
    [mixed] = _blocks(np.array(seed, "<i8").view("<u4")[:, None], _SEEDING_KEY)
    counters = np.zeros((4, len(places)), np.uint32)
    counters[0] = places & 0xFFFFFFFF
    counters[1] = places >> 32
    counters[2:] = mixed[2:, None]
    words = _blocks(counters, mixed[:2, None])
    return np.asarray(((words & 0x7FFFFF) | 0x3F800000).view(np.float32) - np.float32(1))


def _normal(seed: Sequence[int], places: NDArray) -> NDArray[np.float32]:
    """Apply the Box–Muller transform to each pair of fractions."""
    first, second = _fractions(seed, places).reshape(-1, 2).T.astype(np.float64)
    radius = np.sqrt(-2 * np.log(np.maximum(first, np.float32(1e-7))).astype(np.float32))
    angle = (2 * np.pi * second).astype(np.float32).astype(np.float64)
    return np.column_stack([np.sin(angle), np.cos(angle)]).astype(np.float32) * radius[:, None]


def _truncated_normal(seed: Sequence[int], groups: NDArray) -> NDArray[np.float32]:
    """Return each group's first four normal values that lie within two deviations."""
    places = _BLOCKS_FOR_GROUP * groups[:, None] + np.arange(_BLOCKS_DRAWN)
    drawn = _normal(seed, places.ravel()).reshape(len(groups), -1)
    accepted = np.argsort(np.abs(drawn) >= 2, axis=1, kind="stable")[:, :4]
    return np.take_along_axis(drawn, accepted, axis=1)


DISTRIBUTIONS: dict[str, Callable[[Sequence[int], NDArray], NDArray]] = {
    "uniform": _fractions,
    "normal": _normal,
    "truncated_normal": _truncated_normal,
}


def draw(distribution: str, seed: Sequence[int], count: int) -> NDArray[np.float32]:
    """Return what `tf.random.stateless_DISTRIBUTION` gives for a seed of two numbers."""
    values = np.empty(-(-count // 4) * 4, np.float32)
    for first in range(0, len(values) // 4, _CHUNK):
        places = np.arange(first, min(first + _CHUNK, len(values) // 4))
        values[4 * first : 4 * (first + _CHUNK)] = DISTRIBUTIONS[distribution](seed, places).ravel()
    return values[:count]
