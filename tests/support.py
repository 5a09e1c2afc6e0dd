"""An in-process Grid, the real apps on it, and what compares their run folders."""

import copy
import io
import itertools
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid

from clients.data.dataset import Source, prepare
from clients.tasks.classification import Classification

ROOT = Path(__file__).parent.parent
_ids = itertools.count(1000)


def shared_data(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the real data set {name} is not in ../shared/data")
    return path


def toy_dataset(labels, test_labels=None, groups=None):
    """A data set whose one feature is the sample's own index."""
    labels = np.asarray(labels)
    test_labels = labels if test_labels is None else np.asarray(test_labels)
    x, x_test = (np.arange(len(y), dtype=np.float32) for y in (labels, test_labels))
    return prepare(Source(x, labels, x_test, test_labels, groups=groups or {}))


def sensor_log(seed, rows=400):
    """A table of two waves with different units, and flags that follow from them."""
    rng = np.random.default_rng(seed)
    phase = np.arange(rows) / 3 + rng.uniform(0, 6)
    temperature = 20 + 5 * np.sin(phase) + rng.normal(0, 0.1, rows)
    pressure = 1000 + 30 * np.cos(phase) + rng.normal(0, 1, rows)
    flags = {"warm": (temperature > 22).astype(int), "high": (pressure > 990).astype(int)}
    return pd.DataFrame({"temperature": temperature, "pressure": pressure, **flags})


def classifier(name, shape, classes, **options):
    """A run's model for classes that are named by their numbers."""
    from clients.models.building import ModelSpec, build_model

    task = Classification([str(label) for label in range(classes)])
    return build_model(ModelSpec(name=name, sample_shape=shape, task=task, **options))


class LocalGrid(Grid):
    """Runs a ClientApp in this process, as one worker. Node ids and replies oppose shard order.

    `tamper(shard, message, reply)` returns the reply that arrives, or None to lose it.
    """

    run = set_run = create_message = None

    def __init__(self, app, nodes, run_config=None, absent=()):
        self.app, self.nodes, self.run_config = app, nodes, run_config or {}
        self.run_id = next(_ids)
        self.contexts, self.log, self._replies = {}, [], {}
        self.tamper = lambda shard, message, reply: reply
        for shard in reversed(range(nodes)):
            if shard not in absent:
                self.join(shard)

    def join(self, shard):
        node, config = next(_ids), {"partition-id": shard, "num-partitions": self.nodes}
        self.contexts[node] = Context(self.run_id, node, config, RecordDict(), self.run_config)

    def context(self, shard):
        return next(c for c in self.contexts.values() if c.node_config["partition-id"] == shard)

    def leave(self, shard):
        del self.contexts[self.context(shard).node_id]

    def get_node_ids(self):
        return list(self.contexts)

    def push_messages(self, messages):
        ids = []
        for message in messages:
            message.metadata.__dict__["_message_id"] = str(next(_ids))
            context = self.contexts[message.metadata.dst_node_id]
            shard = context.node_config["partition-id"]
            received = Message(content=_copied(message.content), metadata=message.metadata)
            reply = self.tamper(shard, message, self.app(received, context))
            self.log.append((shard, message, reply))
            ids.append(message.metadata.message_id)
            self._replies[ids[-1]] = reply
        return ids

    def pull_messages(self, message_ids):
        replies = [self._replies.pop(key, None) for key in sorted(message_ids, reverse=True)]
        return [reply for reply in replies if reply is not None]

    def send_and_receive(self, messages, *, timeout=None):
        return self.pull_messages(self.push_messages(messages))


def _copied(content):
    return RecordDict({key: copy.copy(record) for key, record in content.items()})


def run_app(out, nodes=4, prepare_grid=None, **settings):
    """Run the real ServerApp and ClientApp in this process, and return the grid."""
    from fl_app import client_app, server_app

    config = {key.replace("_", "-"): value for key, value in settings.items()}
    config = {"num-server-rounds": 2, "output-dir": str(out), **config}
    grid = LocalGrid(client_app.app, nodes, config)
    if prepare_grid:
        prepare_grid(grid)
    server_app.app(grid, Context(grid.run_id, 0, {}, RecordDict(), config))
    return grid


def table(folder, name):
    return pd.read_csv(folder / f"{name}.csv")


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def saved_model(folder, name="model.keras"):
    from clients.backend import keras

    return keras.saving.load_model(folder / name)


def saved_weights(folder, name="model.keras"):
    """Return the arrays that Keras or `tests.linear` has saved, in the model's order."""
    with np.load(folder / name) as archive:
        if "config.json" not in archive.files:
            return list(archive.values())
    return saved_model(folder, name).get_weights()


def _saved_bytes(folder):
    """Return the bytes of each saved array. This is quicker than having Keras build the model."""
    with np.load(folder / "model.keras") as archive:
        if "config.json" not in archive.files:
            return [array.tobytes() for array in archive.values()]
        with h5py.File(io.BytesIO(archive["model.weights.h5"])) as file:
            names = []
            file.visit(names.append)
            return [file[n][()].tobytes() for n in names if isinstance(file[n], h5py.Dataset)]


def same_weights(first, second):
    arrays = _saved_bytes(first)
    assert arrays
    return arrays == _saved_bytes(second)


def same_results(first, second):
    """Whether two runs have the same model, and the same tables apart from real times."""

    def untimed(run, name):
        return table(run, name).filter(regex="^(simulated|(?!.*seconds))")

    names = ["rounds", "nodes", "shards", *["classes"] * (first / "classes.csv").exists()]
    return same_weights(first, second) and all(
        untimed(first, name).equals(untimed(second, name)) for name in names
    )
