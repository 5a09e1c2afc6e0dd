"""A consensus over nodes that run plain functions."""

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.clientapp import ClientApp

from strategies.consensus.graphs import topologies
from strategies.consensus.graphs.network import Network
from strategies.consensus.messages import StageRequest
from strategies.consensus.peer.device import Device
from strategies.consensus.peer.mixing import PeerInfo
from strategies.consensus.peer.rules import Rules
from strategies.consensus.relay.relayed import RelayedStage
from strategies.consensus.strategy import Consensus
from strategies.registry import NodeInfo, NodeRegistry
from strategies.simulated.clock import Clock, Connection
from tests.federations import link_of
from tests.support import LocalGrid


class Swarm:
    """Nodes run `train(shard, round, w)` and `slope(shard, w)`, and stop at `good(w)`."""

    def __init__(self, nodes, train, topology="ring", codec="none", *, initial=None, **options):
        self.initial = {"w": np.zeros(1) if initial is None else initial}
        self.examples = options.pop("examples", [1] * nodes)
        slope, good = options.pop("slope", None), options.pop("good", lambda w: False)
        link = link_of(codec, error_feedback=options.pop("feedback", "auto"))
        rules = {key: options.pop(key) for key in Rules.__annotations__ if key in options}
        self.rules, app = Rules(link=link, **rules), ClientApp()

        class Learner:
            def __init__(learner, shard):
                learner.shard = shard

            def train(learner, model, number):
                return {"w": np.asarray(train(learner.shard, number, model["w"]))}, {
                    "num-examples": 1
                }

            def gradient(learner, model, number):
                return {"w": slope(learner.shard, model["w"])}

            def judge(learner, model):
                return {"finished": 1} if good(model["w"]) else {}

        self.learner = Learner

        @app.query()
        def info(message, context):
            shard = context.node_config["partition-id"]
            answer = NodeInfo(shard=shard, nodes=nodes, examples=self.examples[shard], work=1)
            return answer.reply_to(message)

        @app.train("peer")
        def stage(message, context):
            shard, request = context.node_config["partition-id"], StageRequest.of(message.content)
            relayed = RelayedStage(
                self.device(shard, len(request.neighbours)), Learner(shard), request
            )
            return Message(relayed.answer(message.content), reply_to=message)

        line = Connection(uplink_rate=np.inf, downlink_rate=np.inf, latency=0)
        speeds = [1 / seconds for seconds in options.pop("seconds", [1] * nodes)]
        clock = Clock(speeds=speeds, connections=[line] * nodes, seconds_per_example=1)
        losses = {key: options.pop(key, 0) for key in ("link_loss", "message_loss")}
        topology = topologies.parse(topology) if isinstance(topology, str) else topology
        network = Network(topology, nodes, **losses)
        self.grid, self.nodes, self.number = LocalGrid(app, nodes), nodes, 0
        self.strategy = Consensus(
            NodeRegistry(nodes), network, clock, max_lag=self.rules.max_lag, **options
        )

    def device(self, shard, degree=0):
        peer_info, state = PeerInfo(self.examples[shard], degree), self.grid.context(shard).state
        return Device(shard, peer_info, self.rules, self.initial, state)

    @property
    def models(self):
        return np.array([self.device(shard).model["w"] for shard in range(self.nodes)]).squeeze()

    def round(self):
        self.number += 1
        messages = self.strategy.configure_train(
            self.number, ArrayRecord(), ConfigRecord(), self.grid
        )
        arrays, metrics = self.strategy.aggregate_train(
            self.number, self.grid.send_and_receive(messages)
        )
        assert arrays is None
        return metrics

    def run(self, rounds):
        return [self.round() for _ in range(rounds)]


def holding(values, *arguments, **options):
    """Nodes that take `values` in round 1, and then do not train."""
    values = np.array(values, float).reshape(len(values), -1)

    def train(shard, number, w):
        return values[shard] if number == 1 else w

    return Swarm(len(values), train, *arguments, initial=0 * values[0], **options)


def peer_bytes(metrics):
    return sum(node.bytes_peer for node in metrics.traffic.values())
