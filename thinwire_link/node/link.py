"""A node's end of a link: it follows the server's frames, and encodes the node's updates."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
from flwr.app import ArrayRecord, Context, RecordDict
from numpy.typing import NDArray

from thinwire_link.common import records
from thinwire_link.common.errors import PayloadError
from thinwire_link.common.records import Weights
from thinwire_link.protocol import app_arrays, first_model, frames
from thinwire_link.protocol.damping import dot, without_repeat
from thinwire_link.protocol.feedback import ErrorFeedback, send_steered
from thinwire_link.protocol.frames import DownFrame, UpFrame
from thinwire_link.protocol.link import Link
from thinwire_link.protocol.replica import Replica
from thinwire_link.protocol.steering import UPLINK_RADIUS
from thinwire_link.protocol.store import NodeStore

PREFIX = "link."
MODEL = "model"


class NodeLink:
    """A node's end of a link, for one message. All that lasts longer is in `context.state`.

    Args:
        like: Arrays with the names, shapes and dtypes of the model.
        key: The key of the model in the app's messages.
        app_dtypes: Only for a user's app, whose replies are cast: the `dtypes` of `app_arrays`.
    """

    def __init__(
        self,
        context: Context,
        link: Link,
        like: Weights,
        key: str = records.ARRAYS,
        app_dtypes: dict[str, str] | None = None,
    ) -> None:
        self.store = NodeStore(context.state, PREFIX)
        self.link = link
        self.key = key
        self._like = like
        self._app_dtypes = app_dtypes
        given = str(context.node_config.get("partition-id"))
        self.shard = (int(given) if given.isdecimal() else context.node_id) % 2**62
        """A number that sets this node's rounding noise apart from the others'."""

    @cached_property
    def replica(self) -> Replica:
        """The node's replica of the server's model."""
        return self.store.replica(MODEL, {})

    def follow(self, frame: DownFrame, initial: Callable[[], Weights]) -> None:
        """Bring the replica to the frame's version, if need be from the node's `initial` model."""
        held = self.replica
        if frame.first or records.outline(held.model) != records.outline(self._like):
            held = self._first(frame, app_arrays.for_link(initial(), self._app_dtypes or {}))
            self.store.put_feedback(ErrorFeedback())
        if frame.echo:
            kept = UpFrame.from_bytes(self.store.notes("sent").get("update", b""))
            seed = self.link.up_seed(kept.server_round, kept.shard)
            change = self.link.up_for(held.memory).decode(kept.payload, held.model, seed).change
            held = held.echoed(self.link, self.link.layout.applied(held.model, change), frame.echo)
        self.store.put_replica(MODEL, held.follow(self.link, frame, self.shard))
        self.replica = self.store.replica(MODEL, {})  # As views, which take no memory of their own.

    def _first(self, frame: DownFrame, initial: Weights) -> Replica:
        model = {name: initial[name] for name in self._like if name in initial}
        if frame.first:
            model = first_model.unpack(frame.first, self._like, model)
        if records.outline(model) == records.outline(self._like):
            return Replica(model)
        if frame.whole is None:
            raise PayloadError("the node holds no model yet")
        return Replica(self._like)

    def start_of_training(self, *, measured: bool) -> Weights:
        """Return the model to train from. `measured` is as in `Link.start_of_training`."""
        residual = self.store.feedback().residual
        return self.link.start_of_training(self.replica.model, residual, measured=measured)

    def for_app(self, model: Weights) -> ArrayRecord:
        """Return a model as the app takes it."""
        return app_arrays.for_app(model, self._app_dtypes or {})

    def from_app(self, model: Weights) -> Weights:
        """Return a model that the app has made, or raise `PayloadError` if it is unusable."""
        if self._app_dtypes is not None:
            model = app_arrays.for_link(model, self._app_dtypes, self._like)
        return records.checked(model, self._like)

    def take_model(self, content: RecordDict) -> tuple[str, Weights]:
        """Take the model out of the app's reply, and return it with its key."""
        keys = [name for name, record in content.items() if isinstance(record, ArrayRecord)]
        fitting = [name for name in keys if set(content[name]) == set(self._like)]
        key = self.key if self.key in keys else next(iter(fitting or keys), self.key)
        model = self.from_app(records.views(records.part(content, key, ArrayRecord)))
        del content[key]
        return key, model

    def pack(
        self, content: RecordDict, frame: DownFrame, statistics: Weights, bound: float | None
    ) -> RecordDict:
        """Return the app's reply with a frame in place of its model, which `content` loses.

        Args:
            frame: The frame that asked for this update.
            statistics: Batch-norm statistics to send in place of those that training has gathered.
            bound: The norm that the update may have.
        """
        link = self.link
        head = UpFrame(frame.server_round, self.shard).to_bytes()
        lossless = records.HANDED_OVER in content
        up = link.up_for(self.replica.memory, lossless=lossless)
        up = up.given(server_round=frame.server_round, overhead=len(head), assisted=frame.assisted)
        key, model = self.take_model(content)
        base = self.start_of_training(measured=bool(statistics))
        if link.replies != "models" and not up.is_identity:
            model = {name: np.asarray(array + model[name]) for name, array in base.items()}
        is_model = link.replies == "models" or up.is_identity
        unlike = is_model and self._app_dtypes is not None and self._is_nearer_zero(model, base)
        feedback = self.store.feedback()
        up = up.given(budget=feedback.steering.budget)
        outgoing = up.outgoing(model if lossless else model | statistics, base)
        is_swamped = feedback.steering.is_swamped and link.error_feedback == "auto"
        if is_swamped and outgoing.differences and not self._has_seen(base, feedback.residual):
            new = without_repeat(outgoing.differences, feedback.residual)
            outgoing = replace(outgoing, differences=new)
        most = link.most_unsent(link.uplink, model, UPLINK_RADIUS)
        del model, base  # Coding needs their memory.
        seed = link.up_seed(frame.server_round, self.shard)
        mode = link.error_feedback
        sent = send_steered(
            up, outgoing, seed, feedback, mode, most, measure=link.record_rates, bound=bound
        )
        del outgoing, feedback
        self.store.put_feedback(sent.feedback)
        self.store.put(
            "sent",
            unassisted=head + sent.unassisted if sent.unassisted else b"",
            update=head + sent.payload if frame.keep else b"",
        )
        packed = frames.with_frame(content, head + sent.payload, key=key)
        frames.add_note(packed, frames.NEEDED, sent.feedback.steering.needed or None)
        frames.add_note(packed, frames.DISTORTION, sent.distortion)
        frames.add_note(packed, frames.REPLY_KEY, None if key == self.key else key)
        frames.add_note(packed, frames.UNLIKE, unlike or None)
        return packed

    def _has_seen(self, base: Weights, residual: list[NDArray]) -> bool:
        """Whether training from `base` had a lookahead on all of the residual."""
        shared = self.replica.model
        return base is not shared and self.link.counted_share(shared, residual) == 1

    def _is_nearer_zero(self, model: Weights, base: Weights) -> bool:
        """Whether a reply is closer to zero than to the model that it was trained from."""
        old, new = (list(self.link.layout.coded(each).values()) for each in (base, model))
        return 2 * dot(old, new) < dot(old, old)
