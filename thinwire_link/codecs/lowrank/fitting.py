"""How the sender fits quantized rank-one terms, and a correction, to one block's matrix."""

import math
from collections.abc import Callable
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
"""No more terms are tried after this many directions in a row that gave none."""
_SAMPLE_VALUES = 4096
_SAMPLE_ROWS = 24
"""A sample of a matrix has at least so many values and rows."""
_MIN_SAMPLE_BITS = 64
"""A sample that takes fewer bits says little, and a pass over its matrix would gain little."""


class _Term(NamedTuple):
    """An approximation that ends with the term of a singular `direction`.

    Its `worth` is the coarsest step at which that term's gain is worth its bits.
    """

    after: Approximation
    direction: int
    worth: float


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


def _sampled_rows(energies: NDArray, width: int) -> NDArray:
    """Return some rows whose energies are spread as those of all rows."""
    count = max(_SAMPLE_VALUES // width, _SAMPLE_ROWS)
    if len(energies) < 2 * count:
        return np.arange(len(energies))
    places = (np.arange(count) + 0.5) * len(energies) / count
    return np.sort(np.argsort(energies, kind="stable")[places.astype(int)])


def _orthonormal(rows: NDArray) -> NDArray:
    """Orthonormalize by Cholesky's factor, with a ridge for rows that depend on the others."""
    wide = rows.astype(np.float64)
    gram = wide @ wide.T
    factor = np.linalg.cholesky(gram + (1e-13 * gram.trace() + 1e-300) * np.eye(len(gram)))
    return np.asarray(np.linalg.inv(factor) @ wide, np.float32)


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
        self.blank = blank
        self.weight = weight
        self._fetch = fetch
        matrix = fetch()
        self.shape = matrix.shape
        self.size = matrix.size
        self.peak = max(float(matrix.max()), -float(matrix.min()))
        energies = np.einsum("ij,ij->i", matrix, matrix)
        self.energy = float(energies.sum(dtype=np.float64))
        self._rows = _sampled_rows(energies, matrix.shape[1])
        self._sample = matrix[self._rows]
        self.rank = min(rank, *self.shape) if self.energy and min(self.shape) > 1 else 0
        self.spectrum = np.zeros(0)
        """The squared singular values."""
        if self.rank:
            left, right = (space.basis for space in blank.terms.spaces)
            self._svd = singular_directions(matrix, self.rank, (left, right), seed)
            self.spectrum = np.square(self._svd[0], dtype=np.float64).sum(axis=1)
        self._terms: list[_Term] = []
        self._estimates: dict[tuple[int, float], float] = {}
        self._too_coarse = 2 * self.peak * math.sqrt(weight)
        """From this step on, no correction is worth its bits."""
        self._rest = -1, self._sample, np.ones(1)
        """A number of terms, what they leave of the sample, and the prior for its correction."""

    @cached_property
    def _noise_floor(self) -> float:
        """The mean square of what is left once no singular direction stands out from the rest."""
        rests = (self.energy - np.cumsum([0, *self.spectrum])).clip(min=0) / self.size
        standing_out = self.spectrum > _ABOVE_NOISE * sum(self.shape) * rests[1:]
        return float(rests[np.argmin([*standing_out, False])])

    def add_rank_one_term(
        self, before: Approximation, direction: int, quantizer: Quantizer
    ) -> Approximation | None:
        """Fit a term to what `before` leaves, starting from a singular `direction`."""
        terms, count = before.terms, before.count
        if not self.spectrum[direction] > 1e-30:
            return None
        if terms.count != count or count == terms.log_steps.size:
            terms = terms.first(count, min(max(4 * count, 32), self.rank))
        bits, gain = quantizers.fit_term(
            (terms.left, terms.right),
            terms.log_steps,
            count,
            self._svd,
            direction,
            quantizer,
            before.last_log_step,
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

    def begin(self, base_log_step: int) -> None:
        """Forget all terms, and set the step from which the first one's is counted."""
        self.blank = self.blank._replace(base_log_step=base_log_step)
        self._terms = []
        self._estimates = {}
        self._rest = -1, *self._rest[1:]

    def term_step(self, step: float) -> float:
        """Return the step of terms: coarser where they only save the correction some bits."""
        return max(step, math.sqrt(self.weight * self._noise_floor * 2 * math.log(2) / LAMBDA))

    def fit_terms(self, step: float, most_bits: float) -> None:
        """Fit further terms at `step`, until one is not worth its bits."""
        step = self.term_step(step)
        quantizer = Quantizer(step / math.sqrt(self.weight))
        least_energy = LAMBDA * step**2 * _MIN_TERM_BITS / self.weight
        last = self._terms[-1] if self._terms else _Term(self.blank, -1, math.inf)
        for direction in range(last.direction + 1, self.rank):
            is_done = last.worth < step or last.after.bits > most_bits
            has_failed = direction > last.direction + _PATIENCE
            if is_done or has_failed or self.spectrum[direction] < least_energy:
                return
            after = self.add_rank_one_term(last.after, direction, quantizer)
            if after:
                price = (after.gain - last.after.gain) / (after.bits - last.after.bits)
                last = _Term(after, direction, math.sqrt(max(price, 0) / LAMBDA))
                self._terms.append(last)

    def _count(self, step: float) -> int:
        step = self.term_step(step)
        return next(
            (n for n, term in enumerate(self._terms) if term.worth < step), len(self._terms)
        )

    def with_terms(self, step: float) -> Approximation:
        """Return the approximation with the fitted terms that are worth their bits at `step`."""
        count = self._count(step)
        return self._terms[count - 1].after if count else self.blank

    def next_worth(self, step: float) -> float:
        """Return the worth of the first term that `with_terms` leaves out."""
        return max((term.worth for term in self._terms[self._count(step) :][:1]), default=0.0)

    def with_next_term(self, before: Approximation, step: float) -> Approximation:
        """Return a result of `with_terms` with the term that it left out, fitted anew at `step`."""
        if before.count == len(self._terms):
            return before
        quantizer = Quantizer(self.term_step(step) / math.sqrt(self.weight))
        direction = self._terms[before.count].direction
        return self.add_rank_one_term(before, direction, quantizer) or before

    def with_correction(self, before: Approximation, step: float) -> Approximation:
        """Return `before` with its correction at `step`, if that holds anything."""
        return self.add_correction(before, self._correction_quantizer(step)) or before

    def correction_bits(self, before: Approximation, step: float) -> float:
        """Estimate what `with_correction` adds, or return 0 if that is not worth its bits."""
        key = before.count, step
        if key not in self._estimates and step < self._too_coarse:
            self._estimates[key] = self._estimate(before, step)
        return self._estimates.get(key, 0.0)

    def _estimate(self, before: Approximation, step: float) -> float:
        if self._rest[0] != before.count:
            rest = self._sample
            if before.count:
                left, right = before.terms.scaled(before.count)
                rest = (rest - left[:, self._rows].T @ right).astype(np.float32)
            self._rest = before.count, rest.ravel("C"), before.correction_prior
        _, values, prior = self._rest
        symbols = np.empty(values.size, np.int32)
        quantizer = self._correction_quantizer(step)
        log_step, log_norm, bits, gain = quantizers.apply(quantizer, values, prior, symbols)
        scale = self.size / values.size
        if not log_norm or (scale > 1 and bits < _MIN_SAMPLE_BITS):
            self._too_coarse = step
            return 0.0
        bits = scale * bits + before.correction_bits(Correction(log_step, log_norm, symbols))
        gain *= scale * self.weight * power_of_two(log_step) ** 2
        return bits if gain > LAMBDA * step**2 * bits else 0.0

    def _correction_quantizer(self, step: float) -> Quantizer:
        """A finer step at the same cost of a bit: no second factor makes up for its scale."""
        return Quantizer(step / math.sqrt(2 * self.weight), 2 * LAMBDA)
