"""A round's time against the number of nodes, each taking the same ten steps.

python -m benchmarks.scaling CIFAR10.npz
"""

import argparse

from benchmarks.common import print_table
from benchmarks.speed import TASK
from benchmarks.turns import take_turns, thinwire


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--nodes", type=int, nargs="+", default=[10, 30, 100])
    parser.add_argument("--rounds", type=int, default=6)
    args = parser.parse_args()
    task = TASK | {"dataset": args.dataset, "local-steps": 10}
    seconds = take_turns({str(n): thinwire(task | {"nodes": n}) for n in args.nodes}, args.rounds)
    first = args.nodes[0]
    print_table(
        [
            {
                "nodes": nodes,
                "median s": f"{times.median():.2f}",
                "× nodes": f"{int(nodes) / first:.1f}",
                "× time": f"{(times / seconds[str(first)]).median():.1f}",
            }
            for nodes, times in seconds.items()
        ]
    )


if __name__ == "__main__":
    main()
