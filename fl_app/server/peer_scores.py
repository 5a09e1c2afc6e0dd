"""The scores of a run without a global model, in which each node scores its own."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from flwr.serverapp import Grid
from numpy.typing import NDArray

from fl_app.experiment import Experiment
from fl_app.server.round_loop import Progress, Scorers
from fl_app.server.rows import node_scores
from strategies.base import NamedStrategy
from strategies.consensus.messages import MODEL, SKETCH, TEST, VALIDATE
from strategies.consensus.peer.disagreement import SKETCH_SIZE, THIN_SKETCH_SIZE, disagreement
from strategies.registry import NodeRegistry
from thinwire_link.common import records
from thinwire_link.common.errors import FederationError, PayloadError, one_line
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import RoundMetrics

_MODELS_AT_ONCE = 8
_log = logging.getLogger("flwr")


class PeerScores:
    """Asks the nodes for their scores and models. Nodes that do not answer are left out."""

    def __init__(
        self, grid: Grid, registry: NodeRegistry, experiment: Experiment, strategy: NamedStrategy
    ) -> None:
        self._grid = grid
        self._registry = registry
        self._experiment = experiment
        self._strategy = strategy
        self._evaluations: dict[int, dict[str, Any]] = {}

    def _ask(
        self, kind: str, shards: Sequence[int] | None = None, timeout: float = 0
    ) -> dict[int, RecordDict]:
        reported = None if kind == MODEL else self._strategy.reported_scores(kind)
        if reported is not None:
            return reported
        asked = dict.fromkeys(shards or sorted(self._registry.node_ids), RecordDict())
        timeout = timeout or self._experiment.config.round_timeout
        found = self._registry.ask(self._grid, kind, asked, timeout)
        errors = [(n, reply.error) for n, reply in found.items() if reply.has_error()]
        failed = [(n, error.reason) for n, error in errors if error.code not in records.UNANSWERED]
        if failed and len(errors) == len(found) and shards is None:
            cause = f"node {failed[0][0]}: {one_line(failed[0][1] or '')}"
            raise FederationError(f"no node could score its model; {cause}")
        return {n: reply.content for n, reply in found.items() if not reply.has_error()}

    def scorers(self, progress: Progress) -> Scorers:
        """The nodes' mean scores. A node checks its own model for divergence."""
        validates = self._experiment.config.validates
        return Scorers(test=self._test, validate=self._validate, validates=validates)

    def _test(self, _: Weights) -> dict[str, float]:
        replies = self._ask(TEST)
        self._evaluations = {shard: _evaluation(content) for shard, content in replies.items()}
        classes = self._experiment.data.num_classes
        found = [node_scores(each, classes) for each in self._evaluations.values()]
        scores = _means(found)
        for name, worst in (("accuracy", min), ("mae", max)):
            if values := [each[name] for each in found if name in each]:
                scores[f"worst_{name}"] = worst(values)
        if sketches := [s for content in replies.values() if (s := _sketch(content)) is not None]:
            scores["disagreement"] = disagreement(sketches)
        return scores

    def _validate(self, _: Weights) -> dict[str, float]:
        return _means([node_scores(_evaluation(c), 0) for c in self._ask(VALIDATE).values()])

    def add_evaluations(self, metrics: RoundMetrics) -> None:
        """Put each node's evaluation of this round, if it was scored, into its outcome."""
        evaluations, self._evaluations = self._evaluations, {}
        metrics.outcomes = [
            replace(outcome, evaluation=evaluations.get(outcome.shard, {}))
            for outcome in metrics.outcomes
        ]

    def models(self, timeout: float) -> Iterator[tuple[int, Weights]]:
        """Yield each shard's model, asking for a few at a time."""
        shards = sorted(self._registry.node_ids)
        for first in range(0, len(shards), _MODELS_AT_ONCE):
            asked = shards[first : first + _MODELS_AT_ONCE]
            replies = self._ask(MODEL, asked, timeout)
            for shard in asked:
                arrays = records.part(replies.get(shard, RecordDict()), records.ARRAYS, ArrayRecord)
                try:
                    yield shard, records.screened(arrays, self._experiment.learner.initial)
                except PayloadError as error:
                    _log.warning("Node %d did not hand in its model: %s", shard, error)


def _evaluation(content: RecordDict) -> dict[str, Any]:
    return dict(records.part(content, records.EVALUATION, MetricRecord))


def _means(scores: list[dict[str, float]]) -> dict[str, float]:
    """Return the mean of each score. A minority that reports NaN is left out, and ends no run."""
    means = {}
    for key in {key for each in scores for key in each}:
        values = [each[key] for each in scores if key in each]
        finite = list(filter(math.isfinite, values))
        means[key] = fmean(finite) if 2 * len(finite) > len(values) else math.nan
    return means


def _sketch(content: RecordDict) -> NDArray | None:
    data = content.get(SKETCH, ConfigRecord()).get(SKETCH)
    if isinstance(data, bytes) and len(data) in (4 * SKETCH_SIZE, 4 * THIN_SKETCH_SIZE):
        return np.frombuffer(data, "<f4")
    return None
