"""Arranges a model's float arrays as matrices, called blocks."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.scaling import from_unit, shifted

MAX_RANK = 128


@dataclass(frozen=True)
class Block:
    """A layer as inputs × outputs, with its bias as one more input; or all other arrays as a row.

    `places` are the indices of its arrays. A `transposed` kernel has its outputs first.
    """

    places: tuple[int, ...]
    shape: tuple[int, int]
    transposed: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def max_rank(self) -> int:
        """The most rank-one terms that a payload may hold for this block."""
        return min(*self.shape, MAX_RANK) if min(self.shape) > 1 else 0

    def gather(self, arrays: list[NDArray], exponent: int) -> NDArray[np.float32]:
        """Return the matrix, divided by 2^`exponent`."""
        parts = [arrays[place] for place in self.places]
        if self.transposed:
            parts[0] = parts[0].reshape(self.shape[1], -1).T
        flat = np.concatenate([np.zeros(0, np.float32), *parts], axis=None)
        return np.asarray(shifted(flat, -exponent), np.float32).reshape(self.shape)

    def scatter(self, matrix: NDArray, exponent: int, like: list[NDArray]) -> dict[int, NDArray]:
        """Return the arrays of `matrix` · 2^`exponent` by their places. This overwrites it."""
        ends = np.cumsum([like[place].size for place in self.places])
        parts = np.split(matrix.reshape(-1), ends[:-1])
        if self.transposed:
            parts[0] = parts[0].reshape(-1, self.shape[1]).T
        return {
            place: from_unit(part, exponent, like[place].dtype).reshape(like[place].shape)
            for place, part in zip(self.places, parts, strict=True)
        }


def blocks_of(like: list[NDArray]) -> tuple[Block, ...]:
    """Return the blocks for arrays of these shapes.

    A kernel's outputs are its last axis, as in Keras, or its first, as in PyTorch: whichever makes
    the squarer matrix, or else matches the vector that follows.

    >>> shapes = [(3, 3, 8, 16), (16,), (16,), (10, 16), (10,), ()]
    >>> [(b.places, b.shape) for b in blocks_of([np.zeros(shape) for shape in shapes])]
    [((0, 1), (73, 16)), ((3, 4), (17, 10)), ((2, 5), (1, 17))]
    """
    blocks: list[Block] = []
    for place, array in enumerate(like):
        if array.ndim < 2:
            continue
        following = like[place + 1].shape if place + 1 < len(like) else None
        ranks = [
            (min(outputs, array.size // outputs), following == (outputs,), not first, outputs)
            for outputs, first in ((array.shape[-1], False), (array.shape[0], True))
        ]
        side, biased, last, outputs = max(ranks)
        if side > 1:
            shape = (array.size // outputs + biased, outputs)
            blocks.append(Block((place, place + 1)[: 1 + biased], shape, not last))
    taken = {place for block in blocks for place in block.places}
    if rest := tuple(place for place in range(len(like)) if place not in taken):
        blocks.append(Block(rest, (1, sum(like[place].size for place in rest))))
    return tuple(blocks)
