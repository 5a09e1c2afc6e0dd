"""The three ways in which the sender chooses a vector's step, and the fit of one rank-one term."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.lowrank.portable import PER_OCTAVE, power_of_two
from thinwire_link.codecs.lowrank.terms import (
    STEP_CHANGE,
    Factors,
    adapt_prior,
    norm_bits,
    set_values,
)
from thinwire_link.codecs.lowrank.vectors import number_bits, quantize
from thinwire_link.entropy.compiler import compiled, reordered

LAMBDA = 0.1
"""The Lagrange multiplier: the squared error, in squared steps, that a bit must remove."""
MIN_STEP = 2.0**-24
_FITS = 3
"""The two factors are fitted to each other in turn: the shorter, the longer, the shorter."""


class Quantizer(NamedTuple):
    """Quantizes for the least squared error plus `penalty` · step² a bit.

    The step is about `step`, or else `share` times the values' root mean square. With `largest`,
    only so many of the largest values are kept, and the step is their mean.
    """

    step: float = 0.0
    penalty: float = LAMBDA
    share: float = 0.0
    largest: int = 0


@compiled
def nearest_log_step(step: float) -> int:
    return round(PER_OCTAVE * math.log2(max(step, MIN_STEP)))


@compiled
def apply(
    quantizer: Quantizer, values: NDArray[np.float32], prior: NDArray, symbols: NDArray[np.int32]
) -> tuple[int, int, float, float]:
    """Fill `symbols`. Return their `log_step`, `log_norm`, bits, and gain in squared steps."""
    wanted = quantizer.step
    if quantizer.share:
        wanted = quantizer.share * math.sqrt(_inner(values, values) / values.size)
    elif quantizer.largest:
        values = values.copy()
        wanted = _keep_largest(values, quantizer.largest)
    log_step = nearest_log_step(wanted)
    step = power_of_two(log_step)
    penalty = quantizer.penalty * (wanted / step) ** 2
    log_norm, bits, gain = quantize(values, step, prior, penalty, symbols)
    return log_step, log_norm, bits, gain


@compiled
def _keep_largest(values: NDArray, count: int) -> float:
    """Set all but the `count` largest values to zero, and return the mean magnitude of those."""
    low, high, above = 0.0, 0.0, 0
    for value in values:
        high = max(high, abs(value))
    for _ in range(16):
        middle, found = (low + high) / 2, 0
        for place in range(values.size):
            found += abs(values[place]) > middle
        low, high, above = (middle, high, above) if found > count else (low, middle, found)
        if found == count:
            break
    total, kept = 0.0, 0
    for place in range(values.size):
        size = abs(values[place])
        if size > high or (size > low and above < count):
            total, kept, above = total + size, kept + 1, above + (size <= high)
        else:
            values[place] = 0
    return total / max(kept, 1)


@reordered
def _inner(left: NDArray, right: NDArray) -> float:
    total = left.dtype.type(0)
    for place in range(left.size):
        total += left[place] * right[place]
    return float(total)


@reordered
def _add(weight: float, row: NDArray, out: NDArray) -> None:
    scale = row.dtype.type(weight)
    for place in range(out.size):
        out[place] += scale * row[place]


@compiled
def _quantize_factor(wanted: NDArray, side: Factors, row: int, quantizer: Quantizer) -> float:
    """Fill a row of symbols, and return their bits."""
    count, symbols, rest, bits = len(side.basis), side.symbols[row], wanted.copy(), 0.0
    symbols[:count], side.log_norms[row, 0] = 0, 0
    if count and quantizer.step:  # Only such a step is the same for both parts.
        shares = np.empty(count, np.float32)
        for place in range(count):
            shares[place] = _inner(side.basis[place], wanted)
        found = apply(quantizer, shares, side.prior[:count], symbols[:count])
        side.log_norms[row, 0], bits = found[1], found[2]
        for place in range(count):
            if symbols[place]:
                _add(-power_of_two(found[0]) * symbols[place], side.basis[place], rest)
    found = apply(quantizer, rest.astype(np.float32), side.prior[count:], symbols[count:])
    side.log_norms[row, 1] = found[1]
    return bits + found[2] + norm_bits(side, row)


@compiled
def fit_term(
    sides: tuple[Factors, Factors],
    log_steps: NDArray,
    row: int,
    whole: tuple[NDArray, NDArray],
    direction: int,
    quantizer: Quantizer,
    last_log_step: int,
) -> tuple[float, float]:
    """Fit term `row` to what the earlier ones leave of `whole[0]`ᵀ·`whole[1]`.

    This is alternating least squares, from one singular `direction`. Return the term's bits and
    the squared error that it removes, or zeros if it removes none.
    """
    axis = int(whole[0].shape[1] >= whole[1].shape[1])
    vector, bits = whole[1 - axis][direction].astype(np.float64), np.zeros(2)
    vector /= math.sqrt(_inner(vector, vector))
    wanted = vector
    for _ in range(_FITS):
        side, other, single = sides[axis], sides[1 - axis], vector.astype(np.float32)
        total = np.zeros(side.energy.size, np.float32)
        for place in range(len(whole[0])):
            _add(_inner(whole[1 - axis][place], single), whole[axis][place], total)
        wanted = total.astype(np.float64)
        for place in range(row):
            scale = power_of_two(log_steps[place])
            scale /= math.sqrt(side.norms[place] * other.norms[place])
            _add(-scale * _inner(other.values[place], vector), side.values[place], wanted)
        bits[axis] = _quantize_factor(wanted, side, row, quantizer)
        if not set_values(side, row):
            return 0.0, 0.0
        vector, axis = side.values[row] / side.norms[row], 1 - axis
    best, norm = _inner(wanted, vector), math.sqrt(sides[0].norms[row] * sides[1].norms[row])
    if best < MIN_STEP * norm / 2:
        return 0.0, 0.0
    log_steps[row] = log_step = nearest_log_step(best / norm)
    scale = power_of_two(log_step) * norm
    gain = scale * (2 * best - scale)
    spent = 1 + bits[0] + bits[1] + number_bits(log_step - last_log_step, STEP_CHANGE)
    if gain <= 0:
        return 0.0, 0.0
    adapt_prior(sides[0], row)
    adapt_prior(sides[1], row)
    return spent, gain
