"""How the time and the peak memory of preparing tables grow with ten times the rows or columns.

python -m benchmarks.table_size WATCH_FOLDER
"""

import argparse
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd

from clients.data.dataset import prepare
from clients.data.source import DataOptions
from clients.data.sources import locate

EXERCISES = DataOptions(target=("exercise",), sequence="set", window=100, stride=25)
FORECAST = DataOptions(target=("x0",), window=24, horizons=(6,))
TIMES = 10


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def measure(folder: Path, options: DataOptions) -> tuple[float, float]:
    """Return the processor's seconds, and the peak memory beyond the imports'."""
    import clients.data.tables.files
    import clients.data.tables.inference
    import clients.data.tables.sampling  # noqa: F401

    before, start = peak_megabytes(), time.process_time()
    prepare(locate(str(folder), options)[0](), options)
    return time.process_time() - start, peak_megabytes() - before


def repeat_watch(watch: Path, folder: Path, times: int) -> None:
    for file in watch.glob("*.csv"):
        header, rows = file.read_text().split("\n", 1)
        (folder / file.name).write_text(f"{header}\n{rows * times}")


def write_log(folder: Path, rows: int, columns: int) -> None:
    """Write what is slowest to read: devices in shuffled rows, local dates and decimal commas."""
    rng = np.random.default_rng(0)
    log = pd.DataFrame(rng.uniform(1, 999, (rows, columns)).round(3)).add_prefix("x")
    moments = pd.date_range("2024-01-13", periods=rows // 2, freq="min").repeat(2)
    names = pd.DataFrame(
        {"time": moments.strftime("%d.%m.%Y %H:%M"), "at": ["a", "b"] * (rows // 2)}
    )
    log = pd.concat([names.assign(shown=0.5), log], axis=1).sample(frac=1, random_state=0)
    log.to_csv(folder / "log.csv", sep=";", decimal=",", float_format="%.3f", index=False)


def more_rows(folder: Path, times: int) -> None:
    write_log(folder, 100_000 * times, 8)


def more_columns(folder: Path, times: int) -> None:
    write_log(folder, 1000, 300 * times)


def measured(
    write: Callable[[Path, int], None], options: DataOptions, times: int
) -> tuple[float, float]:
    """Write a folder and measure its reading, each in a new process."""
    pool = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, pool:
        pool.submit(write, Path(folder), times).result()
        return pool.submit(measure, Path(folder), options).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("watch", type=Path)
    cases = {
        "the rows of watch": (partial(repeat_watch, parser.parse_args().watch), EXERCISES),
        "100,000 shuffled rows": (more_rows, FORECAST),
        "300 columns": (more_columns, FORECAST),
    }
    print("| ten times | processor seconds | ratio | peak MB | ratio |\n" + "| --- " * 5 + "|")
    for name, case in cases.items():
        pairs = zip(measured(*case, 1), measured(*case, TIMES), strict=True)
        cells = [f"{one:.1f} to {ten:.1f} | {ten / one:.1f}" for one, ten in pairs]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
