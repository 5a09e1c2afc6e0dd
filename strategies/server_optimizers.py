"""Server optimizers: they take the nodes' aggregated update Δ as a negative gradient."""

from collections.abc import Callable
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from pydantic.dataclasses import dataclass

from thinwire_link.codecs.codec import Positive
from thinwire_link.common import notation
from thinwire_link.common.errors import InputError
from thinwire_link.common.records import Weights
from thinwire_link.common.saving import Saved

Decay = Annotated[float, Field(ge=0, lt=1, strict=True)]
_BETA = 0.7
_ASYNCHRONOUS_BETA = 0.4
_LARGEST_UPDATE = float(np.finfo(np.float32).max)
"""Updates are clipped to this, so that their squares and sums stay finite."""


@dataclass(frozen=True, kw_only=True)
class ServerOptimizer:
    """The base of the server optimizers, which all keep a momentum m ← βm + Δ.

    It holds only settings. `OptimizerState` holds the moments, and makes the steps.

    Args:
        beta: β. Compression and staleness delay Δ, and a high β turns a delay into oscillation.
            So `auto` is 0.7, and 0.4 for an asynchronous server.
    """

    beta: Decay | Literal["auto"] = "auto"

    def second_moment(self, old: NDArray | None, update: NDArray, share: float) -> NDArray | None:
        """Return an array's v after `share` of a round, or None if the optimizer has no v."""
        return None

    def step(self, momentum: NDArray, second_moment: NDArray | None, beta: float) -> NDArray:
        """Return what is added to an array, under the β that is in use."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Momentum(ServerOptimizer):
    """`momentum`: FedAvgM (Hsu et al., 2019). m ← βm + Δ, and w ← w + ηm.

    Args:
        lr: η. For `beta`, see `ServerOptimizer`.

    >>> state = OptimizerState(Momentum(beta=0.5))
    >>> [state.step({"w": np.array([w])}, {"w": np.ones(1)}) for w in (0.0, 1.0)]
    [{'w': array([1.])}, {'w': array([1.5])}]
    """

    lr: Positive = 1.0

    def step(self, momentum: NDArray, second_moment: NDArray | None, beta: float) -> NDArray:
        return np.asarray(self.lr * momentum)


@dataclass(frozen=True, kw_only=True)
class Adam(ServerOptimizer):
    """`adam`: FedAdam (Reddi et al., 2021). v ← β₂v + (1 − β₂)Δ², and w ← w + η(1 − β)m/(√v + τ).

    (1 − β)m is the paper's first moment. As there, v starts at τ², and has no bias correction.

    By default v starts at 0, and η and τ follow s: the root of an array's mean v, without zeros. A
    weight with √v = s then moves as under `Momentum`, and none more than twice as far. So a weight
    that a codec has seldom sent is not divided by a tiny v, and a low-rank step stays nearly so.

    Args:
        lr: η, or `auto` for (s + τ)/(1 − β).
        tau: τ, or `auto` for s.
        beta2: β₂. For `beta`, see `ServerOptimizer`.

    >>> state = OptimizerState(Adam())
    >>> state.step({"w": np.zeros(2)}, {"w": np.array([1.0, 7.0])})["w"].round(2)
    array([1.67, 5.83])
    """

    lr: Positive | Literal["auto"] = "auto"
    tau: Annotated[Positive, Field(le=_LARGEST_UPDATE)] | Literal["auto"] = "auto"
    beta2: Decay = 0.99

    def second_moment(self, old: NDArray | None, update: NDArray, share: float) -> NDArray:
        if old is None:
            old = np.full_like(update, 0 if self.tau == "auto" else self.tau**2)
        squared = np.square(update)
        return np.asarray(old + (1 - self.beta2**share) * self._change(old, squared))

    def _change(self, old: NDArray, squared: NDArray) -> NDArray:
        return np.asarray(squared - old)

    def step(self, momentum: NDArray, second_moment: NDArray | None, beta: float) -> NDArray:
        assert second_moment is not None
        typical = float(np.sqrt(second_moment.sum() / max(np.count_nonzero(second_moment), 1)))
        tau = typical if self.tau == "auto" else self.tau
        rate = typical + tau if self.lr == "auto" else self.lr * (1 - beta)
        # With τ = 0, the array has had no update yet.
        return np.asarray(rate * momentum / (np.sqrt(second_moment) + (tau or 1)))


@dataclass(frozen=True, kw_only=True)
class Yogi(Adam):
    """`yogi`: FedYogi (Reddi et al., 2021). It is `Adam` with v ← v + (1 − β₂)Δ² sign(Δ² − v).

    >>> Yogi(beta2=0.75).second_moment(np.array([9.0, 1.0]), np.array([2.0, 2.0]), 1)
    array([8., 2.])
    """

    def _change(self, old: NDArray, squared: NDArray) -> NDArray:
        return np.asarray(squared * np.sign(squared - old))


class OptimizerState(Saved):
    """The moments of an `optimizer`, in double precision, and the step that uses them.

    Unlike in the papers, a weight loses its momentum when its Δ is exactly 0, or when the last step
    has not reached the shared model there. A sparse codec holds a weight's updates back for many
    rounds and then sends their sum, which already overshoots and must not be repeated.
    """

    SAVED = {
        "momentum": "_momentum",
        "second_moment": "_second_moment",
        "last_model": "_last_model",
        "round_update": "_round_update",
        "round_share": "_round_share",
    }

    def __init__(self, optimizer: ServerOptimizer, asynchronous: bool = False) -> None:
        default = _ASYNCHRONOUS_BETA if asynchronous else _BETA
        self.optimizer = optimizer
        self._asynchronous = asynchronous
        self.beta = default if optimizer.beta == "auto" else optimizer.beta
        self._last_model: Weights = {}
        self._momentum: Weights = {}
        self._second_moment: Weights = {}
        self._round_update: Weights = {}
        self._round_share = 0.0

    def step(self, model: Weights, differences: Weights, share: float = 1) -> Weights:
        """Return what to add to some of the `model`'s arrays, given the Δ of each.

        A step of an asynchronous server is a `share` of a round: it takes its Δ at once, with that
        share of βm, and m changes only when the shares add up to a round. So β means the same there
        as in synchronous rounds.
        """
        updates = {
            name: np.asarray(np.clip(array, -_LARGEST_UPDATE, _LARGEST_UPDATE))
            for name, array in differences.items()
            if array.size
        }
        if not self._asynchronous:  # There, the server's model takes every step in full.
            for name, momentum in self._momentum.items():
                self._momentum[name] = np.where(model[name] == self._last_model[name], 0, momentum)
            self._last_model = {name: model[name] for name in updates}
        for name, update in updates.items():
            self._round_update[name] = np.asarray(update + self._round_update.get(name, 0))
        self._round_share += share
        steps = {}
        for name, direction in self._with_momentum(updates, share).items():
            old = self._second_moment.get(name)
            new = self.optimizer.second_moment(old, updates[name] / share, share)
            if new is not None:
                self._second_moment[name] = new
            steps[name] = self.optimizer.step(direction, new, self.beta)
        if round(self._round_share, 9) >= 1:
            self._momentum = self._with_momentum(self._round_update, 1)
            self._round_update = {}
            self._round_share = max(round(self._round_share - 1, 9), 0.0)
        return steps

    def _with_momentum(self, updates: Weights, share: float) -> Weights:
        """Return Δ + `share` · βm, and 0 where Δ is 0."""
        return {
            name: np.where(update, update + share * self.beta * self._momentum.get(name, 0), 0)
            for name, update in updates.items()
        }

    def drop_momentum(self) -> None:
        """Forget the updates so far, because the model has been replaced."""
        self._momentum = {}
        self._round_update = {}
        self._round_share = 0.0


SERVER_OPTIMIZERS: dict[str, Callable[..., ServerOptimizer | None]] = {
    "none": lambda: None,
    "momentum": Momentum,
    "adam": Adam,
    "yogi": Yogi,
}
"""The values of the setting `server-optimizer`."""


def parse(optimizer: ServerOptimizer | str | None) -> ServerOptimizer | None:
    """Return the optimizer that a text names, or the one that is given. `none` gives None.

    >>> parse("momentum(beta=0.9)"), parse("none")
    (Momentum(beta=0.9, lr=1.0), None)
    """
    found = (
        notation.build(optimizer, SERVER_OPTIMIZERS) if isinstance(optimizer, str) else optimizer
    )
    if not isinstance(found, ServerOptimizer | None):
        raise InputError(f"{optimizer!r} is no server optimizer, such as momentum, adam or yogi")
    return found
