"""The server's end of a compressed link: a wrapper for any Flower strategy."""

import inspect
import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Literal, get_args

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.server.strategy import Strategy as OlderStrategy
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from thinwire_link.apps import opening
from thinwire_link.apps.bookkeeping import Bookkeeper
from thinwire_link.apps.forwarding import Forwarding
from thinwire_link.apps.older_api import OlderCompressed
from thinwire_link.apps.replies import Replies, clipping_bound
from thinwire_link.codecs.catalog import parse
from thinwire_link.codecs.context import Budgeted
from thinwire_link.common import records
from thinwire_link.common.errors import InputError, PayloadError
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import RoundMetrics
from thinwire_link.common.saving import State
from thinwire_link.link import Link
from thinwire_link.link import Replies as ReplyKind
from thinwire_link.protocol import app_arrays, statistics
from thinwire_link.protocol.damping import dot
from thinwire_link.server.exchange import Exchange, Introduction
from thinwire_link.server.rounds import CompressedRounds

_log = logging.getLogger("flwr")
_MUCH_OWED = 0.5
_OWED = (
    "Compressed: the downlink has yet to send %.0f%% of what the strategy changed, by its norm. "
    "If the accuracy is lower than without compression, lower the ratio or run more rounds."
)
_NOT_MODELS = (
    "the nodes' replies hold next to nothing of the model that they were sent, and the strategy "
    'does not average them. Tell Compressed what they are: replies="changes" for the trained model '
    'less the one received, replies="gradients" for any other step, or replies="models"'
)


class Compressed(Forwarding, CompressedRounds):
    """Wraps a Flower strategy so that models travel compressed. Nodes need `CompressionMod`.

    The strategy sees plain arrays: its own last model, and each node's update added to that. What
    comes out of a round is the shared model that the nodes hold, which lags by what the downlink
    still owes. The strategy's own attributes and `start` work through the wrapper.

    Args:
        strategy: A strategy of either of Flower's APIs. The wrapper is one of the same API.
        link: A `Link`, or as a text the codec of both directions. With a text, batch-norm
            statistics are looked for in the model.
        timeout: The seconds to wait for a node that has to be asked again. By default, `start`'s.
        evaluation: Whether messages for evaluation are compressed too. By default, with a text.
        first_model: With `budget` as a text, the large matrices of the first model that nodes lack
            are `rounded` to 3 to 9 bits a value before the run starts, or sent `exact`.
        replies: What the nodes reply with, if not trained `models`: see `Link`.

    >>> from flwr.serverapp.strategy import FedAvg
    >>> strategy = Compressed(FedAvg(), "budget(ratio=500)")  # Then `start` it as any other.
    >>> strategy.bytes_up, strategy.bytes_down, strategy.fraction_train
    (0, 0, 1.0)
    """

    def __new__(cls, strategy: Any = None, *args: Any, **options: Any) -> Any:
        if isinstance(strategy, OlderStrategy):
            return OlderCompressed(strategy, lambda adapter: cls(adapter, *args, **options))
        return super().__new__(cls)

    def __init__(
        self,
        strategy: Any,
        link: Link | str,
        *,
        timeout: float | None = None,
        evaluation: bool | None = None,
        first_model: Literal["rounded", "exact"] = "rounded",
        replies: ReplyKind | None = None,
    ) -> None:
        if first_model not in ("rounded", "exact"):
            raise InputError(f'first_model: expected "rounded" or "exact"; got {first_model!r}')
        if replies not in (None, *get_args(ReplyKind)):
            raise InputError(f"replies: expected one of {get_args(ReplyKind)}; got {replies!r}")
        self._from_text, self._own_timeout = isinstance(link, str), timeout
        if isinstance(link, str):
            link = Link(uplink=parse(link), downlink=parse(link))
        if link.secure:
            raise InputError("link: for secure aggregation, use strategies.QuantizedFedAvg")
        link = replace(link, replies=replies or link.replies)
        super().__init__(strategy, link, timeout=3600 if timeout is None else timeout)
        self._evaluation = self._from_text if evaluation is None else evaluation
        self._exact_start, self._doubts_replies = first_model == "exact", not replies
        self._lossless = link.up.is_identity and link.down.is_identity
        self._books = Bookkeeper(quiet=self._lossless)
        self._introduction = Introduction()
        self._replies: Replies | None = None
        self._known: Weights = {}
        """The model of which the caller's next one is a change."""
        self._uncompressed = 0
        self._first: Weights = {}
        self._forward_from_now_on()

    def start(self, *args: Any, **kwargs: Any) -> Result:
        """Run the strategy's own `start`, with its rounds compressed, and log the bytes."""
        known = _arguments(self.strategy.start, args, kwargs)
        self.link = replace(self.link, rounds=self.link.rounds or known.get("num_rounds") or 0)
        if self._own_timeout is None:
            self.timeout = known.get("timeout") or self.timeout
        first = known.get("initial_arrays")
        if first is not None and not self._is_published(first):
            self.broadcast = None
        before = self.bytes_down
        _log.info("Up: %s. Down: %s.", self.link.uplink, self.link.downlink)
        with self._in_its_place():
            result: Result = self.strategy.start(*args, **kwargs)
        if self.bytes_down == before:
            _log.warning("Compressed: nothing was compressed, as configure_train made no message.")
        _log.info(self.report())
        if self.broadcast and self._first and (owed := self.feedback.residual):
            change = self.link.down.difference(self._whole(), self._first)
            if dot(owed, owed) > _MUCH_OWED**2 * (total := dot(change, change)):
                _log.warning(_OWED, 100 * min(dot(owed, owed) / (total or 1), 1) ** 0.5)
        return result

    def report(self) -> str:
        """Return a line on the bytes that have been sent."""
        sent, plain = self.bytes_up + self.bytes_down, self._books.plain
        text = f"Compressed: {self.bytes_up} bytes up, {self.bytes_down} bytes down"
        text += f", of which {plain} in plain arrays" if plain and not self._lossless else ""
        return text + f": {(self._uncompressed + plain) / max(sent, 1):.1f} times fewer."

    def restore(self, state: State) -> None:
        """Load a state. A round must then get the shared model of that state."""
        super().restore(state)
        if self.broadcast:
            self._adopt(self.broadcast.model, {})
            self._known = self.broadcast.model

    def _adopt(self, model: Weights, dtypes: dict[str, str]) -> None:
        """Fill in what a link from a text leaves to the model."""
        if self._from_text:
            pairs = statistics.find(model)
            exact = statistics.doubtful(model) | {name for pair in pairs for name in pair}
            coded = () if self.link.replies == "gradients" else pairs
            self.link = replace(self.link, exact=exact, statistics=coded)
        self._introduction = Introduction(self._from_text or bool(dtypes), b"", dtypes)

    @property
    def _dtypes(self) -> dict[str, str]:
        return self._introduction.app_dtypes or {}

    def _start_from(self, arrays: ArrayRecord, grid: Grid) -> None:
        """Set up the link for a first model. Without compression, one of no floats passes by it."""
        try:
            model = records.views(arrays)
        except PayloadError:
            model = {}
        kinds = {array.dtype.kind for array in model.values() if array.size}
        if "f" not in kinds or not kinds <= set("biuf"):
            self.broadcast = None
            if self._lossless:
                return
            raise InputError(
                "Compressed: the first model must be NumPy arrays of real numbers, some of them "
                "floats. Trees, raw bytes and an empty model have no change that a codec could send"
            )
        model = app_arrays.for_link(model, dtypes := app_arrays.not_finite(model))
        self._adopt(model, dtypes)
        self._reset(model)
        self._published = arrays.copy()
        if self._from_text and isinstance(self.link.downlink, Budgeted):
            start = opening.open_run(model, grid, self.timeout, exact=self._exact_start)
            self._reset(model := start.model)
            self._introduction = replace(self._introduction, first=start.payload)
            self.bytes_up += start.bytes_up
            self.bytes_down += start.bytes_down
            if start.payload and not self._exact_start:
                opening.replace_copies(self.strategy, arrays, app_arrays.for_app(model, dtypes))
        self._first = self._known = model

    def _is_published(self, arrays: ArrayRecord) -> bool:
        old = self._published
        if old is None:
            return False
        return list(arrays) == list(old) and all(old[n].data == arrays[n].data for n in old)

    def _follow(self, arrays: ArrayRecord, server_round: int, grid: Grid) -> None:
        """Take the caller's model, which may be a new one, or the last one with a change."""
        if self.broadcast and self._is_published(arrays):
            return
        if self.broadcast and not self.link.down.is_identity:
            doubted = self._doubts_replies and self.link.replies == "models"
            if doubted and self._replies and self._replies.seem_changes:
                raise InputError(_NOT_MODELS)
            model = app_arrays.for_link(records.views(arrays), self._dtypes, self._known)
            if records.layout(model) == records.layout(self._known):
                down = self.link.down
                change, new = (
                    down.difference(model, self._known),
                    [model[n] for n in down.coded(model)],
                )
                if 4 * dot(change, change) < dot(new, new):
                    self._step(down.rebased(model, self._known, self.broadcast.model), server_round)
                    self._published, self._known = arrays.copy(), model
                    return
        self._start_from(arrays, grid)

    def _open(self, server_round: int, grid: Grid) -> Exchange:
        exchange = super()._open(server_round, grid)
        exchange.introduction = self._introduction
        return exchange

    def _packed(
        self, exchange: Exchange, messages: list[Message], model: ArrayRecord, *, train: bool
    ) -> list[Message]:
        packed = exchange.pack(messages, model, train=train)
        size = sum(len(array.data) for array in model.values())
        self._uncompressed += (1 + train) * size * len(exchange.traffic)
        return packed

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Replace the model in each of the strategy's messages by what its node lacks."""
        self._follow(arrays, server_round, grid)
        if self.broadcast:
            exchange = self._open(server_round, grid)
            exchange.bound = clipping_bound(self.strategy)
            self._replies = Replies(self.link, exchange.whole, self._dtypes, exchange.bound)
            exchange.present, arrays = (
                self._replies.present,
                app_arrays.for_app(exchange.whole, self._dtypes),
            )
        messages: list[Message] = self._inner(
            "configure_train", server_round, arrays.copy(), config, grid
        )
        if self.broadcast:
            messages = self._packed(exchange, messages, arrays, train=True)
        self.bytes_down += self._books.count(messages)
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, RoundMetrics]:
        """Decode the replies for the strategy, and publish its result."""
        replies = list(replies)
        self.bytes_up += self._books.count(replies)
        if not self.broadcast:
            arrays, metrics = self._inner("aggregate_train", server_round, replies)
            return arrays, RoundMetrics.of(metrics)
        exchange = self._close()
        replies = exchange.updates(replies)
        if not getattr(self.strategy, "streams_replies", False):
            self._books.check(server_round, replies := list(replies))
            replies = [reply for reply in replies if not records.stands_for_silence(reply)]
        arrays, metrics = self._inner("aggregate_train", server_round, replies)
        del replies
        self._count(exchange)
        report = RoundMetrics.of(metrics)
        report.traffic = dict(exchange.traffic)
        if arrays is not None:
            arrays = self._publish(arrays, exchange, exact=report.exact)
        return arrays, report

    def _publish(self, arrays: ArrayRecord, exchange: Exchange, *, exact: bool) -> ArrayRecord:
        """Step the shared model by the change that the strategy has made to its own."""
        whole, replies, down = exchange.whole, self._replies, self.link.down
        assert replies
        try:
            found = app_arrays.for_link(records.views(arrays), self._dtypes, whole)
            model = records.checked(found, whole)
        except PayloadError as error:
            raise PayloadError(
                f"the strategy's model of round {exchange.number}: {error}"
            ) from None
        if self.link.replies != "models":
            if replies.were_averaged(model):  # It is a change, which the caller will apply.
                return arrays
        elif self._doubts_replies and replies.seem_changes and not replies.were_averaged(model):
            raise InputError(_NOT_MODELS)
        if not (down.is_identity or exact):
            model = {
                name: app_arrays.unless_rounding(array, whole[name], self._dtypes.get(name))
                for name, array in model.items()
            }
            model = down.rebased(model, whole, exchange.replica.model)
        self._known = self._step(model, exchange.number, exact=exact)
        self._published = app_arrays.for_app(self._known, self._dtypes)
        return self._published.copy()  # The caller may change it in place.

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Pack the strategy's messages as for training, if they hold the shared model."""
        messages: list[Message] = self._inner(
            "configure_evaluate", server_round, arrays.copy(), config, grid
        )
        self._exchange = None
        if messages and self._evaluation:
            if not self.broadcast or self.link.replies != "models":
                self._follow(arrays, server_round, grid)
            if self.broadcast and self._is_published(arrays):
                messages = self._packed(
                    self._open(server_round, grid), messages, arrays, train=False
                )
        self.bytes_down += self._books.count(messages)
        return messages

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Pass the replies on."""
        replies = list(replies)
        if self._exchange:
            exchange = self._close()
            replies = [
                r for r in exchange.evaluations(replies) if not records.stands_for_silence(r)
            ]
            self._count(exchange)
        self.bytes_up += self._books.count(replies)
        metrics: MetricRecord | None = self._inner("aggregate_evaluate", server_round, replies)
        return metrics


def _arguments(start: Callable, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call of `start` by name, with its defaults."""
    given = inspect.signature(start).bind(*args, **kwargs)
    given.apply_defaults()
    passed_on = (
        ("grid", "initial_arrays", "num_rounds", "timeout") if "args" in given.arguments else ()
    )
    return dict(zip(passed_on, args, strict=False)) | given.arguments | kwargs
