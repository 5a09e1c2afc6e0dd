"""What both ends keep of the downlink's past steps: the directions that they mostly took."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.context import MAX_MEMORY
from thinwire_link.codecs.factored.blocks import Block
from thinwire_link.codecs.factored.exact import dot, principal_rows
from thinwire_link.common.errors import PayloadError
from thinwire_link.entropy.compiler import compiled
from thinwire_link.entropy.wire import Reader, raw, varint

_DIRECTIONS = 32
_NEW_DIRECTIONS = 24
_DECAY = 0.95
_WEAKEST = 1e-3
"""A direction is dropped when it is this much weaker than the first."""
_PRIOR_FLOOR = 0.2
_PAST_WEIGHT = 4.0
"""The activity of the past counts as this many factors of the message at hand."""
_STORED = np.dtype(np.float32)
_LARGEST = 2.0**60


@dataclass(frozen=True)
class Side:
    """The inputs or the outputs of a block.

    The rows of `basis` are unit vectors, and `strengths` their lengths in past factors. `activity`
    is each position's share of the energy of `weight` factors.
    """

    basis: NDArray
    strengths: NDArray
    activity: NDArray
    weight: float = 0.0

    @classmethod
    def blank(cls, size: int) -> "Side":
        """Return a side of which nothing is known."""
        return cls(np.zeros((0, size)), np.zeros(0), np.ones(size))

    @property
    def size(self) -> int:
        """The length of a factor."""
        return self.activity.size

    @cached_property
    def priors(self) -> tuple[NDArray, NDArray]:
        """The expected magnitudes of a factor's coefficients, and of the rest of it."""
        priors = self.strengths.copy(), np.sqrt(self.activity)
        for prior in priors:
            _to_prior(prior)
        return priors

    def having_seen(self, factor: NDArray) -> "Side":
        """Return the side for the next factor of the same message."""
        known, activity = self.weight or 1.0, np.empty(self.size)
        _mix_in(factor, self.activity, known, activity)
        return Side(self.basis, self.strengths, activity, known + 1)

    def remembering(self, factors: list[NDArray]) -> "Side":
        """Return the side for the next message."""
        if not factors:
            return self
        past = self.basis * (_DECAY * self.strengths)[:, None]
        rows, norms = principal_rows(np.vstack([past, *factors[:_NEW_DIRECTIONS]]))
        count = min(_DIRECTIONS, self.size, np.count_nonzero(norms > _WEAKEST * norms[0]))
        activity = self.activity
        for factor in factors[:_NEW_DIRECTIONS]:
            activity = 0.97 * activity + factor * factor * (0.03 * self.size / dot(factor, factor))
        return Side(rows[:count] / norms[:count, None], norms[:count], activity, _PAST_WEIGHT)


Memory = tuple[tuple[Side, Side], ...]
"""The two sides of each block."""


@compiled
def _mix_in(factor: NDArray, activity: NDArray, known: float, out: NDArray) -> None:
    scale = factor.size / dot(factor, factor)
    for place in range(factor.size):
        share = factor[place] * factor[place] * scale
        out[place] = (activity[place] * known + share) / (known + 1)


@compiled
def _to_prior(magnitudes: NDArray) -> None:
    total = 0.0
    for place in range(magnitudes.size):
        total += magnitudes[place]
    for place in range(magnitudes.size):
        share = magnitudes[place] * (magnitudes.size / total) if total else 1.0
        magnitudes[place] = (share + _PRIOR_FLOOR) / (1 + _PRIOR_FLOOR)


def remembered(blocks: tuple[Block, ...]) -> list[bool]:
    """Return which blocks have a memory: in their order, those that still fit its limit."""
    room, kept = MAX_MEMORY, []
    for block in blocks:
        size = (sum(block.shape) + 4) * (_DIRECTIONS + 1) * _STORED.itemsize
        kept.append(block.max_pieces > 0 and size <= room)
        room -= size * kept[-1]
    return kept


def write_memory(memory: Memory, blocks: tuple[Block, ...]) -> bytes:
    """Write a memory in single precision. Only what was read back from here may be used."""
    parts = []
    for sides, kept in zip(memory, remembered(blocks), strict=True):
        for side in sides if kept else ():
            parts.append(varint(side.strengths.size))
            if side.strengths.size:
                arrays = (side.basis, np.minimum(side.strengths, _LARGEST), side.activity)
                parts += [raw(array.astype(_STORED)) for array in arrays]
    return b"".join(parts)


@lru_cache(maxsize=2)
def read_memory(data: bytes, blocks: tuple[Block, ...]) -> Memory:
    """Read an untrusted memory. No bytes at all are that of a link's start."""
    reader = Reader(data)

    def side(size: int, stored: bool) -> Side:
        if not (stored and (count := reader.varint(_DIRECTIONS))):
            return Side.blank(size)
        basis = _bounded(reader, (count, size), -1, 1)
        strengths, activity = (_bounded(reader, (n,), 0, _LARGEST) for n in (count, size))
        return Side(basis, strengths, activity, _PAST_WEIGHT)

    memory = tuple(
        (side(block.shape[0], stored), side(block.shape[1] if block.max_pieces else 1, stored))
        for block, kept in zip(blocks, remembered(blocks), strict=True)
        for stored in [kept and bool(data)]
    )
    reader.finish()
    return memory


def _bounded(reader: Reader, shape: tuple[int, ...], low: float, high: float) -> NDArray:
    values = reader.raw(math.prod(shape), _STORED)
    if not ((values >= low) & (values <= high)).all():
        raise PayloadError("the codec's memory holds a value outside its range")
    return values.astype(np.float64).reshape(shape)
