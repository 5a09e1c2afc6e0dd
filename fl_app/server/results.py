"""What a run leaves besides its rounds: the models, their scores, and any alarms."""

import json
import math
import time
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clients.alarms import Normal
from clients.backend import keras
from clients.data.windows import Samples
from clients.models.building import for_user
from clients.training.evaluation import Evaluator, Score, set_weights
from fl_app import alarms, run_folder
from fl_app.experiment import Experiment
from fl_app.run_folder import RunFolder
from thinwire_link.common import notation
from thinwire_link.common.records import Weights

_SAVE_SECONDS = 60


class Results:
    """Scores models on the server, and keeps `model.keras` at most a minute behind the run."""

    def __init__(
        self, folder: RunFolder, experiment: Experiment, nodes: int, model: keras.Model
    ) -> None:
        self._folder = folder
        self._experiment = experiment
        self._data = experiment.data
        self._plan = experiment.plan(nodes)
        self._model = model
        self._unsaved: tuple[int, Weights] | None = None
        self._saved: Weights = {}
        self._next_save = 0.0
        self._own_normals: dict[int, Normal] = {}

    @cached_property
    def _evaluator(self) -> Evaluator:
        weighs = self._experiment.train_config.class_weights
        return Evaluator(self._model, self._data.task, class_weights=weighs)

    @property
    def criterion(self) -> str:
        """The score that judges a model: the task's metric, or a loss that the user chose."""
        return "loss" if self._model.loss else self._data.task.metric

    def score(self, weights: Weights, x: Samples, y: NDArray, indices: NDArray) -> Score:
        """Score a model on some samples."""
        set_weights(self._model, list(weights.values()))
        return self._evaluator.score(x, indices, y[indices])

    def describe_task(self) -> None:
        """Write `task.json`, and the baseline's score on the test set."""
        with self._folder.replacing(run_folder.TASK) as draft:
            draft.write_text(json.dumps(self._data.description(), indent=2) + "\n", "utf-8")
        name, score = self._evaluator.baseline(self._data.x_test, self._data.y_test)
        baseline = {"name": name, "compared_by": self.criterion, **_finite(score)}
        self._folder.update_info(baseline=baseline)

    def offer(self, number: int, weights: Weights) -> None:
        """Take the model that the run would end with now, and save it if that is due."""
        self._unsaved = number, weights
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
                self._own_normals[shard] = self._normal(own)
            if first and shard in with_data:
                self._save(weights, run_folder.MODEL)
                self._folder.update_info(model_round=number, model_node=shard)
                first = False

    def _save(self, weights: Weights, name: str) -> None:
        set_weights(self._model, list(weights.values()))
        if name == run_folder.MODEL:
            self._saved = weights
        with self._folder.replacing(name) as draft:
            for_user(self._model, self._data.input_shapes).save(draft)

    def finish(self) -> None:
        """Save the model, and write how it answers on the test set and what its score may hide."""
        self._save_offered()
        if not self._saved:
            return
        task = self._data.task
        y = self._data.y_test
        score = self.score(self._saved, self._data.x_test, y, np.arange(len(y)))
        for table, rows in task.test_tables(y, score.predictions).items():
            self._folder.replace(table, rows)
        if alarms.are_raised(self._data):
            self._write_alarms()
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

    def _normal(self, indices: NDArray) -> Normal:
        return alarms.normal_of(self._data, indices, self._evaluator.outputs)

    def _write_alarms(self) -> None:
        shards = self._plan.shards
        places: list[int | None] = [0] * len(shards)
        if not self._sees_normal_samples:
            normals = [alarms.normal_of_test_set(self._data, self._evaluator.outputs)]
            places = [None] * len(shards)
        elif self._own_normals or self._has_own_series:
            by_node = self._own_normals or {
                node: self._normal(shard.train)
                for node, shard in enumerate(shards)
                if len(shard.train)
            }
            normals = list(by_node.values())
            numbers = {node: place for place, node in enumerate(by_node)}
            places = [numbers.get(node) for node in range(len(shards))]
        else:
            normals = [self._normal(self._dealt)]
        found = alarms.alarms_of(self._data, normals, places)
        with self._folder.replacing(run_folder.ALARMS) as draft:
            found.write(draft)
        rows = alarms.error_rows(self._data, self._plan, found, self._evaluator.outputs)
        self._folder.replace("errors", rows)


def _finite(score: Score) -> dict[str, Any]:
    """Return the scores for JSON, which has no NaN."""
    return {key: value if math.isfinite(value) else None for key, value in score.columns.items()}
