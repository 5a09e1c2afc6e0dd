"""Accuracy and measured bytes of codecs on a reference task, beside no compression.

    python -m benchmarks.accuracy raddar RADDAR.npz 'uniform(bits=8)' --out runs/raddar

Each codec serves both links. Accuracy is the mean of the last five rounds, over the seeds.
Finished runs in the output folder are used again.
"""

import argparse
import re
from pathlib import Path

import numpy as np

from benchmarks.common import print_table, simulate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["mnist", "cifar10", "raddar"])
    parser.add_argument("dataset")
    parser.add_argument("codecs", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    rows, plain = [], {}
    for codec in ["none", *args.codecs]:
        overrides = {"dataset": args.dataset, "uplink": codec, "downlink": codec}
        runs = [
            simulate(
                args.out / f"{re.sub(r'[^a-z0-9.]+', '-', codec).strip('-')}-seed{seed}",
                overrides | {"seed": seed, "node-evaluation": "none"},
                f"reference-{args.task}",
            )
            for seed in args.seeds
        ]
        accuracies = [100 * run.accuracy.tail(5).mean() for run in runs]
        sent = {
            "payload": np.mean([(run.bytes_up + run.bytes_down).sum() for run in runs]),
            "messages": np.mean([run.message_bytes.sum() for run in runs]),
        }
        plain = plain or sent
        rows.append(
            {
                "codec": f"`{codec}`",
                "accuracy %": f"{np.mean(accuracies):.2f}",
                "by seed": ", ".join(f"{accuracy:.2f}" for accuracy in accuracies),
                "payload MB": f"{sent['payload'] / 1e6:.2f}",
                **{f"{kind} ratio": f"{plain[kind] / sent[kind]:.2f}" for kind in sent},
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
