"""Runs of signed integers under a geometric model, which has next to nothing to learn.

A message of 500 bytes cannot pay for a table. Each magnitude is instead expected to be its run's
total, shared out by a prior, and corrected by how its neighbours turned out. The model uses only
IEEE 754's basic operations, in a fixed order, so both ends reach the same odds.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.factored.exact import power_of_two
from thinwire_link.entropy import arithmetic
from thinwire_link.entropy.arithmetic import Coder, code_weighted, exhausted
from thinwire_link.entropy.compiler import compiled

MAX_MAGNITUDE = 1 << 26
MAX_LEVEL = 128
_CHOOSE, _WRITE, _READ = range(3)
_CERTAIN = 1 << 22
_UNARY = 12
_ESCAPE_BITS = 27
_TAIL, _TAIL_FLOOR = 0.55, 0.03
_NEAR_DECAY, _NEAR_TRUST = 0.8, 3.0
_FAR_DECAY, _FAR_TRUST = 0.99, 6.0
_NO_CODER = arithmetic.start_writing(1)
_NO_VALUES = np.zeros(0, np.float32)


@dataclass(frozen=True)
class Run:
    """Integers whose magnitudes add up to about 2^((`level` − 1)/2). At level 0 all are zero."""

    symbols: NDArray[np.int32]
    level: int = 0
    bits: float = 0.0
    gain: float = 0.0
    """The squared error that they remove, in squared steps."""


def choose(values: NDArray, step: float, prior: NDArray, price: float) -> Run:
    """Quantize for the least squared error plus `price` for each bit, both in squared steps.

    `prior` has a mean of 1, and repeats if it is shorter than the run.
    """
    values = np.ascontiguousarray(values, np.float32)
    symbols = np.zeros(values.size, np.int32)
    level = _level(_likely_total(values, step, price))
    for last in (False, False, False, True):
        if not level:
            break
        mean = _mean(level, values.size)
        bits, gain, total = _walk(
            *_NO_CODER, _CHOOSE, symbols, prior, mean, values, 1 / step, price
        )
        if total and (last or abs(_level(total) - level) <= (total < 32)):
            if gain > price * bits:
                return Run(symbols, level, bits, gain)
            break
        level = _level(total)
    return Run(np.zeros(values.size, np.int32))


def write_run(coder: Coder, buffer: NDArray[np.uint8], run: Run, prior: NDArray) -> None:
    """Write a run's symbols. Its level is not written."""
    if run.level:
        mean = _mean(run.level, run.symbols.size)
        _walk(coder, buffer, _WRITE, run.symbols, prior, mean, _NO_VALUES, 0.0, 0.0)


def read_run(coder: Coder, buffer: NDArray[np.uint8], level: int, size: int, prior: NDArray) -> Run:
    """Read a run whose level is known."""
    symbols = np.zeros(size, np.int32)
    if level:
        _walk(coder, buffer, _READ, symbols, prior, _mean(level, size), _NO_VALUES, 0.0, 0.0)
    return Run(symbols, level)


def code_number(coder: Coder, buffer: NDArray[np.uint8], number: int, mean: float) -> int:
    """Write or read one integer whose magnitude is expected to be `mean`."""
    magnitude = _code_magnitude(coder, buffer, abs(number), mean)
    return -magnitude if magnitude and code_flag(coder, buffer, number < 0) else magnitude


def number_bits(number: int, mean: float) -> float:
    """Return what `code_number` spends."""
    return _magnitude_bits(abs(number), mean) + bool(number)


def code_flag(coder: Coder, buffer: NDArray[np.uint8], flag: bool) -> bool:
    """Write or read one bit."""
    return bool(code_weighted(coder, buffer, 1, 1, int(flag)))


def _likely_total(values: NDArray, step: float, price: float) -> int:
    """Foresee the total. The rarer a symbol is, the more it costs, and the more must it remove."""
    total = values.size
    for _ in range(4 if total else 0):
        bits = max(math.log2(values.size / total) - 1, 2)
        before, total = total, _rounded_total(values, 1 / step, (1 - min(price * bits, 1.6)) / 2)
        if not total or 2 * total > before or 8 * total > values.size:
            break
    return total


def _level(total: float) -> int:
    return round(2 * math.log2(total)) + 1 if total else 0


def _mean(level: int, size: int) -> float:
    return power_of_two(4 * (level - 1)) / size


@compiled
def _rounded_total(values: NDArray, scale: float, offset: float) -> int:
    total = 0
    for place in range(values.size):
        total += int(min(abs(values[place]) * scale + offset, MAX_MAGNITUDE))
    return total


@compiled
def _odds(mean: float) -> tuple[int, int, int]:
    """Return how many low bits go raw; for the rest, the weights of not 0, and of one more."""
    shift = 0
    while mean >= 4 and shift < 24:
        mean, shift = (mean - 0.5) / 2, shift + 1
    some = mean / max(1 + _TAIL * mean, mean + 0.5)
    more = 1 - 1 / (1 + _TAIL_FLOOR + _TAIL * mean)
    return shift, 1 + int(some * (_CERTAIN - 2)), 1 + int(more * (_CERTAIN - 2))


@compiled
def _code_magnitude(coder: Coder, buffer: NDArray[np.uint8], magnitude: int, mean: float) -> int:
    shift, weight, more = _odds(mean)
    wanted, found = magnitude >> shift, 0
    while found < _UNARY and code_weighted(
        coder, buffer, _CERTAIN - weight, weight, int(wanted > found)
    ):
        found, weight = found + 1, more
    if found == _UNARY:
        excess, length = wanted - _UNARY + 1, 0
        while length < _ESCAPE_BITS and code_weighted(
            coder, buffer, 1, 1, int(excess >> length > 1)
        ):
            length += 1
        found = 1
        for place in range(length - 1, -1, -1):
            found += found + code_weighted(coder, buffer, 1, 1, excess >> place & 1)
        found += _UNARY - 1
    for place in range(shift - 1, -1, -1):
        found += found + code_weighted(coder, buffer, 1, 1, magnitude >> place & 1)
    return min(found, MAX_MAGNITUDE)


@compiled
def _magnitude_bits(magnitude: int, mean: float) -> float:
    shift, some, more = _odds(mean)
    high = magnitude >> shift
    if not high:
        return shift - math.log2(1 - some / _CERTAIN)
    chance = some / _CERTAIN
    for _ in range(min(high, _UNARY) - 1):
        chance *= more / _CERTAIN
    if high < _UNARY:
        return shift - math.log2(chance * (1 - more / _CERTAIN))
    return shift - math.log2(chance) + 2 * int(math.log2(high - _UNARY + 1)) + 1


@compiled
def _cheapest(y: float, mean: float, sign_bits: float, price: float) -> tuple[int, float]:
    """Return the best of 0 and the magnitudes on either side of y, and its bits."""
    best, spent = 0, _magnitude_bits(0, mean)
    for trial in range(max(int(y), 1), int(y + 0.5) + 1):
        bits = _magnitude_bits(trial, mean) + sign_bits
        if (y - trial) ** 2 + price * bits < (y - best) ** 2 + price * spent:
            best, spent = trial, bits
    return best, spent


@compiled
def _walk(
    coder: Coder,
    buffer: NDArray[np.uint8],
    mode: int,
    symbols: NDArray[np.int32],
    prior: NDArray,
    mean: float,
    values: NDArray,
    scale: float,
    price: float,
) -> tuple[float, float, int]:
    """Choose, write or read `symbols`. Choosing returns their bits, gain and total magnitude."""
    near_seen = near_due = _NEAR_TRUST
    far_seen = far_due = _FAR_TRUST
    kept = flipped = 4  # How often a sign has repeated its neighbour's, and how often not.
    bits, chance, gain, total, column, before = 0.0, 1.0, 0.0, 0, 0, 0
    for place in range(symbols.size):
        due = mean * prior[column]
        column = column + 1 if column + 1 < prior.size else 0
        corrected = due * far_seen / far_due
        expected = corrected * near_seen / near_due
        up, down = (kept, flipped) if before > 0 else (flipped, kept) if before else (1, 1)
        symbol = symbols[place]
        if mode != _CHOOSE:
            magnitude = _code_magnitude(coder, buffer, abs(symbol), expected)
            negative = magnitude and code_weighted(coder, buffer, up, down, int(symbol < 0))
            if exhausted(coder, buffer):
                break
        else:
            y, negative = min(abs(values[place]) * scale, MAX_MAGNITUDE - 1), int(values[place] < 0)
            magnitude = 0
            if y <= 0.5 and expected < 0.5:
                chance *= 1 - expected / (1 + _TAIL * expected)
                if chance < 1e-200:
                    bits, chance = bits - math.log2(chance), 1.0
            else:
                sign_bits = math.log2((up + down) / (down if negative else up))
                magnitude, spent = _cheapest(y, expected, sign_bits, price)
                bits += spent
                gain += magnitude * (2 * y - magnitude)
                total += magnitude
        symbol = -magnitude if negative else magnitude
        if mode != _WRITE:
            symbols[place] = symbol
        if symbol and before:
            if kept + flipped > 4096:
                kept, flipped = kept // 2 + 1, flipped // 2 + 1
            if (symbol > 0) == (before > 0):
                kept += 1
            else:
                flipped += 1
        before = symbol
        near_seen = _NEAR_DECAY * near_seen + ((1 - _NEAR_DECAY) * _NEAR_TRUST + magnitude)
        near_due = _NEAR_DECAY * near_due + ((1 - _NEAR_DECAY) * _NEAR_TRUST + corrected)
        far_seen = _FAR_DECAY * far_seen + ((1 - _FAR_DECAY) * _FAR_TRUST + magnitude)
        far_due = _FAR_DECAY * far_due + ((1 - _FAR_DECAY) * _FAR_TRUST + due)
    return bits - math.log2(chance), gain, total
