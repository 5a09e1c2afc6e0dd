"""What one node does with a model that it receives, as the records of its reply."""

import time
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, MetricRecord, RecordDict
from flwr.common import NDArrays

from clients.client import WHOLE_TEST_SET
from clients.faults import untrained
from fl_app.client.worker import OPTIMIZER, Worker
from thinwire_link import shared_model
from thinwire_link.common import records
from thinwire_link.common.records import Weights

_HAS_TRAINED = "has-trained"


class Node:
    """A `ShardClient`, with its state in a Flower context."""

    def __init__(self, worker: Worker, shard: int, context: Context) -> None:
        self.worker = worker
        self.config = worker.config
        self.context = context
        state = context.state
        kept = state.array_records[OPTIMIZER].to_numpy_ndarrays() if OPTIMIZER in state else None
        self.client = worker.client(
            shard, evaluations=self.config.evaluations, optimizer_state=kept
        )
        self.budget = None
        if self.config.dp_sgd:  # The accountant takes a second to import.
            from fl_app.client.privacy_budget import PrivacyBudget

            self.budget = PrivacyBudget(worker, context)

    def answer(self, received: Weights, server_round: int) -> RecordDict:
        """Evaluate the shared model, and train from `received` unless that one is good enough."""
        content, config = RecordDict(), self.config
        if config.evaluations:
            content[records.EVALUATION] = self.evaluation(shared_model(self.context))
        if metrics := self.judge(shared_model(self.context)):
            content[records.NO_UPDATE] = ConfigRecord()
        else:
            model, metrics = self.train(received, server_round)
            content[records.ARRAYS] = records.to_record(model)
            metrics |= self.judge(model)
            if config.hand_over and records.FINISHED in metrics:
                content[records.HANDED_OVER] = ConfigRecord()
        content[records.METRICS] = MetricRecord(metrics)
        return content

    def train(self, model: Weights, server_round: int) -> tuple[Weights, dict[str, Any]]:
        """Return the trained model and its metrics. A bad node returns an untrained one."""
        if self.budget and not self.budget.allows():
            return model, {}
        trained, metrics = self._trained(model, server_round)
        if _HAS_TRAINED not in self.context.state:
            self.context.state[_HAS_TRAINED] = ConfigRecord()
            metrics |= {records.NEW: 1} if server_round > 1 else {}
        return trained, metrics

    def _trained(self, model: Weights, server_round: int) -> tuple[Weights, dict[str, Any]]:
        client, worker = self.client, self.worker
        if client.shard in worker.roles.bad:
            draw = (self.config.seed, server_round, client.shard)
            claim = {records.NUM_EXAMPLES: worker.examples(client.shard)}
            return untrained(worker.initial, worker.link.layout.exact, *draw), claim
        weights, examples, scalars = self._fit(list(model.values()), server_round)
        slots = client.optimizer_state if self.config.optimizer_state == "kept" else None
        # A diverged round is rejected, and must not poison the node's later ones.
        if slots and all(np.isfinite(array).all() for array in (*weights, *slots)):
            self.context.state[OPTIMIZER] = ArrayRecord(slots)
        metrics = {records.NUM_EXAMPLES: examples, **{k: float(v) for k, v in scalars.items()}}
        return dict(zip(model, weights, strict=True)), metrics

    def _fit(self, start: NDArrays, server_round: int) -> tuple[NDArrays, int, dict[str, Any]]:
        client = self.client
        if self.budget:
            paid = self.budget.spend()
            weights, examples, scalars = client.fit_privately(start, server_round, paid)
            spent = {records.EPSILON: self.budget.epsilon, records.NOISE: paid.steps.noise}
            return weights, examples, {**scalars, **spent}
        weights, examples, scalars = client.fit(start, {records.SERVER_ROUND: server_round})
        if self.config.is_discreet:
            del scalars["loss"]
        if self.config.own_models and client.has_diverged(weights):  # No server scores it.
            weights = [a * np.nan if a.dtype.kind == "f" else a for a in weights]
        return weights, examples, scalars

    def judge(self, model: Weights) -> dict[str, Any]:
        """Return the metrics that say so if the node is at its target or out of privacy budget."""
        spent = {records.EPSILON: self.budget.epsilon} if self.budget else {}
        if self.config.nodes_stop:
            loss = self.client.validation(list(model.values())).loss
            if loss <= self.config.target_loss:
                return {records.FINISHED: 1, "validation-loss": loss, **spent}
        if self.budget and not self.budget.allows():
            return {records.FINISHED: 1, records.SPENT: 1, **spent}
        return {}

    def evaluation(self, model: Weights, *, whole_test_set: bool = False) -> MetricRecord:
        """Score a model. The client's scalars for each class become lists, which are shorter."""
        start, classes = time.perf_counter(), self.client.data.num_classes
        config: dict[str, Any] = {WHOLE_TEST_SET: whole_test_set}
        loss, _, scalars = self.client.evaluate(list(model.values()), config)
        scores: dict[str, Any] = dict(scalars)
        lists = {
            name: [scores.pop(f"{name}-{label}") for label in range(classes)]
            for name in ("examples", "correct")
            if f"{name}-0" in scores
        }
        seconds = time.perf_counter() - start
        return MetricRecord({"loss": loss, "seconds": seconds, **scores, **lists})
