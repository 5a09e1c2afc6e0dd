"""What a payload says of each block, and how it is written: a chain of pieces, then a patch."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.factored import runs
from thinwire_link.codecs.factored.blocks import Block
from thinwire_link.codecs.factored.exact import add_rows, dot, power_of_two, sum_of_products
from thinwire_link.codecs.factored.memory import Memory, Side
from thinwire_link.codecs.factored.runs import Run, code_flag, code_number, number_bits
from thinwire_link.common.errors import PayloadError
from thinwire_link.entropy import arithmetic
from thinwire_link.entropy.arithmetic import Coder

FLAG_BITS = 2
"""What a block costs when nothing is sent of it."""
MAX_STEP = 800
_STEP_CHANGE, _LEVEL_CHANGE, _FIRST_LEVEL = 1.5, 2.0, 8


@dataclass(frozen=True)
class Factor:
    """A vector in steps: whole multiples of a side's directions, and whole numbers on top."""

    side: Side
    coefficients: Run
    rest: Run

    @cached_property
    def values(self) -> NDArray:
        """The vector."""
        values = self.rest.symbols.astype(np.float64)
        add_rows(self.coefficients.symbols.astype(np.float64), self.side.basis, values)
        return values

    @cached_property
    def norm(self) -> float:
        """Its length."""
        return math.sqrt(dot(self.values, self.values))

    @property
    def is_empty(self) -> bool:
        """Whether it is too short for a piece, at either end of a link."""
        return self.norm < 0.5

    @property
    def runs(self) -> list[tuple[Run, NDArray]]:
        """The runs that are written, with their priors."""
        pairs = zip((self.coefficients, self.rest), self.side.priors, strict=True)
        return [(run, prior) for run, prior in pairs if prior.size]


@dataclass(frozen=True)
class Piece:
    """The matrix Δ·abᵀ/√(‖a‖‖b‖) for two factors, with Δ = 2^(`step`/8)."""

    step: int
    left: Factor
    right: Factor

    @property
    def runs(self) -> list[tuple[Run, NDArray]]:
        """The runs that are written, with their priors."""
        return self.left.runs + self.right.runs

    @cached_property
    def vectors(self) -> tuple[NDArray, NDArray]:
        """Two vectors of like length whose product is the matrix."""
        scale = math.sqrt(power_of_two(self.step) / math.sqrt(self.left.norm * self.right.norm))
        return self.left.values * scale, self.right.values * scale


@dataclass(frozen=True)
class Patch:
    """A whole multiple of 2^(`step`/8) for each value of a block."""

    step: int
    run: Run


@dataclass(frozen=True)
class Chain:
    """A block's pieces and patch, and the `sides` that the next piece would be coded with."""

    block: Block
    sides: tuple[Side, Side]
    base: int
    """The step that the first one is told from."""
    pieces: tuple[Piece, ...] = ()
    patch: Patch | None = None
    bits: float = 0.0
    gain: float = 0.0

    @property
    def step(self) -> int:
        """The step that the next one is told from."""
        return self.pieces[-1].step if self.pieces else self.base

    @property
    def levels(self) -> list[int]:
        """The levels that the next piece's are told from."""
        if self.pieces:
            return [run.level for run, _ in self.pieces[-1].runs]
        return [_FIRST_LEVEL for side in self.sides for prior in side.priors if prior.size]

    @property
    def patch_prior(self) -> NDArray:
        """The expected magnitudes along a row."""
        return self.sides[1].priors[1]

    def piece_bits(self, piece: Piece) -> float:
        """Return what it costs to add a piece."""
        bits = 1 + number_bits(piece.step - self.step, _STEP_CHANGE)
        for (run, _), level in zip(piece.runs, self.levels, strict=True):
            bits += run.bits + number_bits(run.level - level, _LEVEL_CHANGE)
        return bits

    def patch_bits(self, patch: Patch) -> float:
        """Return what it costs to add a patch."""
        step = number_bits(patch.step - self.step, _STEP_CHANGE)
        return step + number_bits(patch.run.level, _FIRST_LEVEL) + patch.run.bits

    def with_piece(self, piece: Piece, bits: float = 0.0, gain: float = 0.0) -> "Chain":
        """Return the chain with one more piece."""
        left, right = self.sides
        sides = left.having_seen(piece.left.values), right.having_seen(piece.right.values)
        pieces = (*self.pieces, piece)
        return Chain(self.block, sides, self.base, pieces, None, self.bits + bits, self.gain + gain)

    def with_patch(self, patch: Patch, bits: float = 0.0, gain: float = 0.0) -> "Chain":
        """Return the chain, ended by a patch."""
        return replace(self, patch=patch, bits=self.bits + bits, gain=self.gain + gain)

    def stacked(self) -> tuple[NDArray, NDArray]:
        """Return the pieces' left and right vectors, as rows."""
        left, right = (
            np.array([piece.vectors[axis] for piece in self.pieces]).reshape(-1, size)
            for axis, size in enumerate(self.block.shape)
        )
        return left, right

    def matrix(self) -> NDArray:
        """Return what the chain stands for, in the same bits on any CPU."""
        matrix = sum_of_products(*self.stacked()) if self.pieces else np.zeros(self.block.shape)
        if self.patch:
            matrix += self.patch.run.symbols.reshape(matrix.shape) * power_of_two(self.patch.step)
        return matrix


def write_chains(chains: list[Chain], capacity: int) -> bytes | None:
    """Return the stream, or None if it is longer than `capacity` bytes."""
    coder, buffer = arithmetic.start_writing(capacity)
    for whole in chains:
        chain = replace(whole, pieces=(), patch=None)
        if whole.pieces:
            chain = replace(chain, sides=(whole.pieces[0].left.side, whole.pieces[0].right.side))
        for piece in whole.pieces:
            code_flag(coder, buffer, True)
            code_number(coder, buffer, piece.step - chain.step, _STEP_CHANGE)
            for (run, prior), level in zip(piece.runs, chain.levels, strict=True):
                code_number(coder, buffer, run.level - level, _LEVEL_CHANGE)
                runs.write_run(coder, buffer, run, prior)
            chain = replace(chain, pieces=(piece,))
        code_flag(coder, buffer, False)
        if code_flag(coder, buffer, whole.patch is not None) and whole.patch:
            code_number(coder, buffer, whole.patch.step - whole.step, _STEP_CHANGE)
            code_number(coder, buffer, whole.patch.run.level, _FIRST_LEVEL)
            runs.write_run(coder, buffer, whole.patch.run, whole.patch_prior)
    return arithmetic.finish_writing(coder, buffer)


def read_chains(
    stream: memoryview, blocks: tuple[Block, ...], memory: Memory, base: int
) -> list[Chain]:
    """Read an untrusted stream. Its time and memory are bounded by the blocks' sizes."""
    coder, buffer = arithmetic.start_reading(stream)
    chains = []
    for block, sides in zip(blocks, memory, strict=True):
        chain = Chain(block, sides, base)
        while code_flag(coder, buffer, False):
            if len(chain.pieces) == block.max_pieces:
                raise PayloadError(f"the payload has over {block.max_pieces} pieces for one array")
            chain = chain.with_piece(_read_piece(coder, buffer, chain))
        if code_flag(coder, buffer, False):
            step = _read_step(coder, buffer, chain)
            run = _read_run(coder, buffer, 0, _FIRST_LEVEL, block.size, chain.patch_prior)
            chain = chain.with_patch(Patch(step, run))
        chains.append(chain)
    arithmetic.finish_reading(coder, buffer)
    return chains


def _read_piece(coder: Coder, buffer: NDArray[np.uint8], chain: Chain) -> Piece:
    step, levels = _read_step(coder, buffer, chain), iter(chain.levels)

    def read(prior: NDArray) -> Run:
        if not prior.size:
            return Run(np.zeros(0, np.int32))
        return _read_run(coder, buffer, next(levels), _LEVEL_CHANGE, prior.size, prior)

    left, right = (Factor(side, *map(read, side.priors)) for side in chain.sides)
    if left.is_empty or right.is_empty:
        raise PayloadError("the payload holds an empty piece")
    return Piece(step, left, right)


def _read_step(coder: Coder, buffer: NDArray[np.uint8], chain: Chain) -> int:
    step = chain.step + code_number(coder, buffer, 0, _STEP_CHANGE)
    if abs(step) > MAX_STEP:
        raise PayloadError("the payload holds a step outside its range")
    return step


def _read_run(
    coder: Coder, buffer: NDArray[np.uint8], last: int, change: float, size: int, prior: NDArray
) -> Run:
    level = last + code_number(coder, buffer, 0, change)
    if not 0 <= level <= runs.MAX_LEVEL:
        raise PayloadError("the payload holds a level outside its range")
    run = runs.read_run(coder, buffer, level, size, prior)
    if arithmetic.exhausted(coder, buffer):
        raise PayloadError("the payload is cut short")
    return run
