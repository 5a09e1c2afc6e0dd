"""The node's side of `Consensus`, for an ordinary Flower ClientApp."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp

from strategies.consensus.messages import StageRequest
from strategies.consensus.peer.device import Device
from strategies.consensus.peer.mixing import PeerInfo
from strategies.consensus.peer.rules import Rules
from strategies.consensus.relay.relayed import RelayedStage
from strategies.registry import NodeInfo
from thinwire_link import Link, parse
from thinwire_link.common import records
from thinwire_link.common.errors import FederationError, InputError
from thinwire_link.common.records import Weights
from thinwire_link.protocol import statistics
from thinwire_link.server.updates import outcome_of


def add_consensus(
    app: ClientApp,
    initial: ArrayRecord,
    *,
    uplink: str = "none",
    examples: Callable[[Context], int] = lambda context: 1,
    **rules: Any,
) -> None:
    """Let a ClientApp that has a train function take part in a `Consensus`.

    This adds the app's query function, and one for messages of the type `train.peer`. The train
    function gets the node's own model as "arrays", and replies as it would under FedAvg. Each
    node's config needs `partition-id` and `num-partitions`, which Flower's simulation sets. The
    packets are compressed here, so the app must not have `CompressionMod`.

    Args:
        initial: The first model, which must be the same on every node.
        uplink: The codec from a node to its neighbours.
        examples: Returns a node's number of samples, for a mixing that weighs by it.
        rules: Further fields of `Rules`, such as `step`, and the strategy's `max_lag`.

    >>> import numpy as np
    >>> add_consensus(ClientApp(), ArrayRecord([np.zeros(8)]), uplink="qsgd", step=0.5)
    """
    model = records.from_record(initial)
    codec = parse(uplink)
    link = Link(uplink=codec, downlink=codec, statistics=statistics.find(model))
    link.check_fits(model)
    shared_rules = Rules(link=link, **rules)

    def node_info(context: Context) -> NodeInfo:
        shard, nodes = (context.node_config.get(k) for k in ("partition-id", "num-partitions"))
        if not (isinstance(shard, int) and isinstance(nodes, int)):
            raise InputError("the node config needs partition-id and num-partitions")
        return NodeInfo(shard=shard, nodes=nodes, examples=examples(context))

    @app.query()
    def query(message: Message, context: Context) -> Message:
        return node_info(context).reply_to(message)

    @app.train("peer")
    def stage(message: Message, context: Context) -> Message:
        info = node_info(context)
        request = StageRequest.of(message.content)
        peer_info = PeerInfo(info.examples, len(request.neighbours))
        device = Device(info.shard, peer_info, shared_rules, model, context.state)
        relayed = RelayedStage(device, _AppLearner(app, context, message), request)
        return Message(relayed.answer(message.content), reply_to=message)


@dataclass(frozen=True)
class _AppLearner:
    """An app's train function as the `Learner` of a device."""

    app: ClientApp
    context: Context
    request: Message

    def train(self, model: Weights, server_round: int) -> tuple[Weights, dict[str, Any]]:
        given = self.request.content.config_records.get(records.CONFIG, ConfigRecord())
        config = ConfigRecord({**given, records.SERVER_ROUND: server_round})
        content = RecordDict({records.ARRAYS: records.to_record(model), records.CONFIG: config})
        metadata = copy.copy(self.request.metadata)
        metadata.message_type = MessageType.TRAIN
        message = Message(content=content, metadata=metadata)  # type: ignore[call-overload]
        reply = self.app(message, self.context)
        outcome = outcome_of(0, reply)
        if not outcome.examples:
            raise FederationError(outcome.reason)
        trained = records.screened(records.part(reply.content, records.ARRAYS, ArrayRecord), model)
        return trained, dict(outcome.metrics)

    def gradient(self, model: Weights, server_round: int) -> Weights:
        raise InputError("gradient_exchange: a train function gives no gradients")

    def judge(self, model: Weights) -> dict[str, Any]:
        return {}
