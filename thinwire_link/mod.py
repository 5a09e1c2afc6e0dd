"""The node's end of a compressed link: a Flower client mod."""

import time
from dataclasses import dataclass, replace

from flwr.app import ArrayRecord, Context, Error, Message, MessageType, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from thinwire_link.common import records
from thinwire_link.common.errors import InputError, PayloadError
from thinwire_link.common.flower_internals import make_message
from thinwire_link.common.records import Weights
from thinwire_link.link import Link
from thinwire_link.protocol import frames, node_state
from thinwire_link.protocol.feedback import ErrorFeedback
from thinwire_link.protocol.frames import DownFrame, UpFrame
from thinwire_link.protocol.handshake import Handshake
from thinwire_link.protocol.node_state import RESIDUAL, SHARED_MODEL
from thinwire_link.replica import Replica

__all__ = ["RESIDUAL", "SHARED_MODEL", "CompressionMod", "shared_model"]


@dataclass(frozen=True)
class _Settings:
    """The link, the model's key in a message, and its layout: if `built`, its first values."""

    link: Link
    key: str
    like: Weights
    built: bool


class CompressionMod:
    """A Flower client mod that decodes the server's frames, and compresses the app's updates.

    The app behind it sees plain arrays. All that the node remembers is in `context.state`: its
    `Replica` of the shared model, and the residual.

    Args:
        link: The link's settings. Without them, the server sends them in a handshake. A codec that
            is not built in has to be given here.
        initial: The first model, if the node can build it. Otherwise it is sent once, whole.

    >>> from flwr.clientapp import ClientApp
    >>> app = ClientApp(mods=[CompressionMod()])
    """

    def __init__(
        self, link: Link | None = None, initial: Weights | ArrayRecord | None = None
    ) -> None:
        self.link = link
        self.initial = records.from_record(initial) if isinstance(initial, ArrayRecord) else initial

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        if frames.LINK not in message.content:
            return call_next(message, context)
        start, state = time.perf_counter(), context.state
        try:
            frame = DownFrame.from_bytes(frames.frame_of(message.content))
            if (settings := self._settings(frame, state)) is None:
                refusal = Error(frames.NEEDS_HANDSHAKE, "the link is new to it")
                return Message(refusal, reply_to=message)
            shared = _catch_up(settings, frame, state, _shard(context))
        except PayloadError as error:
            return Message(Error(frames.OUT_OF_STEP, str(error)), reply_to=message)
        except InputError as error:
            return records.failure(str(error), message)
        if frame.resend:
            stored = node_state.data(state, "unassisted")
            return Message(frames.with_frame(RecordDict(), stored), reply_to=message)
        training = message.metadata.message_type.partition(".")[0] == MessageType.TRAIN
        feedback = node_state.feedback(state) if training else ErrorFeedback()
        base = settings.link.start_of_training(shared, feedback.residual)
        content = frames.with_model(message.content, records.to_record(base), key=settings.key)
        seconds = time.perf_counter() - start

        reply = call_next(make_message(message.metadata, content), context)
        if reply.has_error() or not training or records.NO_UPDATE in reply.content:
            return reply
        try:
            reply.content = _pack(reply.content, settings, frame, base, feedback, context, seconds)
        except (PayloadError, InputError) as error:
            return records.rejection(error, message)
        return reply

    def _settings(self, frame: DownFrame, state: RecordDict) -> _Settings | None:
        if text := frame.handshake or node_state.data(state, "introduction"):
            handshake, initial = Handshake.from_bytes(text), self.initial or {}
            link, like = handshake.link(self.link), handshake.like()
            node_state.keep_data(state, introduction=text)
            built = _layout(initial) == _layout(like)
            return _Settings(link, handshake.key, initial if built else like, built)
        if self.link is None or self.initial is None:
            return None
        return _Settings(self.link, records.ARRAYS, self.initial, built=True)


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
    return records.from_record(context.state.array_records[SHARED_MODEL])


def _layout(model: Weights) -> list[tuple]:
    return [(name, array.dtype, array.shape) for name, array in model.items()]


def _catch_up(settings: _Settings, frame: DownFrame, state: RecordDict, shard: int) -> Weights:
    """Bring the node's replica to the frame's version, and return its model."""
    link, held = settings.link, node_state.replica(state)
    if held is None or _layout(held.model) != _layout(settings.like):
        if not settings.built and frame.whole is None:
            raise PayloadError("the node holds no model yet")
        held = Replica(settings.like)
        node_state.keep_feedback(state, ErrorFeedback())
    if frame.echo:
        kept = UpFrame.from_bytes(node_state.data(state, "update"))
        seed = link.up_seed(kept.server_round, kept.shard)
        own = link.up_for(held.memory).receive(kept.payload, held.model, seed)
        held = replace(held, model=link.echoed(held.model, own, frame.echo))
    node_state.keep_replica(state, replica := held.follow(link, frame, shard))
    return replica.model


def _pack(
    content: RecordDict,
    settings: _Settings,
    frame: DownFrame,
    base: Weights,
    feedback: ErrorFeedback,
    context: Context,
    seconds: float,
) -> RecordDict:
    """Return a reply's content with a frame in place of the model that was trained from `base`."""
    start, link, state = time.perf_counter(), settings.link, context.state
    models, number, shard = content.array_records, frame.server_round, _shard(context)
    key = next(iter(models)) if len(models) == 1 else settings.key
    head = UpFrame(number, shard).to_bytes()
    up = link.up_for(node_state.data(state, "memory"), exact=records.EXACT in content)
    sent = up.given(server_round=number, overhead=len(head), assisted=frame.assisted).encode(
        records.screened(models.get(key), base),
        base,
        feedback,
        link.up_seed(number, shard),
        measure=link.record_rates,
    )
    node_state.keep_data(
        state,
        unassisted=head + sent.unassisted if sent.unassisted else b"",
        update=head + sent.payload if frame.keep else b"",
    )
    node_state.keep_feedback(state, sent.feedback)
    seconds += time.perf_counter() - start
    packed = frames.with_frame(content, head + sent.payload, seconds, key=key)
    if sent.distortion is not None:
        packed.config_records[frames.LINK][frames.DISTORTION] = sent.distortion
    if key != settings.key:
        packed.config_records[frames.LINK][frames.REPLY_KEY] = key
    return packed


def _shard(context: Context) -> int:
    """Return a number that sets this node's rounding noise apart from the others'."""
    given = str(context.node_config.get("partition-id"))
    return (int(given) if given.isdecimal() else context.node_id) % 2**62
