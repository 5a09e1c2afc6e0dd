"""Accuracy and bytes of the example apps, which need only thinwire-link and, but for one, PyTorch.

python -m benchmarks.apps older-api MNIST.npz '' 'budget(ratio=500)'
python -m benchmarks.apps text QUESTIONS '' 'budget(ratio=10000)' --seeds 0

An empty codec is the app without thinwire. Each run prints one row.
"""

import argparse
import logging
import sys
import time
from importlib import import_module
from pathlib import Path
from statistics import fmean
from types import ModuleType

from benchmarks.app_grid import CountingGrid, older_server


def older_api(app: ModuleType, grid: CountingGrid) -> float:
    parts = app.server_fn(grid.context)
    history, _ = older_server(grid, parts.strategy).fit(parts.config.num_rounds, None)
    return fmean(value for _, value in history.metrics_centralized["accuracy"][-5:])


def pytorch(app: ModuleType, grid: CountingGrid) -> float:
    return float(app.federate(grid, grid.context))


TASKS = {
    "older-api": ("older_api_app", older_api, 10, 40),
    "quickstart": ("pytorch_app", pytorch, 10, 40),
    "vision": ("pytorch_app", pytorch, 4, 30),
    "text": ("pytorch_app", pytorch, 4, 12),
}
"""Each task's example, how it is run, its nodes, and its rounds."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("data")
    parser.add_argument("codecs", nargs="+")
    parser.add_argument("--tune", default="all", choices=["all", "lora", "head"])
    parser.add_argument("--strategy", default="fedavg", help="for older-api")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rounds", type=int, help="by default, the task's own")
    args = parser.parse_args()
    name, run, nodes, rounds = TASKS[args.task]
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / name))
    app = import_module(name)
    logging.getLogger("flwr").setLevel(logging.ERROR)
    print("| task | tune, strategy | codec | seed | accuracy % | MB | s |")
    for seed in args.seeds:
        for codec in args.codecs:
            config = vars(args) | {"codec": codec, "seed": seed, "pretrained": ""}
            config["rounds"] = args.rounds or rounds
            grid, start = CountingGrid(app.client, nodes, config), time.perf_counter()
            figures = f"{100 * run(app, grid):.2f} | {grid.bytes / 1e6:.4f}"
            row = f"{args.task} | {args.tune}, {args.strategy} | {codec} | {seed} | {figures}"
            print(f"| {row} | {time.perf_counter() - start:.0f} |", flush=True)


if __name__ == "__main__":
    main()
