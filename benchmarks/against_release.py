"""Seeded runs of each strategy, by this checkout and by a released one on the same machine.

    git worktree add ../released d4fd53f
    python -m benchmarks.against_release ../released

The release runs on Flower's engine, and this checkout on its default. The exit code is 1 unless
all saved weights and all bytes that were sent are the same. `budget` and `lowrank` are left out,
since their encoder is not the released one.
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import h5py
import pandas as pd
import tomli_w

from benchmarks.common import print_table

LOSSY = {"uplink": "topk(k=500, bits=8)", "downlink": "qsgd"}
SERVER = {"strategy": "parameter-server"}
ASYNCHRONOUS = {**SERVER, "asynchronous": True, "node-speeds": "1,1,1,1,0.1"}
CONSENSUS = {"strategy": "consensus", "uplink": "qsgd"}
VARIANTS = {
    "fedavg": {},
    "fedavg, compressed, 3 of 10 nodes": {**LOSSY, "active-nodes": 3},
    "fedavg, nested, median, Adam": {
        "uplink": "nested",
        "aggregation": "median",
        "optimizer": "adam",
    },
    "parameter-server, delayed nodes": {**SERVER, **LOSSY, "server-step": 0.8, "delayed-nodes": 2},
    "asynchronous, compressed": {**ASYNCHRONOUS, **LOSSY, "buffer-size": 4},
    "asynchronous, compensated": {**ASYNCHRONOUS, "uplink": "qsgd", "delay-compensation": 0.3},
    "consensus, lost packets": {**CONSENSUS, "max-lag": 1, "message-loss": 0.1},
    "consensus, CFA-GE": {**CONSENSUS, "uplink": "topk(k=500)", "gradient-exchange": "on"},
    "local": {"strategy": "local"},
    "centralized": {"strategy": "centralized"},
}
SENT = ["bytes_up", "bytes_down", "bytes_peer", "message_bytes"]


def weights(run: Path) -> list[bytes]:
    """Return the arrays of all models that a run has saved."""
    arrays: list[bytes] = []

    def collect(_: str, item: object) -> None:
        if isinstance(item, h5py.Dataset):
            arrays.append(item[()].tobytes())

    for path in sorted(run.rglob("*.keras")):
        with h5py.File(io.BytesIO(zipfile.ZipFile(path).read("model.weights.h5"))) as file:
            file.visititems(collect)
    assert arrays, run
    return arrays


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("released", type=Path)
    checkouts = {"released": parser.parse_args().released, "ours": Path(__file__).parent.parent}
    variants = [{"name": f"{n}", **settings} for n, settings in enumerate(VARIANTS.values())]
    with tempfile.TemporaryDirectory() as scratch:
        sweep = {"seeds": [1], "base": {"num-server-rounds": 8}, "variants": variants}
        Path(scratch, "sweep.toml").write_text(tomli_w.dumps(sweep))
        for name, checkout in checkouts.items():
            subprocess.run(
                [sys.executable, "-m", "simulations", "sweep", "sweep.toml", "--out", name],
                cwd=scratch,
                env=os.environ | {"PYTHONPATH": str(checkout.absolute())},
                stdout=subprocess.DEVNULL,
                check=True,
            )
        rows = []
        for number, variant in enumerate(VARIANTS):
            theirs, ours = (Path(scratch, name, f"{number}-seed1") for name in checkouts)
            before, now = (pd.read_csv(run / "rounds.csv")[SENT] for run in (theirs, ours))
            same = {
                "same weights": weights(theirs) == weights(ours),
                "same bytes": before.equals(now),
            }
            rows.append({"run": variant, "payload bytes": now[SENT[:3]].sum().sum(), **same})
    print_table(rows)
    sys.exit(not all(row["same weights"] and row["same bytes"] for row in rows))


if __name__ == "__main__":
    main()
