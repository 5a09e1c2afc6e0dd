"""A membership test of private runs on made-up data, which gives a lower bound on their ε.

    python -m benchmarks.membership

Two files differ in one planted sample, or in one planted row of windows. Only that has a value in
the column `mark`, of either sign, so it pulls one weight as far as clipping lets it. A node trains
on each file many times, as in a run. The test sees the trained weight, and guesses the file by a
threshold that it has chosen on further runs. Its rates of right and wrong guesses, each bounded at
a confidence of 97.5% (Clopper and Pearson), bound ε from below (Jagielski et al., 2020).
"""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from flwr.app import Context, RecordDict
from numpy.typing import NDArray
from scipy.stats import beta

from benchmarks.common import print_table
from fl_app.client.node import Node
from fl_app.client.worker import Worker
from thinwire_link.common import records

ROWS = 400
DELTA = 1e-5
WINDOWS = {"sample": 1, "row": 8}


def linear(shape: tuple[int, ...], classes: int) -> Any:
    """A linear model of the mean of a window, which starts at zero."""
    import keras

    mean = [keras.layers.GlobalAveragePooling1D()] if len(shape) == 2 else []
    output = keras.layers.Dense(classes, kernel_initializer="zeros")
    return keras.Sequential([keras.Input(shape), *mean, output])


def settings_of(folder: Path, unit: str, sign: int, seed: int) -> dict[str, Any]:
    """Write one of the two files, and return the settings that read it."""
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"mark": 0.0, "other": rng.normal(size=ROWS)})
    rows["label"] = rng.integers(2, size=ROWS)
    rows.loc[90:110, "label"] = 1
    rows.loc[100, "mark"] = 100.0 * sign
    test = rows[200:]
    if unit == "sample":
        path = folder / f"{sign}.npz"
        arrays = {"x_train": rows[["mark", "other"]], "y_train": rows.label}
        np.savez(path, **arrays, x_test=test[["mark", "other"]], y_test=test.label)
        return {"dataset": str(path)}
    rows.to_csv(path := folder / f"{sign}.csv", index=False)
    test.to_csv(folder / "test.csv", index=False)
    table = {"dataset": str(path), "test-dataset": str(folder / "test.csv"), "missing": "none"}
    return table | {"target": "label", "window": WINDOWS[unit]}


def trained(settings: dict[str, Any], runs: int) -> tuple[NDArray, float]:
    """Return the planted weight after each of so many runs, and the ε that they report."""
    worker = Worker(settings, nodes=1)
    weights = []
    for _ in range(runs):
        context = Context(1, 1, {"partition-id": 0, "num-partitions": 1}, RecordDict(), settings)
        model, metrics = Node(worker, 0, context).train(worker.initial, 1)
        weights.append(model["0"][0, 1] - model["0"][0, 0])
    return np.array(weights), metrics[records.EPSILON]


def lower_bound(members: NDArray, others: NDArray, threshold: float) -> float:
    """Return the ε below which no mechanism lets a threshold tell the two apart so well."""
    right = np.sum(members > threshold)
    wrong = np.sum(others > threshold)
    least_right = beta.ppf(0.025, right, len(members) - right + 1) if right else 0.0
    most_wrong = beta.ppf(0.975, wrong + 1, len(others) - wrong) if wrong < len(others) else 1.0
    return math.log(max((least_right - DELTA) / most_wrong, 1))


def audit(unit: str, privacy: str, runs: int, seed: int) -> tuple[float, float]:
    """Return the reported ε, and its lower bound from so many runs on each file."""
    common = {
        "model": f"{__spec__.name}:linear",
        "input-scaling": "none",
        "privacy": privacy,
        "learning-rate": 1e-4,
        "batch-size": ROWS // WINDOWS[unit] // 2,
        "local-steps": 8,
        "num-server-rounds": 1,
        "seed": seed,
    }
    further = runs // 2
    with tempfile.TemporaryDirectory() as folder:
        files = [settings_of(Path(folder), unit, sign, seed) for sign in (1, -1)]
        (members, reported), (others, _) = (trained(common | f, further + runs) for f in files)
    candidates = np.unique(others[:further])
    best = max(candidates, key=lambda t: lower_bound(members[:further], others[:further], t))
    return reported, lower_bound(members[further:], others[further:], best)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    given = parser.parse_args()
    table = []
    for unit in WINDOWS:
        for options in ("epsilon=1", "epsilon=3", "epsilon=3, noise=seed"):
            found = [audit(unit, f"dp-sgd({options})", given.runs, seed) for seed in given.seeds]
            bounds = ", ".join(f"{bound:.2f}" for _, bound in found)
            row = {"planted": unit, "privacy": options, "reported ε": f"{found[0][0]:.2f}"}
            table.append(row | {"lower bounds": bounds})
    print_table(table)
