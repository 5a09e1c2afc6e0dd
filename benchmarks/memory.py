"""Each process's memory, and a round's time, early and late in a long run.

    python -m benchmarks.memory

20 nodes train on digits for 200 rounds with all that keeps state: top-k with error feedback on
both links, a kept Adam, and every evaluation. For the times, a young run and an old one take turns.
"""

import contextlib
import tempfile
from pathlib import Path

import psutil

from benchmarks.common import print_table, simulate
from benchmarks.turns import WARM_UP, take_turns, thinwire
from fl_app.run_folder import RunFolder

EARLY, LATE, WINDOW = 20, 200, 30
SETTINGS = {
    "nodes": 20,
    "optimizer": "adam",
    "optimizer-state": "kept",
    "uplink": "topk(fraction=0.05, bits=8)",
    "downlink": "topk(fraction=0.05, bits=8)",
}


def resident_memory() -> dict[tuple[int, str], int]:
    """Return the resident bytes of this process and each of its descendants."""
    memory = {}
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.Error, StopIteration):
            words = (Path(word).name for word in " ".join(process.cmdline()).split())
            name = next(word for word in words if not word.startswith(("python", "-")))
            memory[process.pid, name.removesuffix(".run")] = process.memory_info().rss
    return memory


def main() -> None:
    samples: dict[int, dict[tuple[int, str], int]] = {}

    def watch(folder: RunFolder) -> None:
        done = len(folder.rows("rounds")) - 1
        for mark in (EARLY, LATE):
            if done >= mark and mark not in samples:
                samples[mark] = resident_memory()

    with tempfile.TemporaryDirectory() as folder:
        # Five more rounds, so that it is still running when it is measured.
        simulate(Path(folder), SETTINGS | {"num-server-rounds": LATE + 5}, watch=watch)
    early, late = samples[EARLY], samples[LATE]
    print_table(
        [
            {
                "process": key[1],
                f"MB at round {EARLY}": f"{early.get(key, 0) / 1e6:.0f}",
                f"MB at round {LATE}": f"{late[key] / 1e6:.0f}",
                "change": f"{late[key] / early[key] - 1:+.1%}" if key in early else "new",
            }
            for key in late
        ]
    )
    runs = {str(mark): thinwire(SETTINGS, head_start=mark - WARM_UP) for mark in (EARLY, LATE)}
    seconds = take_turns(runs, WINDOW)
    for mark, times in seconds.items():
        print(f"median of the {WINDOW} rounds after round {mark}: {times.median():.2f} s")
    print(f"late / early: {(seconds[str(LATE)] / seconds[str(EARLY)]).median():.2f}")


if __name__ == "__main__":
    main()
