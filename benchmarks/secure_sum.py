"""The bytes and seconds of secure aggregation: beside Flower's SecAgg+, and with more nodes.

    python -m benchmarks.secure_sum flower MNIST.npz
    python -m benchmarks.secure_sum growth MNIST.npz

Both use the MNIST reference task's clients, in this one process. Bytes are the content of every
message and reply as Flower serializes it, which is what a run's `message_bytes` are.
"""

import argparse
import logging
import time
from collections.abc import Iterable
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.client import Client
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

from benchmarks.app_grid import CountingGrid
from benchmarks.common import EXPERIMENTS, print_table
from clients.backend import limit_threads
from clients.client import ShardClient
from fl_app.experiment import Experiment
from fl_app.grids.run_grid import MessageBytes
from simulations import settings
from strategies import QuantizedFedAvg
from thinwire_link import CompressionMod
from thinwire_link.common import records
from thinwire_link.protocol import frames
from thinwire_link.secure import Stage, graph

RATIO = 240


class Grid(CountingGrid):
    """Also counts whole messages, and the frames of each stage of a secure sum."""

    run = SimpleNamespace(run_id=1)

    def __init__(self, app: ClientApp, nodes: int) -> None:
        super().__init__(app, nodes, {})
        self.whole, self.stages = MessageBytes(), dict.fromkeys(Stage, 0)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: Any = None
    ) -> list[Message]:
        messages = sorted(messages, key=lambda m: m.metadata.dst_node_id)
        for message in messages:  # Flower's mod empties records that its messages share.
            self.whole.add(message)
            own = {key: ConfigRecord(dict(r)) for key, r in message.content.config_records.items()}
            message.content = RecordDict({**message.content, **own})
        replies = super().send_and_receive(messages)
        for message, reply in zip(messages, replies, strict=True):
            self.whole.add(reply)
            if reply.has_content():
                stage = Stage(frames.note(message.content, frames.STAGE, int) or 0)
                self.stages[stage] += sum(frames.frame_size(m.content) for m in (message, reply))
        return replies


class Task:
    """The reference task's clients and first model, and the test accuracy of the last rounds."""

    def __init__(self, data: str, nodes: int, rounds: int) -> None:
        config, _ = settings.gather(EXPERIMENTS / "reference-mnist.toml", {"dataset": data}, None)
        self.experiment = Experiment(config)
        self.nodes = nodes
        self.rounds = rounds
        self.initial = self.experiment.learner.initial
        self.scores = []
        self.experiment.client(nodes, 0).fit(list(self.initial.values()), {})

    def client(self, context: Context) -> ShardClient:
        return self.experiment.client(self.nodes, int(context.node_config["partition-id"]))

    def score(self, server_round: int, weights: list, *_: Any) -> None:
        if server_round > self.rounds - 5:
            data = self.experiment.data
            tested = np.arange(len(data.y_test))
            score = self.experiment.learner.score(weights, data.x_test, tested, data.y_test)
            self.scores.append(score.metrics["accuracy"])


def in_thinwire(task: Task, codec: str, secure: bool) -> Grid:
    app = ClientApp(mods=[CompressionMod(initial=task.initial)])

    @app.train()
    def train(message: Message, context: Context) -> Message:
        given = message.content[records.ARRAYS].to_numpy_ndarrays()
        weights, examples, _ = task.client(context).fit(given, dict(message.content["config"]))
        arrays = records.to_record(dict(zip(task.initial, weights, strict=True)))
        metrics = MetricRecord({records.NUM_EXAMPLES: examples})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    strategy = QuantizedFedAvg(uplink=codec, downlink=codec, secure_aggregation=secure)
    strategy.start(
        grid := Grid(app, task.nodes),
        records.to_record(task.initial),
        task.rounds,
        evaluate_fn=lambda number, arrays: task.score(number, arrays.to_numpy_ndarrays()),
    )
    return grid


def in_flower(task: Task) -> Grid:
    def client_fn(context: Context) -> Client:
        return task.client(context).to_client()

    grid = Grid(ClientApp(client_fn=client_fn, mods=[secaggplus_mod]), task.nodes)
    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=task.nodes,
        initial_parameters=ndarrays_to_parameters(list(task.initial.values())),
        on_fit_config_fn=lambda server_round: {records.SERVER_ROUND: server_round},
        evaluate_fn=task.score,
    )
    context = LegacyContext(grid.context, ServerConfig(task.rounds), strategy)
    most = max(len(shard.train) for shard in task.cache.plan.shards)
    secure = SecAggPlusWorkflow(1.0, task.nodes // 2 + 1, max_weight=most)
    DefaultWorkflow(fit_workflow=secure)(grid, context)
    return grid


def beside_flower(data: str, rounds: int) -> None:
    task, rows = Task(data, 10, rounds), []
    summable = f"summable(ratio={RATIO}, nodes=10)"
    in_thinwire(Task(data, 10, 1), summable, True)  # This compiles the codec.
    for name, run in {
        "plain FedAvg": lambda: in_thinwire(task, "none", False),
        f"secure, summable(ratio={RATIO})": lambda: in_thinwire(task, summable, True),
        "secure, none": lambda: in_thinwire(task, "none", True),
        "Flower's SecAgg+": lambda: in_flower(task),
    }.items():
        task.scores, start = [], time.process_time()
        size = run().whole.message_bytes
        figures = {"MB": f"{size / 1e6:.2f}", "CPU s": f"{time.process_time() - start:.0f}"}
        rows.append({"run": name, "accuracy %": f"{100 * fmean(task.scores):.2f}", **figures})
    print_table(rows)


def growth(data: str, rounds: int) -> None:
    """Leave out the first round, whose words are wider, by running twice."""
    rows = []
    for nodes in (10, 20, 50, 100):
        codec = f"summable(ratio={RATIO}, nodes={nodes})"
        first, later = (in_thinwire(Task(data, nodes, n), codec, True) for n in (1, 3))

        def each(after: int, before: int, nodes: int = nodes) -> int:
            return round((after - before) / (2 * nodes))

        stages = {s.name.lower(): each(later.stages[s], first.stages[s]) for s in Stage}
        whole = each(later.whole.message_bytes, first.whole.message_bytes)
        rows.append({"nodes": nodes, "neighbours": graph.degree(nodes), **stages, "whole": whole})
    print_table(rows)


def main() -> None:
    studies = {"flower": beside_flower, "growth": growth}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("data")
    parser.add_argument("--rounds", type=int, default=60, help="for flower")
    args = parser.parse_args()
    limit_threads(1)
    logging.getLogger("flwr").setLevel(logging.ERROR)
    studies[args.study](args.data, args.rounds)


if __name__ == "__main__":
    main()
