"""The settings that all devices of a run share."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from strategies.consensus.peer.mixing import Mixing, plain_mean
from thinwire_link import Link
from thinwire_link.common.randomness import derive_seed


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The settings of a `Device`. Packets use the `link`'s uplink codec.

    `step` scales the weights that `mixing` gives. A neighbour's model is mixed if it is at most
    `max_lag` rounds old, and a device keeps `max_copies` replicas. With `hand_over` it copies a
    finished neighbour's model. `gradient_steps` is CFA-GE's μ_g for each array, `smoothing` its ρ.
    """

    link: Link = field(default_factory=Link)
    mixing: Mixing = plain_mean
    step: float = 1.0
    max_lag: int = 0
    max_copies: int = 16
    hand_over: bool = False
    gradient_steps: Mapping[str, float] = field(default_factory=dict)
    smoothing: float = 0.99

    def link_of(self, shard: int) -> Link:
        """Return the link on which a shard publishes: a downlink, with noise of its own."""
        seed = derive_seed(self.link.seed, "peer", shard=shard)
        return replace(self.link, downlink=self.link.uplink, seed=seed, among_peers=True)
