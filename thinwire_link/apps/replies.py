"""Presents a round's decoded updates to a user's strategy as it would get them uncompressed."""

from typing import Any

import numpy as np
from flwr.app import Message, RecordDict
from numpy.typing import NDArray

from thinwire_link.apps.first_model import wrapped
from thinwire_link.common.records import HANDED_OVER, Weights
from thinwire_link.protocol import frames
from thinwire_link.protocol.channel import Decoded
from thinwire_link.protocol.damping import dot
from thinwire_link.protocol.feedback import clipped
from thinwire_link.protocol.link import Link

_CLIPPING_NORM = "clipping_norm"
"""Flower's name for it, in a message's config and as an attribute of a strategy."""
_ROUNDING = 1 - 1e-5


def clipping_bound(strategy: Any, message: Message) -> float | None:
    """Return the norm to which the app clips the update for a message, if it does.

    A norm that the server adapts to the updates is not passed on, as it would then only shrink.
    """
    norms = [config.get(_CLIPPING_NORM) for config in message.content.config_records.values()]
    fixed = [part for part in wrapped(strategy) if not hasattr(part, "target_clipped_quantile")]
    norms += [vars(part).get(_CLIPPING_NORM) for part in fixed]
    return next((float(n) for n in norms if isinstance(n, int | float) and n > 0), None)


class Replies:
    """Turns a round's changes into the strategy's `model` plus each change, or into that change.

    It also gathers the signs that an app's replies are no models, though the link takes them so.
    """

    def __init__(self, link: Link, model: Weights) -> None:
        self._link = link
        self._model = model
        self._count = self._unlike = 0
        self._unlike_sum: list[NDArray] = []

    def arrays(
        self, content: RecordDict, held: Weights, decoded: Decoded, bound: float | None
    ) -> Weights:
        """Return the arrays for the reply of a node that `held` a model, within a norm `bound`."""
        link = self._link
        self._count += 1
        needs_no_base = link.replies != "models" or link.down.is_identity or HANDED_OVER in content
        if decoded.whole and needs_no_base:
            return decoded.whole
        change = self._clipped(decoded.change, held, _ROUNDING * bound) if bound else decoded.change
        if link.replies != "models" or frames.note(content, frames.UNLIKE, bool):
            new = [change[name] for name in link.layout.coded(held)]
            old = self._unlike_sum
            self._unlike_sum = [a + b for a, b in zip(old, new, strict=True)] if old else new
            self._unlike += 1
        if link.replies == "models":
            return link.layout.applied(self._model, change)
        bypassing = link.layout.bypassing(held)
        steps = change | {name: _less(change.get(name, a), a) for name, a in bypassing.items()}
        return {name: np.asarray(steps[name], array.dtype) for name, array in held.items()}

    def _clipped(self, change: Weights, held: Weights, bound: float) -> Weights:
        """Scale all floats of a change down together, if its norm is over `bound`."""
        exact = self._link.layout.exact
        floats = [name for name in change if held[name].dtype.kind == "f"]
        steps = [change[name] - held[name] if name in exact else change[name] for name in floats]
        pairs = zip(floats, clipped(steps, bound), strict=True)
        return change | {n: np.asarray(held[n] + step) if n in exact else step for n, step in pairs}

    @property
    def seem_changes(self) -> bool:
        """Whether most replies were closer to zero than to the model that their nodes had got."""
        return 2 * self._unlike > self._count

    def were_averaged(self, result: Weights) -> bool:
        """Whether the strategy's result is about the mean of the replies."""
        mean = [total / self._unlike for total in self._unlike_sum]
        if not mean:
            return False
        step = self._link.layout.differences(result, self._model)
        if self._link.replies == "models":
            return 0.5 * dot(mean, mean) <= dot(step, mean) <= 1.5 * dot(mean, mean)
        coded = self._link.layout.coded(result).values()
        error = [array - part for array, part in zip(coded, mean, strict=True)]
        unexplained = [a - b for a, b in zip(step, mean, strict=True)]
        return dot(error, error) < min(dot(step, step), dot(unexplained, unexplained)) / 4


def _less(array: NDArray, other: NDArray) -> NDArray:
    return np.asarray(array ^ other if array.dtype.kind == "b" else array - other)
