"""What a strategy gets back from its nodes."""

from dataclasses import dataclass

from flwr.app import Message, MetricRecord

from thinwire_link.common import records
from thinwire_link.common.errors import PayloadError
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import Outcome, Status


@dataclass(frozen=True)
class Update:
    """One node's contribution to a round, or the secure sum of several.

    Args:
        outcomes: What became of the work of each node in it.
        change: The change of the model, as `ModelLayout` defines it. None if there is none to use.
        final_model: If the node has reached its target, the model with which it did so.
    """

    outcomes: list[Outcome]
    change: Weights | None = None
    final_model: Weights | None = None

    @property
    def examples(self) -> int:
        """The number of examples that the change was trained on, as the nodes claim."""
        return sum(o.examples for o in self.outcomes if o.status is Status.TRAINED)


def outcome_of(shard: int, reply: Message) -> Outcome:
    """Return what an untrusted reply says of a node's training."""
    node = reply.metadata.src_node_id
    if reply.has_error():
        return Outcome.of_error(shard, node, reply.error)
    metrics = dict(records.part(reply.content, records.METRICS, MetricRecord))
    evaluation = dict(records.part(reply.content, records.EVALUATION, MetricRecord))
    try:
        if records.NO_UPDATE not in reply.content:
            examples = records.examples_in(metrics)
            return Outcome(shard, Status.TRAINED, "", node, examples, metrics, evaluation)
        if metrics.get(records.FINISHED) != 1:
            raise PayloadError("it sent no update, and has not finished")
    except PayloadError as error:
        return Outcome(shard, Status.REJECTED, str(error), node)
    return Outcome(shard, Status.FINISHED, "", node, 0, metrics, evaluation)
