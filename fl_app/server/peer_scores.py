"""The scores of a run without a global model, in which each node scores its own."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from numpy.typing import NDArray

from fl_app.run_folder.rows import node_scores
from fl_app.server.round_loop import Scorers
from strategies.consensus.peer.disagreement import SKETCH_SIZE, THIN_SKETCH_SIZE, disagreement
from strategies.registry import NodeRegistry
from thinwire_link.common import records
from thinwire_link.common.errors import FederationError, PayloadError, one_line
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import RoundMetrics

TEST, VALIDATE, MODEL = "evaluate.test", "evaluate.validation", "evaluate.model"
SKETCH = "sketch"
_MODELS_AT_ONCE = 8
_log = logging.getLogger("flwr")


class PeerScores:
    """Asks the nodes for their scores and models. Nodes that do not answer are left out."""

    def __init__(self, grid: Grid, registry: NodeRegistry, classes: int, timeout: float) -> None:
        self._grid, self._registry, self._classes, self._timeout = grid, registry, classes, timeout
        self._evaluations: dict[int, dict[str, Any]] = {}
        self.reports: Callable[[str], dict[int, RecordDict] | None] = lambda kind: None
        """Returns the scores of a kind that the nodes have sent unasked, if they do so."""

    def _ask(self, kind: str, shards: Sequence[int] | None = None) -> dict[int, RecordDict]:
        if (reported := self.reports(kind)) is not None:
            return reported
        nodes = self._registry.node_ids
        messages = {n: Message(RecordDict(), nodes[n], kind) for n in shards or sorted(nodes)}
        replies = self._grid.send_and_receive(messages.values(), timeout=self._timeout)
        found = dict(zip(messages, records.paired(messages.values(), replies), strict=True))
        errors = [(n, reply.error) for n, (_, reply) in found.items() if reply.has_error()]
        failed = [(n, error.reason) for n, error in errors if error.code not in records.UNANSWERED]
        if failed and len(errors) == len(found) and shards is None:
            cause = f"node {failed[0][0]}: {one_line(failed[0][1] or '')}"
            raise FederationError(f"no node could score its model; {cause}")
        return {n: reply.content for n, (_, reply) in found.items() if not reply.has_error()}

    def scorers(self, *, validates: bool) -> Scorers:
        """The nodes' mean scores. A node checks its own model for divergence."""
        return Scorers(test=self._test, validate=self._validate, validates=validates)

    def _test(self, _: Weights) -> dict[str, float]:
        replies = self._ask(TEST)
        self._evaluations = {shard: _evaluation(content) for shard, content in replies.items()}
        found = [node_scores(each, self._classes) for each in self._evaluations.values()]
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

    def models(self, like: Weights) -> Iterator[tuple[int, Weights]]:
        """Yield each shard's model, asking for a few at a time."""
        shards = sorted(self._registry.node_ids)
        for first in range(0, len(shards), _MODELS_AT_ONCE):
            replies = self._ask(MODEL, asked := shards[first : first + _MODELS_AT_ONCE])
            for shard in asked:
                arrays = records.part(replies.get(shard, RecordDict()), records.ARRAYS, ArrayRecord)
                try:
                    yield shard, records.screened(arrays, like)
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
