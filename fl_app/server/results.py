"""What a run leaves besides its rounds: the models, their scores, and any alarms."""

import json
import math
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clients.alarms import Normal
from clients.client import PROBE_SAMPLES
from clients.data.windows import Samples
from clients.learner import Score
from fl_app import run_folder
from fl_app.experiment import Experiment, alarms, verdicts
from fl_app.run_folder import RunFolder
from fl_app.server.best_round import BestRound
from fl_app.server.round_loop import Progress, Scorers
from fl_app.server.stopping import Stop
from thinwire_link.common import notation
from thinwire_link.common.randomness import generator
from thinwire_link.common.records import Weights

_SAVE_SECONDS = 60
_WATCHED_SAMPLES = 256
"""Without validation samples, so many training samples show whether training has got worse."""


class Results:
    """Scores models on the server, and keeps `model.keras` at most a minute behind the run."""

    def __init__(self, folder: RunFolder, experiment: Experiment, nodes: int) -> None:
        self._folder = folder
        self._experiment = experiment
        self._data = experiment.data
        self._plan = experiment.plan(nodes)
        self._learner = experiment.learner
        task = self._data.task
        self._criterion = self._learner.criterion
        by_metric = self._criterion == task.metric and not experiment.train_config.class_weights
        self.best = BestRound(
            task.metric if by_metric else "", lower_is_better=task.lower_is_better
        )
        self._unsaved: tuple[int, Weights] | None = None
        self.saved: Weights = {}
        """The weights of `model.keras`."""
        self.saved_round = self.last_round = 0
        self.beats_baseline = True
        self._next_save = 0.0
        self._own_normals: dict[int, Normal] = {}

    def scorers(self, progress: Progress) -> Scorers:
        """Return how the shared model is scored. The test set never chooses the best round."""
        config = self._experiment.config
        data = self._data
        held = self._plan.validation
        tested = np.arange(len(data.y_test))

        def on_test_set(indices: NDArray, weights: Weights) -> dict[str, float]:
            return self._score(weights, data.x_test, data.y_test, indices).columns

        def choosing(indices: NDArray, weights: Weights) -> dict[str, float]:
            score = self._score(weights, data.x_train, data.y_train, indices)
            if math.isfinite(score.loss):
                self.best.consider(progress.number, weights, score)
            return score.columns

        watched = generator(config.seed, "watched").permutation(np.unique(self._dealt))
        if len(watched) and not config.dp_sgd:
            probe = partial(choosing, watched[:_WATCHED_SAMPLES])
        else:
            probe = partial(on_test_set, tested[:PROBE_SAMPLES])
        return Scorers(
            test=partial(on_test_set, tested),
            validate=partial(choosing, held),
            validates=self._experiment.holds_out and len(held) > 0,
            probe=probe,
        )

    def _score(self, weights: Weights, x: Samples, y: NDArray, indices: NDArray) -> Score:
        return self._learner.score(list(weights.values()), x, indices, y[indices])

    def describe_task(self) -> None:
        """Write `task.json`, and the baseline's score on the test set."""
        with self._folder.replacing(run_folder.TASK) as draft:
            draft.write_text(json.dumps(self._data.description(), indent=2) + "\n", "utf-8")
        name, score = self._learner.baseline(self._data.x_test, self._data.y_test)
        baseline = {"name": name, "compared_by": self._criterion, **_finite(score)}
        self._folder.update_info(baseline=baseline)

    def offer(self, progress: Progress) -> None:
        """Take the model that the run would end with now, and save it if that is due.

        A run that has met its target ends with the model that met it.
        """
        is_earlier = self.best.is_preferred and progress.stop is not Stop.TARGET
        chosen = self.best if is_earlier else progress
        self._unsaved = chosen.number, chosen.weights
        self.saved_round = chosen.number
        self.last_round = progress.number
        if time.monotonic() >= self._next_save:
            self._save_offered()

    def _save_offered(self) -> None:
        if self._unsaved:
            number, weights = self._unsaved
            self._save(weights, run_folder.MODEL)
            self._folder.update_info(model_round=number)
            self._unsaved = None
            self._next_save = time.monotonic() + _SAVE_SECONDS

    def save_node_models(
        self, models: Iterable[tuple[int, Weights]], with_data: set[int], number: int
    ) -> None:
        """Save each node's own model. That of the first one with data is `model.keras` too."""
        (self._folder.path / run_folder.NODE_MODELS).mkdir(exist_ok=True)
        first = True
        for shard, weights in models:
            self._save(weights, f"{run_folder.NODE_MODELS}/node{shard}.keras")
            if self._sees_normal_samples and shard in with_data:
                own = self._plan.shards[shard].train if self._has_own_series else self._dealt
                self._own_normals[shard] = alarms.normal_of(self._data, own, self._model(weights))
            if first and shard in with_data:
                self._save(weights, run_folder.MODEL)
                self._folder.update_info(model_round=number, model_node=shard)
                first = False

    def save_personal_model(self, shard: int, weights: Weights | None) -> None:
        """Save the copy that a node has fine-tuned, or with None delete an earlier one."""
        name = f"{run_folder.NODE_MODELS}/node{shard}.keras"
        (self._folder.path / name).unlink(missing_ok=True)
        if weights:
            (self._folder.path / run_folder.NODE_MODELS).mkdir(exist_ok=True)
            self._save(weights, name)
        if self._sees_normal_samples and len(own := self._plan.shards[shard].train):
            model = self._model(weights or self.saved)
            self._own_normals[shard] = alarms.normal_of(self._data, own, model)

    def _save(self, weights: Weights, name: str) -> None:
        if name == run_folder.MODEL:
            self.saved = weights
        with self._folder.replacing(name) as draft:
            self._learner.save(list(weights.values()), draft)

    def finish(self) -> None:
        """Save the model, and write how it answers on the test set and what its score may hide."""
        self._save_offered()
        if not self.saved:
            return
        task = self._data.task
        y = self._data.y_test
        score = self._score(self.saved, self._data.x_test, y, np.arange(len(y)))
        for table, rows in task.test_tables(y, score.predictions).items():
            self._folder.replace(table, rows)
        self.write_alarms()
        baseline = self._learner.baseline(self._data.x_test, y)[1]
        self.beats_baseline = verdicts.holds_its_own(self._learner, score, baseline)
        warnings = task.warnings(y, score.predictions)
        self._folder.update_info(score=_finite(score), warnings=warnings)

    @property
    def _sees_normal_samples(self) -> bool:
        """Whether alarms come from the nodes' own samples, which a private run may not show."""
        may_see = not (self._experiment.config.federation or self._experiment.config.dp_sgd)
        return may_see and alarms.are_raised(self._data)

    @property
    def _has_own_series(self) -> bool:
        """Whether the nodes differ in what is normal. A shuffle gives all the same mixture."""
        config = self._experiment.config
        shuffled = notation.parse_call(config.partition)[0] in ("iid", "dirichlet")
        return bool(config.shards) or not shuffled

    @property
    def _dealt(self) -> NDArray:
        return np.concatenate([shard.train for shard in self._plan.shards])

    def _model(self, weights: Weights) -> Callable[[NDArray], NDArray]:
        return self._learner.reconstructing(list(weights.values()))

    def write_alarms(self) -> None:
        """Write what is normal for each node, and the test samples' errors, for alarms."""
        if not alarms.are_raised(self._data):
            return
        shards = self._plan.shards
        model = self._model(self.saved)
        places: list[int | None] = [0] * len(shards)
        if not self._sees_normal_samples:
            normals = [alarms.normal_of_test_set(self._data, model)]
            places = [None] * len(shards)
        elif self._own_normals or self._has_own_series:
            by_node = self._own_normals or {
                node: alarms.normal_of(self._data, shard.train, model)
                for node, shard in enumerate(shards)
                if len(shard.train)
            }
            normals = list(by_node.values())
            numbers = {node: place for place, node in enumerate(by_node)}
            places = [numbers.get(node) for node in range(len(shards))]
        else:
            normals = [alarms.normal_of(self._data, self._dealt, model)]
        found = alarms.alarms_of(self._data, normals, places)
        with self._folder.replacing(run_folder.ALARMS) as draft:
            found.write(draft)
        rows = alarms.error_rows(self._data, self._plan, found, model)
        self._folder.replace("errors", rows)


def _finite(score: Score) -> dict[str, Any]:
    """Return the scores for JSON, which has no NaN."""
    return {key: value if math.isfinite(value) else None for key, value in score.columns.items()}
