"""The settings that both ends of a link share."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from numpy.typing import NDArray

from thinwire_link.codecs.codec import Codec
from thinwire_link.codecs.floats import Uncompressed
from thinwire_link.codecs.summable import Summable
from thinwire_link.common.errors import InputError
from thinwire_link.common.randomness import derive_seed
from thinwire_link.common.records import Weights
from thinwire_link.common.stepping import stepped
from thinwire_link.protocol.channel import Channel
from thinwire_link.protocol.feedback import FeedbackMode
from thinwire_link.protocol.frames import MAX_HEADER
from thinwire_link.protocol.statistics import Pairs

Replies = Literal["models", "changes", "gradients"]


@dataclass(frozen=True, kw_only=True)
class Link:
    """The settings of a compressed link, which the server and the nodes share.

    Args:
        uplink: The codec from a node to the server.
        downlink: The codec from the server to the nodes.
        error_feedback: `auto`, `on`, `off`, or the residual's weight from 0 to 1.
        exact: The names of arrays that bypass the codecs, such as batch-norm statistics.
        seed: The seed from which the codecs' rounding noise derives.
        frozen: Those of `exact` that training leaves alone. They travel only to a node that lacks
            them, and count neither as uncompressed bytes nor in a budget's `ratio`.
        rounds: The length of the run, for codecs with a schedule.
        record_rates: Whether each update's ideal rates and distortion are reported.
        statistics: The names of each batch-norm layer's mean and variance. They count as `exact`,
            but `budget` quantizes them where they would take over a fifth of its bytes.
        replies: What the app's nodes reply with: trained `models`, their `changes` (the trained
            model less the one received), or `gradients`, which stands for anything else.
        own_uplinks: At the server: the codecs of the shards that have another than `uplink`.
        common_uplink: At such a shard: the codec of the others.
        secure: Whether updates travel only masked, by secure aggregation.
        noisy: Whether updates carry privacy noise. A lookahead would feed a node its own, so there
            is none.

    >>> from thinwire_link import parse
    >>> link = Link(uplink=parse("budget(bytes=800)"), exact=frozenset({"norm.running_var"}))
    >>> link.up.is_identity, link.down.is_identity
    (False, True)
    """

    uplink: Codec = field(default_factory=Uncompressed)
    downlink: Codec = field(default_factory=Uncompressed)
    error_feedback: FeedbackMode = "auto"
    exact: frozenset[str] = frozenset()
    seed: int = 0
    frozen: frozenset[str] = frozenset()
    rounds: int = 0
    record_rates: bool = False
    statistics: Pairs = ()
    replies: Replies = "models"
    own_uplinks: Mapping[int, Codec] = field(default_factory=dict, compare=False, repr=False)
    common_uplink: Codec | None = None
    secure: bool = False
    noisy: bool = False

    def __post_init__(self) -> None:
        names = {name for pair in self.statistics for name in pair}
        object.__setattr__(self, "exact", frozenset(self.exact) | names)

    @property
    def up(self) -> Channel:
        """The channel from a node to the server."""
        return self._channel(self.uplink)

    @property
    def down(self) -> Channel:
        """The channel from the server to the nodes."""
        channel, uplink = self._channel(self.downlink), self.common_uplink or self.uplink
        if isinstance(uplink, Summable) and uplink != self.downlink:
            return replace(channel, follower=uplink)
        return channel

    def _channel(self, codec: Codec) -> Channel:
        known = {"exact": self.exact, "frozen": self.frozen, "statistics": self.statistics}
        channel = Channel(codec, self.error_feedback, **known)  # type: ignore[arg-type]
        return channel.given(rounds=self.rounds)

    def of_shard(self, shard: int) -> "Link":
        """Return the link as one node has it."""
        return self.with_uplink(own) if (own := self.own_uplinks.get(shard)) else self

    def with_uplink(self, own: Codec) -> "Link":
        """Return the link of a node that has a codec of its own. The downlink stays as it is."""
        return replace(self, uplink=own, common_uplink=self.common_uplink or self.uplink)

    def up_for(self, memory: bytes, *, exact: bool = False) -> Channel:
        """Return the channel for one update. Only a like codec can use the downlink's `memory`."""
        if exact:
            return Channel(Uncompressed(), frozen=self.frozen)
        own, followed = (down := self.down).memories(memory)
        if isinstance(self.uplink, Summable):
            return self.up.given(memory=followed if down.follower else own)
        return self.up.given(memory=own) if type(self.uplink) is type(self.downlink) else self.up

    @property
    def measures_statistics(self) -> bool:
        """Whether nodes take batch-norm statistics on the shared model, if they can.

        Under a codec with a lookahead, that model lags too far behind those that they train.
        """
        lookahead = getattr(self.uplink, "lookahead", 0)
        return bool(self.statistics and lookahead) and self.replies == "models"

    def start_of_training(
        self, shared: Weights, residual: list[NDArray], *, measured: bool = False
    ) -> Weights:
        """Return the model that a node trains: the shared one, with the uplink's lookahead.

        Statistics that are gathered there would not fit the shared model. So a model with batch
        norm gets the lookahead only if they are `measured` on the shared model.
        """
        gathered = self.exact - self.frozen
        if measured:
            gathered -= {name for pair in self.statistics for name in pair}
        if gathered or self.noisy or self.replies == "gradients":
            return shared
        return self.up.with_lookahead(shared, residual)

    def echoed(self, held: Weights, own: Weights, weight: float) -> Weights:
        """Return the model that a node holds once it has added its `own` update, weighted."""
        return stepped(held, own, weight, statistics=self.exact) | {n: held[n] for n in self.frozen}

    def check_fits(self, model: Weights, header: int = MAX_HEADER) -> None:
        """Raise `InputError` if either direction cannot carry changes of this model."""
        for name, channel in (("uplink", self.up), ("downlink", self.down)):
            try:
                channel.given(overhead=header).check_fits(model)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None

    def up_seed(self, server_round: int, shard: int) -> int:
        """Return the codec's seed for one node's update. Summable ones must all have the same."""
        if isinstance(self.uplink, Summable):
            return self.down_seed(server_round)
        return derive_seed(self.seed, "uplink", server_round, shard)

    def down_seed(self, version: int, shard: int | None = None) -> int:
        """Return the codec's seed for the step to a version of the shared model, or a shard's."""
        if shard is None:
            return derive_seed(self.seed, "downlink", version)
        return derive_seed(self.seed, "mirror", version, shard)
