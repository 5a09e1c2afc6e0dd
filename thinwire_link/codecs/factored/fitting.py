"""The sender's side of one block: the next piece or patch for what its chain leaves out."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.factored.chains import Chain, Patch, Piece
from thinwire_link.codecs.factored.exact import power_of_two
from thinwire_link.codecs.factored.quantizers import FINEST, PRICE, Priced, Quantizer, nearest_step

_POWER_ITERATIONS = 3
_TURNS = 2
_STANDS_OUT = 4
_CHEAPEST_PIECE = 24
_PATIENCE = 2
"""A chain ends after this many directions in a row that were not worth their bits."""


@dataclass(frozen=True)
class Addition:
    """A chain before and after it got a piece from a singular `direction`, or else its patch."""

    before: Chain
    after: Chain
    direction: int | None

    @property
    def bits(self) -> float:
        """What it costs."""
        return self.after.bits - self.before.bits

    @property
    def step(self) -> float:
        """The size of step at whose price of a bit it would just pay for itself."""
        return math.sqrt(max(self.after.gain - self.before.gain, 0) / (PRICE * self.bits))


class Target:
    """A matrix within ±1, and its `rank` leading singular directions.

    Pieces are fitted to those alone, so that a trial costs no pass over the matrix. Its squared
    error counts `weight` times in all gains, and a size of step is that of a matrix of weight 1.
    """

    def __init__(self, matrix: NDArray, rank: int, weight: float, rng: np.random.Generator) -> None:
        self.matrix = matrix
        self.weight = weight
        self.peak = max(float(matrix.max()), -float(matrix.min()))
        self.energy = float(np.einsum("ij,ij->i", matrix, matrix).sum(dtype=np.float64))
        self.rank = rank
        self._rng = rng

    @cached_property
    def _directions(self) -> tuple[NDArray, NDArray]:
        """Rows σu and rows v, by falling σ."""
        wide = self.matrix.shape[0] < self.matrix.shape[1]
        tall = self.matrix.T if wide else self.matrix
        if self.rank < tall.shape[1]:
            short = self._rng.standard_normal((tall.shape[1], self.rank), np.float32)
            for _ in range(_POWER_ITERATIONS):
                short = np.linalg.qr(tall.T @ (tall @ short))[0]
        else:
            short = np.eye(self.rank, dtype=np.float32)
        long = (tall @ short).astype(np.float64)
        turn = np.linalg.eigh(long.T @ long)[1].T[::-1]
        long, short = turn @ long.T, turn @ short.T
        if not wide:
            return long, short
        norms = np.linalg.norm(long, axis=1, keepdims=True)
        return short * norms, long / np.maximum(norms, 1e-300)

    @cached_property
    def spectrum(self) -> NDArray:
        """The squared singular values."""
        return np.square(self._directions[0]).sum(axis=1) if self.rank else np.zeros(0)

    @cached_property
    def _floor(self) -> float:
        """The mean square of what is left once no singular direction stands out from the rest."""
        rests = (self.energy - np.cumsum([0, *self.spectrum])).clip(min=0) / self.matrix.size
        standing_out = self.spectrum > _STANDS_OUT * sum(self.matrix.shape) * rests[1:]
        return float(rests[np.argmin([*standing_out, False])])

    def _times(self, sent: tuple[NDArray, NDArray], vector: NDArray, axis: int) -> NDArray:
        """Multiply what the `sent` pieces leave by a vector, for a factor along `axis`."""
        whole = self._directions
        return np.asarray(
            whole[1 - axis] @ vector @ whole[axis] - sent[1 - axis] @ vector @ sent[axis]
        )

    def piece(self, chain: Chain, direction: int, quantizer: Quantizer) -> Chain | None:
        """Add a piece: from one singular direction, each factor in turn is fitted to the other."""
        vector, earlier, factors = self._directions[1][direction], chain.stacked(), {}
        for axis in (0, 1) * _TURNS:
            wanted = self._times(earlier, vector, axis)
            factor = quantizer.factor(wanted, chain.sides[axis])
            if factor.is_empty:
                return None
            factors[axis], vector = factor, factor.values / factor.norm
        best, norm = float(wanted @ vector), math.sqrt(factors[0].norm * factors[1].norm)
        if best < FINEST * norm / 2:
            return None
        piece = Piece(nearest_step(best / norm), factors[0], factors[1])
        sent = power_of_two(piece.step) * norm
        gain = sent * (2 * best - sent)
        return chain.with_piece(piece, chain.piece_bits(piece), self.weight * gain)

    def patch(self, chain: Chain, quantizer: Quantizer) -> Chain | None:
        """End a chain with a patch."""
        left, right = (rows.astype(np.float32) for rows in chain.stacked())
        rest = self.matrix - left.T @ right if chain.pieces else self.matrix
        step, run = quantizer.run(rest.reshape(-1), chain.patch_prior)
        if not run.level:
            return None
        patch = Patch(step, run)
        gain = run.gain * power_of_two(step) ** 2
        return chain.with_patch(patch, chain.patch_bits(patch), self.weight * gain)

    def additions(self, chain: Chain, size: float) -> Iterator[Addition]:
        """Grow a chain by all that is worth its bits at a step of `size`: pieces, then a patch."""
        # Where a patch will follow, a piece only saves it bits, so it may be coarser.
        coarse = max(size, math.sqrt(self.weight * self._floor * 2 * math.log(2) / PRICE))
        misses, finer = 0, math.sqrt(self.weight)
        for direction, energy in enumerate(self.spectrum):
            if self.weight * energy < PRICE * coarse**2 * _CHEAPEST_PIECE:
                break
            grown = self.piece(chain, direction, Priced(coarse / finer))
            if grown and (addition := Addition(chain, grown, direction)).step > coarse:
                chain, misses = grown, 0
                yield addition
            elif (misses := misses + 1) == _PATIENCE:
                break
        if self.peak <= size / finer / 2:
            return
        patched = self.patch(chain, _for_patch(size / finer))
        if patched and (addition := Addition(chain, patched, None)).step > size:
            yield addition

    def redone(self, addition: Addition, size: float) -> Chain | None:
        """Return the chain with the same addition made at another size of step."""
        size /= math.sqrt(self.weight)
        if addition.direction is None:
            return self.patch(addition.before, _for_patch(size))
        return self.piece(addition.before, addition.direction, Priced(size))


def _for_patch(size: float) -> Priced:
    """At the same price of a bit, a finer step: no second factor makes up for a patch's scale."""
    return Priced(size / math.sqrt(2), 2 * PRICE)
