"""The linear part of `summable`: each matrix times a factor that all senders share.

Both ends of a link must get the same bits from this, so it uses only `portable` arithmetic.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.lowrank.blocks import MAX_RANK, Block
from thinwire_link.codecs.lowrank.portable import add_rows, dot, sum_of_products
from thinwire_link.common.errors import PayloadError
from thinwire_link.entropy.compiler import compiled

_SIZE_POWER = 0.35
"""A matrix gets values in proportion to its size to this power."""
_MIXED = 64


@dataclass(frozen=True)
class Layer:
    """A block as a matrix of a `shape`, with the `rank` of its factor, or 0 if it is sent whole."""

    block: Block
    shape: tuple[int, int]
    rank: int

    @property
    def values(self) -> float:
        """The coefficients in a message, as the mean of the two turns."""
        return self.rank * sum(self.shape) / 2 if self.rank else self.block.size

    def with_rank(self, rank: int) -> "Layer":
        """Return the layer with a rank, or whole if that takes no more values."""
        is_whole = rank >= min(self.shape) or rank * sum(self.shape) >= 2 * self.block.size
        return replace(self, rank=0 if is_whole else rank)

    def axis(self, turn: int) -> int:
        """Return the axis that the factor lies along. In turn 0 that is the longer one."""
        return int(self.shape[1] > self.shape[0]) ^ turn


@lru_cache(maxsize=16)
def layers_for(blocks: tuple[Block, ...], values: float) -> tuple[Layer, ...]:
    """Share out so many values. Each block gets at least rank 1, even if that takes more.

    The vectors that belong to no matrix are sent whole, or if they are long, folded into a square.
    """

    def least(block: Block) -> Layer:
        side = math.isqrt(block.size - 1) + 1
        return Layer(block, block.shape if block.max_rank else (side, side), 0).with_rank(1)

    layers = list(map(least, blocks))
    left = values - sum(layer.values for layer in layers)
    if not (last := layers[-1]).block.max_rank and last.block.size - last.values <= left / 4:
        layers[-1], left = replace(last, rank=0), left - (last.block.size - last.values)
    queue = [(0.0, place) for place in range(len(layers))]
    while queue:
        old = layers[place := heapq.heappop(queue)[1]]
        new = old.with_rank(old.rank + 1)
        if 0 < old.rank < MAX_RANK and new.values - old.values <= left:
            layers[place], left = new, left - (new.values - old.values)
            # Whole numbers, since a power may differ in its last bit from one machine to another.
            heapq.heappush(queue, (new.values / round(1000 * new.block.size**_SIZE_POWER), place))
    return tuple(layers)


@dataclass(frozen=True)
class Subspace:
    """One message's factors, as in PowerSGD (Vogels et al., 2019) with half a step a round.

    A matrix M becomes the coefficients MQ. The next message uses an orthonormal basis of the MQ
    that was last sent down, on the other side of M. The `memory` is the turn, 0 or 1, and those
    coefficients as bytes. Without it the factors are random, from the `seed`.
    """

    layers: tuple[Layer, ...]
    like: tuple[tuple[tuple[int, ...], np.dtype], ...]
    memory: bytes
    seed: int

    @property
    def _turn(self) -> int:
        return self.memory[0] & 1 if self.memory else 0

    @property
    def sizes(self) -> list[int]:
        """The number of each layer's coefficients."""
        return [n.rank * n.shape[1 - n.axis(self._turn)] or n.block.size for n in self.layers]

    @cached_property
    def _factors(self) -> list[NDArray]:
        shapes = [(layer.rank, layer.shape[layer.axis(self._turn)]) for layer in self.layers]
        ends = np.cumsum([math.prod(shape) for shape in shapes])
        kept = np.frombuffer(self.memory[1:] or bytes(int(ends[-1])), np.int8)
        if len(kept) != ends[-1]:
            raise PayloadError("the codec's memory is not of this model")
        # The faint noise stands in for whatever directions the coefficients lack.
        rows = np.split(kept + _noise(self.seed, len(kept)) / 1024, ends[:-1])
        factors = [part.reshape(shape) for part, shape in zip(rows, shapes, strict=True)]
        for factor in filter(len, factors):
            _orthonormalize(factor)
        return factors

    def _projected(self, arrays: Sequence[NDArray], exponent: int) -> list[NDArray]:
        found = []
        for layer, factor in zip(self.layers, self._factors, strict=True):
            values = layer.block.gather(list(arrays), exponent).astype(np.float64)
            if layer.rank:
                if values.shape != layer.shape:
                    padding = math.prod(layer.shape) - values.size
                    values = np.pad(values.ravel(), (0, padding)).reshape(layer.shape)
                values = sum_of_products(factor.T, values.T if layer.axis(self._turn) else values)
            found.append(values.ravel())
        return found

    def coefficients(self, arrays: Sequence[NDArray], exponent: int = 0) -> list[NDArray]:
        """Return each layer's coefficients, for the arrays divided by 2^`exponent`."""
        return [_mixed(part * _signs(part.size)) for part in self._projected(arrays, exponent)]

    def arrays(self, coefficients: Sequence[NDArray], exponent: int = 0) -> list[NDArray]:
        """Return the arrays that lie in the subspace and have these coefficients."""
        like = [np.broadcast_to(np.zeros((), dtype), shape) for shape, dtype in self.like]
        arrays: dict[int, NDArray] = {}
        for layer, factor, part in zip(self.layers, self._factors, coefficients, strict=True):
            values = _mixed(part) * _signs(part.size)
            if layer.rank:
                pair = factor, values.reshape(layer.rank, -1)
                values = sum_of_products(*(pair[::-1] if layer.axis(self._turn) else pair))
            arrays |= layer.block.scatter(values, exponent, like)
        return [arrays[place] for place in range(len(like))]

    def memory_after(self, step: Sequence[NDArray], exponent: int) -> bytes:
        """Return the next message's memory, given the step that has been sent down."""
        pairs = zip(self.layers, self._projected(step, exponent), strict=True)
        scaled = (part / (np.abs(part).max() or 1) * 127 for layer, part in pairs if layer.rank)
        return bytes([1 - self._turn]) + b"".join(np.rint(s).astype("i1").tobytes() for s in scaled)


def _noise(seed: int, count: int) -> NDArray:
    """Return values from −1 to 1. NumPy keeps the raw stream of PCG64 the same in all versions."""
    return (np.random.PCG64(seed % 2**64).random_raw(count) >> 11) / 2**52 - 1


@lru_cache(maxsize=256)
def _signs(count: int) -> NDArray:
    return np.where(_noise(0, count) < 0, -1, 1).astype(np.int8)


def _mixed(values: NDArray) -> NDArray:
    """Apply Hadamard's transform to groups of 64 values that lie far apart. It is its own inverse.

    With random signs this makes the coefficients about Gaussian, so that few are clipped.
    """
    result = np.array(values, np.float64)
    if width := len(result) // _MIXED:
        groups = result[: width * _MIXED]
        for level in range(6):
            first, second = groups.reshape(-1, 2, width << level).swapaxes(0, 1)
            first[:], second[:] = first + second, first - second
        groups /= 8
    return result


@compiled
def _orthonormalize(rows: NDArray) -> None:
    """Apply Gram and Schmidt's process in place, twice over for rows that are nearly dependent."""
    for row in range(len(rows)):
        for _ in range(2):
            weights = np.empty(row)
            for earlier in range(row):
                weights[earlier] = -dot(rows[earlier], rows[row])
            add_rows(weights, rows, rows[row])
        norm = math.sqrt(dot(rows[row], rows[row]))
        for place in range(rows.shape[1]):
            rows[row, place] = rows[row, place] / norm if norm else 0.0
