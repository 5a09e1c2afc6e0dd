"""What a payload holds for each block, and its bit stream: rank-one terms, then a correction.

A `log_step` s stands for the quantization step 2^(s/8). Each is sent as its change from the last.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.lowrank import vectors
from thinwire_link.codecs.lowrank.blocks import Block
from thinwire_link.codecs.lowrank.memory import FactorSpace, Memory
from thinwire_link.codecs.lowrank.portable import add_rows, dot, power_of_two, sum_of_products
from thinwire_link.codecs.lowrank.vectors import Quantized, code_flag, code_number, number_bits
from thinwire_link.common.errors import PayloadError
from thinwire_link.entropy import arithmetic
from thinwire_link.entropy.arithmetic import Coder

EMPTY_BLOCK_BITS = 2
_MAX_LOG_STEP = 800
# The expected magnitudes of a change of `log_step`, a change of `log_norm`, and a first `log_norm`.
_STEP_CHANGE, _NORM_CHANGE, _FIRST_NORM = 1.5, 2.0, 8


@dataclass(frozen=True)
class Factor:
    """A vector of a rank-one term: whole multiples of its space's basis, plus whole numbers."""

    space: FactorSpace
    coefficients: Quantized
    rest: Quantized

    @cached_property
    def values(self) -> NDArray:
        values = self.rest.symbols.astype(np.float64)
        add_rows(self.coefficients.symbols.astype(np.float64), self.space.basis, values)
        return values

    @cached_property
    def norm(self) -> float:
        return math.sqrt(dot(self.values, self.values))

    @property
    def is_empty(self) -> bool:
        """Whether it is too short for a term, at either end of a link."""
        return self.norm < 0.5


@dataclass(frozen=True)
class RankOneTerm:
    """The matrix Δ·abᵀ/√(‖a‖‖b‖) for two factors a and b, with Δ = 2^(`log_step`/8)."""

    log_step: int
    left: Factor
    right: Factor

    @property
    def parts(self) -> list[tuple[Quantized, NDArray]]:
        """The vectors that are written, with their priors."""
        parts = self.left.coefficients, self.left.rest, self.right.coefficients, self.right.rest
        priors = self.left.space.priors + self.right.space.priors
        return [(part, prior) for part, prior in zip(parts, priors, strict=True) if prior.size]

    @cached_property
    def vectors(self) -> tuple[NDArray, NDArray]:
        """The factors, scaled so that their outer product is the matrix."""
        scale = math.sqrt(power_of_two(self.log_step) / math.sqrt(self.left.norm * self.right.norm))
        return self.left.values * scale, self.right.values * scale


@dataclass(frozen=True)
class Correction:
    """A whole multiple of 2^(`log_step`/8) for each value of a block, added to its terms."""

    log_step: int
    values: Quantized


@dataclass(frozen=True)
class Approximation:
    """A block's matrix as a sum of rank-one terms and an optional correction.

    The next term is coded in `spaces`. Only the sender knows the `bits` that it all costs, and
    its `gain`: the weighted squared error that it removes.
    """

    block: Block
    spaces: tuple[FactorSpace, FactorSpace]
    base_log_step: int
    terms: tuple[RankOneTerm, ...] = ()
    correction: Correction | None = None
    bits: float = 0.0
    gain: float = 0.0

    @property
    def last_log_step(self) -> int:
        return self.terms[-1].log_step if self.terms else self.base_log_step

    @property
    def last_log_norms(self) -> list[int]:
        if self.terms:
            return [part.log_norm for part, _ in self.terms[-1].parts]
        return [_FIRST_NORM for space in self.spaces for prior in space.priors if prior.size]

    @property
    def correction_prior(self) -> NDArray:
        """The expected magnitudes along a row."""
        return self.spaces[1].priors[1]

    def term_bits(self, term: RankOneTerm) -> float:
        bits = 1 + number_bits(term.log_step - self.last_log_step, _STEP_CHANGE)
        for (part, _), last in zip(term.parts, self.last_log_norms, strict=True):
            bits += part.bits + number_bits(part.log_norm - last, _NORM_CHANGE)
        return bits

    def correction_bits(self, correction: Correction) -> float:
        step = number_bits(correction.log_step - self.last_log_step, _STEP_CHANGE)
        return step + number_bits(correction.values.log_norm, _FIRST_NORM) + correction.values.bits

    def with_term(self, term: RankOneTerm, bits: float = 0, gain: float = 0) -> "Approximation":
        left, right = self.spaces
        spaces = left.after_factor(term.left.values), right.after_factor(term.right.values)
        terms, bits, gain = (*self.terms, term), self.bits + bits, self.gain + gain
        return Approximation(self.block, spaces, self.base_log_step, terms, None, bits, gain)

    def stacked(self) -> tuple[NDArray, NDArray]:
        """Return the terms' left and right vectors, as rows."""
        left, right = (
            np.array([term.vectors[axis] for term in self.terms]).reshape(-1, size)
            for axis, size in enumerate(self.block.shape)
        )
        return left, right

    def matrix(self) -> NDArray:
        """Return the sum, in the same bits on any CPU."""
        matrix = sum_of_products(*self.stacked()) if self.terms else np.zeros(self.block.shape)
        if correction := self.correction:
            step = power_of_two(correction.log_step)
            matrix += correction.values.symbols.reshape(matrix.shape) * step
        return matrix


def write_approximations(approximations: list[Approximation], capacity: int) -> bytes | None:
    """Return the stream, or None if it is longer than `capacity` bytes."""
    coder, buffer = arithmetic.start_writing(capacity)
    for whole in approximations:
        written = replace(whole, terms=())
        for term in whole.terms:
            code_flag(coder, buffer, True)
            code_number(coder, buffer, term.log_step - written.last_log_step, _STEP_CHANGE)
            for (part, prior), last in zip(term.parts, written.last_log_norms, strict=True):
                code_number(coder, buffer, part.log_norm - last, _NORM_CHANGE)
                vectors.write(coder, buffer, part, prior)
            written = replace(written, terms=(term,))
        code_flag(coder, buffer, False)
        code_flag(coder, buffer, whole.correction is not None)
        if correction := whole.correction:
            code_number(coder, buffer, correction.log_step - whole.last_log_step, _STEP_CHANGE)
            code_number(coder, buffer, correction.values.log_norm, _FIRST_NORM)
            vectors.write(coder, buffer, correction.values, whole.correction_prior)
    return arithmetic.finish_writing(coder, buffer)


def read_approximations(
    stream: memoryview, blocks: tuple[Block, ...], memory: Memory, base_log_step: int
) -> list[Approximation]:
    """Read an untrusted stream. Its time and memory are bounded by the blocks' sizes."""
    coder, buffer = arithmetic.start_reading(stream)
    approximations = []
    for block, spaces in zip(blocks, memory, strict=True):
        found = Approximation(block, spaces, base_log_step)
        while code_flag(coder, buffer, False):
            if len(found.terms) == block.max_rank:
                raise PayloadError(f"the payload has a rank over {block.max_rank} for one array")
            found = found.with_term(_read_term(coder, buffer, found))
        if code_flag(coder, buffer, False):
            log_step = _read_log_step(coder, buffer, found)
            log_norm = code_number(coder, buffer, 0, _FIRST_NORM)
            values = vectors.read(coder, buffer, log_norm, block.size, found.correction_prior)
            found = replace(found, correction=Correction(log_step, values))
        approximations.append(found)
    arithmetic.finish_reading(coder, buffer)
    return approximations


def _read_term(coder: Coder, buffer: NDArray[np.uint8], before: Approximation) -> RankOneTerm:
    log_step, log_norms = _read_log_step(coder, buffer, before), iter(before.last_log_norms)

    def read(prior: NDArray) -> Quantized:
        if not prior.size:
            return Quantized.zeros(0)
        log_norm = next(log_norms) + code_number(coder, buffer, 0, _NORM_CHANGE)
        return vectors.read(coder, buffer, log_norm, prior.size, prior)

    left, right = (Factor(space, *map(read, space.priors)) for space in before.spaces)
    if left.is_empty or right.is_empty:
        raise PayloadError("the payload holds an empty rank-one term")
    return RankOneTerm(log_step, left, right)


def _read_log_step(coder: Coder, buffer: NDArray[np.uint8], before: Approximation) -> int:
    log_step = before.last_log_step + code_number(coder, buffer, 0, _STEP_CHANGE)
    if abs(log_step) > _MAX_LOG_STEP:
        raise PayloadError("the payload holds a step outside its range")
    return log_step
