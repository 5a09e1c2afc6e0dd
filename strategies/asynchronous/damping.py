"""Damping for an asynchronous server, whose nodes' lagging replicas can make it oscillate."""

from numpy.typing import NDArray

from strategies.aggregation import WeightedMean
from thinwire_link import ModelLayout
from thinwire_link.common.records import Weights
from thinwire_link.common.saving import Saved
from thinwire_link.protocol.damping import Damper, without_repeat


class ModelDamper(Saved):
    """Applies a `Damper` to the server's model. A cycle, of one update per node, counts as a round.

    The change is that of the server's model over the cycle. What was sent is the change of the mean
    of the nodes' replicas, one cycle earlier, since their updates take that long. When the gain is
    cut, the server goes back to that mean.
    """

    SAVED = {
        "damper": "_damper",
        "cycle": "_cycle",
        "model": "_model",
        "held": "_held",
        "mean_sent": "_mean_sent",
        "change": "_change",
        "sent": "_sent",
    }

    def __init__(self, layout: ModelLayout, initial: Weights) -> None:
        self._layout = layout
        self._damper = Damper()
        self._cycle = 1
        self._model = self._held = initial
        self._mean_sent = WeightedMean(initial)
        self._change: list[NDArray] = []
        self._sent: list[NDArray] = []

    def note_sent(self, replica: Weights) -> None:
        """Note the model that a node has been brought to."""
        self._mean_sent.add(replica, 1)

    def without_repeat(self, change: Weights, model: Weights, replica: Weights) -> Weights:
        """Return a change less what repeats the way from its node's `replica` to the `model`."""
        coded = self._layout.coded(change)
        new = without_repeat(list(coded.values()), self._layout.differences(model, replica))
        return change | dict(zip(coded, new, strict=True))

    def damped(self, before: Weights, after: Weights, cycle: int) -> Weights:
        """Return the server's next model: `after`, unless the gain is below 1."""
        layout = self._layout
        gain = self._damper.gain
        model = after if gain == 1 else after | layout.coded(layout.stepped(before, after, gain))
        if cycle == self._cycle or not self._mean_sent.total_weight:
            return model
        held = layout.stepped(model, self._mean_sent.result(), 1)
        if self._change:
            self._damper = self._damper.after_sending(self._change, self._sent)
        self._sent = layout.differences(held, self._held)
        self._change = [change / gain for change in layout.differences(model, self._model)]
        self._damper = self._damper.before_sending(self._change)
        if self._damper.gain < gain:
            model = model | layout.coded(held)
        self._cycle = cycle
        self._model = model
        self._held = held
        self._mean_sent = WeightedMean(model)
        return model
