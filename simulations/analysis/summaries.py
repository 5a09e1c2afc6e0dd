"""Means and error bars of each variant's finished runs."""

import math
from typing import Literal

import numpy as np
import pandas as pd
from scipy import stats

from simulations.analysis.loading import Runs
from thinwire_link.common.errors import InputError

ErrorBar = Literal["sd", "sem", "ci95"]
ERROR_BARS = {
    "sd": "standard deviation",
    "sem": "standard error of the mean",
    "ci95": "95% confidence interval of the mean, by Student's t",
}
COSTS = {
    "rounds": "round",
    "bytes": "total_bytes",
    "simulated_seconds": "total_simulated_seconds",
    "joules": "total_joules",
}


def spread(values: pd.Series, error: ErrorBar) -> float:
    """Return half the length of an error bar, or NaN for fewer than two values.

    >>> [round(spread(pd.Series([1, 2, 3]), kind), 3) for kind in ERROR_BARS]
    [1.0, 0.577, 2.484]
    """
    if error not in ERROR_BARS:
        raise InputError(f"error: should be one of {', '.join(ERROR_BARS)}, not {error!r}")
    if (n := values.count()) < 2:
        return math.nan
    factor = stats.t.ppf(0.975, n - 1) if error == "ci95" else {"sd": math.sqrt(n), "sem": 1}[error]
    return float(values.sem() * factor)


def results(runs: Runs, last: int | None = None) -> pd.DataFrame:
    """Return a row for each finished run: its totals, and the means of its `last` scores.

    By default those are the scores of its `evaluate-last` rounds.
    """
    rows, tables = [], dict(list(runs.bare("rounds").groupby("run")))
    for run in runs.finished.itertuples():
        rounds = tables[run.run]
        scored = rounds[rounds.accuracy.notna() & ((rounds["round"] > 0) | (len(rounds) == 1))]
        scores = scored.tail(last or run.evaluate_last)[["accuracy", "worst_accuracy"]].mean()
        totals = rounds[
            ["bytes", "bytes_uncompressed", "message_bytes", "simulated_seconds", "joules"]
        ]
        row = {"run": run.run, "variant": run.variant, "rounds": run.last_round}
        rows.append(row | dict(scores) | dict(totals.sum(min_count=1)))
    numbers = ["accuracy", "worst_accuracy", *COSTS, "bytes_uncompressed", "message_bytes"]
    return pd.DataFrame(rows, columns=["run", "variant", *numbers]).astype(
        dict.fromkeys(numbers, float)
    )


def to_target(runs: Runs, target: float | None = None) -> pd.DataFrame:
    """Return the costs of each finished run until its test accuracy first reached `target`.

    Without one, it is the run's own stopping target, and runs that have none are left out. Where
    `reached` is false, the costs are NaN.
    """
    if target is not None and not 0 < target <= 1:
        raise InputError(f"target: should be an accuracy above 0 and up to 1, not {target}")
    rows, tables = [], dict(list(runs.bare("rounds").groupby("run")))
    for run in runs.finished.itertuples():
        rounds, own = tables[run.run], runs.infos[run.run].get("target") or {}
        if target is None and not own:
            continue
        met = rounds[rounds.accuracy >= target if target else rounds["round"] == own["rounds"]]
        costs = {
            cost: met[column].iloc[0] if len(met) else np.nan for cost, column in COSTS.items()
        }
        rows.append({"run": run.run, "variant": run.variant, "reached": len(met) > 0, **costs})
    return pd.DataFrame(rows, columns=["run", "variant", "reached", *COSTS])


def summarize(
    runs: Runs, *, target: float | None = None, last: int | None = None, error: ErrorBar = "sd"
) -> pd.DataFrame:
    """Return a row for each variant: `n` finished runs, their means, and each mean's `_error`.

    `ratio` is how many times fewer bytes it sent than the same exchanges take uncompressed. A cost
    `_to_target` is NaN unless all n runs `reached` it: a mean of only those that did
    would be too low. `reruns` counts the runs that `Runs.finished` leaves out as repetitions.

    Args:
        target: A test accuracy from 0 to 1, as in `to_target`.
        last: The number of last evaluations whose mean is a run's accuracy.
        error: The kind of error bar, a key of `ERROR_BARS`.
    """
    finished, targets, rows = results(runs, last), to_target(runs, target), []
    for variant in runs.variants:
        own, met = finished[finished.variant == variant], targets[targets.variant == variant]
        done = runs.runs.run_status[runs.runs.variant == variant] == "finished"
        row = {"variant": variant, "n": len(own), "error_bar": error}
        row |= {"left_out": int((~done).sum()), "reruns": int(done.sum()) - len(own)}
        measures = dict(own.drop(columns=["run", "variant"]).items())
        measures["ratio"] = own.bytes_uncompressed / own.bytes.where(own.bytes > 0)
        if len(targets):
            row["reached"] = met.reached.sum() if len(met) else np.nan
            complete = met if met.reached.all() else met[:0]
            measures |= {f"{cost}_to_target": complete[cost].astype(float) for cost in COSTS}
        for name, values in measures.items():
            row |= {name: values.mean(), f"{name}_error": spread(values, error)}
        rows.append(row)
    summary = pd.DataFrame(rows).set_index("variant")
    summary["best_for_bytes"] = _pareto_optimal(summary)
    return summary


def _pareto_optimal(summary: pd.DataFrame) -> list[bool]:
    """Mark the variants that no other beats in accuracy or in bytes without losing in the other."""
    points = summary[["accuracy", "bytes"]].to_numpy() * [1, -1]
    return [
        bool(
            np.isfinite(point).all()
            and not ((points >= point).all(1) & (points > point).any(1)).any()
        )
        for point in points
    ]
