"""Forecasts and alarms on public logs with default settings, beside the plain methods.

    python -m benchmarks.logs forecasts DATA --out runs/logs
    python -m benchmarks.logs pumps DATA --out runs/logs

`DATA` holds `weather/`, `logs/` and `pumps/`; docs/benchmarks.md names their sources.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import thinwire
from benchmarks.common import print_table, simulate
from clients import data

FORECASTS = {
    "weather": ("weather", "temp", 6),
    "air quality": ("logs/air-quality.csv", "T", 1),
    "mast": ("logs/mast.dat", "AirTF_Avg", 6),
    "household": ("logs/household.txt", "Global_active_power", 6),
}
NORMAL_ROWS = 400
LABELS = ["anomaly", "changepoint"]


def plain_methods(path: Path, target: str, horizon: int) -> dict[str, float]:
    """Return the errors of ridge and boosted trees, which predict the change from pooled data."""
    options = data.DataOptions(target=(target,), window=24, horizons=(horizon,))
    dataset = data.load(str(path), options)
    parts = []
    for x, y in ((dataset.x_train[:], dataset.y_train), (dataset.x_test[:], dataset.y_test)):
        last = dataset.scaling.filled(x[:, -1])
        distances = np.nan_to_num(x - last[:, None]).reshape(len(x), -1)
        parts.append((np.hstack([distances, last]), (y - dataset.task.baseline(x)[1]).ravel()))
    (x_train, y_train), (x_test, y_test) = parts
    methods = {
        "ridge": make_pipeline(StandardScaler(), RidgeCV(np.geomspace(0.1, 1e5, 13))),
        "boosted trees": HistGradientBoostingRegressor(random_state=0),
    }
    return {
        name: np.abs(method.fit(x_train, y_train).predict(x_test) - y_test).mean()
        for name, method in methods.items()
    }


def forecasts(folder: Path, out: Path, seeds: list[int]) -> None:
    """Print the mean error of the saved model, and of the last round's."""
    rows = []
    for name, (file, target, horizon) in FORECASTS.items():
        settings = {"dataset": str(folder / file), "target": target, "horizon": horizon}
        places = [out / f"{target}-{seed}" for seed in seeds]
        last = [
            simulate(place, settings | {"window": 24, "seed": seed}).mae.iloc[-1]
            for place, seed in zip(places, seeds, strict=True)
        ]
        infos = [thinwire.load(place).info for place in places]
        saved = [info["score"]["mae"] for info in infos]
        scores = {infos[0]["baseline"]["name"]: infos[0]["baseline"]["mae"]}
        scores |= plain_methods(folder / file, target, horizon)
        scores |= {"thinwire": np.mean(saved), "its last round": np.mean(last)}
        row: dict[str, Any] = {"log": name} | {key: f"{value:.3f}" for key, value in scores.items()}
        row["seeds"] = ", ".join(f"{value:.3f}" for value in saved)
        rows.append(row | {"parameters": infos[0]["parameters"]})
    print_table(rows)


def pumps(folder: Path, out: Path, seeds: list[int]) -> None:
    """Print F1 and the false alarms by SKAB's rules: train on each file's first rows, no labels."""
    normal = out / "normal"
    normal.mkdir(parents=True, exist_ok=True)
    logs = [pd.read_csv(path, sep=";") for path in sorted((folder / "pumps").glob("*.csv"))]
    for node, log in enumerate(logs):
        log.head(NORMAL_ROWS).drop(columns=LABELS).to_csv(normal / f"{node}.csv", index=False)
    truth = np.concatenate([log.anomaly[NORMAL_ROWS:] > 0 for log in logs])

    def scores(alarm: np.ndarray) -> tuple[float, float]:
        return 2 * (alarm & truth).sum() / (alarm.sum() + truth.sum()), alarm[~truth].mean()

    def three_sigma(log: pd.DataFrame) -> pd.Series:
        readings = log.drop(columns=LABELS).select_dtypes("number")
        usual = readings.head(NORMAL_ROWS)
        return ((readings - usual.mean()).abs() > 3 * usual.std()).any(axis=1)[NORMAL_ROWS:]

    found = {
        "always": [scores(np.ones_like(truth))],
        "any sensor beyond three deviations": [scores(np.concatenate([*map(three_sigma, logs)]))],
    }
    settings = {"dataset": str(normal), "task": "reconstruction", "partition": "files"}
    for window in (1, 10, 24, 60):
        for seed in seeds:
            place = out / f"pumps-{window}-{seed}"
            simulate(place, settings | {"window": window, "seed": seed})
            run = thinwire.load(place)
            alarms = [
                run.predict(log, node=n).alarm.loc[NORMAL_ROWS:] for n, log in enumerate(logs)
            ]
            found.setdefault(f"window={window}", []).append(scores(np.concatenate(alarms)))
    means = {name: np.mean(each, axis=0) for name, each in found.items()}
    print_table(
        [
            {"method": name, "F1": f"{f1:.3f}", "false alarms": f"{false:.1%}"}
            for name, (f1, false) in means.items()
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["forecasts", "pumps"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    given = parser.parse_args()
    study = {"forecasts": forecasts, "pumps": pumps}[given.study]
    study(given.data.absolute(), given.out.absolute(), given.seeds)
