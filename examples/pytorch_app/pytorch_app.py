"""A Flower app in PyTorch that fine-tunes a pretrained model over a compressed link.

Each node loads the pretrained model itself, so it is never sent. The lines that end in `# thinwire`
are all that compression adds. From the repository's root:

    pip install "./thinwire_link[pytorch]" "flwr[simulation]"
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION=1 flwr run examples/pytorch_app --stream \\
        --federation-config "num-supernodes=4" -c "task='text' data='/path/to/questions'"
"""

from functools import cache

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg, Strategy
from numpy.typing import NDArray
from pytorch_tasks import TASKS, Task

from thinwire_link import Compressed, CompressionMod


@cache
def _task(name: str, data: str, pretrained: str, tune: str, seed: int) -> tuple[Task, ArrayRecord]:
    task = TASKS[name](data, pretrained, tune, seed)
    return task, ArrayRecord(task.state())


def task_of(context: Context) -> tuple[Task, ArrayRecord]:
    """Return the run's task and its first model. A process loads them once."""
    keys = ("task", "data", "pretrained", "tune", "seed")
    return _task(*(context.run_config[key] for key in keys))


def loaded(arrays: ArrayRecord, context: Context) -> Task:
    task = task_of(context)[0]
    task.model.load_state_dict(arrays.to_torch_state_dict(), strict=False)
    return task


def shard_of(context: Context) -> tuple[NDArray, int]:
    """Return a node's rows, and its number."""
    node, nodes = (int(context.node_config[key]) for key in ("partition-id", "num-partitions"))
    return task_of(context)[0].shard(node, nodes), node


def pretrained(context: Context) -> ArrayRecord | None:
    """Return the first model. The quickstart's nodes have none, as in Flower's own."""
    return None if context.run_config["task"] == "quickstart" else task_of(context)[1]


def statistics(arrays: ArrayRecord, context: Context) -> ArrayRecord:
    """Return the model with batch-norm statistics that were taken on it."""
    task = loaded(arrays, context)
    task.measure_statistics(*shard_of(context))
    return ArrayRecord(task.state())


server = ServerApp()
client = ClientApp(mods=[CompressionMod(initial=pretrained, statistics=statistics)])  # thinwire


@client.train()
def train(message: Message, context: Context) -> Message:
    task = loaded(message.content.array_records["arrays"], context)
    rows, node = shard_of(context)
    task.train(rows, 1000 * message.content["config"]["server-round"] + node)
    content = {"arrays": ArrayRecord(task.state()), "m": MetricRecord({"num-examples": len(rows)})}
    return Message(RecordDict(content), reply_to=message)


def federate(grid: Grid, context: Context, min_nodes: int = 2) -> float:
    """Train, and return the mean accuracy of the last rounds."""
    (task, first), config = task_of(context), context.run_config
    rounds = int(config["rounds"]) or task.rounds

    def score(server_round: int, arrays: ArrayRecord) -> MetricRecord | None:
        if server_round <= max(rounds - task.scored_rounds, 0):
            return None
        return MetricRecord({"accuracy": loaded(arrays, context).accuracy(server_round)})

    strategy: Strategy = FedAvg(fraction_evaluate=0, min_available_nodes=min_nodes)
    if codec := str(config["codec"]):
        strategy = Compressed(strategy, codec)  # thinwire
    scores = strategy.start(grid, first, rounds, evaluate_fn=score).evaluate_metrics_serverapp
    return sum(metrics["accuracy"] for metrics in scores.values()) / len(scores)


@server.main()
def main(grid: Grid, context: Context) -> None:
    print(f"Accuracy: {federate(grid, context):.3f}")
