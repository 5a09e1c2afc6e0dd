"""Presents a round's decoded updates to a user's strategy as it would get them uncompressed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message
from numpy.typing import NDArray

from thinwire_link.apps.opening import wrapped
from thinwire_link.common.records import EXACT, Weights
from thinwire_link.link import Link
from thinwire_link.protocol import app_arrays, frames
from thinwire_link.protocol.channel import Received, clipped
from thinwire_link.protocol.damping import dot

_CLIPPING_NORM = "clipping_norm"
"""Flower's name for it, in a message's config and as an attribute of a strategy."""
_ROUNDING = 1 - 1e-5


def clipping_bound(strategy: Any) -> Callable[[Message], float | None]:
    """Return a function that finds the norm to which the app clips the update for a message.

    A norm that the server adapts to the updates is not passed on, as it would then only shrink.
    """

    def bound(message: Message) -> float | None:
        norms = [config.get(_CLIPPING_NORM) for config in message.content.config_records.values()]
        fixed = [part for part in wrapped(strategy) if not hasattr(part, "target_clipped_quantile")]
        norms += [vars(part).get(_CLIPPING_NORM) for part in fixed]
        return next((float(n) for n in norms if isinstance(n, int | float) and n > 0), None)

    return bound


@dataclass
class Replies:
    """Makes each reply the strategy's model `whole` plus the node's update, or the update."""

    link: Link
    whole: Weights
    app_dtypes: dict[str, str]
    bound: Callable[[Message], float | None]
    count: int = 0
    unlike: int = 0
    """How many were closer to zero than to the model that their nodes had received."""
    _sum: list[NDArray] = field(default_factory=list)

    def present(
        self, message: Message, reply: Message, held: Weights, got: Received
    ) -> ArrayRecord:
        """Return the arrays for a reply."""
        up, model, self.count = self.link.up, got.model, self.count + 1
        plain = up.is_identity and (self.link.replies != "models" or self.link.down.is_identity)
        if plain or EXACT in reply.content:
            return app_arrays.for_app(model, self.app_dtypes)
        change = got.change or up.difference(model, held)
        if bound := self.bound(message):
            coded, floats = up.coded(held), [n for n in held if held[n].dtype.kind == "f"]
            others = [name for name in floats if name not in coded]
            steps = clipped([*change, *(model[n] - held[n] for n in others)], _ROUNDING * bound)
            change, rest = steps[: len(coded)], zip(others, steps[len(coded) :], strict=True)
            model = model | {name: np.asarray(held[name] + step) for name, step in rest}
        if self.link.replies != "models" or frames.stated(reply.content, frames.UNLIKE, bool):
            self.unlike += 1
            self._sum = (
                [a + b for a, b in zip(self._sum, change, strict=True)] if self._sum else change
            )
        if self.link.replies == "models":
            moved = up.moved(self.whole, change)
            model = model | {name: moved[name] for name in up.coded(held)}
        else:
            coded_steps = dict(zip(up.coded(held), change, strict=True))
            model = {
                name: np.asarray(
                    coded_steps[name] if name in coded_steps else _less(model[name], old), old.dtype
                )
                for name, old in held.items()
            }
        return app_arrays.for_app(model, self.app_dtypes)

    @property
    def seem_changes(self) -> bool:
        """Whether most replies held nothing of the model that their nodes had received."""
        return 2 * self.unlike > self.count

    def were_averaged(self, result: Weights) -> bool:
        """Whether the strategy's result is about the mean of the replies."""
        up, mean = self.link.up, [total / self.unlike for total in self._sum]
        if not mean:
            return False
        step = up.difference(result, self.whole)
        if self.link.replies == "models":
            return 0.5 * dot(mean, mean) <= dot(step, mean) <= 1.5 * dot(mean, mean)
        error = [result[name] - part for name, part in zip(up.coded(result), mean, strict=True)]
        unexplained = [a - b for a, b in zip(step, mean, strict=True)]
        return dot(error, error) < min(dot(step, step), dot(unexplained, unexplained)) / 4


def _less(array: NDArray, other: NDArray) -> NDArray:
    return np.asarray(array ^ other if array.dtype.kind == "b" else array - other)
