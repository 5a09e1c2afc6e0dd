"""How the sender fits quantized rank-one terms, and a correction, to one block's matrix."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.lowrank import quantizers
from thinwire_link.codecs.lowrank.approximation import Approximation, Correction
from thinwire_link.codecs.lowrank.portable import power_of_two
from thinwire_link.codecs.lowrank.quantizers import LAMBDA, Quantizer

_POWER_ITERATIONS = 2
_ABOVE_NOISE = 4
_MIN_TERM_BITS = 24
_PATIENCE = 2
"""No more terms are tried after this many in a row that were not worth their bits."""


def _correction_quantizer(step: float) -> Quantizer:
    """A finer step at the same cost of a bit: no second factor makes up for this one's scale."""
    return Quantizer(step / math.sqrt(2), 2 * LAMBDA)


class Refinement(NamedTuple):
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


def singular_directions(
    matrix: NDArray, rank: int, guess: tuple[NDArray, NDArray], seed: list[int]
) -> tuple[NDArray, NDArray]:
    """Return `rank` rows σu and rows v, by falling σ.

    A matrix with a short side is decomposed exactly. For the others, a subspace iteration starts
    from the rows in `guess`, the left and right directions of earlier rounds, and from random ones.
    """
    wide = matrix.shape[0] < matrix.shape[1]
    tall = matrix.T if wide else matrix
    if (side := tall.shape[1]) <= 3 * rank:
        short = np.linalg.eigh((tall.T @ tall).astype(np.float64))[1].T[::-1][:rank]
        short = np.ascontiguousarray(short, np.float32)
        long = short @ tall.T
    else:
        short = np.random.default_rng(seed).standard_normal((rank, side), np.float32)
        known = guess[not wide][: rank // 2]
        short[: len(known)] += side * known
        for _ in range(_POWER_ITERATIONS):
            short = _orthonormal(short @ tall.T @ tall)
        long = short @ tall.T
        rotation = np.linalg.eigh((long @ long.T).astype(np.float64))[1].T[::-1].astype(np.float32)
        long, short = rotation @ long, rotation @ short
    if not wide:
        return long, short
    norms = np.linalg.norm(long, axis=1, keepdims=True)
    return short * norms, long / np.maximum(norms, np.float32(1e-30))


def _orthonormal(rows: NDArray) -> NDArray:
    return np.ascontiguousarray(np.linalg.qr(rows.T)[0].T)


class Fitter:
    """Refines the `blank` approximation of a matrix within ±1, whose error counts `weight` times.

    Terms are fitted to its `rank` leading singular directions alone, so that a trial costs no pass
    over the matrix. `fetch` makes the matrix anew for a correction, so that no copy of the model is
    held. A step that is passed in is that for a matrix of weight 1.
    """

    def __init__(
        self,
        blank: Approximation,
        fetch: Callable[[], NDArray],
        rank: int,
        weight: float,
        seed: list[int],
    ) -> None:
        self.blank, self._fetch, self.weight, matrix = blank, fetch, weight, fetch()
        self.shape, self.size = matrix.shape, matrix.size
        self.peak = max(float(matrix.max()), -float(matrix.min()))
        self.energy = float(np.einsum("ij,ij->i", matrix, matrix).sum(dtype=np.float64))
        self.rank = min(rank, *self.shape) if self.energy and min(self.shape) > 1 else 0
        self.spectrum = np.zeros(0)
        """The squared singular values."""
        if self.rank:
            left, right = (space.basis for space in blank.terms.spaces)
            self._svd = singular_directions(matrix, self.rank, (left, right), seed)
            self.spectrum = np.square(self._svd[0], dtype=np.float64).sum(axis=1)
        self._too_coarse = 2 * self.peak * math.sqrt(weight)
        """From this step on, no correction is worth its bits."""
        self._last_terms: dict[tuple[float, int], list[Refinement]] = {}

    @cached_property
    def _noise_floor(self) -> float:
        """The mean square of what is left once no singular direction stands out from the rest."""
        rests = (self.energy - np.cumsum([0, *self.spectrum])).clip(min=0) / self.size
        standing_out = self.spectrum > _ABOVE_NOISE * sum(self.shape) * rests[1:]
        return float(rests[np.argmin([*standing_out, False])])

    def add_rank_one_term(
        self, before: Approximation, direction: int, quantizer: Quantizer, price: float = 0.0
    ) -> Approximation | None:
        """Fit a term to what `before` leaves. It must remove over `price` of error for each bit."""
        terms, count = before.terms, before.count
        if not self.spectrum[direction] > 1e-30:
            return None
        if terms.count != count or count == terms.log_steps.size:
            terms = terms.first(count, min(max(4 * count, 16), self.rank))
        bits, gain = quantizers.fit_term(
            (terms.left, terms.right),
            terms.log_steps,
            count,
            self._svd,
            direction,
            quantizer,
            before.last_log_step,
            price / self.weight,
        )
        if not bits:
            return None
        terms.count += 1
        bits, gain = before.bits + bits + before.listing_bits, before.gain + self.weight * gain
        base = before.base_log_step
        return Approximation(before.block, terms, before.rows, base, terms.count, None, bits, gain)

    def add_correction(self, before: Approximation, quantizer: Quantizer) -> Approximation | None:
        """Quantize what `before` leaves, value by value. No term can follow."""
        rest = self._fetch()
        if before.count:
            left, right = (rows.astype(np.float32) for rows in before.terms.scaled(before.count))
            rest -= left.T @ right
        symbols, prior = np.empty(self.size, np.int32), before.correction_prior
        log_step, log_norm, bits, gain = quantizers.apply(
            quantizer, rest.ravel("C"), prior, symbols
        )
        if not log_norm:
            return None
        correction = Correction(log_step, log_norm, symbols).narrowed()
        gain = before.gain + self.weight * gain * power_of_two(log_step) ** 2
        bits += before.bits + before.correction_bits(correction)
        return before._replace(correction=correction, bits=bits, gain=gain)

    def refinements(self, before: Approximation, step: float) -> Iterator[Refinement]:
        """Yield all that is worth its bits at `step`: terms, then a correction."""
        # Where a correction will follow, a term only saves it bits, so it may be coarser.
        coarse = max(step, math.sqrt(self.weight * self._noise_floor * 2 * math.log(2) / LAMBDA))
        finer, key = math.sqrt(self.weight), (coarse, before.base_log_step)
        found = []
        for refinement in self._last_terms.get(key) or self._terms(before, coarse):
            found.append(refinement)
            yield refinement
        self._last_terms, before = {key: found}, found[-1].after if found else before
        if step >= self._too_coarse:
            return
        after = self.add_correction(before, _correction_quantizer(step / finer))
        if after and (last := Refinement(before, after, None)).break_even_step > step:
            yield last
        else:
            self._too_coarse = step

    def _terms(self, before: Approximation, step: float) -> Iterator[Refinement]:
        misses, price = 0, LAMBDA * step**2
        quantizer = Quantizer(step / math.sqrt(self.weight))
        for direction, energy in enumerate(self.spectrum):
            if self.weight * energy < price * _MIN_TERM_BITS or misses == _PATIENCE:
                return
            if after := self.add_rank_one_term(before, direction, quantizer, price):
                yield Refinement(before, after, direction)
            before, misses = after or before, 0 if after else misses + 1

    def refit(self, refinement: Refinement, step: float) -> Approximation | None:
        """Make the same refinement again at another step."""
        step /= math.sqrt(self.weight)
        if refinement.direction is None:
            return self.add_correction(refinement.before, _correction_quantizer(step))
        return self.add_rank_one_term(refinement.before, refinement.direction, Quantizer(step))
