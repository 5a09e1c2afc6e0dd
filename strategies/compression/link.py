"""The settings that both ends of a link share."""

from dataclasses import dataclass, field

from strategies.compression.channel import Channel
from strategies.compression.codec import Codec
from strategies.compression.feedback import Feedback
from strategies.compression.floats import Uncompressed
from strategies.randomness import derive_seed


@dataclass(frozen=True, kw_only=True)
class Link:
    """The codec of each direction. `exact` names arrays that no codec may touch."""

    uplink: Codec = field(default_factory=Uncompressed)
    downlink: Codec = field(default_factory=Uncompressed)
    error_feedback: Feedback = "auto"
    exact: frozenset[str] = frozenset()
    seed: int = 0

    @property
    def up(self) -> Channel:
        """From a node to the server."""
        return Channel(self.uplink, self.error_feedback, self.exact)

    @property
    def down(self) -> Channel:
        """From the server to every node."""
        return Channel(self.downlink, self.error_feedback, self.exact)

    def up_seed(self, server_round: int, shard: int) -> int:
        """Return the codec's seed for one node's update."""
        return derive_seed(self.seed, "uplink", server_round, shard)

    def down_seed(self, version: int) -> int:
        """Return the codec's seed for the step that leads to a version of the shared model."""
        return derive_seed(self.seed, "downlink", version)
