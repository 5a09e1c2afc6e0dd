"""A plain Flower app: a small network in NumPy, on scikit-learn's digits.

The two lines that end in `# thinwire` compress it. It needs `thinwire_link` and scikit-learn, and
Ray only to be simulated. From the repository's root:

    pip install ./thinwire_link scikit-learn "flwr[simulation]"
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION=1 flwr run examples/flower_app --stream
"""

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAdam, FedAvg, FedProx
from numpy.typing import NDArray
from sklearn.datasets import load_digits

from thinwire_link import Compressed, CompressionMod

STRATEGIES = {
    "fedavg": FedAvg,
    "fedadam": lambda: FedAdam(eta=0.03),
    "fedprox": lambda: FedProx(proximal_mu=0.01),
}

server = ServerApp()
client = ClientApp(mods=[CompressionMod()])  # thinwire


@server.main()
def main(grid: Grid, context: Context) -> None:
    config, rng = context.run_config, np.random.default_rng(0)
    weights = [rng.normal(0, 0.1, shape) for shape in [(64, 256), 256, (256, 10), 10]]
    strategy = STRATEGIES[str(config["strategy"])]()
    strategy = Compressed(strategy, str(config["codec"]))  # thinwire
    rounds = int(config["rounds"])
    result = strategy.start(grid, ArrayRecord([w.astype(np.float32) for w in weights]), rounds)
    print(f"Accuracy: {result.evaluate_metrics_clientapp[rounds]['accuracy']:.3f}")


def shard(context: Context, *, test: bool) -> tuple[NDArray, NDArray]:
    x, y = load_digits(return_X_y=True)
    node, nodes = (int(context.node_config[key]) for key in ("partition-id", "num-partitions"))
    own = np.arange(len(y))[node::nodes]
    own = own[(np.arange(len(own)) % 5 == 0) == test]
    return (x[own] / 16 - 0.3).astype(np.float32), y[own]


def forward(weights: list[NDArray], x: NDArray) -> tuple[NDArray, NDArray]:
    hidden = np.maximum(x @ weights[0] + weights[1], 0)
    odds = np.exp(hidden @ weights[2] + weights[3])
    return hidden, odds / odds.sum(axis=1, keepdims=True)


@client.train()
def train(message: Message, context: Context) -> Message:
    first = message.content["arrays"].to_numpy_ndarrays()
    weights, mu = [w.copy() for w in first], message.content["config"].get("proximal-mu", 0)
    x, y = shard(context, test=False)
    for batch in np.array_split(np.arange(len(y)), 20):
        hidden, output_error = forward(weights, x[batch])
        output_error[np.arange(len(batch)), y[batch]] -= 1
        hidden_error = output_error @ weights[2].T * (hidden > 0)
        sums = [x[batch].T @ hidden_error, hidden_error.sum(axis=0)]
        sums += [hidden.T @ output_error, output_error.sum(axis=0)]
        for weight, start, total in zip(weights, first, sums, strict=True):
            weight -= 0.1 * (total / len(batch) + mu * (weight - start))
    content = {"arrays": ArrayRecord(weights), "metrics": MetricRecord({"num-examples": len(y)})}
    return Message(RecordDict(content), reply_to=message)


@client.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    x, y = shard(context, test=True)
    _, scores = forward(message.content["arrays"].to_numpy_ndarrays(), x)
    metrics = {"accuracy": float(np.mean(scores.argmax(axis=1) == y)), "num-examples": len(y)}
    return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)
