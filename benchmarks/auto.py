"""`compression=auto` against the uncompressed run, on the tasks that `thinwire run` makes.

python -m benchmarks.auto DATA mnist watch --out runs/auto
python -m benchmarks.auto DATA weather --out runs/auto --codecs 'budget(ratio=30)' --seeds 0

DATA is a folder with mnist.npz, raddar.npz, cifar10.npz, watch/ and weather/. Each run prints one
row. The score is the mean of the last five, or for a run of ten rounds the last.
"""

import argparse
from pathlib import Path
from typing import Any

from benchmarks.common import simulate

_WEATHER = {"nodes": 3, "partition": "files", "num-server-rounds": 10, "evaluate-last": 1}
_WATCH = {"target": "exercise", "ignore": "seconds", "sequence": "set", "window": 100, "stride": 25}
_ASYNCHRONOUS = {"strategy": "parameter-server", "asynchronous": True, "num-server-rounds": 600}
_ADAM = {"optimizer": "adam", "num-server-rounds": 20}
_CIFAR_CNN = _ADAM | {"model": "cifar-cnn", "batch-size": 50}
TASKS: dict[str, tuple[str, str | None, dict[str, Any]]] = {
    "mnist": ("mnist.npz", "reference-mnist", {}),
    "raddar": ("raddar.npz", "reference-raddar", {}),
    "cifar": ("cifar10.npz", "reference-cifar10", {}),
    "watch": ("watch", None, _WATCH | _ADAM | {"partition": "files"}),
    "asynchronous": (
        "mnist.npz",
        "reference-mnist",
        _ASYNCHRONOUS
        | {"node-speeds": "1,1,1,1,1,1,1,1,0.1,0.1", "evaluate-every": 10, "evaluate-last": 1},
    ),
    "ring": ("mnist.npz", "reference-mnist", {"strategy": "consensus"}),
    "cifar-cnn": ("cifar10.npz", None, _CIFAR_CNN),
    "cifar-cnn-longer": ("cifar10.npz", None, _CIFAR_CNN | {"num-server-rounds": 30}),
    "weather": ("weather", None, _WEATHER | {"target": "temp", "window": 24, "horizon": 6}),
    "autoencoder": (
        "weather",
        None,
        _WEATHER | {"task": "reconstruction", "window": 6, "optimizer": "adam"},
    ),
}
"""Each task's data, its experiment file, and its further settings."""
_COMMON = {"node-evaluation": "none", "evaluate-every": 0, "evaluate-last": 5}


def row(data: Path, task: str, codec: str, seed: int, out: Path, **further: Any) -> str:
    file, experiment, settings = TASKS[task]
    given = {"dataset": str(data / file), "compression": codec, "seed": seed}
    folder = out / f"{task}-{codec}-{seed}"
    rounds = simulate(folder, _COMMON | settings | given | further, experiment, workers=1)
    scores = 100 * rounds.accuracy if rounds.accuracy.any() else rounds.mae
    sent = rounds[["bytes_up", "bytes_down", "bytes_peer"]].to_numpy().sum()
    score = scores[1:].dropna().tail(5).mean()
    ratio = rounds.bytes_uncompressed.sum() / sent
    return f"| {task} | {codec} | {seed} | {score:.3f} | {sent / 1e6:.4f} | {ratio:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--codecs", nargs="+", default=["none", "auto"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    print("| task | compression | seed | accuracy % or mean error | MB | fewer bytes |")
    for task in args.tasks:
        for seed in args.seeds:
            for codec in args.codecs:
                print(row(args.data.absolute(), task, codec, seed, args.out), flush=True)


if __name__ == "__main__":
    main()
