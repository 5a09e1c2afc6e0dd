"""Arithmetic that gives the same bits on any CPU, for all that both ends of a link must compute.

NumPy's sums and products of matrices add in an order that depends on the machine. These loops fix
the order, and use only the operations that IEEE 754 rounds in one way.
"""

import math

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.scaling import shifted
from thinwire_link.entropy.compiler import compiled

PER_OCTAVE = 8
_EIGHTHS = tuple(math.prod([math.sqrt(math.sqrt(math.sqrt(2)))] * k, start=1.0) for k in range(8))
_FACTOR_BITS = 22
_SWEEPS = 4


@compiled
def power_of_two(eighths: int) -> float:
    """Return 2^(`eighths`/8)."""
    return math.ldexp(_EIGHTHS[eighths % PER_OCTAVE], int(eighths // PER_OCTAVE))


def sum_of_products(left: NDArray, right: NDArray) -> NDArray:
    """Return leftᵀ·right, with each rounded to 22 bits, or to fewer beyond 2⁹ rows.

    All partial sums are then whole numbers below 2⁵³, so their order cannot matter.
    """
    bits = min(_FACTOR_BITS, (53 - (len(left) - 1).bit_length()) // 2)
    shifts = [bits - int(np.frexp(np.abs(side).max())[1]) for side in (left, right)]
    product = np.rint(shifted(left.copy(), shifts[0])).T @ np.rint(shifted(right.copy(), shifts[1]))
    product += 0.0  # The sign of a zero could depend on the order.
    return shifted(product, -sum(shifts))


def principal_rows(rows: NDArray) -> tuple[NDArray, NDArray]:
    """Rotate rows until they are nearly orthogonal. Return them, longest first, and their norms."""
    rows = np.array(rows, np.float64, order="C")
    count = len(rows)
    gram, rotation, rotated = np.zeros((count, count)), np.eye(count), np.zeros_like(rows)
    _inner_products(np.ascontiguousarray(rows.T), gram)
    _diagonalize(gram, rotation)
    norms = np.empty(count)
    _rotate(rotation, rows, rotated, norms)
    order = np.argsort(-norms, kind="stable")
    return rotated[order], norms[order]


@compiled
def dot(left: NDArray, right: NDArray) -> float:
    """Return the inner product, summed from the first term on."""
    total = 0.0
    for place in range(left.size):
        total += left[place] * right[place]
    return total


@compiled
def add_rows(weights: NDArray, rows: NDArray, out: NDArray) -> None:
    """Add `weights`·`rows` to `out`, from the first row on."""
    for row in range(weights.size):
        weight = weights[row]
        if weight:
            for place in range(out.size):
                out[place] += weight * rows[row, place]


@compiled
def _rotate(rotation: NDArray, rows: NDArray, rotated: NDArray, norms: NDArray) -> None:
    for row in range(len(rows)):
        add_rows(rotation[row], rows, rotated[row])
        norms[row] = math.sqrt(dot(rotated[row], rotated[row]))


@compiled
def _inner_products(columns: NDArray, gram: NDArray) -> None:
    """Add up each `dot` of two columns, all of them side by side."""
    for terms in columns:
        for p in range(terms.size):
            term, sums = terms[p], gram[p]
            for q in range(terms.size):
                sums[q] += term * terms[q]


@compiled
def _diagonalize(gram: NDArray, rotation: NDArray) -> None:
    """Apply Jacobi's rotations to the rows' inner products, and gather them in `rotation`."""
    count = len(gram)
    for _ in range(_SWEEPS):
        for p in range(count):
            for q in range(p):
                off = gram[p, q]
                if off * off <= 1e-8 * abs(gram[p, p] * gram[q, q]):
                    continue
                half = (gram[q, q] - gram[p, p]) / (2 * off)
                tangent = math.copysign(1 / (abs(half) + math.sqrt(half * half + 1)), half)
                cos = 1 / math.sqrt(tangent * tangent + 1)
                sin = tangent * cos
                for k in range(count):
                    a, b, c, d = gram[p, k], gram[q, k], rotation[p, k], rotation[q, k]
                    gram[p, k], gram[q, k] = cos * a - sin * b, sin * a + cos * b
                    rotation[p, k], rotation[q, k] = cos * c - sin * d, sin * c + cos * d
                for k in range(count):
                    a, b = gram[k, p], gram[k, q]
                    gram[k, p], gram[k, q] = cos * a - sin * b, sin * a + cos * b
