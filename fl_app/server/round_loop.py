"""The round loop, which adds evaluation, stopping and recording to any Flower strategy."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp.strategy import Strategy

from clients.tasks import Task
from fl_app.config import Config
from fl_app.grids.run_grid import RunGrid
from fl_app.server.best_round import BestRound
from fl_app.server.rows import Round
from fl_app.server.stopping import Stop, Stopping
from strategies.simulated.energy import Footprint
from thinwire_link.common import records
from thinwire_link.common.errors import FederationError
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import RoundMetrics, Status
from thinwire_link.common.saving import Saved, State

MAX_FAILED_ROUNDS = 3
"""A run fails after this many rounds in a row without one usable update."""
_INTENDED = {Status.DROPPED, Status.DELAYED, Status.FINISHED}
_ADVICE = "try a lower learning-rate"

Scorer = Callable[[Weights], dict[str, float]]
"""Returns a model's scores by their columns in `rounds.csv`. What it cannot measure is absent."""


@dataclass(frozen=True, kw_only=True)
class Scorers:
    """How a model is scored: on the test set, on the validation samples, and on a few samples."""

    test: Scorer
    validate: Scorer
    validates: bool
    """Whether there are validation samples."""
    probe: Scorer = lambda weights: {}
    """For a round that is not validated: to see that its loss is still a number."""


class Progress(Saved):
    """Where a run stands. `number` is the last round that was recorded, or −1."""

    SAVED = {
        key: key
        for key in (
            *("weights", "stopping", "number", "failed_rounds", "has_trained", "stop"),
            *("epsilon", "spent"),
        )
    }

    def __init__(self, config: Config, weights: Weights, best: BestRound) -> None:
        self.best = best
        target_loss = 0.0 if config.nodes_stop else config.target_loss
        self.stopping = Stopping(config.target_accuracy, target_loss, config.patience)
        self.weights = weights
        self.number, self.failed_rounds, self.has_trained = -1, 0, False
        self.stop: Stop | None = None
        self.epsilon = 0.0 if config.dp_sgd else None
        """The most that any node has reported."""
        self.spent = False
        """Whether any node has finished because its privacy budget is spent."""

    def snapshot(self) -> State:
        """Return the state. If the best model is the latest, it is in there only once."""
        best = self.best.snapshot()
        if self.best.number == self.number:
            del best["weights"]
        return super().snapshot() | {"best": best}

    def restore(self, state: State) -> None:
        """Load a state, which may be without a best round."""
        super().restore(state)
        if state["best"]:
            self.best.restore({"weights": self.weights} | state["best"])

    def note_privacy(self, metrics: RoundMetrics) -> None:
        """Take in what the nodes of a round say that they have spent."""
        for reported in (outcome.metrics for outcome in metrics.outcomes):
            if self.epsilon is not None and isinstance(new := reported.get(records.EPSILON), float):
                self.epsilon = max(self.epsilon, new)
                self.spent |= reported.get(records.SPENT) == 1


@dataclass(frozen=True, kw_only=True)
class RoundLoop:
    """Runs a strategy's rounds. Unlike `Strategy.start`, it can stop early and resume.

    Args:
        record: Gets each round as it ends.
        cost: Returns a round's simulated seconds and energy.
        before_round: Called before a round's messages are made.
        ends_run: Gets each round before it is recorded, and may end the run with it.
    """

    strategy: Strategy
    grid: RunGrid
    config: Config
    task: Task
    scorers: Scorers
    record: Callable[[Round], None]
    cost: Callable[[int, RoundMetrics], tuple[float, Footprint]]
    before_round: Callable[[], None]
    ends_run: Callable[[Round], bool]
    epsilon_column: str

    def run(self, progress: Progress) -> tuple[Stop, int]:
        """Train on from `progress`. Return why the run ended, and its last round."""
        progress.failed_rounds %= MAX_FAILED_ROUNDS
        if progress.stop is None or progress.stop.can_go_on:
            progress.stop = (
                Stop.ROUNDS if progress.number >= self.config.num_server_rounds else None
            )
        arrays, metrics = records.to_record(progress.weights), RoundMetrics()
        start = time.perf_counter()
        while not progress.stop and progress.failed_rounds < MAX_FAILED_ROUNDS:
            progress.number = number = progress.number + 1
            if number:
                arrays, metrics = self._train(progress, arrays)
            scores = self._score(progress, metrics.all_finished)
            measured = (time.perf_counter() - start, self.grid.take_count(), metrics, scores)
            current = Round(number, *measured, *self.cost(number, metrics))
            current = replace(current, epsilon=progress.epsilon, epsilon_column=self.epsilon_column)
            if number and self.ends_run(current) and not progress.stop:
                progress.stop = Stop.ON_ROUND
                if not self.config.tests_in(number):
                    current = replace(current, scores=scores | self.scorers.test(progress.weights))
            start = time.perf_counter()
            self.record(current)
        _check_last_rounds(progress, metrics)
        return progress.stop or Stop.ROUNDS, progress.number

    def _train(self, progress: Progress, arrays: ArrayRecord) -> tuple[ArrayRecord, RoundMetrics]:
        self.before_round()
        messages = self.strategy.configure_train(progress.number, arrays, ConfigRecord(), self.grid)
        replies = self.grid.send_and_receive(messages, timeout=self.config.round_timeout)
        aggregate, reported = self.strategy.aggregate_train(progress.number, replies)
        progress.note_privacy(metrics := RoundMetrics.of(reported))
        if aggregate is not None:
            arrays, progress.weights = aggregate, records.from_record(aggregate)
        statuses = {outcome.status for outcome in metrics.outcomes}
        if aggregate is not None or Status.TRAINED in statuses:
            progress.failed_rounds, progress.has_trained = 0, True
        elif not statuses & _INTENDED or any(outcome.reason for outcome in metrics.outcomes):
            progress.failed_rounds += 1
        return arrays, metrics

    def _score(self, progress: Progress, all_finished: bool) -> dict[str, float]:
        """Decide on the validation data alone whether to stop; only then look at the test set."""
        config, number, scores = self.config, progress.number, {}
        if not self.scorers.validates:
            _finite(self.scorers.probe(progress.weights), number)
        else:
            found = _finite(self.scorers.validate(progress.weights), number)
            scores = {f"validation_{name}": value for name, value in found.items()}
            accuracy, loss, score = (
                found.get(name, math.nan) for name in ("accuracy", "loss", self.task.metric)
            )
            score = -score if self.task.lower_is_better else score
            progress.stop = progress.stopping.judge(number, accuracy, loss, score)
        if all_finished and not progress.spent:
            progress.stop = Stop.TARGET
        if progress.stop is None and number == config.num_server_rounds:
            progress.stop = Stop.ROUNDS
        if progress.stop is None and all_finished:
            progress.stop = Stop.PRIVACY
        if progress.stop or config.tests_in(number):
            return scores | _finite(self.scorers.test(progress.weights), number)
        return scores


def _finite(scores: dict[str, float], number: int) -> dict[str, float]:
    """Fail the run, before the round is recorded, if its model's loss is NaN or infinite."""
    if math.isfinite(loss := scores.get("loss", 0)):
        return scores
    if not number:
        raise FederationError(f"model: its loss is {loss} before any training")
    raise FederationError(
        f"training diverged in round {number}: the loss is {str(loss).replace('nan', 'NaN')}; "
        f"the run ends with round {number - 1}; {_ADVICE}"
    )


def _check_last_rounds(progress: Progress, metrics: RoundMetrics) -> None:
    """Fail a run whose last rounds had no usable update, unless that was a passing fault."""
    faulty = [outcome for outcome in metrics.outcomes if outcome.reason]
    cause = f"node {faulty[0].shard}: {faulty[0].reason}" if faulty else "no node could train"
    diverged, rounds = "NaN" in cause, progress.failed_rounds
    if rounds >= (MAX_FAILED_ROUNDS if progress.has_trained and not diverged else 1):
        raise FederationError(
            f"from round {progress.number - rounds + 1} on, "
            f"no usable update in {rounds} round{'s' * (rounds > 1)}; {cause}"
            + f" (training diverged; {_ADVICE})"
            * diverged
        )
