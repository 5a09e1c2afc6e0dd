"""How a node turns its app's reply into a frame."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from flwr.app import ArrayRecord, Context, Message, RecordDict

from thinwire_link.common import records
from thinwire_link.common.records import Weights
from thinwire_link.link import Link
from thinwire_link.protocol import app_arrays, frames, node_state
from thinwire_link.protocol.damping import dot
from thinwire_link.protocol.frames import DownFrame, UpFrame
from thinwire_link.secure import node as secure


@dataclass(frozen=True)
class NodeSettings:
    """The link, the model's key in a message, and the model's layout."""

    link: Link
    key: str
    like: Weights
    app_dtypes: dict[str, str] | None = None

    def for_app(self, model: Weights) -> ArrayRecord:
        return app_arrays.for_app(model, self.app_dtypes or {})

    def from_app(self, model: Weights | None) -> Weights:
        if model is not None and self.app_dtypes is not None:
            model = app_arrays.for_link(model, self.app_dtypes, self.like)
        return records.checked(model, self.like)


def _model_in(content: RecordDict, settings: NodeSettings) -> tuple[str, Weights]:
    """Return the key of the model in an app's reply, and that model."""
    keys = [name for name, record in content.items() if isinstance(record, ArrayRecord)]
    fitting = [name for name in keys if set(content[name]) == set(settings.like)]
    key = settings.key if settings.key in keys else next(iter(fitting or keys), settings.key)
    return key, settings.from_app(records.views(records.part(content, key, ArrayRecord)))


def withhold(
    reply: Message,
    settings: NodeSettings,
    frame: DownFrame,
    base: Weights,
    measured: Weights,
    context: Context,
) -> None:
    """Put public keys in place of the reply's model, which stays here until it can be masked."""
    key, model = _model_in(reply.content, settings)
    keys = secure.begin(settings.link, model | measured, base, frame.server_round, context)
    own = UpFrame(frame.server_round, shard_of(context), keys)
    reply.content = frames.with_frame(reply.content, own.to_bytes(), key=key)


def pack(
    reply: Message,
    settings: NodeSettings,
    frame: DownFrame,
    start: Callable[[], Weights],
    measured: Weights,
    bound: float | None,
    context: Context,
) -> None:
    """Put a frame in place of the reply's model, which was trained from the one of `start`."""
    base = start()
    link, state, content = settings.link, context.state, reply.content
    number, shard, exact = frame.server_round, shard_of(context), records.EXACT in content
    key, model = _model_in(content, settings)
    head = UpFrame(number, shard).to_bytes()
    up = link.up_for(node_state.data(state, "memory"), exact=exact)
    unlike = None
    if link.replies != "models" and not up.is_identity:
        model = {name: np.asarray(array + model[name]) for name, array in base.items()}
    elif settings.app_dtypes is not None:
        old, new = ([m[name] for name in up.coded(base)] for m in (base, model))
        unlike = True if 2 * dot(old, new) < dot(old, old) else None
        del old, new
    up = up.given(server_round=number, overhead=len(head), assisted=frame.assisted)
    change = up.change_of(model if exact else model | measured, base)
    reply.content = content = RecordDict({name: r for name, r in content.items() if name != key})
    del model, base  # Coding needs their memory.
    feedback, seed = node_state.feedback(state), link.up_seed(number, shard)
    sent = up.encode_change(change, feedback, seed, measure=link.record_rates, bound=bound)
    del change, feedback
    node_state.keep_data(
        state,
        unassisted=head + sent.unassisted if sent.unassisted else b"",
        update=head + sent.payload if frame.keep else b"",
    )
    node_state.keep_feedback(state, sent.feedback)
    reply.content = packed = frames.with_frame(content, head + sent.payload, key=key)
    frames.state(packed, frames.DISTORTION, sent.distortion)
    frames.state(packed, frames.REPLY_KEY, None if key == settings.key else key)
    frames.state(packed, frames.UNLIKE, unlike)


def shard_of(context: Context) -> int:
    """Return a number that sets this node's rounding noise apart from the others'."""
    given = str(context.node_config.get("partition-id"))
    return (int(given) if given.isdecimal() else context.node_id) % 2**62
