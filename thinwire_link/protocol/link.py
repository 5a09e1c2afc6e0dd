"""The settings that both ends of a link share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from numpy.typing import NDArray

from thinwire_link.codecs.catalog import spell
from thinwire_link.codecs.codec import Codec
from thinwire_link.codecs.context import CodecContext
from thinwire_link.codecs.floats import Uncompressed
from thinwire_link.codecs.lowrank.budget import Auto, Filling
from thinwire_link.codecs.summable import Summable
from thinwire_link.common.errors import InputError
from thinwire_link.common.randomness import derive_seed
from thinwire_link.common.records import Weights
from thinwire_link.entropy.wire import Reader, sized
from thinwire_link.protocol.channel import Channel
from thinwire_link.protocol.damping import dot
from thinwire_link.protocol.feedback import FeedbackMode
from thinwire_link.protocol.frames import MAX_HEADER
from thinwire_link.protocol.layout import ModelLayout, Pairs
from thinwire_link.protocol.steering import UPLINK_RADIUS

ReplyKind = Literal["models", "changes", "gradients"]


@dataclass(frozen=True, kw_only=True)
class Link:
    """The settings of a compressed link, which the server and the nodes share.

    Args:
        uplink: The codec from a node to the server.
        downlink: The codec from the server to the nodes.
        error_feedback: `auto`, `on`, `off`, or the residual's weight from 0 to 1.
        exact: The names of arrays that bypass the codecs, such as batch-norm statistics.
        seed: The seed from which the codecs' rounding noise derives.
        frozen: The names of arrays that training leaves alone. They travel only to a node that
            lacks them, and count neither as uncompressed bytes nor in a budget's `ratio`.
        rounds: The length of the run, for `auto` and for codecs with a schedule.
        patience: The rounds without a better score that end the run, for `auto`.
        allowance: The longest frame that `auto` may make, because of a device's allowance.
        record_rates: Whether each update's ideal rates and distortion are reported.
        statistics: The names of each batch-norm layer's mean and variance. They bypass the codecs,
            but `budget` quantizes them where they would take over a fifth of its bytes.
        replies: What the app's nodes reply with: trained `models`, their `changes` (the trained
            model less the one received), or `gradients`, which stands for anything else.
        own_uplinks: At the server: the codecs of the shards that have another than `uplink`.
        common_uplink: At such a shard: the codec of the others.
        secure: Whether updates travel only masked, by secure aggregation.
        private: Whether updates carry privacy noise. A lookahead would feed a node its own, so
            there is none.
        among_peers: Whether it joins the devices of a consensus.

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
    patience: int = 0
    allowance: int = 0
    record_rates: bool = False
    statistics: Pairs = ()
    replies: ReplyKind = "models"
    own_uplinks: Mapping[int, Codec] = field(default_factory=dict, compare=False, repr=False)
    common_uplink: Codec | None = None
    secure: bool = False
    private: bool = False
    among_peers: bool = False

    @cached_property
    def layout(self) -> ModelLayout:
        """The settings `exact`, `frozen` and `statistics` together."""
        return ModelLayout(frozenset(self.exact), frozenset(self.frozen), self.statistics)

    def with_layout(self, layout: ModelLayout) -> "Link":
        """Return the link for a model with this layout."""
        return replace(self, **vars(layout))

    def with_uplink(self, own: Codec) -> "Link":
        """Return the link of a node that has a codec of its own. The downlink stays as it is."""
        return replace(self, uplink=own, common_uplink=self.common_uplink or self.uplink)

    @cached_property
    def up(self) -> Channel:
        """The channel from a node to the server."""
        context = CodecContext(rounds=self.rounds, patience=self.patience, allowance=self.allowance)
        return Channel(self.uplink, self.layout, context).given(among_peers=self.among_peers)

    @cached_property
    def down(self) -> Channel:
        """The channel from the server to the nodes."""
        return replace(self.up, codec=self.downlink)

    @property
    def is_lossless(self) -> bool:
        """Whether neither direction is compressed."""
        return self.up.is_identity and self.down.is_identity

    @property
    def formats(self) -> str:
        """A text that links share if each can read the other's payloads."""
        codecs = (self.uplink, self.downlink)
        texts = ("budget" if isinstance(c, Filling) else spell(c) for c in codecs)
        return " ".join(text or type(c).__name__ for text, c in zip(texts, codecs, strict=True))

    @property
    def summable(self) -> Summable | None:
        """The uplink's codec, if it is `summable`. All nodes then have the same factors."""
        codec = self.common_uplink or self.uplink
        return codec if isinstance(codec, Summable) else None

    def up_for(self, memory: bytes, *, lossless: bool = False) -> Channel:
        """Return the channel for the update of a node whose replica has this `memory`."""
        if lossless:
            return replace(self.up, codec=Uncompressed())
        of_downlink, of_summable = self._split(memory)
        if self.uplink == self.summable:
            return self.up.given(memory=of_summable)
        same_kind = type(self.uplink) is type(self.downlink)
        same_kind |= self.up.has_budget and self.down.has_budget
        return self.up.given(memory=of_downlink) if same_kind else self.up

    def down_for(self, memory: bytes) -> Channel:
        """Return the channel for a step of a replica that has this `memory`."""
        return self.down.given(memory=self._split(memory)[0])

    def _split(self, memory: bytes) -> tuple[bytes, bytes]:
        """Return the parts of a replica's memory for the downlink and for a `summable` uplink."""
        if not memory or self.summable in (None, self.downlink):
            return memory, memory
        reader = Reader(memory)
        of_summable = bytes(reader.sized())
        return bytes(reader.rest()), of_summable

    def memory_after(self, old: bytes, of_downlink: bytes, step: list[NDArray], seed: int) -> bytes:
        """Return a replica's memory after a step. `summable` learns from any downlink's steps."""
        if self.summable is None or self.summable == self.downlink:
            return of_downlink
        return sized(self.summable.learn(step, self._split(old)[1], seed)) + of_downlink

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
        """Return the model that a node trains: `shared`, plus a share of the node's residual.

        With this *lookahead*, a node does not learn again what it has not yet been able to send.
        Its residual then stays bounded however little is sent. The share is the codec's attribute
        `lookahead`. Statistics that training gathers would not fit the shared model, so a model
        with batch norm gets the lookahead only if they are `measured` on the shared model.
        """
        layout = self.layout
        share = getattr(self.uplink, "lookahead", 0)
        gathered = layout.exact - layout.frozen - (layout.statistic_names if measured else set())
        if not (share and residual) or self.error_feedback != "auto":
            return shared
        if gathered or self.private or self.replies == "gradients":
            return shared
        share *= self.counted_share(shared, residual)
        return layout.moved(shared, (share * array for array in residual))

    def counted_share(self, shared: Weights, residual: list[NDArray]) -> float:
        """Return the share of a residual that a lookahead counts.

        Far from the shared model, training would feed the node's own drift. So under a budget, a
        residual counts only up to `UPLINK_RADIUS` times the model's norm.
        """
        reach = self._reach(shared, UPLINK_RADIUS) if self.up.has_budget else 0
        return reach / max(math.sqrt(dot(residual, residual)), reach) if reach else 1.0

    def most_unsent(self, codec: Codec, model: Weights, radius: float) -> float:
        """Return the norm that a sender should at most leave unsent. Only `auto` has a limit."""
        return (self._reach(model, radius) if isinstance(codec, Auto) else 0) or math.inf

    def _reach(self, model: Weights, radius: float) -> float:
        """Return `radius` times a model's norm, or 0 if batch norm makes that norm meaningless."""
        weights = [] if self.statistics else list(self.layout.coded(model).values())
        return radius * math.sqrt(dot(weights, weights))

    def check_fits(self, model: Weights, header: int = MAX_HEADER) -> None:
        """Raise `InputError` if either direction cannot carry changes of this model."""
        for name, channel in (("uplink", self.up), ("downlink", self.down)):
            if isinstance(channel.codec, Auto) and self.error_feedback in ("off", 0):
                raise InputError(f"{name}: auto steers by the residual, so it needs error feedback")
            try:
                channel.given(overhead=header).check_fits(model)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None

    def up_seed(self, server_round: int, shard: int) -> int:
        """Return the codec's seed for one node's update. Summable ones must all have the same."""
        if self.uplink == self.summable:
            return self.down_seed(server_round)
        return derive_seed(self.seed, "uplink", server_round, shard)

    def down_seed(self, version: int, shard: int | None = None) -> int:
        """Return the codec's seed for the step to a version of the shared model, or a shard's."""
        if shard is None:
            return derive_seed(self.seed, "downlink", version)
        return derive_seed(self.seed, "mirror", version, shard)
