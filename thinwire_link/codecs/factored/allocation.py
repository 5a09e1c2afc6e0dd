"""Shares a number of bits among the blocks, for the least squared error.

At the best allocation a bit removes the same error wherever it is spent, so all blocks use one
step. The search is for that step. What then does not fit is left out or coarsened, the least useful
first.
"""

import heapq
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from thinwire_link.codecs.factored.chains import Chain
from thinwire_link.codecs.factored.fitting import Addition, Target
from thinwire_link.codecs.factored.quantizers import FINEST, PRICE, Sparse, nearest_step

_MAX_TRIALS = 7
_FULL = 0.97
_NEAR = 1.15
"""A trial will do if what it had to leave out would not pay at a step this much coarser."""
_FIRST_GUESS = 0.68
"""Real pieces take fewer bits than Gaussian ones, so the step can be this much finer."""
_SPARE = 0.06
"""More than this share of the room is not left unused."""
_CANDIDATES = 3
_SQUEEZES = 4
_LEAST_USEFUL_BITS = 24


def _bits(chains: list[Chain]) -> float:
    return sum(chain.bits for chain in chains)


def _gain(chains: list[Chain]) -> float:
    return sum(chain.gain for chain in chains)


def allocate(targets: list[Target], empty: list[Chain], room: float) -> list[Chain]:
    """Return a chain for each target, of at most `room` bits together."""
    best, size = empty, max(_FIRST_GUESS * math.exp(_gaussian_step(targets, room)), FINEST)
    tried: list[tuple[float, float]] = []
    for _ in range(_MAX_TRIALS):
        start = [replace(chain, base=nearest_step(size)) for chain in empty]
        additions, complete = _grown(targets, start, size, room)
        bits = sum(addition.bits for own in additions for addition in own)
        chains, cut = _trimmed(targets, start, additions, size, room)
        best = max(best, chains, key=_gain)
        full = bits >= _FULL * room or size <= FINEST
        if cut <= _NEAR * size if cut else full:
            return best
        tried.append((math.log(size), bits if complete else 3 * room))
        aim = (0.985 if _patched(additions, room) else 1.3) * room
        size = _next_size(targets, tried, aim, None if complete or not cut else cut / 1.1)
    return _topped_up(targets, best, room)


def _patched(additions: list[list[Addition]], room: float) -> bool:
    """Whether patches take much of the room. Their bits cannot be cut a few at a time."""
    return sum(own[-1].bits for own in additions if own and own[-1].direction is None) > room / 2


def _grown(
    targets: list[Target], start: list[Chain], size: float, room: float
) -> tuple[list[list[Addition]], bool]:
    """Return each block's additions, made where they pay best, and whether that is all of them."""
    growing = {n: target.additions(start[n], size) for n, target in enumerate(targets)}
    additions: list[list[Addition]] = [[] for _ in targets]
    queue, taken = [(-math.inf, place, 0.0) for place in growing], 0.0
    while queue:
        _, place, bits = heapq.heappop(queue)
        if (taken := taken + bits) > room and not _patched(additions, room):
            return additions, False
        if addition := next(growing[place], None):
            additions[place].append(addition)
            heapq.heappush(queue, (-addition.step, place, addition.bits))
    return additions, True


def _gaussian_step(targets: list[Target], bits: float) -> float:
    """Return the logarithm of the step at which Gaussian factors and rests would take `bits`."""
    counts: list[ArrayLike] = []
    energies: list[ArrayLike] = []
    for target in targets:
        rest = max(target.energy - target.spectrum.sum(), 0)
        counts += [np.repeat(target.matrix.shape, target.rank), [target.matrix.size]]
        energies.append(target.weight * np.array([*target.spectrum, *target.spectrum, rest]))
    count, energy = np.concatenate(counts), np.concatenate(energies)
    low, high = math.log(FINEST), math.log(2 * math.sqrt(energy.max()) + 1)
    for _ in range(16):
        middle = (low + high) / 2
        excess = np.maximum(energy / (count * PRICE * math.exp(2 * middle)), 1)
        low, high = (middle, high) if count @ np.log2(excess) / 2 > bits else (low, middle)
    return low


def _next_size(
    targets: list[Target], tried: list[tuple[float, float]], aim: float, hint: float | None
) -> float:
    """Guess the step that takes `aim` bits, from each trial's logarithm of step, and bits."""
    over = [(x, math.log(bits / aim)) for x, bits in tried if bits > aim]
    under = [(x, math.log(max(bits, aim / 8) / aim)) for x, bits in tried if bits <= aim]
    if over and under:
        (low, above), (high, below) = max(over), min(under)
        guess = low + (high - low) * min(max(above / (above - below), 0.15), 0.85)
    elif hint:
        return hint
    else:
        x, bits = tried[-1]
        move = _gaussian_step(targets, aim) - _gaussian_step(targets, bits)
        guess = x + math.copysign(max(abs(move), 0.01 * 2 ** len(tried)), bits - aim)
    return max(math.exp(guess), FINEST)


def _trimmed(
    targets: list[Target],
    start: list[Chain],
    additions: list[list[Addition]],
    size: float,
    room: float,
) -> tuple[list[Chain], float | None]:
    """Take back the last additions that pay least until the rest fit, and squeeze one in again.

    Also return the step at which the last one that was taken back would pay.
    """
    kept = [list(own) for own in additions]
    chains = [own[-1].after if own else chain for own, chain in zip(kept, start, strict=True)]
    dropped = None
    while _bits(chains) > room:
        place = min((n for n, own in enumerate(kept) if own), key=lambda n: kept[n][-1].step)
        dropped = kept[place].pop()
        chains[place] = dropped.before
    if dropped is None:
        return chains, None
    spare, wanted = room - _bits(chains), dropped.bits
    for _ in range(_SQUEEZES if spare >= _LEAST_USEFUL_BITS else 0):
        size *= 1.02 * (wanted / spare) ** 0.3
        if (grown := targets[place].redone(dropped, size)) is None:
            break
        if (wanted := grown.bits - dropped.before.bits) <= spare:
            chains[place] = max(dropped.before, grown, key=lambda option: option.gain)
            break
    return _topped_up(targets, chains, room), dropped.step


def _topped_up(targets: list[Target], chains: list[Chain], room: float) -> list[Chain]:
    """Spend what is left on a few large values, so that even the smallest budget makes progress."""
    if not _gain(chains):
        base = nearest_step(max(target.peak for target in targets))
        chains = [replace(chain, base=base) for chain in chains]
    while (spare := room - _bits(chains)) > _SPARE * room:
        needs = [t.weight * t.energy - c.gain for t, c in zip(targets, chains, strict=True)]
        neediest = sorted(range(len(chains)), key=needs.__getitem__, reverse=True)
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
