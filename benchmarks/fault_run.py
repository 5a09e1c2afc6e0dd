"""A run on three devices 600 ms from the server, through power cuts and partitions. Needs root.

    python -m benchmarks.fault_run fedavg --out runs/faults

After each fault it waits for a few more rounds. A killed server is started again, and the run
resumed. Every row that `rounds.csv` ever had must be in it at the end, once. A file
`STOP` in the folder ends the faults early.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import print_table
from benchmarks.testbed import SERVER, Testbed, until
from fl_app.run_folder import RunFolder

CODEC = "budget(ratio=100)"
TASK = {"dataset": "digits", "num-server-rounds": 20_000, "round-timeout": 20, "quorum": 2}
TASK |= {"uplink": CODEC, "downlink": CODEC, "learning-rate": 0.01, "node-evaluation": "none"}
STRATEGIES = {
    "fedavg": {},
    "asynchronous": {"strategy": "parameter-server", "asynchronous": True},
    "direct": {"strategy": "consensus"},
    "relayed": {"strategy": "consensus", "peer-links": "relay"},
}
FAULTS = ("kill a device", "cut off a device", "kill the server", "cut off the server")
RUN = "run"


def all_train_again(bed: Testbed) -> None:
    """Wait until each device has trained in a round that is not recorded yet."""
    folder, since = RunFolder(bed.folder / RUN), bed.rounds_done(RUN) + 1

    def trained() -> bool:
        time.sleep(0.5)
        if (info := folder.info()).get("status") == "finished":
            raise SystemExit("the run ended early")
        if info.get("status") == "failed" and bed.launcher.poll() is not None:
            raise SystemExit(f"the run failed: {info['error']}")
        rows = (row for row in folder.rows("nodes") if int(row["round"]) > since)
        return len({row["node"] for row in rows if row["status"] == "trained"}) == len(bed.devices)

    until(trained)


def inflict(bed: Testbed, fault: str, rng: np.random.Generator) -> None:
    """Have a fault last for a random time."""
    host = SERVER if "server" in fault else str(rng.choice(bed.devices))
    time.sleep(rng.uniform(0, 2))
    if fault.startswith("kill"):
        bed.kill(host)
        time.sleep(rng.uniform(0, 10))
        bed.start(host)
        if host == SERVER:
            bed.submit(RUN, None)
    else:
        bed.plug(host, False)
        time.sleep(rng.uniform(2, 30))
        bed.plug(host, True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("strategy", choices=list(STRATEGIES))
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, seen = np.random.default_rng(args.seed), []
    faults = [str(fault) for fault in rng.permutation(np.resize(FAULTS, args.faults))]
    with Testbed.made(args.out, 3, TASK | STRATEGIES[args.strategy]) as bed:
        folder = RunFolder(bed.folder / RUN)
        bed.impair(1e6, 0.6, 0)
        bed.start()
        bed.submit(RUN, {})
        for fault in faults:
            if (bed.folder / "STOP").exists():
                break
            all_train_again(bed)
            print(f"round {bed.rounds_done(RUN)}: {fault}", flush=True)
            inflict(bed, fault, rng)
            seen.append(folder.rows("rounds"))
        all_train_again(bed)
        bed.launcher.terminate()
        bed.launcher.wait()
    final, nodes = folder.rows("rounds"), pd.read_csv(folder.path / "nodes.csv")
    numbers = [int(row["round"]) for row in final]
    row = {
        "strategy": args.strategy,
        "faults": len(seen),
        "rounds": len(final) - 1,
        "lost": len(
            {r["round"] for rows in seen for n, r in enumerate(rows) if final[n:][:1] != [r]}
        ),
        "twice": len(numbers)
        - len(set(numbers))
        + nodes[nodes.status == "trained"].duplicated(["round", "node"]).sum(),
        "gaps": numbers[-1] + 1 - len(set(numbers)),
        "re-sent": nodes.resent.sum(),
        "lost state": nodes.lost_state.sum(),
        "accuracy %": f"{100 * float(final[-1]['accuracy']):.1f}",
    }
    print_table([row])


if __name__ == "__main__":
    main()
