"""The memory of one worker of the local engine, over 100,000 messages.

    python -m benchmarks.worker_memory

100 nodes train a small model on digits for one step in each of 1,000 rounds, with error feedback
and a kept Adam. One worker answers all their messages.
"""

import argparse
import tempfile
from typing import Any

import psutil

import thinwire
from benchmarks.common import print_table

NODES, SAMPLES = 100, 5
SETTINGS = {
    "local_steps": 1,
    "optimizer": "adam",
    "optimizer_state": "kept",
    "uplink": "topk(fraction=0.05)",
    "node_evaluation": "none",
}


def linear(input_shape: tuple[int, ...], num_classes: int) -> Any:
    import keras

    layers = [keras.Input(input_shape), keras.layers.Flatten(), keras.layers.Dense(num_classes)]
    return keras.Sequential(layers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=100_000)
    rounds, samples = parser.parse_args().messages // NODES, {}

    def measure(row: dict[str, Any]) -> None:
        if row["round"] == 10 or row["round"] % (rounds // SAMPLES) == 0:
            *_, server, worker = psutil.Process().children(recursive=True)
            samples[row["round"] * NODES] = [p.memory_info().rss / 1e6 for p in (worker, server)]

    with tempfile.TemporaryDirectory() as out:
        size = {"nodes": NODES, "workers": 1, "num_server_rounds": rounds}
        thinwire.run(out=out, model=linear, on_round=measure, progress=False, **size, **SETTINGS)
    print_table(
        [
            {"messages": f"{count:,}", "worker MB": f"{worker:.1f}", "server MB": f"{server:.1f}"}
            for count, (worker, server) in samples.items()
        ]
    )
    first, *_, last = samples.values()
    print(f"the worker at the end / at the start: {last[0] / first[0]:.3f}")


if __name__ == "__main__":
    main()
