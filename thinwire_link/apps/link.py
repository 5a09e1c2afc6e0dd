"""Puts a `ServerLink` between a user's strategy and its nodes, whichever API of Flower it has."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal, get_args

from flwr.app import ArrayRecord, Message
from flwr.serverapp import Grid

from thinwire_link.apps import first_model
from thinwire_link.apps.bookkeeping import Bookkeeper
from thinwire_link.apps.replies import Replies, clipping_bound
from thinwire_link.codecs.catalog import parse
from thinwire_link.codecs.lowrank.budget import Filling
from thinwire_link.common import records
from thinwire_link.common.errors import InputError, PayloadError
from thinwire_link.common.flower_internals import make_message
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import needed_bytes, round_budget
from thinwire_link.protocol import app_arrays, frames, statistics
from thinwire_link.protocol.damping import dot
from thinwire_link.protocol.layout import ModelLayout
from thinwire_link.protocol.link import Link, ReplyKind
from thinwire_link.server.link import ServerLink
from thinwire_link.server.rounds import Round

FirstModel = Literal["rounded", "exact"]
_NOT_MODELS = (
    "the nodes' replies hold next to nothing of the model that they were sent, and the strategy "
    'does not average them. Tell Compressed what they are: replies="changes" for the trained model '
    'less the one received, replies="gradients" for any other step, or replies="models"'
)


class AppLink:
    """Packs a strategy's messages, and turns the nodes' changes back into the models it expects.

    A round is `model_for_strategy`, `pack`, `unpack` and `publish`. `Compressed` describes the
    arguments.
    """

    def __init__(
        self,
        strategy: Any,
        link: Link | str,
        *,
        timeout: float | None = None,
        evaluation: bool | None = None,
        first_model: FirstModel = "rounded",
        replies: ReplyKind | None = None,
    ) -> None:
        if first_model not in get_args(FirstModel):
            raise InputError(f'first_model: expected "rounded" or "exact"; got {first_model!r}')
        if replies not in (None, *get_args(ReplyKind)):
            raise InputError(f"replies: expected one of {get_args(ReplyKind)}; got {replies!r}")
        self._from_text = isinstance(link, str)
        if isinstance(link, str):
            link = Link(uplink=parse(link), downlink=parse(link))
        if link.secure:
            raise InputError("link: for secure aggregation, use strategies.QuantizedFedAvg")
        self.server = ServerLink(replace(link, replies=replies or link.replies))
        self.default_timeout: float = 3600
        self._own_timeout = timeout
        self._strategy = strategy
        self._evaluation = self._from_text if evaluation is None else evaluation
        self._rounds_first_model = first_model == "rounded"
        self._doubts_replies = not replies and link.replies == "models"
        self._books = Bookkeeper(quiet=link.is_lossless)
        self._uncompressed = 0
        self._round: Round | None = None
        self._replies = Replies(link, {})
        self._dtypes: dict[str, str] = {}
        self._published: ArrayRecord | None = None
        """The model that the caller was last given, or None while no model is on the link."""
        self._known: Weights = {}
        """The model of which the caller's next one is a change."""
        self._needed: list[int] = []

    def report(self) -> str:
        """Return a line on the bytes that have been sent."""
        up = self.server.bytes_up
        down = self.server.bytes_down
        plain = self._books.plain
        text = f"Compressed: {up} bytes up, {down} bytes down"
        if plain and not self.server.settings.is_lossless:
            text += f", of which {plain} in plain arrays"
        return text + f": {(self._uncompressed + plain) / max(up + down, 1):.1f} times fewer."

    def warn_if_held_back(self) -> None:
        """Log a warning if a fixed budget or a cap has been too small in the last rounds."""
        needed = needed_bytes(self._needed)
        if needed:
            logging.getLogger("flwr").warning(
                "Compressed: the limit on bytes holds learning back: messages needed about %d "
                "bytes. Raise the limit, run more rounds, or give Compressed no codec.",
                needed,
            )

    def begin_run(self, arrays: ArrayRecord | None, rounds: int) -> None:
        """Note the length of a run, and forget the last one unless this one goes on from it."""
        settings = self.server.settings
        self.server.settings = replace(settings, rounds=settings.rounds or rounds)
        self._needed = []
        if arrays is not None and not self._is_published(arrays):
            self._published = None

    def _is_published(self, arrays: ArrayRecord) -> bool:
        old = self._published
        if old is None or list(arrays) != list(old):
            return False
        return all(old[name].data == arrays[name].data for name in old)

    def _follow(self, arrays: ArrayRecord, server_round: int, grid: Grid) -> None:
        """Take the caller's model, which may be a new one, or the last one with a change."""
        if self._is_published(arrays):
            return
        link = self.server.settings
        if self._published is not None and not link.down.is_identity:
            if self._doubts_replies and self._replies.seem_changes:
                raise InputError(_NOT_MODELS)
            model = app_arrays.for_link(records.views(arrays), self._dtypes, self._known)
            if records.outline(model) == records.outline(self._known):
                change = link.layout.differences(model, self._known)
                coded = list(link.layout.coded(model).values())
                if 4 * dot(change, change) < dot(coded, coded):
                    self._step(model, self._known, server_round)
                    self._published = arrays.copy()
                    self._known = model
                    return
        self._start_from(arrays, grid)

    def _start_from(self, arrays: ArrayRecord, grid: Grid) -> None:
        """Set up the link for a first model. Without compression, one of no floats passes by it."""
        server = self.server
        self._published = None
        try:
            model = records.views(arrays)
        except PayloadError:
            model = {}
        kinds = {array.dtype.kind for array in model.values() if array.size}
        if "f" not in kinds or not kinds <= set("biuf"):
            if server.settings.is_lossless:
                return
            raise InputError(
                "Compressed: the first model must be NumPy arrays of real numbers, some of them "
                "floats. Trees, raw bytes and an empty model have no change that a codec could send"
            )
        server.app_dtypes = self._dtypes = app_arrays.not_finite(model)
        server.greets = self._from_text or bool(self._dtypes)
        model = app_arrays.for_link(model, self._dtypes)
        if self._from_text:
            layout = ModelLayout(statistics.doubtful(model), statistics=statistics.find(model))
            if server.settings.replies == "gradients":  # Theirs are no means and variances.
                layout = ModelLayout(layout.exact)
            server.settings = server.settings.with_layout(layout)
        server.settings.check_fits(model)
        server.start(model)
        self._published = arrays.copy()
        if self._from_text and isinstance(server.settings.downlink, Filling):
            first_model.introduce(server, grid, self._timeout, rounding=self._rounds_first_model)
        self._known = server.shared.model
        if not records.are_equal(self._known, model):
            rounded = app_arrays.for_app(self._known, self._dtypes)
            first_model.replace_copies(self._strategy, arrays, rounded)

    @property
    def _timeout(self) -> float:
        return self.default_timeout if self._own_timeout is None else self._own_timeout

    def model_for_strategy(self, arrays: ArrayRecord, server_round: int, grid: Grid) -> ArrayRecord:
        """Begin a round of training. Return the caller's model with the downlink's residual."""
        self._follow(arrays, server_round, grid)
        self._round = None
        if self._published is None:
            return arrays
        self._round = Round(self.server, grid, server_round, self._timeout)
        self._replies = Replies(self.server.settings, self._round.target)
        return app_arrays.for_app(self._round.target, self._dtypes)

    def pack(
        self, messages: list[Message], model: ArrayRecord, *, train: bool = True
    ) -> list[Message]:
        """Replace `model`, in each message that has it, by what its node lacks."""
        if self._round:
            size = sum(len(array.data) for array in model.values())
            for message in messages:
                found = message.content.array_records.items()
                key = next((k for k, record in found if record is model or record == model), None)
                if key is None:
                    self._round.messages.append(message)
                    continue
                sent = self._round.add(message, key, len(messages) if train else 0)
                bound = clipping_bound(self._strategy, message) if train else None
                frames.add_note(sent.content, frames.BOUND, bound)
                self._uncompressed += 2 * size if train else size
            messages = list(self._round.messages)
        self.server.bytes_down += self._books.count(messages)
        return messages

    def unpack(self, server_round: int, replies: Iterable[Message]) -> list[Message]:
        """Return the replies as the strategy would get them uncompressed."""
        replies = list(replies)
        self.server.bytes_up += self._books.count(replies)
        if not self._round:
            return replies
        replies = [self._unpacked(self._round, *pair) for pair in self._round.repaired(replies)]
        self._needed.append(round_budget(self.server.take_traffic().values())[1])
        self._books.check(server_round, replies)
        return [reply for reply in replies if not records.stands_for_silence(reply)]

    def _unpacked(self, current: Round, message: Message, reply: Message) -> Message:
        if frames.LINK not in message.content:
            return reply
        reply, decoded = current.decoded(message, reply)
        if decoded is None:
            return reply
        node = message.metadata.dst_node_id
        bound = frames.note(message.content, frames.BOUND, float)
        held = self.server.replica_of(node).model
        model = self._replies.arrays(reply.content, held, decoded, bound)
        key = frames.note(reply.content, frames.REPLY_KEY, str) or self.server.keys[node]
        content = frames.with_model(reply.content, app_arrays.for_app(model, self._dtypes), key=key)
        return make_message(reply.metadata, content)

    def publish(self, arrays: ArrayRecord | None) -> ArrayRecord | None:
        """End a round: step the shared model by the strategy's change of its own model."""
        current = self._round
        self._round = None
        if arrays is None or current is None:
            return arrays
        link = self.server.settings
        try:
            found = app_arrays.for_link(records.views(arrays), self._dtypes, current.target)
            model = records.checked(found, current.target)
        except PayloadError as error:
            raise PayloadError(f"the strategy's model of round {current.number}: {error}") from None
        replies = self._replies
        if link.replies != "models" and replies.were_averaged(model):
            return arrays  # It is a change, which the caller will apply.
        if self._doubts_replies and replies.seem_changes and not replies.were_averaged(model):
            raise InputError(_NOT_MODELS)
        if link.down.is_identity:
            self.server.publish(model, current.number)
        else:
            model = app_arrays.without_rounding_noise(model, current.target, self._dtypes)
            self._step(model, current.target, current.number)
        self._known = self.server.shared.model
        self._published = app_arrays.for_app(self._known, self._dtypes)
        return self._published.copy()  # The caller may change it in place.

    def _step(self, model: Weights, base: Weights, server_round: int) -> None:
        """Move the shared model by the change from `base` to `model`."""
        layout = self.server.settings.layout
        shared = self.server.shared.model | layout.bypassing(model)
        self.server.publish(layout.moved(shared, layout.differences(model, base)), server_round)

    def pack_evaluation(
        self, messages: list[Message], arrays: ArrayRecord, server_round: int, grid: Grid
    ) -> list[Message]:
        """Pack messages for evaluation as for training, if they hold the shared model."""
        self._round = None
        if messages and self._evaluation:
            if self._published is None or self.server.settings.replies != "models":
                self._follow(arrays, server_round, grid)
            if self._is_published(arrays):
                self._round = Round(self.server, grid, server_round, self._timeout)
        return self.pack(messages, arrays, train=False)

    def unpack_evaluation(self, replies: Iterable[Message]) -> list[Message]:
        """Return the replies to those messages."""
        if self._round:
            replies = self._round.confirmed(replies)
            self._round = None
            self.server.take_traffic()
        replies = [reply for reply in replies if not records.stands_for_silence(reply)]
        self.server.bytes_up += self._books.count(replies)
        return replies
