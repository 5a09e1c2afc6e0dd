"""Rate-distortion quantization and entropy coding of a vector, under an adaptive geometric model.

A message of 500 bytes cannot pay for a table. Each magnitude is instead predicted from the vector's
L1 norm, a prior for its position, and how its neighbours turned out. The model uses only IEEE 754's
basic operations, in a fixed order, so both ends reach the same probabilities.
"""

import math

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.lowrank.portable import power_of_two
from thinwire_link.common.errors import PayloadError
from thinwire_link.entropy.arithmetic import Coder, code_weighted, exhausted, is_reading
from thinwire_link.entropy.compiler import compiled, inlined, reordered, variable

_MAX_MAGNITUDE = 1 << 26
_MAX_LOG_NORM = 128
_QUANTIZE, _WRITE, _READ = range(3)
_TOTAL_WEIGHT = 1 << 22
_UNARY = 12
_ESCAPE_BITS = 27
_TAIL, _TAIL_FLOOR = 0.55, 0.03
_NEAR_DECAY, _NEAR_PRIOR = 0.8, 3.0
_FAR_DECAY, _FAR_PRIOR = 0.99, 6.0
_LONG = 3000
"""The model of a longer vector adapts to a `log_norm` that is off, at next to no cost."""
_NEGLIGIBLE = 1e-4
"""A long vector is not scanned if its rare symbols would gain under so many bits a value."""


@compiled
def quantize(
    values: NDArray[np.float32], step: float, prior: NDArray, penalty: float, symbols: NDArray
) -> tuple[int, float, float]:
    """Fill `symbols` for the least squared error plus `penalty` a bit, both in squared steps.

    Return their `log_norm`, their bits, and the squared error that they remove. Their L1 norm is
    about 2^((`log_norm` − 1)/2), and 0 stands for all zeros. `prior` has a mean of 1, and repeats
    if it is shorter than the vector.
    """
    total = _likely_total(values, step, penalty)
    if values.size > max(_LONG, 50 * total) and total:
        price = penalty * (math.log2(values.size / total) + 2)
        total *= _surplus(values, 1 / step, price) > penalty * values.size * _NEGLIGIBLE
    log_norm = _log_norm(total)
    coder, buffer = np.empty(0, np.int64), np.empty(0, np.uint8)
    for trial in range(4):
        if not log_norm:
            break
        mean, mode = _mean(log_norm, values.size), variable(_QUANTIZE)
        bits, gain, total = _scan(
            coder, buffer, mode, symbols, prior, mean, values, 1 / step, penalty
        )
        if values.size > _LONG and gain <= penalty * bits:
            break
        slack = 3 if values.size > _LONG else 1
        if total and (trial == 3 or abs(_log_norm(total) - log_norm) <= slack):
            if gain > penalty * bits:
                return log_norm, bits, gain
            break
        log_norm = _log_norm(total)
    symbols[:] = 0
    return 0, 0.0, 0.0


@compiled
def code_vector(
    coder: Coder, buffer: NDArray[np.uint8], symbols: NDArray, log_norm: int, prior: NDArray
) -> None:
    """Write a vector's symbols, or read them into zeros, given its untrusted `log_norm`."""
    if not 0 <= log_norm <= _MAX_LOG_NORM:
        raise PayloadError("the payload holds a norm outside its range")
    if log_norm:
        mode, mean = _READ if is_reading(coder) else _WRITE, _mean(log_norm, symbols.size)
        _scan(coder, buffer, mode, symbols, prior, mean, np.empty(0, np.float32), 0.0, 0.0)
    if is_reading(coder) and exhausted(coder, buffer):
        raise PayloadError("the payload is cut short")


@compiled
def code_positions(coder: Coder, buffer: NDArray[np.uint8], positions: NDArray, size: int) -> int:
    """Write rising positions below `size`, or read at most as many as fit. Return their number."""
    count = 1 + _code_magnitude(coder, buffer, positions.size - 1, 256.0)
    if count > positions.size:
        raise PayloadError("the payload lists too many rows")
    last, mean = -1, size / count
    for place in range(count):
        gap = _code_magnitude(coder, buffer, max(positions[place] - last - 1, 0), mean)
        positions[place] = last = last + 1 + gap
        mean = 0.875 * mean + 0.125 * (gap + 0.1)
    if last >= size:
        raise PayloadError("the payload lists a row that the array lacks")
    return count


@compiled
def code_number(coder: Coder, buffer: NDArray[np.uint8], number: int, mean: float) -> int:
    """Write or read one integer whose magnitude is expected to be `mean`."""
    magnitude = _code_magnitude(coder, buffer, abs(number), mean)
    return -magnitude if magnitude and code_flag(coder, buffer, number < 0) else magnitude


@compiled
def number_bits(number: int, mean: float) -> float:
    """Return what `code_number` spends."""
    return (number != 0) - math.log2(_chance(abs(number), *_odds(mean)))


@compiled
def code_flag(coder: Coder, buffer: NDArray[np.uint8], flag: bool) -> bool:
    """Write or read one bit."""
    return bool(code_weighted(coder, buffer, variable(1), variable(1), variable(flag)))


@compiled
def _likely_total(values: NDArray, step: float, penalty: float) -> int:
    """Estimate the L1 norm. The rarer a symbol is, the more it costs, and the more must it gain."""
    total = values.size
    for _ in range(4 if total else 0):
        bits = max(math.log2(values.size / total) - 1, 2)
        before, total = total, _rounded_total(values, 1 / step, (1 - min(penalty * bits, 1.6)) / 2)
        if not total or 2 * total > before or 8 * total > values.size:
            break
    return total


@compiled
def _log_norm(total: int) -> int:
    return round(2 * math.log2(total)) + 1 if total else 0


@compiled
def _mean(log_norm: int, size: int) -> float:
    return power_of_two(4 * (log_norm - 1)) / size


@reordered
def _surplus(values: NDArray, scale: float, price: float) -> float:
    """Return by how much the squares that are over `price` exceed it."""
    total = 0.0
    for place in range(values.size):
        total += max((values[place] * scale) ** 2 - price, 0.0)
    return total


@compiled
def _rounded_total(values: NDArray, scale: float, offset: float) -> int:
    total = 0
    for place in range(values.size):
        total += int(min(abs(values[place]) * scale + offset, _MAX_MAGNITUDE))
    return total


@inlined
def _odds(mean: float) -> tuple[int, int, int]:
    """Return how many low bits go raw; for the rest, the weights of not 0, and of one more."""
    shift = 0
    while mean >= 4 and shift < 24:
        mean, shift = (mean - 0.5) / 2, shift + 1
    some = mean / max(1 + _TAIL * mean, mean + 0.5)
    more = 1 - 1 / (1 + _TAIL_FLOOR + _TAIL * mean)
    return shift, 1 + int(some * (_TOTAL_WEIGHT - 2)), 1 + int(more * (_TOTAL_WEIGHT - 2))


@inlined
def _code_magnitude(coder: Coder, buffer: NDArray[np.uint8], magnitude: int, mean: float) -> int:
    shift, weight, more = _odds(mean)
    wanted, found = magnitude >> shift, 0
    while found < _UNARY and code_weighted(
        coder, buffer, _TOTAL_WEIGHT - weight, weight, int(wanted > found)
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
    return min(found, _MAX_MAGNITUDE)


@inlined
def _chance(magnitude: int, shift: int, some: int, more: int) -> float:
    """Return the probability that `_code_magnitude` gives a magnitude, under these `_odds`."""
    high, chance = magnitude >> shift, some / _TOTAL_WEIGHT
    if not high:
        chance = 1 - chance
    for _ in range(min(high, _UNARY) - 1):
        chance *= more / _TOTAL_WEIGHT
    if high >= _UNARY:
        chance *= 0.5 ** (2 * int(math.log2(high - _UNARY + 1)) + 1)
    elif high:
        chance *= 1 - more / _TOTAL_WEIGHT
    return chance / (1 << shift) if shift else chance


@inlined
def _best_magnitude(y: float, mean: float, sign: float, penalty: float) -> tuple[int, float]:
    """Return the best of 0 and the magnitudes on either side of y, and its probability."""
    shift, some, more = _odds(mean)
    best, chance = 0, _chance(variable(0), shift, some, more)
    for trial in range(max(int(y), 1), int(y + 0.5) + 1):
        other = _chance(trial, shift, some, more) * sign
        if (y - best) ** 2 - (y - trial) ** 2 > penalty * math.log2(chance / other):
            best, chance = trial, other
    return best, chance


@inlined
def _scan(
    coder: Coder,
    buffer: NDArray[np.uint8],
    mode: int,
    symbols: NDArray[np.int32],
    prior: NDArray,
    mean: float,
    values: NDArray,
    scale: float,
    penalty: float,
) -> tuple[float, float, int]:
    """Quantize, write or read `symbols`. Quantizing returns their bits, gain and L1 norm."""
    near_seen = near_mean = _NEAR_PRIOR
    far_seen = far_mean = _FAR_PRIOR
    kept = flipped = 4  # How often a sign has repeated its neighbour's, and how often not.
    bits, chance, gain, total, column, before = 0.0, 1.0, 0.0, 0, 0, 0
    for place in range(symbols.size):
        predicted = mean * prior[column]
        column = column + 1 if column + 1 < prior.size else 0
        corrected = predicted * far_seen / far_mean
        expected = corrected * near_seen / near_mean
        up, down = (kept, flipped) if before > 0 else (flipped, kept) if before else (1, 1)
        symbol = symbols[place]
        if mode != _QUANTIZE:
            magnitude = _code_magnitude(coder, buffer, abs(symbol), expected)
            negative = magnitude and code_weighted(coder, buffer, up, down, int(symbol < 0))
            if exhausted(coder, buffer):
                break
        else:
            y, negative = (
                min(abs(values[place]) * scale, _MAX_MAGNITUDE - 1),
                int(values[place] < 0),
            )
            magnitude = 0
            if y <= 0.5 and expected < 0.5:
                chance *= 1 - expected / (1 + _TAIL * expected)
            else:
                sign = (down if negative else up) / (up + down)
                magnitude, likely = _best_magnitude(y, expected, sign, penalty)
                chance *= likely
                gain += magnitude * (2 * y - magnitude)
                total += magnitude
            if chance < 1e-150:
                bits, chance = bits - math.log2(chance), 1.0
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
        near_seen = _NEAR_DECAY * near_seen + ((1 - _NEAR_DECAY) * _NEAR_PRIOR + magnitude)
        near_mean = _NEAR_DECAY * near_mean + ((1 - _NEAR_DECAY) * _NEAR_PRIOR + corrected)
        far_seen = _FAR_DECAY * far_seen + ((1 - _FAR_DECAY) * _FAR_PRIOR + magnitude)
        far_mean = _FAR_DECAY * far_mean + ((1 - _FAR_DECAY) * _FAR_PRIOR + predicted)
    return bits - math.log2(chance), gain, total
