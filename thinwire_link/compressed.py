"""`Compressed`, which lets any Flower strategy use a compressed link."""

import inspect
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.server.strategy import Strategy as OlderStrategy
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from thinwire_link.apps.older_api import OlderCompressed
from thinwire_link.apps.wrapper import Wrapper

_ROUND_METHODS = ("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")
_log = logging.getLogger("flwr")


class Compressed(Wrapper, Strategy):
    """Wraps a Flower strategy so that models travel compressed. Nodes need `CompressionMod`.

    The strategy sees plain arrays: its own last model, and each node's update added to that. What
    comes out of a round is the shared model that the nodes hold, which lacks the downlink's
    residual. The strategy's own attributes and `start` work through the wrapper.

    Args:
        strategy: A strategy of either of Flower's APIs. The wrapper is one of the same API.
        link: A `Link`, or as a text the codec of both directions. With a text, batch-norm
            statistics are looked for in the model. The default, `auto`, steers by the norms of
            what each message sends and leaves unsent, so it needs no scores from the app.
        timeout: The seconds to wait for a node that has to be asked again. By default, `start`'s.
        evaluation: Whether messages for evaluation are compressed too. By default, with a text.
        first_model: Under `auto` or `budget`, the first model's large matrices that nodes lack
            are `rounded` to 3 to 9 bits a value before the run starts, or sent `exact`.
        replies: What the nodes reply with, if not trained `models`: see `Link`.

    >>> from flwr.serverapp.strategy import FedAvg
    >>> strategy = Compressed(FedAvg())  # Then `start` it as any other.
    >>> strategy.bytes_up, strategy.bytes_down, strategy.fraction_train
    (0, 0, 1.0)
    """

    def __new__(cls, strategy: Any = None, *args: Any, **options: Any) -> Any:
        if isinstance(strategy, OlderStrategy):
            return OlderCompressed(strategy, *args, **options)
        return super().__new__(cls)

    def start(self, *args: Any, **kwargs: Any) -> Result:
        """Run the strategy's own `start`, with its rounds compressed, and log the bytes."""
        link = self._link
        given = _arguments(self.strategy.start, args, kwargs)
        link.begin_run(given.get("initial_arrays"), given.get("num_rounds") or 0)
        link.default_timeout = given.get("timeout") or link.default_timeout
        before = self.bytes_down
        _log.info("Up: %s. Down: %s.", link.server.settings.uplink, link.server.settings.downlink)
        with self._rounds_through({name: getattr(self, name) for name in _ROUND_METHODS}):
            result: Result = self.strategy.start(*args, **kwargs)
        if self.bytes_down == before:
            _log.warning("Compressed: nothing was compressed, as configure_train made no message.")
        _log.info(link.report())
        link.warn_if_held_back()
        return result

    @contextmanager
    def _rounds_through(self, methods: dict[str, Callable]) -> Iterator[None]:
        """Within the block, these take the place of the strategy's four methods of a round."""
        attributes = vars(self.strategy)
        before = {name: attributes.pop(name) for name in _ROUND_METHODS if name in attributes}
        attributes.update(methods)
        try:
            yield
        finally:
            for name in methods:
                del attributes[name]
            attributes.update(before)

    def summary(self) -> None:
        """Log the strategy's settings."""
        self.strategy.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Replace the model in each of the strategy's messages by what its node lacks."""
        model = self._link.model_for_strategy(arrays, server_round, grid)
        with self._rounds_through({}):
            messages = list(self.strategy.configure_train(server_round, model.copy(), config, grid))
        return self._link.pack(messages, model)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Decode the replies for the strategy, and publish its result."""
        replies = self._link.unpack(server_round, replies)
        with self._rounds_through({}):
            arrays, metrics = self.strategy.aggregate_train(server_round, replies)
        del replies  # Coding needs their memory.
        return self._link.publish(arrays), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Pack the strategy's messages as for training, if they hold the shared model."""
        with self._rounds_through({}):
            messages = list(
                self.strategy.configure_evaluate(server_round, arrays.copy(), config, grid)
            )
        return self._link.pack_evaluation(messages, arrays, server_round, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Pass the replies on."""
        replies = self._link.unpack_evaluation(replies)
        with self._rounds_through({}):
            metrics: MetricRecord | None = self.strategy.aggregate_evaluate(server_round, replies)
        return metrics


def _arguments(start: Callable, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call of `start` by name, with its defaults."""
    given = inspect.signature(start).bind(*args, **kwargs)
    given.apply_defaults()
    passed_on = zip(("grid", "initial_arrays", "num_rounds", "timeout"), args, strict=False)
    return dict(passed_on if "args" in given.arguments else ()) | given.arguments | kwargs
