"""Reads and checks a node's untrusted reply to a request to train."""

from dataclasses import dataclass

from flwr.app import ArrayRecord, Message, MetricRecord

from thinwire_link.common import records
from thinwire_link.common.errors import PayloadError
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import Outcome, Status
from thinwire_link.common.saving import savable

MAX_EXAMPLES = records.MAX_EXAMPLES


@savable("Update")
@dataclass(frozen=True)
class Update:
    """A reply's outcome, and the node's model if that is usable."""

    outcome: Outcome
    model: Weights | None = None

    @property
    def finishes(self) -> bool:
        """Whether the node says that it has reached its target."""
        return self.outcome.metrics.get(records.FINISHED) == 1


def read_update(shard: int, node_id: int, reply: Message, like: Weights) -> Update:
    """Read a reply. NaN, a wrong shape or an impossible example count makes it `REJECTED`."""
    if reply.has_error():
        return Update(Outcome.of_error(shard, node_id, reply.error))
    metrics = dict(records.part(reply.content, records.METRICS, MetricRecord))
    evaluation = dict(records.part(reply.content, records.EVALUATION, MetricRecord))
    if records.NO_UPDATE in reply.content and metrics.get(records.FINISHED) == 1:
        return Update(Outcome(shard, Status.FINISHED, "", node_id, 0, metrics, evaluation))
    try:
        examples = records.examples_in(metrics)
        model = records.screened(records.part(reply.content, records.ARRAYS, ArrayRecord), like)
    except PayloadError as error:
        return Update(Outcome(shard, Status.REJECTED, str(error), node_id))
    return Update(Outcome(shard, Status.TRAINED, "", node_id, examples, metrics, evaluation), model)
