"""Seeded runs of each strategy, by this checkout and by a released one on the same machine.

    git worktree add ../released f4c7015
    python -m benchmarks.against_release ../released

The order of a sum may differ, and a codec may then choose other values. So the exit code is 1 if a
run's mean accuracy over three seeds has moved by over a point, or its bytes by over 1%.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import tomli_w

from benchmarks.common import print_table

LOSSY = {"uplink": "topk(k=500, bits=8)", "downlink": "qsgd"}
SERVER = {"strategy": "parameter-server"}
BUDGET = {"uplink": "budget(ratio=100)", "downlink": "budget(ratio=100)"}
ASYNCHRONOUS = {**SERVER, "asynchronous": True, "node-speeds": "1,1,1,1,0.1"}
CONSENSUS = {"strategy": "consensus", "uplink": "qsgd"}
VARIANTS = {
    "fedavg": {},
    "fedavg, compressed, 3 of 10 nodes": {**LOSSY, "active-nodes": 3},
    "fedavg, budget": BUDGET,
    "fedavg, budget, 3 of 10 nodes": {**BUDGET, "active-nodes": 3},
    "fedavg, budget, server momentum": {**BUDGET, "server-optimizer": "momentum"},
    "fedavg, secure": {"uplink": "summable(ratio=30)", "secure-aggregation": True},
    "fedavg, nested, median, Adam": {
        "uplink": "nested",
        "aggregation": "median",
        "optimizer": "adam",
    },
    "parameter-server, delayed nodes": {**SERVER, **LOSSY, "server-step": 0.8, "delayed-nodes": 2},
    "asynchronous, compressed": {**ASYNCHRONOUS, **LOSSY, "buffer-size": 4},
    "asynchronous, budget": {**ASYNCHRONOUS, **BUDGET, "buffer-size": 4},
    "asynchronous, compensated": {**ASYNCHRONOUS, "uplink": "qsgd", "delay-compensation": 0.3},
    "consensus, lost packets": {**CONSENSUS, "max-lag": 1, "message-loss": 0.1},
    "consensus, budget": {**CONSENSUS, "uplink": BUDGET["uplink"]},
    "consensus, CFA-GE": {**CONSENSUS, "uplink": "topk(k=500)", "gradient-exchange": "on"},
    "local": {"strategy": "local"},
    "centralized": {"strategy": "centralized"},
}
SEEDS = [1, 2, 3]


def measured(folder: Path, variant: int) -> tuple[float, int]:
    """Return a variant's mean last accuracy in percent, and the bytes of all its runs."""
    runs = [pd.read_csv(folder / f"{variant}-seed{seed}" / "rounds.csv") for seed in SEEDS]
    sent = sum(run[["bytes_up", "bytes_down", "bytes_peer"]].sum().sum() for run in runs)
    return 100 * sum(run.accuracy.iloc[-1] for run in runs) / len(runs), int(sent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("released", type=Path)
    checkouts = {"released": parser.parse_args().released, "ours": Path(__file__).parent.parent}
    variants = [{"name": f"{n}", **settings} for n, settings in enumerate(VARIANTS.values())]
    with tempfile.TemporaryDirectory() as scratch:
        sweep = {"seeds": SEEDS, "base": {"num-server-rounds": 15}, "variants": variants}
        Path(scratch, "sweep.toml").write_text(tomli_w.dumps(sweep))
        for name, checkout in checkouts.items():
            subprocess.run(
                [sys.executable, "-m", "thinwire", "sweep", "sweep.toml", "--out", name],
                cwd=scratch,
                env=os.environ | {"PYTHONPATH": str(checkout.absolute())},
                stdout=subprocess.DEVNULL,
                check=True,
            )
        rows = []
        for number, variant in enumerate(VARIANTS):
            theirs, ours = (measured(Path(scratch, name), number) for name in checkouts)
            same = abs(ours[0] - theirs[0]) <= 1 and abs(ours[1] - theirs[1]) <= 0.01 * theirs[1]
            accuracies = {"released, %": round(theirs[0], 2), "ours, %": round(ours[0], 2)}
            sizes = {"released, bytes": theirs[1], "ours, bytes": ours[1]}
            rows.append({"run": variant, **accuracies, **sizes, "same": same})
    print_table(rows)
    sys.exit(not all(row["same"] for row in rows))


if __name__ == "__main__":
    main()
