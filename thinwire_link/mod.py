"""The node's end of a compressed link: a Flower client mod."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Context, Error, Message, MessageType, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from thinwire_link.common import records
from thinwire_link.common.errors import InputError, PayloadError
from thinwire_link.common.flower_internals import make_message
from thinwire_link.common.records import Weights
from thinwire_link.link import Link
from thinwire_link.protocol import app_arrays, first_model, frames, legacy, node_state
from thinwire_link.protocol.feedback import ErrorFeedback
from thinwire_link.protocol.frames import DownFrame, UpFrame
from thinwire_link.protocol.handshake import Handshake
from thinwire_link.protocol.node_state import RESIDUAL, SHARED_MODEL
from thinwire_link.protocol.node_update import NodeSettings, pack, shard_of, withhold
from thinwire_link.replica import Replica
from thinwire_link.secure import node as secure

__all__ = ["RESIDUAL", "SHARED_MODEL", "CompressionMod", "shared_model"]

Arrays = ArrayRecord | Mapping[str, Any] | Sequence[Any]
"""A model as a record, as arrays or tensors by name, or as a list of them."""

_handshake = lru_cache(maxsize=1)(Handshake.from_bytes)


class CompressionMod:
    """A Flower client mod that decodes the server's frames, and compresses the app's updates.

    It serves a ClientApp of either of Flower's APIs, which sees plain arrays. All that the node
    remembers is in `context.state`: its `Replica` of the shared model, and the residual.

    Args:
        link: The link's settings. Without them, the server sends them in a handshake. A codec that
            is not built in has to be given here.
        initial: The first model, if the node can build or load it, or a function that returns it
            for a `Context`. Those of its arrays that are the server's are never sent.
        statistics: For a model with batch norm: a function that takes the shared model's record and
            the `Context`, and returns that model with statistics taken afresh on the node's data.
            Those are then sent in place of the statistics that training has gathered.

    >>> from flwr.clientapp import ClientApp
    >>> app = ClientApp(mods=[CompressionMod()])
    """

    def __init__(
        self,
        link: Link | None = None,
        initial: Arrays | Callable[[Context], Arrays | None] | None = None,
        *,
        statistics: Callable[[ArrayRecord, Context], Arrays] | None = None,
    ) -> None:
        self.link, self.statistics = link, statistics
        self.initial = initial if initial is None or callable(initial) else _weights(initial)

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        if kind := legacy.kind_of(message.content):
            return legacy.answer(
                kind, message, lambda m, key: self._answer(m, context, call_next, key)
            )
        if frames.LINK not in message.content:
            return call_next(message, context)
        if stage := frames.stated(message.content, frames.STAGE, int):
            return self._answer_stage(stage, message, context)
        return self._answer(message, context, call_next)

    def _answer_stage(self, stage: int, message: Message, context: Context) -> Message:
        """Answer one of the stages of secure aggregation that follow training."""
        try:
            if (settings := self._settings(b"", context)) is None:
                raise PayloadError("the link is new to it")
            request = frames.frame_of(message.content)
            reply = secure.answer(settings.link, stage, request, context.state)
        except PayloadError as error:
            return records.rejection(error, message)
        return Message(frames.with_frame(RecordDict(), reply), reply_to=message)

    def _answer(
        self, message: Message, context: Context, call_next: ClientAppCallable, key: str = ""
    ) -> Message:
        start, state = time.perf_counter(), context.state
        try:
            frame = DownFrame.from_bytes(frames.frame_of(message.content))
            if frame.probe:
                own = self._own(context)
                crcs = first_model.checksums(app_arrays.for_link(own, app_arrays.not_finite(own)))
                return Message(frames.with_frame(RecordDict(), b"".join(crcs)), reply_to=message)
            if (settings := self._settings(frame.handshake, context)) is None:
                refusal = Error(frames.NEEDS_HANDSHAKE, "the link is new to it")
                return Message(refusal, reply_to=message)
            shared = self._catch_up(settings, frame, context)
        except PayloadError as error:
            return Message(Error(frames.OUT_OF_STEP, str(error)), reply_to=message)
        except InputError as error:
            return records.failure(str(error), message)
        if frame.resend:
            stored = node_state.data(state, "unassisted")
            return Message(frames.with_frame(RecordDict(), stored), reply_to=message)
        link, key = settings.link, key or settings.key
        training = message.metadata.message_type.partition(".")[0] == MessageType.TRAIN
        measure = self.statistics if training and link.measures_statistics else None

        def start_of_training() -> Weights:
            residual = node_state.feedback(state).residual if training else []
            return link.start_of_training(shared, residual, measured=bool(measure))

        given = settings.for_app(start_of_training())
        seconds = time.perf_counter() - start
        measured = _weights(measure(settings.for_app(shared), context)) if measure else None
        content = frames.with_model(message.content, given, key=key)
        del given
        reply = call_next(make_message(message.metadata, content), context)
        del content
        if reply.has_error() or not training or records.NO_UPDATE in reply.content:
            return reply
        start = time.perf_counter()
        try:
            measured = measured and settings.from_app(measured)
            kept = (
                {n: measured[n].copy() for pair in link.statistics for n in pair}
                if measured
                else {}
            )
            del measured
            if link.secure or frames.stated(message.content, frames.STAGE, int) is not None:
                withhold(reply, settings, frame, start_of_training(), kept, context)
                return reply
            bound = frames.stated(message.content, frames.BOUND, float)
            pack(reply, settings, frame, start_of_training, kept, bound, context)
        except (PayloadError, InputError) as error:
            return records.rejection(error, message)
        frames.state(reply.content, frames.SECONDS, seconds + time.perf_counter() - start)
        return reply

    def _own(self, context: Context) -> Weights:
        found = self.initial(context) if callable(self.initial) else self.initial
        return {} if found is None else _weights(found)

    def _settings(self, given: bytes, context: Context) -> NodeSettings | None:
        if text := given or node_state.data(context.state, "introduction"):
            handshake = _handshake(text)
            link = handshake.link(self.link)
            node_state.keep_data(context.state, introduction=text)
            return NodeSettings(link, handshake.key, handshake.like(), handshake.app_dtypes)
        if self.link is None or not (own := self._own(context)):
            return None
        return NodeSettings(self.link, records.ARRAYS, own)

    def _catch_up(self, settings: NodeSettings, frame: DownFrame, context: Context) -> Weights:
        """Bring the node's replica to the frame's version, and return its model."""
        link, like, state = settings.link, settings.like, context.state
        held = node_state.replica(state)
        if held is None or frame.first or records.layout(held.model) != records.layout(like):
            own = app_arrays.for_link(self._own(context), settings.app_dtypes or {})
            own = {name: own[name] for name in like if name in own}
            if frame.first:
                own = first_model.unpack(frame.first, like, own)
            built = records.layout(own) == records.layout(like)
            if not built and frame.whole is None:
                raise PayloadError("the node holds no model yet")
            held = Replica(own if built else like)
            node_state.keep_feedback(state, ErrorFeedback())
        if frame.echo:
            kept = UpFrame.from_bytes(node_state.data(state, "update"))
            seed = link.up_seed(kept.server_round, kept.shard)
            own = link.up_for(held.memory).receive(kept.payload, held.model, seed)
            held = replace(held, model=link.echoed(held.model, own, frame.echo))
        node_state.keep_replica(state, held.follow(link, frame, shard_of(context)))
        return records.views(records.part(state, SHARED_MODEL, ArrayRecord))


def shared_model(context: Context) -> Weights:
    """Return the model that the server holds. The one that a node trains has a lookahead on it.

    Args:
        context: The context of a ClientApp behind `CompressionMod`, once it has had a message.

    >>> import numpy as np
    >>> context = Context(1, 7, {}, RecordDict(), {})
    >>> node_state.keep_replica(context.state, Replica({"w": np.ones(2)}))  # As the mod does.
    >>> shared_model(context)
    {'w': array([1., 1.])}
    """
    model = records.from_record(context.state.array_records[SHARED_MODEL])
    text = node_state.data(context.state, "introduction")
    dtypes = (_handshake(text).app_dtypes if text else None) or {}
    return model | {name: model[name].view(dtype) for name, dtype in dtypes.items()}


def _weights(model: Arrays) -> Weights:
    if isinstance(model, ArrayRecord):
        return records.views(model)
    named = model.items() if isinstance(model, Mapping) else enumerate(model)
    return {
        str(name): np.array(array.detach().cpu().numpy())
        if hasattr(array, "detach")
        else np.asarray(array)
        for name, array in named
    }
