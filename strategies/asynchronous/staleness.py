"""Staleness discounts: the weight of an update that was trained from a model τ steps old.

The three rules are those of FedAsync (Xie, Koyejo and Gupta, 2019).
"""

from collections.abc import Callable
from typing import Annotated

from pydantic import Field
from pydantic.dataclasses import dataclass

from thinwire_link.common import notation

Discount = Callable[[int], float]
"""Called with τ. It returns a weight from 0 to 1."""
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class Constant:
    """No discount."""

    def __call__(self, staleness: int) -> float:
        return 1.0


@dataclass(frozen=True)
class Polynomial:
    """(1 + τ)^−a.

    >>> Polynomial()(3)
    0.5
    """

    a: Annotated[_Amount, Field(le=16)] = 0.5

    def __call__(self, staleness: int) -> float:
        return float((1 + staleness) ** -self.a)


@dataclass(frozen=True)
class Hinge:
    """1 up to τ = b, and then 1/(a(τ − b) + 1).

    >>> Hinge(a=0.5, b=4)(4), Hinge(a=0.5, b=4)(10)
    (1.0, 0.25)
    """

    a: _Amount = 0.1
    b: _Amount = 10

    def __call__(self, staleness: int) -> float:
        return 1 / (self.a * max(staleness - self.b, 0) + 1)


DISCOUNTS: dict[str, Callable[..., Discount]] = {
    "constant": Constant,
    "polynomial": Polynomial,
    "hinge": Hinge,
}


def parse(text: str) -> Discount:
    """Return the rule that `text` names."""
    discount: Discount = notation.build_function(text, DISCOUNTS, arguments=1)
    return discount
