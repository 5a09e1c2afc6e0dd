"""The round loop, which adds evaluation, stopping and recording to any Flower strategy."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp.strategy import Strategy

from fl_app.config import Config
from fl_app.run_folder.rows import Round
from fl_app.server.metering import MeteredGrid
from fl_app.server.stopping import Stop, Stopping
from strategies.simulated.energy import Footprint
from thinwire_link.common import records
from thinwire_link.common.errors import FederationError
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import RoundMetrics, Status
from thinwire_link.common.saving import Saved

MAX_BARREN_ROUNDS = 3
"""A run fails after this many rounds in a row without one usable update."""
_INTENDED = {Status.DROPPED, Status.DELAYED, Status.FINISHED}

Cost = Callable[[int, RoundMetrics], tuple[float | None, Footprint | None]]
"""Returns a round's simulated seconds and energy."""
Judge = Callable[[Weights], tuple[float, float]]
"""Returns the accuracy and the loss of a model."""


class Progress(Saved):
    """Where a run stands. `number` is the last round that was recorded, or −1."""

    SAVED = {
        "weights": "weights",
        "stopping": "stopping",
        "number": "number",
        "barren": "barren",
        "fruitful": "fruitful",
        "stop": "stop",
    }

    def __init__(self, config: Config, weights: Weights) -> None:
        target_loss = 0.0 if config.nodes_stop else config.target_loss
        self.stopping = Stopping(config.target_accuracy, target_loss, config.patience)
        self.weights = weights
        self.number, self.barren, self.fruitful = -1, 0, False
        self.stop: Stop | None = None


@dataclass(frozen=True, kw_only=True)
class RoundLoop:
    """Unlike `Strategy.start`, it can stop early, and hands over each round as it ends."""

    strategy: Strategy
    grid: MeteredGrid
    config: Config
    test: Judge
    validate: Judge
    record: Callable[[Round, Weights], None]
    cost: Cost = lambda number, metrics: (None, None)
    before_round: Callable[[], None] = lambda: None

    def run(self, weights: Weights) -> tuple[Stop, int]:
        """Train from `weights`. Return why the run ended, and its last round."""
        return self.go_on(Progress(self.config, weights))

    def go_on(self, progress: Progress) -> tuple[Stop, int]:
        """Do as `run` from any round. `progress` is up to date whenever a round is recorded."""
        progress.barren %= MAX_BARREN_ROUNDS
        if progress.stop is Stop.ROUNDS and progress.number < self.config.num_server_rounds:
            progress.stop = None
        elif progress.number >= self.config.num_server_rounds:
            progress.stop = progress.stop or Stop.ROUNDS
        arrays, metrics = records.to_record(progress.weights), RoundMetrics()
        clock = time.perf_counter()
        while not progress.stop:
            progress.number = number = progress.number + 1
            if number:
                self.before_round()
                aggregate, metrics = self._train(number, arrays)
                if aggregate is not None:
                    arrays, progress.weights = aggregate, records.from_record(aggregate)
                trained = any(outcome.status is Status.TRAINED for outcome in metrics.outcomes)
                if aggregate is not None or trained:
                    progress.barren, progress.fruitful = 0, True
                elif not _excused(metrics):
                    progress.barren += 1
            progress.stop, scores = self._judge(
                number, progress.weights, progress.stopping, metrics.all_finished
            )
            start, clock = clock, time.perf_counter()
            measured = (clock - start, self.grid.take_count(), metrics, scores)
            self.record(Round(number, *measured, *self.cost(number, metrics)), progress.weights)
            if progress.barren >= MAX_BARREN_ROUNDS:
                break
        if not progress.stop or progress.barren >= (MAX_BARREN_ROUNDS if progress.fruitful else 1):
            raise FederationError(_barren_message(progress.barren, metrics))
        return progress.stop, progress.number

    def _train(self, number: int, arrays: ArrayRecord) -> tuple[ArrayRecord | None, RoundMetrics]:
        messages = self.strategy.configure_train(number, arrays, ConfigRecord(), self.grid)
        replies = self.grid.send_and_receive(messages, timeout=self.config.round_timeout)
        aggregate, metrics = self.strategy.aggregate_train(number, replies)
        return aggregate, RoundMetrics.of(metrics)

    def _judge(
        self, number: int, weights: Weights, stopping: Stopping, all_finished: bool
    ) -> tuple[Stop | None, dict[str, float]]:
        """Decide on the validation data alone whether to stop; only then look at the test set."""
        config, stop, scores = self.config, None, {}
        if config.validates:
            accuracy, loss = self.validate(weights)
            scores = {"validation_accuracy": accuracy, "validation_loss": loss}
            stop = stopping.judge(number, accuracy, loss)
        if all_finished:
            stop = Stop.TARGET
        if stop is None and number == config.num_server_rounds:
            stop = Stop.ROUNDS
        if stop or config.tests_in(number):
            scores["accuracy"], scores["loss"] = self.test(weights)
        return stop, scores


def _excused(metrics: RoundMetrics) -> bool:
    """Whether a round had no update only because of what the settings ask for."""
    statuses = {outcome.status for outcome in metrics.outcomes}
    return bool(statuses & _INTENDED) and not any(outcome.reason for outcome in metrics.outcomes)


def _barren_message(rounds: int, metrics: RoundMetrics) -> str:
    faulty = [outcome for outcome in metrics.outcomes if outcome.reason]
    cause = f"node {faulty[0].shard}: {faulty[0].reason}" if faulty else "no node could train"
    hint = " (training diverged; try a lower learning-rate)" if "NaN" in cause else ""
    return f"no usable update in {rounds} round{'s' * (rounds > 1)}; {cause}{hint}"
