"""A device without TensorFlow, beside one with it. All but `steps` and `scores` need root.

    python -m venv light && light/bin/pip install -c constraints.txt ./device
    python -m benchmarks.small_device costs DATA --light light/bin/python --out runs/small
    python -m benchmarks.small_device steps
    python -m benchmarks.small_device scores DATA --out runs/small

With `--cgroup DIR`, the light device runs in that control group, which may limit its memory.
"""

import argparse
import contextlib
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil

from benchmarks import auto
from benchmarks.common import peak_megabytes, print_table
from benchmarks.deployment import task
from benchmarks.testbed import SERVER, THINWIRE, Testbed, until

RUNS = 3
STEPS = {"sequence-cnn": (100, 6), "mlp": (28, 28), "cnn-small": (32, 32, 3)}
Rows = list[dict[str, Any]]


def _watched(bed: Testbed, device: psutil.Process, name: str) -> tuple[float, float]:
    """Make a run. Return the peak MB, and the seconds from the trainer's start to round 1's end."""
    launcher = bed.submit(name, {})
    most = 0.0
    started = updated = 0.0
    while launcher.poll() is None:
        time.sleep(0.05)
        with contextlib.suppress(psutil.Error, OSError):
            children = device.children(recursive=True)
            most = max(most, sum(map(peak_megabytes, [device, *children])))
            started = started or (time.monotonic() if children else 0.0)
        updated = updated or (time.monotonic() if bed.rounds_done(name) > 0 else 0.0)
    if launcher.returncode:
        raise SystemExit(bed.log(name))
    return most, updated - started


def costs(data: Path, out: Path, light: Path, cgroup: Path | None) -> Rows:
    """All processes of one of three devices, over some runs. The other two are removed."""
    tasks = {
        "weather": auto.TASKS["weather"][2] | {"dataset": data / "weather"},
        "mnist": task(str(data / "mnist.npz"), 20),
    }
    pythons = {"litert": str(light), "tensorflow": sys.executable}
    rows = []
    for name, settings in tasks.items():
        for runtime, python in pythons.items():
            given = settings | {"compression": "auto", "checkpoint-share": 1}
            with Testbed.made(out / f"{name}-{runtime}", 3, given) as bed:
                for shard in "12":
                    removal = ["federate", "--remove", shard, "--out", str(bed.federation)]
                    bed.spawn(SERVER, [*THINWIRE, *removal]).wait()
                cache = str(bed.folder / "cache")  # So the first run compiles the codecs.
                bed.start(SERVER)
                command = [python, "-m", "thinwire", "device", str(bed.federation / "device0")]
                device = psutil.Process(bed.spawn("device0", command, NUMBA_CACHE_DIR=cache).pid)
                if cgroup and runtime == "litert":
                    (cgroup / "cgroup.procs").write_text(str(device.pid))
                until(lambda bed=bed: "Waiting for runs" in bed.log("device0"), 60)
                found = [_watched(bed, device, f"run{n}") for n in range(RUNS)]
            peaks, seconds = (", ".join(f"{n:.1f}" for n in each) for each in np.transpose(found))
            rows.append({"task": name, "runtime": runtime, "peak MB": peaks, "seconds": seconds})
    return rows


def steps() -> Rows:
    """The processor time of a step of SGD on 32 samples. The learners take turns."""
    from clients.backend import limit_threads
    from clients.keras_learner import KerasLearner
    from clients.learner import Batches
    from clients.lite.conversion import converted
    from clients.lite.learner import LiteLearner
    from clients.models.building import ModelSpec
    from clients.tasks.classification import Classification
    from clients.training.config import TrainConfig

    limit_threads(1)
    rng = np.random.default_rng(0)
    classes = Classification(list("0123456789"))
    rows = []
    for name, shape in STEPS.items():
        x = rng.normal(size=(640, *shape)).astype(np.float32)
        y = rng.integers(10, size=640, dtype=np.int32)
        batches = Batches(
            lambda n, x=x, y=y: (x[n], y[n]), np.split(np.arange(640), 20), np.full(20, 0.01, "f4")
        )
        keras = KerasLearner(ModelSpec(name=name, sample_shape=shape, task=classes), TrainConfig())
        program = converted(keras, "", x, y)
        times: dict[Any, list[float]] = {
            keras: [],
            LiteLearner(program, classes, TrainConfig()): [],
        }
        for _ in range(9):
            for learner, own in times.items():
                start = time.process_time()
                learner.train(list(learner.initial.values()), None, batches, rng)
                own.append((time.process_time() - start) / 20 * 1000)
        theirs, ours = map(median, times.values())
        figures = {"TensorFlow ms": theirs, "LiteRT ms": ours, "ratio": ours / theirs}
        row = {"model": name, "program bytes": len(program.data)}
        rows.append(row | {key: f"{value:.2f}" for key, value in figures.items()})
    return rows


def scores(data: Path, out: Path) -> None:
    """The uncompressed runs of `benchmarks.auto`, on both runtimes."""
    for name in ("weather", "watch", "mnist"):
        for seed in range(3):
            print("tensorflow", auto.row(data, name, "none", seed, out))
            litert = auto.row(data, name, "none", seed, out / "litert", runtime="litert")
            print("litert    ", litert, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["costs", "steps", "scores"])
    parser.add_argument("data", type=Path, nargs="?", default=Path())
    parser.add_argument("--out", type=Path)
    parser.add_argument("--light", type=Path, help="the python of a device's install")
    parser.add_argument("--cgroup", type=Path)
    args = parser.parse_args()
    if args.study == "steps":
        print_table(steps())
    elif args.study == "scores":
        scores(args.data.absolute(), args.out)
    else:
        print_table(costs(args.data.absolute(), args.out, args.light.absolute(), args.cgroup))


if __name__ == "__main__":
    main()
