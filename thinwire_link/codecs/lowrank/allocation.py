"""Bit allocation: shares a budget of bits among the blocks, for the least squared error.

At the best allocation a bit removes the same error wherever it is spent, so all blocks use one
step. The search is for that step. What then does not fit is left out or coarsened, the least useful
first.
"""

import heapq
import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from thinwire_link.codecs.lowrank.approximation import Approximation
from thinwire_link.codecs.lowrank.fitting import Fitter, Refinement
from thinwire_link.codecs.lowrank.quantizers import LAMBDA, MIN_STEP, Quantizer, nearest_log_step

Allocation = list[Approximation]
"""An approximation for each block."""
_MAX_TRIALS = 7
_FULL_SHARE = 0.96
_NEAR = 1.2
"""A trial will do if what it had to leave out is not worth its bits at a step this much coarser."""
_MAX_OVER = 1.06
"""A trial of mostly corrections that is further over the budget is not worth trimming."""
_FIRST_GUESS = 0.68
"""Real factors take fewer bits than Gaussian ones, so the step can be this much finer."""
_UNUSED_SHARE, _MAX_UNUSED_SHARE = 0.02, 0.06
_CANDIDATES = 3
_MAX_REFITS = 4
_MIN_USEFUL_BITS = 24


def _bits(allocation: Allocation) -> float:
    return sum(approximation.bits for approximation in allocation)


def _gain(allocation: Allocation) -> float:
    return sum(approximation.gain for approximation in allocation)


def allocate(fitters: list[Fitter], budget: float) -> Allocation:
    """Return an approximation for each block, of at most `budget` bits together."""
    empty = [fitter.blank for fitter in fitters]
    best, step = empty, max(_FIRST_GUESS * math.exp(_gaussian_step(fitters, budget)), MIN_STEP)
    tried: list[tuple[float, float]] = []
    start = [blank._replace(base_log_step=nearest_log_step(step)) for blank in empty]
    for _ in range(_MAX_TRIALS):
        refinements, complete = _refine_greedily(fitters, start, step, budget)
        bits = sum(refinement.bits for own in refinements for refinement in own)
        dense = _mostly_corrections(refinements, budget)
        if dense and bits > _MAX_OVER * budget and len(tried) < _MAX_TRIALS - 1:
            cut = None
        else:
            allocation, cut = _trim(fitters, start, refinements, step, budget)
            best = max(best, allocation, key=_gain)
            full = bits >= _FULL_SHARE * budget or step <= MIN_STEP
            if cut <= _NEAR * step if cut else full:
                return best
        tried.append((math.log(step), bits if complete or not cut else bits * (cut / step) ** 0.5))
        aim = (1.025 if dense else 1.1) * budget
        step = _next_step(
            fitters, tried, aim, None if complete or not cut else math.sqrt(cut * step)
        )
    return _fill_up(fitters, best, budget)


def _mostly_corrections(refinements: list[list[Refinement]], budget: float) -> bool:
    """Whether corrections take half the budget. Their bits cannot be cut a few at a time."""
    last = [own[-1] for own in refinements if own]
    return sum(refinement.bits for refinement in last if refinement.direction is None) > budget / 2


def _refine_greedily(
    fitters: list[Fitter], start: Allocation, step: float, budget: float
) -> tuple[list[list[Refinement]], bool]:
    """Return each block's refinements, the most useful first, and whether that is all of them."""
    pending = {n: fitter.refinements(start[n], step) for n, fitter in enumerate(fitters)}
    refinements: list[list[Refinement]] = [[] for _ in fitters]
    queue, taken = [(-math.inf, place, 0.0) for place in pending], 0.0
    while queue:
        _, place, bits = heapq.heappop(queue)
        if (taken := taken + bits) > budget and not _mostly_corrections(refinements, budget):
            return refinements, False
        if refinement := next(pending[place], None):
            refinements[place].append(refinement)
            heapq.heappush(queue, (-refinement.break_even_step, place, refinement.bits))
    return refinements, True


def _gaussian_step(fitters: list[Fitter], bits: float) -> float:
    """Return ln of the step at which Gaussian values would take `bits`: reverse water-filling."""
    counts: list[ArrayLike] = []
    energies: list[ArrayLike] = []
    for fitter in fitters:
        rest = max(fitter.energy - fitter.spectrum.sum(), 0)
        counts += [np.repeat(fitter.shape, fitter.rank), [fitter.size]]
        energies.append(fitter.weight * np.array([*fitter.spectrum, *fitter.spectrum, rest]))
    count, energy = np.concatenate(counts), np.concatenate(energies)
    low, high = math.log(MIN_STEP), math.log(2 * math.sqrt(energy.max()) + 1)
    for _ in range(16):
        middle = (low + high) / 2
        excess = np.maximum(energy / (count * LAMBDA * math.exp(2 * middle)), 1)
        low, high = (middle, high) if count @ np.log2(excess) / 2 > bits else (low, middle)
    return low


def _next_step(
    fitters: list[Fitter], tried: list[tuple[float, float]], aim: float, hint: float | None
) -> float:
    """Guess the step that takes `aim` bits, from each trial's ln of its step, and its bits."""
    over = [(x, math.log(bits / aim)) for x, bits in tried if bits > aim]
    under = [(x, math.log(max(bits, aim / 8) / aim)) for x, bits in tried if bits <= aim]
    if over and under:
        (low, above), (high, below) = max(over), min(under)
        guess = low + (high - low) * min(max(above / (above - below), 0.15), 0.85)
    elif hint:
        return hint
    else:
        x, bits = tried[-1]
        move = _gaussian_step(fitters, aim) - _gaussian_step(fitters, bits)
        guess = x + math.copysign(max(abs(move), 0.01 * 2 ** len(tried)), bits - aim)
    return max(math.exp(guess), MIN_STEP)


def _trim(
    fitters: list[Fitter],
    start: Allocation,
    refinements: list[list[Refinement]],
    step: float,
    budget: float,
) -> tuple[Allocation, float | None]:
    """Undo the least useful refinements until the rest fit, and refit the last one more coarsely.

    Also return the break-even step of that last one, if any was undone.
    """
    kept = [list(own) for own in refinements]
    allocation = [own[-1].after if own else blank for own, blank in zip(kept, start, strict=True)]
    dropped = None
    while _bits(allocation) > budget:
        _, place = min((own[-1].break_even_step, n) for n, own in enumerate(kept) if own)
        dropped = kept[place].pop()
        allocation[place] = dropped.before
    if dropped is None:
        return allocation, None
    spare = budget - _bits(allocation)
    if spare >= _MIN_USEFUL_BITS:
        allocation[place] = _refit(fitters[place], dropped, step, spare, _UNUSED_SHARE * budget)
    return _fill_up(fitters, allocation, budget), dropped.break_even_step


def _refit(
    fitter: Fitter, dropped: Refinement, step: float, spare: float, slack: float
) -> Approximation:
    """Return the best coarser form of a refinement that takes `spare` bits, less up to `slack`."""
    best, too_fine, too_coarse = dropped.before, (step, dropped.bits), None
    for _ in range(_MAX_REFITS):
        step, bits = too_fine
        if too_coarse:
            share = math.log(bits / (spare - slack / 2)) / math.log(bits / too_coarse[1])
            step *= (too_coarse[0] / step) ** share
        else:
            step *= 1.02 * (bits / spare) ** 0.3
        after = fitter.refit(dropped, step) or dropped.before
        if (bits := after.bits - dropped.before.bits) > spare:
            too_fine = step, bits
            continue
        best, too_coarse = (
            max(best, after, key=lambda option: option.gain),
            (step, max(bits, spare / 16)),
        )
        if spare - bits <= slack:
            break
    return best


def _fill_up(fitters: list[Fitter], allocation: Allocation, budget: float) -> Allocation:
    """Spend what is left on a few large values, so that even the smallest budget makes progress."""
    if not _gain(allocation):
        log_step = nearest_log_step(max(fitter.peak for fitter in fitters))
        allocation = [blank._replace(base_log_step=log_step) for blank in allocation]
    while (spare := budget - _bits(allocation)) > _MAX_UNUSED_SHARE * budget:
        errors = [f.weight * f.energy - a.gain for f, a in zip(fitters, allocation, strict=True)]
        worst = sorted(range(len(allocation)), key=errors.__getitem__, reverse=True)
        options = [
            [*allocation[:place], after, *allocation[place + 1 :]]
            for place in [n for n in worst if not allocation[n].correction][:_CANDIDATES]
            for after in _refine_sparsely(fitters[place], allocation[place], spare)
        ]
        if (best := max([allocation, *options], key=_gain)) is allocation:
            break
        allocation = best
    return allocation


def _refine_sparsely(fitter: Fitter, before: Approximation, bits: float) -> Iterator[Approximation]:
    """Yield `before` with the largest sparse correction of at most `bits`, and with such a term."""
    ways = [partial(fitter.add_correction, before)]
    if before.count < fitter.rank:
        ways.append(partial(fitter.add_rank_one_term, before, before.count))
    for way in ways:
        count = max(1, int(min(bits / 8, fitter.size)))
        while count and (after := way(Quantizer(penalty=1e-3, largest=count))):
            if (wanted := after.bits - before.bits) <= bits:
                yield after
                break
            count = max(int(0.95 * count * bits / wanted), int(count > 1))
