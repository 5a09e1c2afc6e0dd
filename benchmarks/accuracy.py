"""Accuracy and measured bytes of codecs on a reference task, beside no compression.

    python -m benchmarks.accuracy raddar RADDAR.npz 'budget(ratio=1000)' --out runs/raddar

Each codec serves both links. Accuracy is the mean of the last five rounds, over the seeds.
Finished runs in the output folder are used again. `-c KEY=VALUE` changes the task.
"""

import argparse

from benchmarks.common import print_table
from benchmarks.reference import Task

EXPERIMENTS = {
    "mnist": "reference-mnist",
    "cifar10": "reference-cifar10",
    "raddar": "reference-raddar",
    "cifar-cnn": "cifar-shards",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=list(EXPERIMENTS))
    Task.add_arguments(parser)
    parser.add_argument("codecs", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    task = Task.of(EXPERIMENTS[args.task], args)
    results = {codec: task.result(codec, args.seeds) for codec in ["none", *args.codecs]}
    plain = results["none"]
    print_table(
        [
            {
                "codec": f"`{codec}`",
                "accuracy %": f"{result.accuracy:.2f}",
                "points": f"{result.accuracy - plain.accuracy:+.2f}",
                "by seed": ", ".join(f"{accuracy:.2f}" for accuracy in result.accuracies),
                "payload MB": f"{result.payload / 1e6:.3f}",
                "payload ratio": f"{plain.payload / result.payload:.1f}",
                "message ratio": f"{plain.messages / result.messages:.1f}",
            }
            for codec, result in results.items()
        ]
    )


if __name__ == "__main__":
    main()
