"""A whole short run on each engine, from the command's start to its end.

    python -m benchmarks.engines

`thinwire run -c num-server-rounds=10` trains 10 nodes on digits. The engines take turns.
"""

import argparse
import subprocess
import sys
import tempfile
import time

import pandas as pd

from benchmarks.common import print_table
from simulations.engines.launcher import ENGINES


def seconds_of_a_run(engine: str) -> float:
    command = [sys.executable, "-m", "thinwire", "run", "-c", "num-server-rounds=10"]
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        subprocess.run(
            [*command, "--engine", engine, "--out", out], check=True, capture_output=True
        )
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5)
    turns = range(parser.parse_args().turns + 1)
    # The first turn fills the caches.
    seconds = pd.DataFrame([{name: seconds_of_a_run(name) for name in ENGINES} for _ in turns])[1:]
    print_table(
        [
            {
                "engine": name,
                "median s": f"{times.median():.1f}",
                "range s": f"{times.min():.1f} to {times.max():.1f}",
            }
            for name, times in seconds.items()
        ]
    )
    print(f"local / flower, the median over turns: {(seconds.local / seconds.flower).median():.2f}")


if __name__ == "__main__":
    main()
