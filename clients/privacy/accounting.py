"""ε and the noise multiplier, from the Rényi accountant of Google's `dp-accounting`."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Annotated, Any

import dp_accounting
import numpy as np
from dp_accounting.rdp import RdpAccountant, compute_epsilon
from numpy.typing import NDArray
from pydantic import BaseModel, Field

ORDERS = (
    *(1 + n / 4 for n in range(1, 20)),
    *range(6, 20),
    *(20, 22, 25, 28, 32, 40, 48, 64, 96, 128, 192, 256, 512, 1024, 2048),
)
"""The Rényi orders. They are a third of the library's, so that finding the noise is quick."""
_LEAST_NOISE = 0.1


class Steps(BaseModel, frozen=True, extra="forbid"):
    """So many steps of DP-SGD, with a sampling `rate` and a `noise` multiplier."""

    rate: Annotated[float, Field(gt=0, le=1)]
    noise: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    count: Annotated[int, Field(ge=0)]


def epsilon(spent: Iterable[Steps], delta: float) -> float:
    """Return the ε of all these steps together.

    >>> round(epsilon([Steps(rate=0.01, noise=4, count=10_000)], 1e-5), 2)
    1.04
    """
    curves = [steps.count * _divergences(steps.rate, steps.noise) for steps in spent if steps.count]
    return float(compute_epsilon(ORDERS, sum(curves), delta)[0]) if curves else 0.0


@lru_cache(maxsize=4096)
def noise_multiplier(rate: float, count: int, target: float, delta: float) -> float:
    """Return the least noise multiplier, to 0.001, with which the steps stay within `target`."""
    if epsilon([Steps(rate=rate, noise=_LEAST_NOISE, count=count)], delta) <= target:
        return _LEAST_NOISE
    with _quietly():
        found = dp_accounting.calibrate_dp_mechanism(
            partial(RdpAccountant, ORDERS),
            lambda noise: dp_accounting.SelfComposedDpEvent(_step(rate, noise), count),
            target,
            delta,
            dp_accounting.LowerEndpointAndGuess(_LEAST_NOISE, 1.0),
            tol=1e-3,
        )
    return float(found)


def _step(rate: float, noise: float) -> Any:
    return dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))


@lru_cache(maxsize=4096)
def _divergences(rate: float, noise: float) -> NDArray:
    """Return one step's Rényi divergence at each order. Those of several steps add up."""
    with _quietly():
        return np.asarray(RdpAccountant(ORDERS).compose(_step(rate, noise)).rdp)


@contextmanager
def _quietly() -> Iterator[None]:
    """The library warns of each order that it leaves out, though its bound holds without them."""
    logger = logging.getLogger("absl")
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before
