"""Arranges a model's float arrays as matrices, called blocks."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.scaling import from_unit, shifted

MAX_RANK = 128
_MIN_TABLE_ROWS = 1024
_UNCHANGED = 1e-4
"""A row with less than this share of the largest row's energy has at most decayed."""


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

    @property
    def max_listed_rows(self) -> int:
        """The most rows to which a payload may confine this block, as suits an embedding table."""
        return self.shape[0] // 4 if self.shape[0] >= _MIN_TABLE_ROWS and not self.transposed else 0

    def changed_rows(self, arrays: list[NDArray], limit: int) -> NDArray[np.int64] | None:
        """If few rows have changed, return them, or the `limit` that have changed most."""
        if not self.max_listed_rows:
            return None
        parts = [arrays[place].reshape(-1, self.shape[1]) for place in self.places]
        energy = np.concatenate([np.einsum("ij,ij->i", part, part) for part in parts])
        count = np.count_nonzero(energy > _UNCHANGED * energy.max())
        if not 0 < count <= self.max_listed_rows:
            return None
        return np.sort(np.argsort(-energy, kind="stable")[: max(min(count, limit), 1)])

    def gather(
        self, arrays: list[NDArray], exponent: int, rows: NDArray | None = None
    ) -> NDArray[np.float32]:
        """Return a copy of the matrix, or of some `rows` of it, divided by 2^`exponent`."""
        parts = [arrays[place] for place in self.places]
        if self.transposed:
            parts[0] = parts[0].reshape(self.shape[1], -1).T
        elif rows is not None:
            kernel = parts[0].reshape(-1, self.shape[1])
            parts = [kernel[rows[rows < len(kernel)]], *parts[1 : 1 + (rows[-1] == len(kernel))]]
        if self.max_rank:
            matrix = np.concatenate([part.reshape(-1, self.shape[1]) for part in parts])
        else:
            matrix = np.concatenate(parts, axis=None).reshape(self.shape)
        wide = matrix.astype(np.promote_types(matrix.dtype, np.float32), copy=False)
        return np.asarray(shifted(wide, -exponent), np.float32)

    def scatter(
        self, matrix: NDArray, exponent: int, like: list[NDArray], rows: NDArray | None = None
    ) -> dict[int, NDArray]:
        """Return the arrays of `matrix` · 2^`exponent` by their places. This overwrites it."""
        if rows is not None:
            dtype = np.result_type(*(like[place] for place in self.places))
            listed, matrix = from_unit(matrix, exponent, dtype), np.zeros(self.shape, dtype)
            matrix[rows], exponent = listed, 0
        flat, arrays = matrix.reshape(-1), dict[int, NDArray]()
        for place in self.places:
            part, flat = flat[: like[place].size], flat[like[place].size :]
            if rows is None or part.dtype != like[place].dtype:
                part = from_unit(part, exponent, like[place].dtype)
            if self.transposed and not arrays:
                part = part.reshape(-1, self.shape[1]).T
            arrays[place] = part.reshape(like[place].shape)
        return arrays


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
