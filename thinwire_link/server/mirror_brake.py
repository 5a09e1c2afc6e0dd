"""The brake of `auto` for a downlink on which each node holds a model of its own."""

from numpy.typing import NDArray

from thinwire_link.common.averaging import WeightedMean
from thinwire_link.common.records import Weights
from thinwire_link.common.saving import Saved
from thinwire_link.common.stepping import stepped
from thinwire_link.protocol.channel import Channel
from thinwire_link.protocol.damping import Damper


class MirrorBrake(Saved):
    """Shows a `Damper` each turn of an asynchronous run as if it were a round.

    The change is that of the server's model over the turn. What was sent is the change of the mean
    of the models that nodes were given, one turn earlier: their answers take that long. A brake
    takes the server back to that mean.
    """

    SAVED = {
        "damper": "damper",
        "_turn": "_turn",
        "_model": "_model",
        "_held": "_held",
        "_given": "_given",
        "_change": "_change",
        "_sent": "_sent",
    }

    def __init__(self, channel: Channel, initial: Weights) -> None:
        self.damper = Damper()
        self._channel = channel
        self._turn = 1
        self._model = self._held = initial
        self._given = WeightedMean(initial)
        self._change: list[NDArray] = []
        self._sent: list[NDArray] = []

    def gave(self, mirror: Weights) -> None:
        """Note a model that a node was given."""
        self._given.add(mirror, 1)

    def steadied(self, before: Weights, after: Weights, turn: int) -> Weights:
        """Return the model to take in place of `after`, for a step from `before`."""
        gain, exact = self.damper.gain, {name: after[name] for name in self._channel.exact}
        model = stepped(before, after, gain) | exact
        if turn == self._turn or not self._given.total_weight:
            return model
        held, difference = self._given.result(), self._channel.difference
        if self._change:
            self.damper = self.damper.having_sent(self._change, self._sent)
        self._sent = difference(held, self._held)
        self._change = [change / gain for change in difference(model, self._model)]
        self.damper = self.damper.seeing(self._change)
        if self.damper.gain < gain:
            model = stepped(held, model, 0) | exact
        self._turn, self._model, self._held, self._given = turn, model, held, WeightedMean(model)
        return model
