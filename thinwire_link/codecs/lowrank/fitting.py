"""How the sender fits quantized rank-one terms, and a correction, to one block's matrix."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.lowrank import vectors
from thinwire_link.codecs.lowrank.approximation import (
    Approximation,
    Correction,
    Factor,
    RankOneTerm,
)
from thinwire_link.codecs.lowrank.memory import FactorSpace
from thinwire_link.codecs.lowrank.portable import PER_OCTAVE, power_of_two
from thinwire_link.codecs.lowrank.vectors import Quantized
from thinwire_link.codecs.sparse import largest

LAMBDA = 0.1
"""The Lagrange multiplier: the squared error, in squared steps, that a bit must remove."""
MIN_STEP = 2.0**-24
_POWER_ITERATIONS = 3
_ALTERNATIONS = 2
_ABOVE_NOISE = 4
_MIN_TERM_BITS = 24
_PATIENCE = 2
"""No more terms are tried after this many in a row that were not worth their bits."""

Quantizer = Callable[[NDArray, NDArray], tuple[int, Quantized]]
"""Takes values and their prior, and returns a `log_step` and the values in that step."""


def nearest_log_step(step: float) -> int:
    return round(PER_OCTAVE * math.log2(max(step, MIN_STEP)))


@dataclass(frozen=True)
class RateDistortion:
    """The quantizer of least squared error plus `penalty` · `step`² a bit, at about that step."""

    step: float
    penalty: float = LAMBDA

    def __call__(self, values: NDArray, prior: NDArray) -> tuple[int, Quantized]:
        log_step = nearest_log_step(self.step)
        step = power_of_two(log_step)
        penalty = self.penalty * (self.step / step) ** 2
        return log_step, vectors.quantize(values, step, prior, penalty)


def relative_step(share: float, values: NDArray, prior: NDArray) -> tuple[int, Quantized]:
    """Quantize with a step of `share` times the values' root mean square."""
    step = share * math.sqrt(np.mean(np.square(values), dtype=np.float64))
    return RateDistortion(step)(values, prior)


def largest_only(count: int, values: NDArray, prior: NDArray) -> tuple[int, Quantized]:
    """Quantize only the `count` largest values, whatever they cost."""
    kept = largest(np.abs(values), count)
    step = float(np.abs(values[kept]).mean()) if kept.any() else 0.0
    return RateDistortion(step, 1e-3)(values * kept, prior)


def _correction_quantizer(step: float) -> Quantizer:
    """A finer step at the same cost of a bit: no second factor makes up for this one's scale."""
    return RateDistortion(step / math.sqrt(2), 2 * LAMBDA)


def _quantize_factor(wanted: NDArray, space: FactorSpace, quantizer: Quantizer) -> Factor:
    coefficients = Quantized.zeros(len(space.basis))
    if isinstance(quantizer, RateDistortion):  # Only its step is the same for both parts.
        log_step, coefficients = quantizer(space.basis @ wanted, space.priors[0])
        if coefficients.log_norm:
            wanted = wanted - (power_of_two(log_step) * coefficients.symbols) @ space.basis
    return Factor(space, coefficients, quantizer(wanted, space.priors[1])[1])


@dataclass(frozen=True)
class Refinement:
    """An approximation before and after one more term, or its correction if `direction` is None."""

    before: Approximation
    after: Approximation
    direction: int | None

    @property
    def bits(self) -> float:
        return self.after.bits - self.before.bits

    @property
    def break_even_step(self) -> float:
        """The coarsest step at which its gain is worth its bits."""
        return math.sqrt(max(self.after.gain - self.before.gain, 0) / (LAMBDA * self.bits))


class Fitter:
    """Refines approximations of a matrix within ±1, whose squared error counts `weight` times.

    Terms are fitted to its `rank` leading singular directions alone, so that a trial costs no pass
    over the matrix. A step that is passed in is that for a matrix of weight 1.
    """

    def __init__(self, matrix: NDArray, rank: int, weight: float, rng: np.random.Generator) -> None:
        self.matrix = matrix
        self.weight = weight
        self.peak = max(float(matrix.max()), -float(matrix.min()))
        self.energy = float(np.einsum("ij,ij->i", matrix, matrix).sum(dtype=np.float64))
        self.rank = rank
        self._rng = rng

    @cached_property
    def _svd(self) -> tuple[NDArray, NDArray]:
        """Rows σu and rows v, by falling σ, from a randomized subspace iteration."""
        wide = self.matrix.shape[0] < self.matrix.shape[1]
        tall = self.matrix.T if wide else self.matrix
        if self.rank < tall.shape[1]:
            short = self._rng.standard_normal((tall.shape[1], self.rank), np.float32)
            for _ in range(_POWER_ITERATIONS):
                short = np.linalg.qr(tall.T @ (tall @ short))[0]
        else:
            short = np.eye(self.rank, dtype=np.float32)
        long = (tall @ short).astype(np.float64)
        rotation = np.linalg.eigh(long.T @ long)[1].T[::-1]
        long, short = rotation @ long.T, rotation @ short.T
        if not wide:
            return long, short
        norms = np.linalg.norm(long, axis=1, keepdims=True)
        return short * norms, long / np.maximum(norms, 1e-300)

    @cached_property
    def spectrum(self) -> NDArray:
        """The squared singular values."""
        return np.square(self._svd[0]).sum(axis=1) if self.rank else np.zeros(0)

    @cached_property
    def _noise_floor(self) -> float:
        """The mean square of what is left once no singular direction stands out from the rest."""
        rests = (self.energy - np.cumsum([0, *self.spectrum])).clip(min=0) / self.matrix.size
        standing_out = self.spectrum > _ABOVE_NOISE * sum(self.matrix.shape) * rests[1:]
        return float(rests[np.argmin([*standing_out, False])])

    def add_rank_one_term(
        self, before: Approximation, direction: int, quantizer: Quantizer
    ) -> Approximation | None:
        """Fit a term to what `before` leaves, by alternating least squares from one `direction`."""
        whole, sent, factors = self._svd, before.stacked(), {}
        vector = whole[1][direction]
        for axis in (0, 1) * _ALTERNATIONS:
            wanted = whole[1 - axis] @ vector @ whole[axis] - sent[1 - axis] @ vector @ sent[axis]
            factor = _quantize_factor(wanted, before.spaces[axis], quantizer)
            if factor.is_empty:
                return None
            factors[axis], vector = factor, factor.values / factor.norm
        best, norm = float(wanted @ vector), math.sqrt(factors[0].norm * factors[1].norm)
        if best < MIN_STEP * norm / 2:
            return None
        term = RankOneTerm(nearest_log_step(best / norm), factors[0], factors[1])
        scale = power_of_two(term.log_step) * norm
        gain = scale * (2 * best - scale)
        return before.with_term(term, before.term_bits(term), self.weight * gain)

    def add_correction(self, before: Approximation, quantizer: Quantizer) -> Approximation | None:
        """Quantize what `before` leaves, value by value. No term can follow."""
        left, right = (rows.astype(np.float32) for rows in before.stacked())
        rest = self.matrix - left.T @ right if before.terms else self.matrix
        correction = Correction(*quantizer(rest.reshape(-1), before.correction_prior))
        if not correction.values.log_norm:
            return None
        gain = self.weight * (correction.values.gain * power_of_two(correction.log_step) ** 2)
        bits = before.bits + before.correction_bits(correction)
        return replace(before, correction=correction, bits=bits, gain=before.gain + gain)

    def refinements(self, before: Approximation, step: float) -> Iterator[Refinement]:
        """Yield all that is worth its bits at `step`: terms, then a correction."""
        # Where a correction will follow, a term only saves it bits, so it may be coarser.
        coarse = max(step, math.sqrt(self.weight * self._noise_floor * 2 * math.log(2) / LAMBDA))
        misses, finer = 0, math.sqrt(self.weight)
        for direction, energy in enumerate(self.spectrum):
            if self.weight * energy < LAMBDA * coarse**2 * _MIN_TERM_BITS:
                break
            after = self.add_rank_one_term(before, direction, RateDistortion(coarse / finer))
            if after and (found := Refinement(before, after, direction)).break_even_step > coarse:
                before, misses = after, 0
                yield found
            elif (misses := misses + 1) == _PATIENCE:
                break
        if self.peak <= step / finer / 2:
            return
        after = self.add_correction(before, _correction_quantizer(step / finer))
        if after and (found := Refinement(before, after, None)).break_even_step > step:
            yield found

    def refit(self, refinement: Refinement, step: float) -> Approximation | None:
        """Make the same refinement again at another step."""
        step /= math.sqrt(self.weight)
        if refinement.direction is None:
            return self.add_correction(refinement.before, _correction_quantizer(step))
        return self.add_rank_one_term(refinement.before, refinement.direction, RateDistortion(step))
