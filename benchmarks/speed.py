"""A round on each engine, beside the tutorial-style app and the training steps alone.

    python -m benchmarks.speed CIFAR10.npz

10 nodes of 500 images, cnn-small, one epoch in batches of 50, no evaluation, one CPU a client.
All contenders get the same TensorFlow switches.
"""

import argparse
import multiprocessing
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import clients
from benchmarks.common import print_table
from benchmarks.turns import take_turns, thinwire, wait_for_turn
from clients import data
from clients.shards.index_files import write_shards
from simulations.engines.launcher import ENGINES
from simulations.engines.resources import Resources
from simulations.engines.superlink import private_superlink

NODES, IMAGES, BATCH = 10, 500, 50
PARTS = np.arange(NODES * IMAGES).reshape(NODES, IMAGES)
TASK = {"model": "cnn-small", "batch-size": BATCH, "evaluate-every": 0, "node-evaluation": "none"}


def tutorial_app(dataset: str, parts: np.ndarray, folder: Path, turns: int) -> Path:
    """Write the tutorial-style app, with a file of images for each node."""
    cifar = data.load(dataset)
    for node, part in enumerate(parts):
        np.savez(folder / f"{node}.npz", x=cifar.x_train[part], y=cifar.y_train[part])
    app = Path(shutil.copytree(Path(__file__).parent / "tutorial_app", folder / "app"))
    with (app / "pyproject.toml").open("a") as project:
        project.write(f"folder = '{folder}'\nrounds = {turns - 1}\nnodes = {len(parts)}\n")
    return app


def tutorial(dataset: str, workers: int, folder: Path, turns: int) -> None:
    app = tutorial_app(dataset, PARTS, folder, turns)
    federation = Resources(workers).federation_config(NODES)
    with private_superlink() as link, link.run(app, federation, folder / "log") as flwr:
        flwr.wait()
    if not (folder / "trained").exists():
        raise RuntimeError((folder / "log").read_text())


def _steps(dataset: str, images: np.ndarray, turns: int, barrier: Any) -> None:
    """Take bare compiled steps on batches that are already tensors, with none of our loop."""
    from clients.backend import keras, limit_threads, tf
    from clients.models.architectures import cnn_small

    limit_threads(1)
    cifar, model = data.load(dataset), cnn_small((32, 32, 3), 10)
    optimizer = keras.optimizers.SGD(0.05)
    optimizer.build(model.trainable_variables)

    @tf.function
    def step(x: tf.Tensor, y: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            losses = keras.losses.sparse_categorical_crossentropy(y, model(x, training=True))
            loss = tf.reduce_mean(losses)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    batches = [
        (tf.constant(cifar.x_train[part] / np.float32(255)), tf.constant(cifar.y_train[part]))
        for part in images.reshape(-1, BATCH)
    ]
    for _ in range(turns):
        barrier.wait()
        for batch in batches:
            step(*batch)


def steps_alone(dataset: str, workers: int, folder: Path, turns: int) -> None:
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(workers, partial(wait_for_turn, folder))
    processes = [
        context.Process(target=_steps, args=(dataset, share, turns, barrier))
        for share in np.array_split(PARTS, workers)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    clients.configure_tensorflow()
    dataset = str(Path(args.dataset).absolute())
    workers = Resources.of_this_machine(NODES, threads=1, workers=None).workers
    with tempfile.TemporaryDirectory() as shards:
        write_shards(Path(shards), list(PARTS), [np.arange(1)] * NODES, np.arange(0))
        contenders = {
            "tutorial": partial(tutorial, dataset, workers),
            **{
                f"engine={name}": thinwire(
                    TASK | {"dataset": dataset, "shards": shards, "engine": name}
                )
                for name in ENGINES
            },
            "steps alone": partial(steps_alone, dataset, workers),
        }
        seconds = take_turns(contenders, args.rounds)
    print_table(
        [
            {
                "round": name,
                "median s": f"{times.median():.2f}",
                "range s": f"{times.min():.2f} to {times.max():.2f}",
            }
            for name, times in seconds.items()
        ]
    )
    print(f"{workers} workers; medians of the ratios within each turn:")
    for ours in (f"engine={name}" for name in ENGINES):
        for slower, faster in (("tutorial", ours), (ours, "steps alone")):
            print(f"{slower} / {faster}: {(seconds[slower] / seconds[faster]).median():.2f}")


if __name__ == "__main__":
    main()
