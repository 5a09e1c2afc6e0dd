"""The settings that both ends of a link share."""

from dataclasses import dataclass, field

from flwr.app import RecordDict

from thinwire_link.codecs.codec import Codec
from thinwire_link.codecs.floats import Uncompressed
from thinwire_link.common.errors import InputError
from thinwire_link.common.randomness import derive_seed
from thinwire_link.common.records import EXACT, Weights
from thinwire_link.common.stepping import stepped
from thinwire_link.protocol.channel import Channel
from thinwire_link.protocol.feedback import Feedback, Residual
from thinwire_link.protocol.frames import MAX_HEADER


@dataclass(frozen=True, kw_only=True)
class Link:
    """The codec of each direction. `exact` names arrays that no codec may touch.

    `frozen` names those of them that training leaves alone, for which a budget keeps no room.
    `rounds` is the length of the run, for codecs with a schedule. With `record_rates`, each
    update's ideal rates and distortion are reported.
    """

    uplink: Codec = field(default_factory=Uncompressed)
    downlink: Codec = field(default_factory=Uncompressed)
    error_feedback: Feedback = "auto"
    exact: frozenset[str] = frozenset()
    seed: int = 0
    frozen: frozenset[str] = frozenset()
    rounds: int = 0
    record_rates: bool = False

    @property
    def up(self) -> Channel:
        """From a node to the server."""
        return Channel(self.uplink, self.error_feedback, self.exact).given(rounds=self.rounds)

    @property
    def down(self) -> Channel:
        """From the server to every node."""
        return Channel(self.downlink, self.error_feedback, self.exact).given(rounds=self.rounds)

    def up_after(self, memory: bytes) -> Channel:
        """From a node that holds the downlink's memory, which only a like codec can use."""
        return self.up.given(memory=memory) if type(self.uplink) is type(self.downlink) else self.up

    def up_for(self, reply: RecordDict, memory: bytes) -> Channel:
        """Do as `up_after`, unless the reply's model must arrive exactly."""
        return Channel(Uncompressed()) if EXACT in reply else self.up_after(memory)

    def start_of_training(self, shared: Weights, residual: Residual) -> Weights:
        """Return the model that a node trains: ahead of the shared one, unless it has batch norm.

        Statistics that were gathered on a model that is ahead would not fit the shared one.
        """
        return shared if self.exact - self.frozen else self.up.ahead(shared, residual)

    def echoed(self, held: Weights, own: Weights, weight: float) -> Weights:
        """Return the model that a node holds once it has added its `own` update, weighted."""
        return stepped(held, own, weight, statistics=self.exact) | {n: held[n] for n in self.frozen}

    def check_fits(self, model: Weights, header: int = MAX_HEADER) -> None:
        """Raise `InputError` if either direction cannot carry changes of this model."""
        for name, channel in (("uplink", self.up), ("downlink", self.down)):
            try:
                channel.given(overhead=header).check_fits(model, self.frozen)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None

    def up_seed(self, server_round: int, shard: int) -> int:
        """Return the codec's seed for one node's update."""
        return derive_seed(self.seed, "uplink", server_round, shard)

    def down_seed(self, version: int, shard: int | None = None) -> int:
        """Return the codec's seed for the step to a version of the shared model, or a shard's."""
        if shard is None:
            return derive_seed(self.seed, "downlink", version)
        return derive_seed(self.seed, "mirror", version, shard)
