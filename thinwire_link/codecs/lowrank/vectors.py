"""Rate-distortion quantization and entropy coding of a vector, under an adaptive geometric model.

A message of 500 bytes cannot pay for a table. Each magnitude is instead predicted from the vector's
L1 norm, a prior for its position, and how its neighbours turned out. The model uses only IEEE 754's
basic operations, in a fixed order, so both ends reach the same probabilities.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.lowrank.portable import power_of_two
from thinwire_link.common.errors import PayloadError
from thinwire_link.entropy import arithmetic
from thinwire_link.entropy.arithmetic import Coder, code_weighted, exhausted
from thinwire_link.entropy.compiler import compiled

_MAX_MAGNITUDE = 1 << 26
_MAX_LOG_NORM = 128
_QUANTIZE, _WRITE, _READ = range(3)
_TOTAL_WEIGHT = 1 << 22
_UNARY = 12
_ESCAPE_BITS = 27
_TAIL, _TAIL_FLOOR = 0.55, 0.03
_NEAR_DECAY, _NEAR_PRIOR = 0.8, 3.0
_FAR_DECAY, _FAR_PRIOR = 0.99, 6.0
_NO_CODER = arithmetic.start_writing(1)
_NO_VALUES = np.zeros(0, np.float32)


@dataclass(frozen=True)
class Quantized:
    """A vector of integers with an L1 norm of about 2^((`log_norm` − 1)/2), or of zeros at 0."""

    symbols: NDArray[np.int32]
    log_norm: int = 0
    bits: float = 0.0
    gain: float = 0.0
    """The squared error that they remove, in squared steps."""

    @classmethod
    def zeros(cls, size: int) -> "Quantized":
        return cls(np.zeros(size, np.int32))


def quantize(values: NDArray, step: float, prior: NDArray, penalty: float) -> Quantized:
    """Quantize for the least squared error plus `penalty` for each bit, both in squared steps.

    `prior` has a mean of 1, and repeats if it is shorter than the vector.
    """
    values = np.ascontiguousarray(values, np.float32)
    symbols = np.zeros(values.size, np.int32)
    log_norm = _log_norm(_likely_total(values, step, penalty))
    for last in (False, False, False, True):
        if not log_norm:
            break
        mean = _mean(log_norm, values.size)
        bits, gain, total = _scan(
            *_NO_CODER, _QUANTIZE, symbols, prior, mean, values, 1 / step, penalty
        )
        if total and (last or abs(_log_norm(total) - log_norm) <= (total < 32)):
            if gain > penalty * bits:
                return Quantized(symbols, log_norm, bits, gain)
            break
        log_norm = _log_norm(total)
    return Quantized.zeros(values.size)


def write(coder: Coder, buffer: NDArray[np.uint8], vector: Quantized, prior: NDArray) -> None:
    """Write a vector's symbols, but not its `log_norm`."""
    if vector.log_norm:
        mean = _mean(vector.log_norm, vector.symbols.size)
        _scan(coder, buffer, _WRITE, vector.symbols, prior, mean, _NO_VALUES, 0.0, 0.0)


def read(
    coder: Coder, buffer: NDArray[np.uint8], log_norm: int, size: int, prior: NDArray
) -> Quantized:
    """Read a vector's symbols, given its untrusted `log_norm`."""
    if not 0 <= log_norm <= _MAX_LOG_NORM:
        raise PayloadError("the payload holds a norm outside its range")
    symbols = np.zeros(size, np.int32)
    if log_norm:
        _scan(coder, buffer, _READ, symbols, prior, _mean(log_norm, size), _NO_VALUES, 0.0, 0.0)
    if exhausted(coder, buffer):
        raise PayloadError("the payload is cut short")
    return Quantized(symbols, log_norm)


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


def _likely_total(values: NDArray, step: float, penalty: float) -> int:
    """Estimate the L1 norm. The rarer a symbol is, the more it costs, and the more must it gain."""
    total = values.size
    for _ in range(4 if total else 0):
        bits = max(math.log2(values.size / total) - 1, 2)
        before, total = total, _rounded_total(values, 1 / step, (1 - min(penalty * bits, 1.6)) / 2)
        if not total or 2 * total > before or 8 * total > values.size:
            break
    return total


def _log_norm(total: float) -> int:
    return round(2 * math.log2(total)) + 1 if total else 0


def _mean(log_norm: int, size: int) -> float:
    return power_of_two(4 * (log_norm - 1)) / size


@compiled
def _rounded_total(values: NDArray, scale: float, offset: float) -> int:
    total = 0
    for place in range(values.size):
        total += int(min(abs(values[place]) * scale + offset, _MAX_MAGNITUDE))
    return total


@compiled
def _odds(mean: float) -> tuple[int, int, int]:
    """Return how many low bits go raw; for the rest, the weights of not 0, and of one more."""
    shift = 0
    while mean >= 4 and shift < 24:
        mean, shift = (mean - 0.5) / 2, shift + 1
    some = mean / max(1 + _TAIL * mean, mean + 0.5)
    more = 1 - 1 / (1 + _TAIL_FLOOR + _TAIL * mean)
    return shift, 1 + int(some * (_TOTAL_WEIGHT - 2)), 1 + int(more * (_TOTAL_WEIGHT - 2))


@compiled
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


@compiled
def _magnitude_bits(magnitude: int, mean: float) -> float:
    shift, some, more = _odds(mean)
    high = magnitude >> shift
    if not high:
        return shift - math.log2(1 - some / _TOTAL_WEIGHT)
    chance = some / _TOTAL_WEIGHT
    for _ in range(min(high, _UNARY) - 1):
        chance *= more / _TOTAL_WEIGHT
    if high < _UNARY:
        return shift - math.log2(chance * (1 - more / _TOTAL_WEIGHT))
    return shift - math.log2(chance) + 2 * int(math.log2(high - _UNARY + 1)) + 1


@compiled
def _best_magnitude(y: float, mean: float, sign_bits: float, penalty: float) -> tuple[int, float]:
    """Return the best of 0 and the magnitudes on either side of y, and its bits."""
    best, spent = 0, _magnitude_bits(0, mean)
    for trial in range(max(int(y), 1), int(y + 0.5) + 1):
        bits = _magnitude_bits(trial, mean) + sign_bits
        if (y - trial) ** 2 + penalty * bits < (y - best) ** 2 + penalty * spent:
            best, spent = trial, bits
    return best, spent


@compiled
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
                if chance < 1e-200:
                    bits, chance = bits - math.log2(chance), 1.0
            else:
                sign_bits = math.log2((up + down) / (down if negative else up))
                magnitude, spent = _best_magnitude(y, expected, sign_bits, penalty)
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
        near_seen = _NEAR_DECAY * near_seen + ((1 - _NEAR_DECAY) * _NEAR_PRIOR + magnitude)
        near_mean = _NEAR_DECAY * near_mean + ((1 - _NEAR_DECAY) * _NEAR_PRIOR + corrected)
        far_seen = _FAR_DECAY * far_seen + ((1 - _FAR_DECAY) * _FAR_PRIOR + magnitude)
        far_mean = _FAR_DECAY * far_mean + ((1 - _FAR_DECAY) * _FAR_PRIOR + predicted)
    return bits - math.log2(chance), gain, total
