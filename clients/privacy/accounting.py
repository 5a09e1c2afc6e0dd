"""ε and the noise multiplier, from the privacy loss distributions of Google's `dp-accounting`."""

import logging
import math
from collections.abc import Iterable
from functools import lru_cache, reduce
from typing import Annotated, Any, Literal

import dp_accounting
from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism
from pydantic import BaseModel, Field
from scipy.optimize import brentq

_LEAST_NOISE = 0.1
_TOLERANCE = 1e-3
_MOST_POINTS = 20_000
"""Of one step's distribution. Fewer points give a higher ε, and never a lower one."""
_RELATIONS = {
    "replace": dp_accounting.NeighboringRelation.REPLACE_ONE,
    "add or remove": dp_accounting.NeighboringRelation.ADD_OR_REMOVE_ONE,
}
_RENYI_ORDERS = (
    *(1 + n / 4 for n in range(1, 20)),
    *range(6, 20),
    *(20, 22, 25, 28, 32, 40, 48, 64, 96, 128, 192, 256, 512, 1024, 2048),
)


class Steps(BaseModel, frozen=True, extra="forbid"):
    """So many steps of DP-SGD, with a sampling `rate` and a `noise` multiplier."""

    rate: Annotated[float, Field(gt=0, le=1)]
    noise: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    count: Annotated[int, Field(ge=0)]
    relation: Literal["replace", "add or remove"] = "replace"
    """How neighbouring data sets differ in one sample. Only stored runs have the second."""

    def times(self, count: int) -> "Steps":
        """Return another number of such steps."""
        return self.model_copy(update={"count": count})


def epsilon(spent: Iterable[Steps], delta: float) -> float:
    """Return the ε of all these steps together.

    >>> round(epsilon([Steps(rate=0.01, noise=4, count=10_000)], 1e-5), 1)
    2.0
    """
    return _epsilon(tuple(steps for steps in spent if steps.count), delta)


@lru_cache(maxsize=4096)
def _epsilon(spent: tuple[Steps, ...], delta: float) -> float:
    stored = [steps for steps in spent if steps.relation != "replace"]
    promised = _renyi_epsilon(stored, delta) if stored else 0.0
    if len(stored) == len(spent):
        return promised
    # The points resolve the narrowest step's loss, as far as the widest one's range allows.
    widest = max(20 / steps.noise + 2 / steps.noise**2 for steps in spent)
    interval = max(min(map(_loss_deviation, spent)) / 10, widest / _MOST_POINTS)
    parts = (_step(steps.times(1), interval).self_compose(steps.count) for steps in spent)
    whole = reduce(lambda first, second: first.compose(second), parts)
    return max(float(whole.get_epsilon_for_delta(delta)), promised)


def _loss_deviation(steps: Steps) -> float:
    """Return roughly the standard deviation of one step's privacy loss."""
    sampled = 2 * steps.rate * math.sqrt(math.sinh(min(steps.noise**-2, 100)))
    return min(sampled, 2 / steps.noise)


@lru_cache(maxsize=256)
def _step(step: Steps, interval: float) -> Any:
    return from_gaussian_mechanism(
        step.noise,
        value_discretization_interval=interval,
        sampling_prob=step.rate,
        neighboring_relation=_RELATIONS[step.relation],
    )


def _renyi_epsilon(spent: list[Steps], delta: float) -> float:
    """Return the total that stored steps were given, by the Rényi accountant."""
    accountant = dp_accounting.rdp.RdpAccountant(_RENYI_ORDERS)
    logging.getLogger("absl").setLevel(logging.ERROR)  # It warns of each order that it leaves out.
    for steps in spent:
        noise = dp_accounting.GaussianDpEvent(steps.noise)
        accountant.compose(dp_accounting.PoissonSampledDpEvent(steps.rate, noise), steps.count)
    return float(accountant.get_epsilon(delta))


@lru_cache(maxsize=4096)
def noise_multiplier(rate: float, count: int, target: float, delta: float) -> float:
    """Return the least noise multiplier, to a thousandth, with which the steps stay in `target`."""

    def excess(logarithm: float) -> float:
        return epsilon([Steps(rate=rate, noise=math.exp(logarithm), count=count)], delta) - target

    high = 0.0
    while excess(high) > 0:
        high += 1
    low = high - 1
    while excess(low) <= 0:
        if math.exp(low) < _LEAST_NOISE:
            return math.exp(low)
        low -= 1
    found = brentq(excess, low, high, xtol=_TOLERANCE / 4)
    while excess(found) > 0:
        found += _TOLERANCE / 4
    return math.exp(found)
