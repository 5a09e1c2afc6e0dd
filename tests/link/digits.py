"""A small app on digits in both of Flower's APIs, for tests of the two lines."""

import random
from functools import cache

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import parameters_to_ndarrays
from sklearn.datasets import load_digits

from benchmarks.app_grid import CountingGrid, older_server
from thinwire_link import CompressionMod


@cache
def data():
    x, y = load_digits(return_X_y=True)
    return (x / 16 - 0.3).astype(np.float32), y


def first(width=48):
    rng = np.random.default_rng(0)
    kernels = [rng.normal(0, 0.12, shape).astype("f4") for shape in ((64, width), (width, 10))]
    return [kernels[0], np.zeros(width, "f4"), kernels[1], np.zeros(10, "f4")]


def forward(weights, x):
    hidden = np.maximum(x @ weights[0] + weights[1], 0)
    logits = hidden @ weights[2] + weights[3]
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return hidden, odds / odds.sum(axis=1, keepdims=True)


def accuracy(weights):
    x, y = data()
    return float(np.mean(forward(weights, x)[1].argmax(axis=1) == y))


def loss(weights):
    x, y = data()
    return float(-np.log(forward(weights, x)[1][np.arange(len(y)), y] + 1e-9).mean())


def trained(weights, context):
    node, nodes = (context.node_config[key] for key in ("partition-id", "num-partitions"))
    weights, (x, y) = [np.array(w) for w in weights], data()
    for batch in np.array_split(np.arange(len(y))[node::nodes], 6):
        hidden, error = forward(weights, x[batch])
        error[np.arange(len(batch)), y[batch]] -= 1
        inner = error @ weights[2].T * (hidden > 0)
        steps = [x[batch].T @ inner, inner.sum(axis=0), hidden.T @ error, error.sum(axis=0)]
        for weight, step in zip(weights, steps, strict=True):
            weight -= 0.3 / len(batch) * step
    return weights


def seed():
    random.seed(0)
    np.random.seed(0)


def run(strategy, mods, *, rounds=8, nodes=7, step=trained, model=None, **options):
    """Run an app of the Message API. Return its last model and the grid."""
    app = ClientApp(mods=mods)

    @app.train()
    def train(message, context):
        weights = message.content["arrays"].to_numpy_ndarrays()
        metrics = MetricRecord({"num-examples": 1, "train_loss": 1.0})
        content = {"arrays": ArrayRecord(step(weights, context)), "metrics": metrics}
        return Message(RecordDict(content), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        size = len(message.content["arrays"])
        metrics = MetricRecord({"num-examples": 1, "arrays": size})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    seed()
    grid = CountingGrid(app, nodes, {})
    result = strategy.start(grid, ArrayRecord(model or first()), rounds, **options)
    return result.arrays.to_numpy_ndarrays(), grid


def run_older(strategy, mods, *, rounds=8, nodes=7, step=trained):
    """Run an app of the older API. Return its last model and the grid."""

    class Node(NumPyClient):
        def __init__(self, context):
            self.own = context

        def get_parameters(self, config):
            return first()

        def fit(self, parameters, config):
            bit = {"dpfedavg_norm_bit": True} if "dpfedavg_adaptive_clip_enabled" in config else {}
            return step(parameters, self.own), 1, {"own": len(config)} | bit

        def evaluate(self, parameters, config):
            return float(len(parameters)), 1, {}

    seed()
    grid = CountingGrid(ClientApp(lambda context: Node(context).to_client(), mods=mods), nodes, {})
    server = older_server(grid, strategy)
    server.set_max_workers(1)
    grid.history, _ = server.fit(rounds, None)
    return parameters_to_ndarrays(server.parameters), grid


def compressing(*mods):
    return [CompressionMod(), *mods]
