"""The state that both ends keep of past downlink messages, to predict the next factors."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.context import MAX_MEMORY
from thinwire_link.codecs.lowrank.blocks import Block
from thinwire_link.codecs.lowrank.portable import dot, principal_rows
from thinwire_link.common.errors import PayloadError
from thinwire_link.entropy.compiler import compiled
from thinwire_link.entropy.wire import Reader, raw, varint

_MAX_DIRECTIONS = 32
_MAX_NEW_FACTORS = 24
_DECAY = 0.95
_MIN_NORM = 1e-3
"""A direction is dropped when it is this much shorter than the first."""
_PAST_WEIGHT = 4.0
"""The energy of the past counts as this many factors of the message at hand."""
_STORED = np.dtype(np.float32)
_LARGEST = 2.0**60


@dataclass(frozen=True)
class FactorSpace:
    """What is known of the left or the right factors of a block's rank-one terms.

    The rows of `basis` are the principal directions of past factors, and `norms` their singular
    values. `energy` is each position's mean share of the energy, over `weight` factors.
    """

    basis: NDArray
    norms: NDArray
    energy: NDArray
    weight: float = 0.0

    @property
    def size(self) -> int:
        """The length of a factor."""
        return self.energy.size

    @classmethod
    def unknown(cls, size: int) -> "FactorSpace":
        """Return the space of factors of which none has been seen."""
        return cls(np.zeros((0, size)), np.zeros(0), np.ones(size))

    def after_message(self, factors: NDArray) -> "FactorSpace":
        """Return the space for the next message, given the factors of this one as rows."""
        if not len(factors):
            return self
        past = self.basis * (_DECAY * self.norms)[:, None]
        rows, norms = principal_rows(np.vstack([past, factors[:_MAX_NEW_FACTORS]]))
        count = min(_MAX_DIRECTIONS, self.size, np.count_nonzero(norms > _MIN_NORM * norms[0]))
        energy = self.energy.copy()
        _average_energy(factors[:_MAX_NEW_FACTORS], energy)
        return FactorSpace(rows[:count] / norms[:count, None], norms[:count], energy, _PAST_WEIGHT)


Memory = tuple[tuple[FactorSpace, FactorSpace], ...]
"""The spaces of each block's left and right factors."""


@compiled
def _average_energy(factors: NDArray, energy: NDArray) -> None:
    for row in range(len(factors)):
        factor = factors[row]
        scale = 0.03 * factor.size / dot(factor, factor)
        for place in range(factor.size):
            energy[place] = 0.97 * energy[place] + factor[place] * factor[place] * scale


def _stored_blocks(blocks: tuple[Block, ...]) -> list[bool]:
    """Return which blocks have a memory: in their order, those that still fit its limit."""
    room, kept = MAX_MEMORY, []
    for block in blocks:
        size = (sum(block.shape) + 4) * (_MAX_DIRECTIONS + 1) * _STORED.itemsize
        kept.append(block.max_rank > 0 and size <= room)
        room -= size * kept[-1]
    return kept


def write_memory(memory: Memory, blocks: tuple[Block, ...]) -> bytes:
    """Write a memory in single precision. Only what was read back from here may be used."""
    parts = []
    for spaces, kept in zip(memory, _stored_blocks(blocks), strict=True):
        for space in spaces if kept else ():
            parts.append(varint(space.norms.size))
            if space.norms.size:
                arrays = (space.basis, np.minimum(space.norms, _LARGEST), space.energy)
                parts += [raw(array.astype(_STORED)) for array in arrays]
    return b"".join(parts)


@lru_cache(maxsize=1)
def read_memory(data: bytes, blocks: tuple[Block, ...]) -> Memory:
    """Read an untrusted memory. At a link's start it is empty."""
    reader = Reader(data)

    def space(size: int, stored: bool) -> FactorSpace:
        if not (stored and (count := reader.varint(_MAX_DIRECTIONS))):
            return FactorSpace.unknown(size)
        basis = _bounded(reader, (count, size), -1, 1)
        norms, energy = (_bounded(reader, (n,), 0, _LARGEST) for n in (count, size))
        return FactorSpace(basis, norms, energy, _PAST_WEIGHT)

    memory = tuple(
        (space(block.shape[0], stored), space(block.shape[1] if block.max_rank else 1, stored))
        for block, kept in zip(blocks, _stored_blocks(blocks), strict=True)
        for stored in [kept and bool(data)]
    )
    reader.finish()
    return memory


def _bounded(reader: Reader, shape: tuple[int, ...], low: float, high: float) -> NDArray:
    values = reader.raw(math.prod(shape), _STORED)
    if not ((values >= low) & (values <= high)).all():
        raise PayloadError("the codec's memory holds a value outside its range")
    return values.astype(np.float64).reshape(shape)
