"""Shares a number of bits among the blocks, for the least squared error.

At the best allocation a bit removes the same error wherever it is spent, so all blocks use one step.
The search is for that step; what then does not fit is left out or coarsened, the least useful first.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from strategies.compression.factored.chains import Chain
from strategies.compression.factored.fitting import FINEST, PRICE, Target, nearest_step

_MAX_TRIALS = 7
_FULL, _TRIMMABLE = 0.97, 1.25
_SQUEEZES = 4
_LEAST_USEFUL_BITS = 24

Stages = list[tuple[int | None, Chain]]


@dataclass(frozen=True)
class _Trial:
    size: float
    empty: list[Chain]
    stages: list[Stages]

    @property
    def chains(self) -> list[Chain]:
        pairs = zip(self.empty, self.stages, strict=True)
        return [stages[-1][1] if stages else chain for chain, stages in pairs]


def _bits(chains: list[Chain]) -> float:
    return sum(chain.bits for chain in chains)


def _gain(chains: list[Chain]) -> float:
    return sum(chain.gain for chain in chains)


def allocate(targets: list[Target], empty: list[Chain], room: float) -> list[Chain]:
    """Return a chain for each target, of at most `room` bits together."""
    best, size, aim = empty, _first_guess(targets, room), 1.08 * room
    tried: list[tuple[float, float]] = []
    for _ in range(_MAX_TRIALS):
        start = [replace(chain, base=nearest_step(size)) for chain in empty]
        stages = [t.stages(chain, size, 4 * room) for t, chain in zip(targets, start, strict=True)]
        trial = _Trial(size, start, stages)
        bits = _bits(trial.chains)
        if bits <= room:
            best = max(best, trial.chains, key=_gain)
            if bits >= _FULL * room or size <= FINEST:
                break
        elif bits <= _TRIMMABLE * room or len(tried) == _MAX_TRIALS - 1:
            trimmed = _trimmed(targets, trial, room)
            best = max(best, trimmed, key=_gain)
            if _gain(trial.chains) - _gain(trimmed) <= 2 * PRICE * size**2 * (bits - room):
                break
            aim = 0.985 * room
        tried.append((math.log(size), math.log(max(bits, 1) / room)))
        size = max(math.exp(_next_guess(tried, math.log(aim / room))), FINEST)
    return best if _gain(best) else _one_value(targets, empty, room)


def _first_guess(targets: list[Target], room: float) -> float:
    """Return the step at which Gaussian factors, and a Gaussian rest, would fill the room."""
    counts, energies = [], []
    for target in targets:
        rest = max(target.energy - target.spectrum.sum(), 0)
        counts += [np.repeat(target.matrix.shape, target.rank), [target.matrix.size]]
        energies += [target.spectrum, target.spectrum, [rest]]
    count, energy = np.concatenate(counts), np.concatenate(energies)
    low, high = math.log(FINEST), math.log(2 * math.sqrt(energy.max()) + 1)
    for _ in range(16):
        middle = (low + high) / 2
        excess = np.maximum(energy / (count * PRICE * math.exp(2 * middle)), 1)
        low, high = (middle, high) if count @ np.log2(excess) / 2 > room else (low, middle)
    return math.exp(low)


def _next_guess(tried: list[tuple[float, float]], aim: float) -> float:
    """Take a secant step on the logarithms of size and bits, within what is known."""
    (x, y), slope = tried[-1], -2.5
    if len(tried) > 1 and tried[-2][0] != x:
        slope = min(max((y - tried[-2][1]) / (x - tried[-2][0]), -10), -0.1)
    guess = x + min(max((aim - y) / slope, -3), 3)
    low = max((x for x, y in tried if y > aim), default=-math.inf)
    high = min((x for x, y in tried if y <= aim), default=math.inf)
    return guess if low < guess < high or math.isinf(high - low) else (low + high) / 2


def _trimmed(targets: list[Target], trial: _Trial, room: float) -> list[Chain]:
    """Take back the last additions of least gain for their bits, and squeeze one in again."""
    stages = [[(None, chain), *rest] for chain, rest in zip(trial.empty, trial.stages, strict=True)]

    def worth(place: int) -> float:
        (_, before), (_, after) = stages[place][-2:]
        return (after.gain - before.gain) / (after.bits - before.bits)

    while _bits(chains := [own[-1][1] for own in stages]) > room:
        place = min((place for place, own in enumerate(stages) if len(own) > 1), key=worth)
        direction, dropped = stages[place].pop()
    spare, chain = room - _bits(chains), chains[place]
    size, wanted = trial.size, dropped.bits - chain.bits
    for _ in range(_SQUEEZES if spare >= _LEAST_USEFUL_BITS else 0):
        size *= 1.02 * (wanted / spare) ** 0.3
        if direction is None:
            grown = targets[place].patch(chain, size)
        else:
            grown = targets[place].piece(chain, direction, (size, size))
        if grown is None:
            break
        if (wanted := grown.bits - chain.bits) <= spare:
            chains[place] = max(chain, grown, key=lambda option: option.gain)
            break
    return chains


def _one_value(targets: list[Target], empty: list[Chain], room: float) -> list[Chain]:
    """Send the largest value, so that even the smallest budget makes progress."""
    place = max(range(len(targets)), key=lambda place: targets[place].peak)
    chains = [replace(chain, base=nearest_step(targets[place].peak)) for chain in empty]
    alone = targets[place].peak_alone(chains[place])
    if alone and alone.bits <= room:
        chains[place] = alone
    return chains
