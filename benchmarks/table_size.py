"""How the time and the peak memory of preparing a folder of tables grow with ten times the rows.

python -m benchmarks.table_size WATCH_FOLDER
"""

import argparse
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from clients.data.dataset import prepare
from clients.data.source import DataOptions
from clients.data.sources import locate

OPTIONS = DataOptions(
    target=("exercise",), ignore=("seconds",), sequence="set", window=100, stride=25
)
TIMES = 10


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def measure(folder: Path) -> tuple[int, float, float]:
    """Return the samples, the processor's seconds, and the peak memory beyond the imports'."""
    import clients.data.tables.sampling  # noqa: F401

    before, start = peak_megabytes(), time.process_time()
    data = prepare(locate(str(folder), OPTIONS)[0](), OPTIONS)
    seconds = time.process_time() - start
    return len(data.x_train) + len(data.x_test), seconds, peak_megabytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("watch", type=Path)
    watch = parser.parse_args().watch
    with tempfile.TemporaryDirectory() as larger:
        for file in watch.glob("*.csv"):
            header, rows = file.read_text().split("\n", 1)
            (Path(larger) / file.name).write_text(f"{header}\n{rows * TIMES}")
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            small, large = pool.map(measure, [watch, Path(larger)])
    print(f"| | watch | {TIMES} times watch | ratio |\n| --- | --- | --- | --- |")
    for name, one, ten in zip(("samples", "seconds", "peak MB"), small, large, strict=True):
        print(f"| {name} | {round(one, 1):,} | {round(ten, 1):,} | {ten / one:.1f} |")


if __name__ == "__main__":
    main()
