"""The node's end of a compressed link."""

import time
from dataclasses import dataclass

from flwr.app import (
    ArrayRecord,
    Context,
    Error,
    Message,
    MessageType,
    RecordDict,
)
from flwr.app.message.message import make_message
from flwr.clientapp.typing import ClientAppCallable

from thinwire_link.common import records
from thinwire_link.common.errors import InputError, PayloadError
from thinwire_link.common.records import Weights
from thinwire_link.link import Link
from thinwire_link.protocol import frames, node_state
from thinwire_link.protocol.feedback import Residual
from thinwire_link.protocol.frames import DownFrame, UpFrame
from thinwire_link.protocol.handshake import Handshake
from thinwire_link.protocol.node_state import RESIDUAL, SHARED_MODEL
from thinwire_link.server.broadcast import follow_remembering

__all__ = ["RESIDUAL", "SHARED_MODEL", "CompressionMod", "shared_model"]


class _StrangerError(Exception):
    """The node needs an introduction."""


@dataclass(frozen=True)
class _Terms:
    """The link, the model's key in a message, and its layout: if `built`, its first values."""

    link: Link
    key: str
    like: Weights
    built: bool


class CompressionMod:
    """A Flower client mod: the app behind it sees plain arrays, and frames cross the link.

    Without a `link`, the server says what it is. `initial` is the first model, if the node can
    build it from a seed; otherwise it is sent once, whole. All that the node remembers is in
    `context.state`: the shared model and its version, the codec's memory, and the residual.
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
            terms = self._terms(frame, state)
            shared = _catch_up(terms, frame, state, _shard(context))
        except _StrangerError:
            return Message(Error(frames.STRANGER, "the link is new to it"), reply_to=message)
        except PayloadError as error:
            return Message(Error(frames.OUT_OF_STEP, str(error)), reply_to=message)
        except InputError as error:
            return records.failure(str(error), message)
        if frame.again:
            stored = node_state.data(state, "unassisted")
            return Message(frames.with_frame(RecordDict(), stored), reply_to=message)
        training = message.metadata.message_type.partition(".")[0] == MessageType.TRAIN
        residual = node_state.residual(state) if training else Residual()
        base = terms.link.start_of_training(shared, residual)
        content = frames.with_model(message.content, records.to_record(base), key=terms.key)
        seconds = time.perf_counter() - start

        reply = call_next(make_message(message.metadata, content), context)
        if reply.has_error() or not training or records.NO_UPDATE in reply.content:
            return reply
        try:
            reply.content = _packed(reply.content, terms, frame, base, residual, context, seconds)
        except (PayloadError, InputError) as error:
            return records.rejection(error, message)
        return reply

    def _terms(self, frame: DownFrame, state: RecordDict) -> _Terms:
        if text := frame.handshake or node_state.data(state, "introduction"):
            handshake, initial = Handshake.from_bytes(text), self.initial or {}
            link, like = handshake.link(self.link), handshake.like()
            node_state.keep_data(state, introduction=text)
            built = _layout(initial) == _layout(like)
            return _Terms(link, handshake.key, initial if built else like, built)
        if self.link is None or self.initial is None:
            raise _StrangerError
        return _Terms(self.link, records.ARRAYS, self.initial, built=True)


def shared_model(context: Context) -> Weights:
    """Return the model that the server holds. The one that a node trains may be ahead of it."""
    return records.from_record(context.state.array_records[SHARED_MODEL])


def _layout(model: Weights) -> list[tuple]:
    return [(name, array.dtype, array.shape) for name, array in model.items()]


def _catch_up(terms: _Terms, frame: DownFrame, state: RecordDict, shard: int) -> Weights:
    held = records.from_record(state.array_records.get(SHARED_MODEL, ArrayRecord()))
    if SHARED_MODEL in state and _layout(held) == _layout(terms.like):
        model, memory = held, node_state.data(state, "memory")
        version = int(node_state.number(state, "version"))
    elif terms.built or frame.whole is not None:
        model, version, memory = terms.like, 0, b""
        node_state.keep_residual(state, Residual())
    else:
        raise PayloadError("the node holds no model yet")
    if frame.echo:
        link, kept = terms.link, UpFrame.from_bytes(node_state.data(state, "update"))
        seed = link.up_seed(kept.server_round, kept.shard)
        own = link.up_after(memory).receive(kept.payload, model, seed)
        model = link.echoed(model, own, frame.echo)
    model, memory = follow_remembering(terms.link, frame, model, version, memory, shard)
    state[SHARED_MODEL] = records.to_record(model)
    node_state.numbers(state)["version"] = frame.version
    node_state.keep_data(state, memory=memory)
    return model


def _packed(
    content: RecordDict,
    terms: _Terms,
    frame: DownFrame,
    base: Weights,
    residual: Residual,
    context: Context,
    seconds: float,
) -> RecordDict:
    """Return a reply's content with a frame in place of the model that was trained from `base`."""
    start, link, state = time.perf_counter(), terms.link, context.state
    models, number, shard = content.array_records, frame.server_round, _shard(context)
    key = next(iter(models)) if len(models) == 1 else terms.key
    head = UpFrame(number, shard, b"").to_bytes()
    up = link.up_for(content, node_state.data(state, "memory"))
    sent = up.given(server_round=number, overhead=len(head), assisted=frame.assisted).transmit(
        records.screened(models.get(key), base),
        base,
        residual,
        link.up_seed(number, shard),
        measure=link.record_rates,
    )
    node_state.keep_data(
        state,
        unassisted=head + sent.unassisted if sent.unassisted else b"",
        update=head + sent.payload if frame.keep else b"",
    )
    node_state.keep_residual(state, sent.residual)
    seconds += time.perf_counter() - start
    packed = frames.with_frame(content, head + sent.payload, seconds, key=key)
    if sent.distortion is not None:
        packed.config_records[frames.LINK][frames.DISTORTION] = sent.distortion
    if key != terms.key:
        packed.config_records[frames.LINK][frames.REPLY_KEY] = key
    return packed


def _shard(context: Context) -> int:
    """Return a number that sets this node's rounding noise apart from the others'."""
    given = str(context.node_config.get("partition-id"))
    return (int(given) if given.isdecimal() else context.node_id) % 2**62
