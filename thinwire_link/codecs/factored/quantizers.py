"""The sender's ways to turn a vector into whole numbers of a step."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.factored import runs
from thinwire_link.codecs.factored.chains import Factor
from thinwire_link.codecs.factored.exact import PER_OCTAVE, power_of_two
from thinwire_link.codecs.factored.memory import Side
from thinwire_link.codecs.factored.runs import Run
from thinwire_link.codecs.topk import largest

PRICE = 0.1
"""What a bit is worth, in squared error, at a step of 1."""
FINEST = 2.0**-24


def nearest_step(size: float) -> int:
    """Return the step that is nearest to `size`."""
    return round(PER_OCTAVE * math.log2(max(size, FINEST)))


class Quantizer(ABC):
    """Makes runs, and factors from them."""

    @abstractmethod
    def run(self, values: NDArray, prior: NDArray) -> tuple[int, Run]:
        """Return a step, and the values in that step."""

    def factor(self, wanted: NDArray, side: Side) -> Factor:
        """Return a factor in the direction of `wanted`."""
        nothing = Run(np.zeros(side.strengths.size, np.int32))
        return Factor(side, nothing, self.run(wanted, side.priors[1])[1])


@dataclass(frozen=True)
class Priced(Quantizer):
    """With a step of about `size`, the least squared error plus `price` · `size`² for each bit."""

    size: float
    price: float = PRICE

    def run(self, values: NDArray, prior: NDArray) -> tuple[int, Run]:
        step = nearest_step(self.size)
        size = power_of_two(step)
        return step, runs.choose(values, size, prior, self.price * (self.size / size) ** 2)

    def factor(self, wanted: NDArray, side: Side) -> Factor:
        step, coefficients = self.run(side.basis @ wanted, side.priors[0])
        if coefficients.level:
            wanted = wanted - (power_of_two(step) * coefficients.symbols) @ side.basis
        return Factor(side, coefficients, self.run(wanted, side.priors[1])[1])


@dataclass(frozen=True)
class Relative(Quantizer):
    """With a step of `share` times the values' root mean square."""

    share: float

    def run(self, values: NDArray, prior: NDArray) -> tuple[int, Run]:
        size = self.share * math.sqrt(np.mean(np.square(values), dtype=np.float64))
        return Priced(size).run(values, prior)


@dataclass(frozen=True)
class Sparse(Quantizer):
    """Only the `count` largest values, whatever they cost."""

    count: int

    def run(self, values: NDArray, prior: NDArray) -> tuple[int, Run]:
        kept = largest(np.abs(values), self.count)
        size = float(np.abs(values[kept]).mean()) if kept.any() else 0.0
        return Priced(size, 1e-3).run(values * kept, prior)
