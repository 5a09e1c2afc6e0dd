"""Settings that may differ from node to node: one value, a list, or a seeded draw."""

import math
import re
from collections.abc import Callable
from typing import Annotated, TypeVar

import numpy as np
from pydantic import Field
from pydantic.dataclasses import dataclass

from strategies.simulated.clock import PROFILES, Connection
from thinwire_link.common import notation
from thinwire_link.common.errors import InputError

_Value = TypeVar("_Value")
SMALLEST, LARGEST = 1e-9, 1e15


@dataclass(frozen=True)
class LogNormal:
    """Values whose logarithms are normal, with a standard deviation of `sigma`."""

    sigma: Annotated[float, Field(ge=0, le=10)] = 1.0
    median: Annotated[float, Field(ge=SMALLEST, le=LARGEST)] = 1.0


def numbers(text: str, *, least: float = SMALLEST) -> list[float] | LogNormal:
    """Read `lognormal(…)`, or a list of numbers from `least`.

    >>> numbers("1, 1, 0.1"), numbers("[2 3]")
    ([1.0, 1.0, 0.1], [2.0, 3.0])
    """
    if text[:1].isalpha():
        draw: LogNormal = notation.build(text, {"lognormal": LogNormal})
        if not isinstance(draw, LogNormal):
            raise InputError(f"should be numbers or lognormal(…), not {text!r}")
        return draw
    return fixed_numbers(text, least=least)


def fixed_numbers(text: str, *, least: float = 0) -> list[float]:
    """Read a list of numbers from `least`."""

    def number(cell: str) -> float:
        try:
            value = float(cell)
        except ValueError:
            value = math.nan
        if not least <= value <= LARGEST:
            limit = "above 0" if least else "from 0"
            raise InputError(f"should be numbers {limit}, as in 1,1,0.1, but has {cell[:30]!r}")
        return value

    return _listed(text, number)


def profiles(text: str) -> list[Connection]:
    """Read a list of the names of links."""

    def profile(name: str) -> Connection:
        if name.lower() not in PROFILES:
            raise InputError(f"unknown name {name[:30]!r}{notation.suggestion(name, PROFILES)}")
        return PROFILES[name.lower()]

    return _listed(text, profile)


def _listed(text: str, read: Callable[[str], _Value]) -> list[_Value]:
    # Where semicolons separate, a comma may be a decimal one, and is refused with its number.
    separator = r"\s*;\s*" if ";" in text else r"\s*,\s*|\s+"
    return [read(cell) for cell in re.split(separator, text.strip("[]() ,;"))]


def repeated(key: str, values: list[_Value], nodes: int) -> list[_Value]:
    """Return a value for each node. A shorter list repeats, if it then comes out even."""
    if nodes % len(values):
        raise InputError(
            f"{key}: it has {len(values)} values, but the run has {nodes} nodes; "
            f"give one for each, or a pattern whose length divides {nodes}"
        )
    return values * (nodes // len(values))


def for_each(
    key: str, values: list[float] | LogNormal, nodes: int, rng: np.random.Generator
) -> list[float]:
    """Return a number for each node."""
    if isinstance(values, LogNormal):
        return [values.median * float(x) for x in rng.lognormal(0, values.sigma, nodes)]
    return repeated(key, values, nodes)
