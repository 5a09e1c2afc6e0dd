"""A round with 25 million weights, and the memory that the server takes to aggregate it.

    python -m benchmarks.large_model

The nodes run in this process, one after another, and add a fixed change in place of training.
"""

import argparse

from flwr.supercore.task_identity import TaskIdentity

from benchmarks.codec_speed import SIZES, update
from benchmarks.common import print_table
from tests.federations import Federation, link_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--codec", default="budget(ratio=1000)")
    parser.add_argument("--nodes", type=int, nargs="+", default=[2, 10])
    args = parser.parse_args()
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
    change = {str(place): array for place, array in enumerate(update(SIZES["25M"][0]))}
    rows = []
    for nodes in args.nodes:
        initial = {name: 0 * array for name, array in change.items()}
        federation = Federation(initial, lambda *_: change, nodes, link_of(args.codec, args.codec))
        peak, metrics = federation.aggregation_peak()
        rows.append(
            {
                "nodes": nodes,
                "updates used": sum(outcome.status == "trained" for outcome in metrics.outcomes),
                "server's peak MB": f"{peak / 1e6:.0f}",
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
