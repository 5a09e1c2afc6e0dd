"""A Flower app of the older API: `NumPyClient`, `client_fn` and `ServerAppComponents`.

It trains a perceptron on MNIST's images, in NumPy. The two lines that end in `# thinwire` compress
it. From the repository's root:

    pip install ./thinwire_link "flwr[simulation]"
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION=1 flwr run examples/older_api_app --stream \\
        -c "data='/path/to/mnist.npz'"
"""

from functools import cache, partial
from itertools import pairwise

import numpy as np
from flwr.app import Context
from flwr.client import Client, ClientApp, NumPyClient
from flwr.common import NDArrays, ndarrays_to_parameters
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import (
    DifferentialPrivacyServerSideFixedClipping,
    FedAvg,
    FedAvgM,
    FedYogi,
)
from numpy.typing import NDArray

from thinwire_link import Compressed, CompressionMod

WIDTHS, STEPS, BATCH_SIZE, RATE = (784, 300, 100, 10), 20, 50, 0.05
STRATEGIES = {
    "fedavg": FedAvg,
    "fedavgm": partial(FedAvgM, server_momentum=0.7),
    "fedyogi": FedYogi,
    "clipping": lambda **own: DifferentialPrivacyServerSideFixedClipping(FedAvg(**own), 0, 0.3, 10),
}


@cache
def samples(path: str, part: str) -> tuple[NDArray, NDArray]:
    with np.load(path) as file:
        return file[f"x_{part}"].reshape(-1, WIDTHS[0]), file[f"y_{part}"].ravel()


def activations(weights: NDArrays, pixels: NDArray) -> NDArrays:
    found = [pixels / np.float32(255)]
    for kernel, bias in zip(weights[::2], weights[1::2], strict=True):
        found.append(np.maximum(found[-1], 0) @ kernel + bias)
    return found


class Node(NumPyClient):
    def __init__(self, context: Context) -> None:
        node, nodes = (int(context.node_config[key]) for key in ("partition-id", "num-partitions"))
        self.x, self.y = samples(str(context.run_config["data"]), "train")
        self.seed = [int(context.run_config["seed"]), node]
        shares = np.random.default_rng(self.seed[0]).dirichlet([0.5] * nodes, WIDTHS[-1])
        draws = np.random.default_rng(0).random((len(self.y), 1))
        self.rows = np.flatnonzero((shares.cumsum(axis=1)[self.y] < draws).sum(axis=1) == node)

    def fit(self, parameters: NDArrays, config: dict) -> tuple[NDArrays, int, dict]:
        rng = np.random.default_rng([*self.seed, config["round"]])
        for batch in rng.choice(self.rows, (STEPS, BATCH_SIZE)):
            *inputs, logits = activations(parameters, self.x[batch])
            error = np.exp(logits - logits.max(axis=1, keepdims=True))
            error /= error.sum(axis=1, keepdims=True)
            error[np.arange(BATCH_SIZE), self.y[batch]] -= 1
            error *= RATE / BATCH_SIZE
            for layer in reversed(range(len(inputs))):
                kernel, bias = parameters[2 * layer : 2 * layer + 2]
                before = error @ kernel.T * (inputs[layer] > 0) if layer else error
                kernel -= np.maximum(inputs[layer], 0).T @ error
                bias -= error.sum(axis=0)
                error = before
        return parameters, len(self.rows), {}


def client_fn(context: Context) -> Client:
    return Node(context).to_client()


def server_fn(context: Context) -> ServerAppComponents:
    config, weights = context.run_config, []
    rng = np.random.default_rng(int(config["seed"]))
    for n, m in pairwise(WIDTHS):
        weights += [rng.normal(0, (2 / n) ** 0.5, (n, m)).astype("f4"), np.zeros(m, "f4")]

    def score(server_round: int, parameters: NDArrays, _: dict) -> tuple[float, dict]:
        x, y = samples(str(config["data"]), "test")
        accuracy = float(np.mean(activations(parameters, x)[-1].argmax(axis=1) == y))
        return 1 - accuracy, {"accuracy": accuracy}

    strategy = STRATEGIES[str(config["strategy"])](
        fraction_evaluate=0,
        initial_parameters=ndarrays_to_parameters(weights),
        on_fit_config_fn=lambda server_round: {"round": server_round},
        evaluate_fn=score,
    )
    if codec := str(config["codec"]):
        strategy = Compressed(strategy, codec)  # thinwire
    return ServerAppComponents(strategy=strategy, config=ServerConfig(int(config["rounds"])))


server = ServerApp(server_fn=server_fn)
client = ClientApp(client_fn=client_fn, mods=[CompressionMod()])  # thinwire
