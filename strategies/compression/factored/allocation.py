"""Shares a number of bits among the blocks, for the least squared error.

At the best allocation a bit removes the same error wherever it is spent, so all blocks use one
step. The search is for that step. What then does not fit is left out or coarsened, the least useful
first.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from strategies.compression.factored.chains import Chain
from strategies.compression.factored.fitting import Target
from strategies.compression.factored.quantizers import FINEST, PRICE, Priced, Sparse, nearest_step

_MAX_TRIALS = 7
_FULL, _TRIMMABLE = 0.97, 1.5
_FIRST_GUESS = 0.66
_SPARE = 0.06
_CANDIDATES = 3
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
    best, aim = empty, 1.15 * room
    tried: list[tuple[float, float]] = []
    overfull: list[_Trial] = []
    for _ in range(_MAX_TRIALS):
        size = _next_size(targets, tried, aim)
        start = [replace(chain, base=nearest_step(size)) for chain in empty]
        stages = [t.stages(chain, size, 2 * room) for t, chain in zip(targets, start, strict=True)]
        trial = _Trial(size, start, stages)
        bits = _bits(trial.chains)
        if bits <= room:
            best = max(best, trial.chains, key=_gain)
            if bits >= _FULL * room or size <= FINEST:
                return best
        elif bits <= _TRIMMABLE * room:
            trimmed = _trimmed(targets, trial, room)
            best = max(best, trimmed, key=_gain)
            if _gain(trial.chains) - _gain(trimmed) <= 2 * PRICE * size**2 * (bits - room):
                return best
            aim = 0.985 * room
        else:
            overfull = [min([*overfull, trial], key=lambda trial: _bits(trial.chains))]
        tried.append((math.log(size), bits))
    options = [_topped_up(targets, best, room), *(_trimmed(targets, t, room) for t in overfull)]
    return max(options, key=_gain)


def _gaussian_step(targets: list[Target], bits: float) -> float:
    """Return the logarithm of the step at which Gaussian factors and rests would take `bits`."""
    counts: list[ArrayLike] = []
    energies: list[ArrayLike] = []
    for target in targets:
        rest = max(target.energy - target.spectrum.sum(), 0)
        counts += [np.repeat(target.matrix.shape, target.rank), [target.matrix.size]]
        energies += [target.spectrum, target.spectrum, [rest]]
    count, energy = np.concatenate(counts), np.concatenate(energies)
    low, high = math.log(FINEST), math.log(2 * math.sqrt(energy.max()) + 1)
    for _ in range(16):
        middle = (low + high) / 2
        excess = np.maximum(energy / (count * PRICE * math.exp(2 * middle)), 1)
        low, high = (middle, high) if count @ np.log2(excess) / 2 > bits else (low, middle)
    return low


def _next_size(targets: list[Target], tried: list[tuple[float, float]], aim: float) -> float:
    """Guess the step that takes `aim` bits, from each trial's logarithm of step, and bits."""
    over = [(x, math.log(bits / aim)) for x, bits in tried if bits > aim]
    under = [(x, math.log(max(bits, aim / 8) / aim)) for x, bits in tried if bits <= aim]
    if over and under:
        (low, above), (high, below) = max(over), min(under)
        guess = low + (high - low) * min(max(above / (above - below), 0.15), 0.85)
    elif tried:
        x, bits = tried[-1]
        move = _gaussian_step(targets, aim) - _gaussian_step(targets, bits)
        guess = x + math.copysign(max(abs(move), 0.01 * 2 ** len(tried)), bits - aim)
    else:
        guess = _gaussian_step(targets, aim) + math.log(_FIRST_GUESS)
    return max(math.exp(guess), FINEST)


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
            grown = targets[place].patch(chain, Priced(size))
        else:
            grown = targets[place].piece(chain, direction, Priced(size))
        if grown is None:
            break
        if (wanted := grown.bits - chain.bits) <= spare:
            chains[place] = max(chain, grown, key=lambda option: option.gain)
            break
    return _topped_up(targets, chains, room)


def _topped_up(targets: list[Target], chains: list[Chain], room: float) -> list[Chain]:
    """Spend what is left on a few large values, so that even the smallest budget makes progress."""
    if not _gain(chains):
        base = nearest_step(max(target.peak for target in targets))
        chains = [replace(chain, base=base) for chain in chains]
    while (spare := room - _bits(chains)) > _SPARE * room:
        neediest = sorted(range(len(chains)), key=lambda n: chains[n].gain - targets[n].energy)
        options = [
            [*chains[:place], grown, *chains[place + 1 :]]
            for place in [place for place in neediest if not chains[place].patch][:_CANDIDATES]
            for grown in _sparse_additions(targets[place], chains[place], spare)
        ]
        if (best := max([chains, *options], key=_gain)) is chains:
            break
        chains = best
    return chains


def _sparse_additions(target: Target, chain: Chain, spare: float) -> Iterator[Chain]:
    """Yield the chain with the largest sparse patch, and piece, of at most `spare` bits."""
    ways = [partial(target.patch, chain)]
    if len(chain.pieces) < target.rank:
        ways.append(partial(target.piece, chain, len(chain.pieces)))
    for way in ways:
        count = max(1, int(min(spare / 8, target.matrix.size)))
        while count and (grown := way(Sparse(count))):
            if (wanted := grown.bits - chain.bits) <= spare:
                yield grown
                break
            count = max(int(0.95 * count * spare / wanted), int(count > 1))
