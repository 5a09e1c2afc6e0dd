"""What a node does for the strategies that have no global model."""

from typing import Any

from flwr.app import ConfigRecord, Context, MetricRecord, RecordDict

from fl_app.client.node import Node
from fl_app.client.worker import Worker
from strategies.consensus.messages import MODEL, SKETCH, VALIDATE
from strategies.consensus.peer.device import Device
from strategies.consensus.peer.disagreement import SKETCH_SIZE, THIN_SKETCH_SIZE, sketch
from strategies.consensus.peer.mixing import PeerInfo
from thinwire_link.common import records
from thinwire_link.common.errors import InputError
from thinwire_link.common.records import Weights


class PeerNode(Node):
    """A `Node` as the `Learner` of a `Device`."""

    def __init__(self, worker: Worker, shard: int, context: Context, degree: int = 0) -> None:
        if not worker.config.own_models:  # Its packets would get round secure aggregation.
            raise InputError(f"a node has no model of its own in a run of {worker.config.strategy}")
        super().__init__(worker, shard, context)
        peer_info = PeerInfo(worker.examples(shard), degree)
        self.device = Device(shard, peer_info, worker.rules, worker.initial, context.state)

    def gradient(self, model: Weights, server_round: int) -> Weights:
        """Return the gradient on one batch."""
        names = [name for name in model if name not in self.worker.link.layout.exact]
        found = self.client.gradient(list(model.values()), server_round)
        return dict(zip(names, found, strict=True))

    def shown(self, message_type: str) -> RecordDict:
        """Return the node's own model, or its scores on the validation or all test samples."""
        model = self.device.model
        if message_type == MODEL:
            return RecordDict({records.ARRAYS: records.to_record(model)})
        if message_type == VALIDATE:
            score = self.client.validation(list(model.values()))
            numbers: dict[str, Any] = score.columns
            return RecordDict({records.EVALUATION: MetricRecord(numbers)})
        withheld = self.budget and not self.worker.experiment.has_public_test_set
        evaluation = MetricRecord() if withheld else self.evaluation(model, whole_test_set=True)
        size = THIN_SKETCH_SIZE if self.worker.device else SKETCH_SIZE
        summary = sketch(model, self.config.seed, size).astype("<f4").tobytes()
        return RecordDict({records.EVALUATION: evaluation, SKETCH: ConfigRecord({SKETCH: summary})})
