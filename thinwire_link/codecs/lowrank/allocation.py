"""Bit allocation: shares a budget of bits among the blocks, for the least squared error.

At the best allocation a bit removes the same error wherever it is spent, so all blocks use one
step. The search is for that step. Its trials are cheap: a term is fitted only once, and a large
block's correction is judged by a sample of its rows.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import compress, count

import numpy as np
from numpy.typing import ArrayLike

from thinwire_link.codecs.lowrank.approximation import Approximation
from thinwire_link.codecs.lowrank.fitting import Fitter
from thinwire_link.codecs.lowrank.quantizers import LAMBDA, MIN_STEP, Quantizer, nearest_log_step

Allocation = list[Approximation]
"""An approximation for each block."""
_MAX_TRIALS = 10
_FIRST_GUESS = 0.8
"""Real factors take fewer bits than Gaussian ones, so the step can be this much finer."""
_MAX_GUESSES = 3
_NEAR = 1.25
"""Terms are fitted anew if most of the bits are in terms whose step was this far off."""
_PRECISION = 0.02
"""The search ends when the step, or the bits, are known to within this share."""
_MAX_UNUSED_SHARE = 0.06
_CANDIDATES = 3
_MAX_REFITS = 4
_MIN_USEFUL_BITS = 24


def _bits(allocation: Allocation) -> float:
    return sum(approximation.bits for approximation in allocation)


def _gain(allocation: Allocation) -> float:
    return sum(approximation.gain for approximation in allocation)


def allocate(fitters: list[Fitter], budget: float) -> Allocation:
    """Return an approximation for each block, of at most `budget` bits together."""
    model = _GaussianModel(fitters)
    guess = _begin(fitters, model, budget)
    step = _search(fitters, model, guess, budget)
    allocation = [fitter.with_terms(step) for fitter in fitters]
    wanted = [f.correction_bits(a, step) for f, a in zip(fitters, allocation, strict=True)]
    slack = _PRECISION * budget
    spare = budget - _bits(allocation) - sum(wanted)
    if spare > max(slack, _MIN_USEFUL_BITS) and sum(wanted) < budget / 2:
        place = int(np.argmax([fitter.next_worth(step) for fitter in fitters]))
        add_term = partial(fitters[place].with_next_term, allocation[place])
        allocation[place] = _coarsened(add_term, allocation[place], min(step, guess), spare, slack)
    order = [place for place in np.argsort(wanted) if wanted[place]]
    for place in order:
        spare = budget - _bits(allocation)
        bits = spare if place == order[-1] else min(spare, 1.5 * wanted[place])
        fitter = fitters[place]
        before = allocation[place]
        own_step = _filling_step(fitter, before, step, bits) if place == order[-1] else step
        correct = partial(fitter.with_correction, before)
        allocation[place] = _coarsened(correct, before, own_step, bits, slack)
    return _fill_up(fitters, allocation, budget)


def _demand(fitters: list[Fitter], step: float, budget: float) -> float:
    """Return the bits of all that is worth them at `step`."""
    bits = 0.0
    for fitter in fitters:
        fitter.fit_terms(step, 2 * budget)
        terms = fitter.with_terms(step)
        bits += terms.bits + fitter.correction_bits(terms, step)
    return max(bits, budget / 16)


def _begin(fitters: list[Fitter], model: "_GaussianModel", budget: float) -> float:
    """Fit the first terms, with a step that is near the right one, and return that step."""
    better = max(_FIRST_GUESS * model.step(budget), MIN_STEP)
    for _ in range(_MAX_GUESSES):
        guess = better
        for fitter in fitters:
            fitter.begin(nearest_log_step(guess))
        bits = _demand(fitters, guess, budget)
        better = max(guess * model.step(budget) / model.step(bits), MIN_STEP)
        is_off = [not 1 / _NEAR < f.term_step(better) / f.term_step(guess) < _NEAR for f in fitters]
        if _bits([fitter.with_terms(guess) for fitter in compress(fitters, is_off)]) < bits / 2:
            break
    return guess


def _search(fitters: list[Fitter], model: "_GaussianModel", step: float, budget: float) -> float:
    """Return about the finest step at which all that is worth its bits fits into the budget."""
    over: tuple[float, float] | None = None
    under: tuple[float, float] | None = None
    for trial in count(1):
        bits = _demand(fitters, step, budget)
        if bits > budget:
            over = step, bits
        elif bits > (1 - _PRECISION) * budget or step <= MIN_STEP:
            return step
        else:
            under = step, bits
        if over and under:
            if under[0] < (1 + _PRECISION) * over[0] or trial >= _MAX_TRIALS:
                break
            step = _between(over, under, (1 - _PRECISION / 2) * budget)
        else:
            move = math.log(model.step(budget) / model.step(bits))
            move = math.copysign(max(abs(move), 0.01 * 2**trial), bits - budget)
            step = max(step * math.exp(move), MIN_STEP)
    assert under
    return under[0]


def _between(over: tuple[float, float], under: tuple[float, float], aim: float) -> float:
    """Guess the step that takes `aim` bits, from two steps and their bits."""
    share = math.log(over[1] / aim) / math.log(over[1] / under[1])
    return float(over[0] * (under[0] / over[0]) ** min(max(share, 0.1), 0.9))


class _GaussianModel:
    """The bits that the blocks would take if their values were Gaussian: reverse water-filling."""

    def __init__(self, fitters: list[Fitter]) -> None:
        counts: list[ArrayLike] = []
        energies: list[ArrayLike] = []
        for fitter in fitters:
            rest = max(fitter.energy - fitter.spectrum.sum(), 0)
            counts += [np.repeat(fitter.shape, fitter.rank), [fitter.size]]
            energies.append(fitter.weight * np.array([*fitter.spectrum, *fitter.spectrum, rest]))
        sizes = np.concatenate(counts)
        levels = np.log2(np.maximum(np.concatenate(energies) / (sizes * LAMBDA), MIN_STEP**2)) / 2
        order = np.argsort(-levels)
        self._counts = np.cumsum(sizes[order])
        self._sums = np.cumsum((sizes * levels)[order])

    def step(self, bits: float) -> float:
        """Return the step at which they take so many bits."""
        return float(2 ** np.max((self._sums - bits) / self._counts))


def _filling_step(fitter: Fitter, before: Approximation, step: float, bits: float) -> float:
    """Return the step, near `step`, at which a block's correction should take just under `bits`."""
    aim = (1 - _PRECISION) * bits
    found = fitter.correction_bits(before, step)
    finer = fitter.correction_bits(before, step / 1.04)
    if not (aim > 0 and 0 < found < finer):
        return step
    change = math.log(aim / found) / math.log(finer / found)
    return float(step / 1.04 ** min(max(change, -8), 4))


def _coarsened(
    refine: Callable[[float], Approximation],
    before: Approximation,
    step: float,
    spare: float,
    slack: float,
) -> Approximation:
    """Return the refinement at `step`, or else a coarser one that takes just under `spare` bits."""
    best = before
    over: tuple[float, float] | None = None
    under: tuple[float, float] | None = None
    for trial in range(_MAX_REFITS + 1 if spare > 0 else 0):
        after = refine(step)
        bits = after.bits - before.bits
        if bits > spare:
            over = step, bits
        else:
            best = max(best, after, key=lambda option: option.gain)
            under = step, max(bits, spare / 16)
        if not over or 0 <= spare - bits <= 2 * slack:
            break
        if under:
            step = _between(over, under, max(spare - slack, spare / 2))
        else:
            step *= 1.01 ** (1 + trial) * (bits / spare) ** (0.3 * 2**trial)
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
        values = max(1, int(min(bits / 8, fitter.size)))
        while values and (after := way(Quantizer(penalty=1e-3, largest=values))):
            if (wanted := after.bits - before.bits) <= bits:
                yield after
                break
            values = max(int(0.95 * values * bits / wanted), int(values > 1))
