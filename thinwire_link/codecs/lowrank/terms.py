"""A block's rank-one terms, as arrays that compiled loops fill, and their part of the bit stream.

A term is the matrix Δ·abᵀ/√(‖a‖‖b‖), with the step Δ = 2^(`log_step`/8). Each of its factors a and
b is whole multiples of its space's basis, plus a whole number for each position. Each `log_step`
and `log_norm` is sent as its change from the last.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.lowrank.memory import FactorSpace
from thinwire_link.codecs.lowrank.portable import add_rows, dot, power_of_two
from thinwire_link.codecs.lowrank.vectors import code_flag, code_number, code_vector, number_bits
from thinwire_link.common.errors import PayloadError
from thinwire_link.entropy.arithmetic import Coder, is_reading
from thinwire_link.entropy.compiler import compiled, variable

STEP_CHANGE, FIRST_NORM = 1.5, 8
"""The expected magnitudes of a change of `log_step`, and of a first `log_norm`."""
_NORM_CHANGE = 2.0
LEAST_NORM = 0.5
"""A factor that is shorter counts as empty."""
_MAX_LOG_STEP = 800
_PRIOR_FLOOR = 0.2


class Factors(NamedTuple):
    """The left or the right factors of a block's terms, with a row for each term.

    The `symbols` are a factor's coefficients and then its rest; `log_norms` has one for each part.
    `prior` is the expected magnitude of each symbol of the next factor, which follows from the
    `energy` of the space and of the factors so far.
    """

    basis: NDArray
    weight: float
    energy: NDArray
    prior: NDArray
    symbols: NDArray[np.int32]
    log_norms: NDArray[np.int64]
    values: NDArray
    norms: NDArray

    @classmethod
    def empty(cls, space: FactorSpace, capacity: int) -> "Factors":
        """Return room for `capacity` factors of a space."""
        count, size = space.basis.shape
        prior = np.concatenate([space.norms, np.sqrt(space.energy)])
        _to_prior(prior[:count])
        _to_prior(prior[count:])
        symbols = np.empty((capacity, count + size), np.int32)
        rows = np.empty((capacity, 2), np.int64), np.empty((capacity, size)), np.empty(capacity)
        return cls(space.basis, space.weight or 1.0, space.energy.copy(), prior, symbols, *rows)

    def first(self, space: FactorSpace, count: int, capacity: int) -> "Factors":
        """Return a copy of the first `count` factors, with room for `capacity`."""
        copy = Factors.empty(space, capacity)
        copy.symbols[:count] = self.symbols[:count]
        copy.log_norms[:count] = self.log_norms[:count]
        _replay(copy, count)
        return copy


class Terms:
    """Up to `capacity` terms. They are only added to, so the first ones of them never change."""

    def __init__(self, spaces: tuple[FactorSpace, FactorSpace], capacity: int) -> None:
        self.spaces, self.count = spaces, 0
        self.left, self.right = (Factors.empty(space, capacity) for space in spaces)
        self.log_steps = np.empty(capacity, np.int64)

    def first(self, count: int, capacity: int) -> "Terms":
        """Return a copy of the first `count` terms, with room for `capacity`."""
        copy = Terms(self.spaces, capacity)
        copy.count = count
        copy.log_steps[:count] = self.log_steps[:count]
        copy.left = self.left.first(self.spaces[0], count, capacity)
        copy.right = self.right.first(self.spaces[1], count, capacity)
        return copy

    def shrink(self) -> None:
        """Give up the room for more terms."""
        self.left, self.right = (
            Factors(*side[:4], *(rows[: self.count].copy() for rows in side[4:]))  # type: ignore
            for side in (self.left, self.right)
        )

    def scaled(self, count: int) -> tuple[NDArray, NDArray]:
        """Return the first factors as rows, scaled so that their outer products are the terms."""
        scales = np.empty((count, 1))
        _scales(self.left, self.right, self.log_steps, scales[:, 0])
        return self.left.values[:count] * scales, self.right.values[:count] * scales


@compiled
def _to_prior(magnitudes: NDArray) -> None:
    total = 0.0
    for place in range(magnitudes.size):
        total += magnitudes[place]
    for place in range(magnitudes.size):
        share = magnitudes[place] * (magnitudes.size / total) if total else 1.0
        magnitudes[place] = (share + _PRIOR_FLOOR) / (1 + _PRIOR_FLOOR)


@compiled
def set_values(side: Factors, row: int) -> bool:
    """Compute a factor from its symbols. Return whether it is long enough for a term."""
    count, values, symbols = len(side.basis), side.values[row], side.symbols[row]
    for place in range(values.size):
        values[place] = symbols[count + place]
    add_rows(symbols[:count].astype(np.float64), side.basis, values)
    side.norms[row] = math.sqrt(dot(values, values))
    return bool(side.norms[row] >= LEAST_NORM)


@compiled
def adapt_prior(side: Factors, row: int) -> None:
    """Take a factor into the energy, and so into the prior of the next one."""
    factor, energy, prior = side.values[row], side.energy, side.prior[len(side.basis) :]
    scale, known = factor.size / dot(factor, factor), side.weight + row
    for place in range(factor.size):
        share = factor[place] * factor[place] * scale
        energy[place] = (energy[place] * known + share) / (known + 1)
        prior[place] = math.sqrt(energy[place])
    _to_prior(prior)


@compiled
def _replay(side: Factors, count: int) -> None:
    for row in range(count):
        set_values(side, row)
        adapt_prior(side, row)


@compiled
def _scales(left: Factors, right: Factors, log_steps: NDArray, out: NDArray) -> None:
    for row in range(out.size):
        norm = math.sqrt(left.norms[row] * right.norms[row])
        out[row] = math.sqrt(power_of_two(log_steps[row]) / norm)


@compiled
def norm_bits(side: Factors, row: int) -> float:
    """Return what a factor's `log_norms` take."""
    bits = 0.0
    for part in range(0 if len(side.basis) else 1, 2):
        last = side.log_norms[row - 1, part] if row else FIRST_NORM
        bits += number_bits(side.log_norms[row, part] - last, _NORM_CHANGE)
    return bits


@compiled
def code_log_step(coder: Coder, buffer: NDArray[np.uint8], log_step: int, last: int) -> int:
    """Write or read a `log_step`."""
    found = last + code_number(coder, buffer, log_step - last, STEP_CHANGE)
    if abs(found) > _MAX_LOG_STEP:
        raise PayloadError("the payload holds a step outside its range")
    return found


@compiled
def _code_factor(coder: Coder, buffer: NDArray[np.uint8], side: Factors, row: int) -> None:
    count = len(side.basis)
    if is_reading(coder):
        side.symbols[row], side.log_norms[row] = 0, 0
    for part in range(0 if count else 1, 2):
        last = side.log_norms[row - 1, part] if row else FIRST_NORM
        log_norm = last + code_number(coder, buffer, side.log_norms[row, part] - last, _NORM_CHANGE)
        side.log_norms[row, part] = log_norm
        start, end = (count, side.prior.size) if part else (0, count)
        code_vector(coder, buffer, side.symbols[row, start:end], log_norm, side.prior[start:end])
    if not set_values(side, row) and is_reading(coder):
        raise PayloadError("the payload holds an empty rank-one term")
    adapt_prior(side, row)


@compiled
def code_terms(
    coder: Coder,
    buffer: NDArray[np.uint8],
    left: Factors,
    right: Factors,
    log_steps: NDArray,
    last: int,
) -> int:
    """Write all terms, or read as many as there are, with priors that start from the spaces'.

    `last` is the `log_step` before the first. Return the number of terms.
    """
    row = variable(0)
    while code_flag(coder, buffer, row < log_steps.size):
        if row == log_steps.size:
            raise PayloadError("the payload has more rank-one terms for an array than it may")
        given = last if is_reading(coder) else log_steps[row]
        log_steps[row] = last = code_log_step(coder, buffer, given, last)
        _code_factor(coder, buffer, left, row)
        _code_factor(coder, buffer, right, row)
        row += 1
    return row
