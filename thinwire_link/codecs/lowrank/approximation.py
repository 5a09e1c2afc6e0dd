"""What a payload holds for each block, and its bit stream: rows, rank-one terms, a correction."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.lowrank.blocks import Block
from thinwire_link.codecs.lowrank.memory import FactorSpace, Memory
from thinwire_link.codecs.lowrank.portable import power_of_two, sum_of_products
from thinwire_link.codecs.lowrank.terms import (
    FIRST_NORM,
    STEP_CHANGE,
    Terms,
    code_log_step,
    code_terms,
)
from thinwire_link.codecs.lowrank.vectors import (
    code_flag,
    code_number,
    code_positions,
    code_vector,
    number_bits,
)
from thinwire_link.entropy import arithmetic
from thinwire_link.entropy.arithmetic import Coder

EMPTY_BLOCK_BITS = 2
"""What a block takes of which nothing is sent. One that may list its rows takes a bit more."""


class Correction(NamedTuple):
    """A whole multiple of 2^(`log_step`/8) for each value of a block, added to its terms."""

    log_step: int
    log_norm: int
    symbols: NDArray

    def narrowed(self) -> "Correction":
        """Return it with a byte for each symbol, if they fit."""
        fits = max(self.symbols.max(), -self.symbols.min()) < 128
        return self._replace(symbols=self.symbols.astype(np.int8)) if fits else self


class Approximation(NamedTuple):
    """A block's matrix as the sum of the first `count` of some `terms`, and a `correction`.

    With `rows`, it covers only those rows of the matrix, and the others are zero. Only the sender
    knows the `bits` that it all costs, and its `gain`: the weighted squared error that it removes.
    """

    block: Block
    terms: Terms
    rows: NDArray[np.int64] | None = None
    base_log_step: int = 0
    count: int = 0  # type: ignore[assignment]
    correction: Correction | None = None
    bits: float = 0.0
    gain: float = 0.0

    @classmethod
    def empty(
        cls, block: Block, spaces: tuple[FactorSpace, FactorSpace], rows: NDArray | None = None
    ) -> "Approximation":
        """Return that of zeros. Listed rows differ each time, so nothing of them is remembered."""
        left = spaces[0] if rows is None else FactorSpace.unknown(rows.size)
        return cls(block, Terms((left, spaces[1]), 0), rows)

    @property
    def last_log_step(self) -> int:
        return int(self.terms.log_steps[self.count - 1]) if self.count else self.base_log_step

    @property
    def correction_prior(self) -> NDArray:
        """The expected magnitudes along a row."""
        right = self.terms.right
        if self.terms.count != self.count:
            right = right.first(self.terms.spaces[1], self.count, self.count)
        return right.prior[len(right.basis) :]

    @property
    def listing_bits(self) -> float:
        """What the list of `rows` adds to the next refinement. Only the first one pays for it."""
        if self.rows is None or self.count:
            return 0.0
        coder, buffer = arithmetic.start_writing(8 * self.rows.size + 16)
        code_positions(coder, buffer, self.rows, self.block.shape[0])
        return 8.0 * len(arithmetic.finish_writing(coder, buffer) or b"")

    def correction_bits(self, correction: Correction) -> float:
        """Return what a correction takes beside its symbols."""
        step = number_bits(correction.log_step - self.last_log_step, STEP_CHANGE)
        return step + number_bits(correction.log_norm, float(FIRST_NORM)) + self.listing_bits

    def matrix(self) -> NDArray:
        """Return the sum, of the `rows` alone if there are any, in the same bits on any CPU."""
        height = self.block.shape[0] if self.rows is None else self.rows.size
        if self.count:
            matrix = sum_of_products(*self.terms.scaled(self.count))
        else:
            matrix = np.zeros((height, self.block.shape[1]))
        if correction := self.correction:
            matrix += correction.symbols.reshape(matrix.shape) * power_of_two(correction.log_step)
        return matrix


def write_approximations(approximations: list[Approximation], capacity: int) -> bytes | None:
    """Return the stream, or None if it is longer than `capacity` bytes."""
    coder, buffer = arithmetic.start_writing(capacity)
    for whole in approximations:
        rows = whole.rows if whole.count or whole.correction else None
        if whole.block.max_listed_rows and code_flag(coder, buffer, rows is not None):
            assert rows is not None
            code_positions(coder, buffer, rows, whole.block.shape[0])
        terms, count = Terms(whole.terms.spaces, whole.count), whole.count
        terms.log_steps[:] = whole.terms.log_steps[:count]
        for new, old in ((terms.left, whole.terms.left), (terms.right, whole.terms.right)):
            new.symbols[:], new.log_norms[:] = old.symbols[:count], old.log_norms[:count]
        _code(coder, buffer, whole._replace(terms=terms))
    return arithmetic.finish_writing(coder, buffer)


def read_approximations(
    stream: memoryview,
    blocks: tuple[Block, ...],
    memory: Memory,
    base_log_step: int,
    *,
    lists_rows: bool,
) -> list[Approximation]:
    """Read an untrusted stream. Its time and memory are bounded by the blocks' sizes."""
    coder, buffer = arithmetic.start_reading(stream)
    approximations = []
    for block, spaces in zip(blocks, memory, strict=True):
        rows, part = None, block
        if lists_rows and block.max_listed_rows and code_flag(coder, buffer, False):
            rows = np.zeros(block.max_listed_rows, np.int64)
            rows = rows[: code_positions(coder, buffer, rows, block.shape[0])]
            spaces = FactorSpace.unknown(rows.size), spaces[1]
            part = replace(block, shape=(rows.size, block.shape[1]))
        blank = Approximation(block, Terms(spaces, part.max_rank), rows, base_log_step)
        found = _code(coder, buffer, blank)
        found.terms.shrink()
        approximations.append(found)
    arithmetic.finish_reading(coder, buffer)
    return approximations


def _code(coder: Coder, buffer: NDArray[np.uint8], given: Approximation) -> Approximation:
    """Write or read a block's terms and correction."""
    terms = given.terms
    sides = terms.left, terms.right
    terms.count = code_terms(coder, buffer, *sides, terms.log_steps, given.base_log_step)
    found = given._replace(count=terms.count)
    if not code_flag(coder, buffer, given.correction is not None):
        return found
    size = given.block.shape[1] * terms.spaces[0].size
    log_step, log_norm, symbols = given.correction or (0, 0, np.zeros(size, np.int32))
    log_step = code_log_step(coder, buffer, log_step, found.last_log_step)
    log_norm = code_number(coder, buffer, log_norm, float(FIRST_NORM))
    symbols = symbols.astype(np.int32, copy=False)
    code_vector(coder, buffer, symbols, log_norm, found.correction_prior)
    return found._replace(correction=Correction(log_step, log_norm, symbols).narrowed())
