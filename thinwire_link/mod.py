"""The node's end of a compressed link: a Flower client mod."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Context, Error, Message, MessageType, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from thinwire_link.common import records
from thinwire_link.common.errors import InputError, PayloadError
from thinwire_link.common.flower_internals import make_message
from thinwire_link.common.records import Weights
from thinwire_link.node import secure
from thinwire_link.node.link import MODEL, PREFIX, NodeLink
from thinwire_link.protocol import first_model, frames, older_messages
from thinwire_link.protocol.frames import DownFrame
from thinwire_link.protocol.handshake import Handshake
from thinwire_link.protocol.link import Link
from thinwire_link.protocol.store import NodeStore
from thinwire_link.secure import least_nodes

SHARED_MODEL = PREFIX + MODEL
"""The key of the node's replica in `context.state`."""
_NO_SETTINGS = "the link is new to it"
Arrays = ArrayRecord | Mapping[str, Any] | Sequence[Any]
"""A model as a record, as arrays or tensors by name, or as a list of them."""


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
        least_nodes: Above 0, the node's updates leave only in secure sums over at least so many.

    >>> from flwr.clientapp import ClientApp
    >>> app = ClientApp(mods=[CompressionMod()])
    """

    def __init__(
        self,
        link: Link | None = None,
        initial: Arrays | Callable[[Context], Arrays | None] | None = None,
        *,
        statistics: Callable[[ArrayRecord, Context], Arrays] | None = None,
        least_nodes: int = 0,
    ) -> None:
        self.least_nodes = least_nodes
        self.link = link
        self.statistics = statistics
        self.initial = initial if initial is None or callable(initial) else _weights(initial)

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        if kind := older_messages.kind_of(message.content):
            request = older_messages.as_request(kind, message)
            reply = self._answer(request, context, call_next, older_messages.model_key(kind))
            return older_messages.as_result(kind, reply, message)
        if frames.LINK in message.content:
            return self._answer(message, context, call_next)
        if self._is_secure and _asks_to_train(message):
            return records.failure("the node sends its update only into a secure sum", message)
        return call_next(message, context)

    @property
    def _is_secure(self) -> bool:
        """Whether the node itself insists on secure sums, whatever a handshake says."""
        return bool(self.least_nodes or (self.link and self.link.secure))

    def _answer(
        self, message: Message, context: Context, call_next: ClientAppCallable, key: str = ""
    ) -> Message:
        start = time.perf_counter()
        stage = frames.note(message.content, frames.STAGE, int)
        if stage:
            return self._answer_stage(stage, message, context)
        try:
            frame = DownFrame.from_bytes(frames.frame_of(message.content))
            if frame.probe:
                return _reply_with(first_model.probe_answer(self._initial(context)), message)
            node = self._node_link(frame.handshake, context)
            if node is None:
                return Message(Error(frames.NEEDS_HANDSHAKE, _NO_SETTINGS), reply_to=message)
            node.follow(frame, lambda: self._initial(context))
        except PayloadError as error:
            return Message(Error(frames.OUT_OF_STEP, str(error)), reply_to=message)
        except InputError as error:
            return records.failure(str(error), message)
        if frame.resend:
            return _reply_with(node.store.notes("sent").get("unassisted", b""), message)
        node.key = key or node.key
        seconds = time.perf_counter() - start
        if not _asks_to_train(message):
            return call_next(_with_model(message, node, node.replica.model), context)
        try:
            measured = self._measured(node, context)
        except PayloadError as error:
            return records.rejection(error, message)
        request = _with_model(message, node, node.start_of_training(measured=bool(measured)))
        reply = call_next(request, context)
        del request  # Coding needs its memory.
        if reply.has_error() or records.NO_UPDATE in reply.content:
            return reply
        start = time.perf_counter()
        try:
            if self._is_secure or stage is not None:
                reply.content = secure.begin(node, reply.content, frame.server_round, measured)
                return reply
            bound = frames.note(message.content, frames.BOUND, float)
            reply.content = node.pack(reply.content, frame, measured, bound)
        except (PayloadError, InputError) as error:
            return records.rejection(error, message)
        frames.add_note(reply.content, frames.SECONDS, seconds + time.perf_counter() - start)
        return reply

    def _answer_stage(self, stage: int, message: Message, context: Context) -> Message:
        """Answer one of the stages of secure aggregation that follow training."""
        try:
            node = self._node_link(b"", context)
            if node is None:
                raise PayloadError(_NO_SETTINGS)
            nodes = context.node_config.get("num-partitions")
            least = max(self.least_nodes, least_nodes(nodes if isinstance(nodes, int) else 0))
            request = frames.frame_of(message.content)
            return _reply_with(secure.answer(node, stage, request, least), message)
        except PayloadError as error:
            return records.rejection(error, message)

    def _initial(self, context: Context) -> Weights:
        found = self.initial(context) if callable(self.initial) else self.initial
        return {} if found is None else _weights(found)

    def _node_link(self, given: bytes, context: Context) -> NodeLink | None:
        """Return the link by a `given` or earlier handshake, or else by the mod's own settings."""
        store = NodeStore(context.state, PREFIX)
        if data := given or store.notes("handshake").get("data"):
            handshake = Handshake.from_bytes(data)
            link = handshake.link(self.link)
            store.put("handshake", data=data)
            return NodeLink(context, link, handshake.like(), handshake.key, handshake.app_dtypes)
        initial = self.link and self._initial(context)
        return NodeLink(context, self.link, initial) if self.link and initial else None

    def _measured(self, node: NodeLink, context: Context) -> Weights:
        """Return batch-norm statistics that are taken on the shared model, if the link wants so."""
        if not (self.statistics and node.link.measures_statistics):
            return {}
        model = _weights(self.statistics(node.for_app(node.replica.model), context))
        model = node.from_app(model)
        return {name: model[name].copy() for name in node.link.layout.statistic_names}


def _asks_to_train(message: Message) -> bool:
    return message.metadata.message_type.partition(".")[0] == MessageType.TRAIN


def _with_model(message: Message, node: NodeLink, model: Weights) -> Message:
    content = frames.with_model(message.content, node.for_app(model), key=node.key)
    return make_message(message.metadata, content)


def _reply_with(frame: bytes, message: Message) -> Message:
    return Message(frames.with_frame(RecordDict(), frame), reply_to=message)


def shared_model(context: Context) -> Weights:
    """Return the model that the server holds. The one that a node trains has a lookahead on it.

    Args:
        context: The context of a ClientApp behind `CompressionMod`, once it has had a message.

    >>> context = Context(1, 7, {}, RecordDict(), {})
    >>> context.state[SHARED_MODEL] = records.to_record({"w": np.ones(2)})  # As the mod does.
    >>> shared_model(context)
    {'w': array([1., 1.])}
    """
    model = records.from_record(context.state.array_records[SHARED_MODEL])
    handshake = NodeStore(context.state, PREFIX).notes("handshake").get("data")
    dtypes = (Handshake.from_bytes(handshake).app_dtypes if handshake else None) or {}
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
