"""Small federations of NumPy nodes, on the in-process grid."""

import tracemalloc

import numpy as np
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from strategies import ParameterServer, QuantizedFedAvg
from strategies.asynchronous.compensation import CompensationMod
from strategies.registry import NodeInfo, NodeRegistry
from strategies.simulated.clock import Clock, Connection
from tests.support import LocalGrid
from thinwire_link import CompressionMod, Link, parse
from thinwire_link.common import records


def link_of(uplink="none", downlink="none", **options):
    return Link(uplink=parse(uplink), downlink=parse(downlink), **options)


class Federation:
    """FedAvg over nodes that run `train(shard, round, weights)`, compressed if given a link.

    A node finishes when `finishes(shard, round)` says so. `kind` is another strategy's class.
    """

    def __init__(
        self, initial, train, nodes, link=None, examples=None, absent=(), finishes=None, **options
    ):
        examples = examples or [1] * nodes
        app = ClientApp(mods=[CompressionMod(link, initial), CompensationMod()] if link else [])
        self.received = {}

        @app.query()
        def info(message, context):
            shard = context.node_config["partition-id"]
            return NodeInfo(shard=shard, nodes=nodes, examples=examples[shard], work=1).reply_to(
                message
            )

        @app.train()
        def fit(message, context):
            shard = context.node_config["partition-id"]
            number = message.content["config"]["server-round"]
            weights = self.received[number, shard] = records.from_record(message.content["arrays"])
            arrays = records.to_record(train(shard, number, dict(weights)))
            metrics = MetricRecord({"num-examples": examples[shard]})
            content = RecordDict({"arrays": arrays, "metrics": metrics})
            if finishes and finishes(shard, number):
                metrics["finished"], content["exact"] = 1, ConfigRecord()
            return Message(content, reply_to=message)

        self.grid = LocalGrid(app, nodes, absent=absent)
        self.strategy = self._strategy(NodeRegistry(nodes), link, **options)
        self.arrays, self.number = records.to_record(initial), 0

    def _strategy(self, registry, link, kind=QuantizedFedAvg, **options):
        return (
            kind(registry, link=link, **options) if link else ParameterServer(registry, **options)
        )

    @property
    def weights(self):
        return records.from_record(self.arrays)

    def round(self):
        self.number += 1
        messages = self.strategy.configure_train(
            self.number, self.arrays, ConfigRecord(), self.grid
        )
        replies = self.grid.send_and_receive(messages)
        arrays, metrics = self.strategy.aggregate_train(self.number, replies)
        self.arrays = self.arrays if arrays is None else arrays
        return metrics

    def aggregation_peak(self):
        """Make a first round. Return the most memory that aggregating it took, and its metrics."""
        messages = self.strategy.configure_train(1, self.arrays, ConfigRecord(), self.grid)
        replies = self.grid.send_and_receive(messages)
        self.received.clear()
        tracemalloc.start()
        try:
            _, metrics = self.strategy.aggregate_train(1, replies)
            return tracemalloc.get_traced_memory()[1], metrics
        finally:
            tracemalloc.stop()


class Asynchronous(Federation):
    """The same under an asynchronous server. Node i trains for `seconds[i]`; links take `rate`."""

    def __init__(self, initial, train, seconds, link=None, **options):
        self.seconds = seconds
        super().__init__(initial, train, len(seconds), link or Link(), **options)

    def _strategy(self, registry, link, rate=np.inf, size=1, strength=None, **options):
        line = Connection(uplink_rate=rate, downlink_rate=rate, latency=0)
        speeds = [1 / seconds for seconds in self.seconds]
        clock = Clock(speeds=speeds, connections=[line] * registry.nodes, seconds_per_example=1)
        store = options.pop("store", {})
        return ParameterServer(
            registry,
            asynchronous=True,
            link=link,
            clock=clock,
            buffer_size=size,
            delay_compensation=strength,
            replica_bytes=store.get("max_bytes", 1e9),
            scratch=store.get("folder"),
            **{"real_order": False, **options},
        )
