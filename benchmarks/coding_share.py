"""What coding adds to a round of the CIFAR reference task, on both links and at both ends.

python -m benchmarks.coding_share CIFAR10.npz 'budget(ratio=500)'
"""

import argparse

from benchmarks.common import print_table
from benchmarks.turns import take_turns, thinwire

HEAD_START = 8
"""Rounds before the timed ones, in which residuals and the codec's memory fill."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("codecs", nargs="+")
    parser.add_argument("--rounds", type=int, default=12)
    args = parser.parse_args()
    task = {"dataset": args.dataset, "node-evaluation": "none", "evaluate-every": 0}
    contenders = {
        codec: thinwire(
            task | {"uplink": codec, "downlink": codec}, HEAD_START, experiment="reference-cifar10"
        )
        for codec in ["none", *args.codecs]
    }
    seconds = take_turns(contenders, args.rounds)
    print_table(
        [
            {
                "both ways": f"`{codec}`",
                "median s": f"{times.median():.2f}",
                "added": f"{(times / seconds['none']).median() - 1:+.0%}",
            }
            for codec, times in seconds.items()
        ]
    )


if __name__ == "__main__":
    main()
