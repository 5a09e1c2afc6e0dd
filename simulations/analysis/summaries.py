"""Means and error bars of each variant's finished runs."""

import math
from typing import Literal

import numpy as np
import pandas as pd
from scipy import stats

from clients.tasks import TASKS
from simulations.analysis.loading import Runs
from simulations.analysis.metrics import METRICS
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

_TOTALS = ["bytes", "simulated_seconds", "joules", "bytes_uncompressed", "message_bytes"]
_TOTALS += ["link_bytes"]
_SCORES = ["accuracy", "worst_accuracy", "macro_f1", "mae", "rmse", "worst_mae"]


def spread(values: pd.Series, error: ErrorBar) -> float:
    """Return half the length of an error bar, or NaN for fewer than two values.

    >>> [round(spread(pd.Series([1, 2, 3]), kind), 3) for kind in ERROR_BARS]
    [1.0, 0.577, 2.484]
    """
    numbers = values.to_numpy(float)
    numbers = numbers[~np.isnan(numbers)]
    factor = bar_in_deviations(len(numbers), error)
    if len(numbers) < 2 or np.isinf(numbers).any():
        return math.nan
    return float(numbers.std(ddof=1) * factor)


def bar_in_deviations(n: int, error: ErrorBar) -> float:
    """Return half the length of an error bar over `n` values, in their standard deviations."""
    if error not in ERROR_BARS:
        raise InputError(f"error: should be one of {', '.join(ERROR_BARS)}, not {error!r}")
    if n < 2:
        return math.nan
    if error == "sd":
        return 1
    return float(stats.t.ppf(0.975, n - 1) if error == "ci95" else 1) / math.sqrt(n)


def results(runs: Runs, last: int | None = None) -> pd.DataFrame:
    """Return a row for each finished run: its totals, and the means of its `last` scores.

    By default those are the scores of its `evaluate-last` rounds. `score` is its task's metric.
    """
    rounds, finished = runs.bare("rounds"), runs.finished.set_index("run")
    rounds = rounds[rounds.run.isin(finished.index)]
    tasks = rounds.run.map(finished.task)
    rounds["score"], ends = _scores(rounds, tasks), rounds.run.map(finished.last_round).astype(int)
    scored = rounds[rounds.score.notna() & ((rounds["round"] > 0) | (ends == 0))]
    count = last or scored.run.map(finished.evaluate_last).astype(int)
    scored = scored[scored.groupby("run").cumcount(ascending=False) < count]
    table = pd.DataFrame(
        {
            **scored.groupby("run")[["score", *_SCORES]].mean(),
            "rounds": finished.last_round,
            **rounds.groupby("run")[_TOTALS].sum(min_count=1),
            "epsilon": rounds[rounds.simulated_epsilon.isna()].groupby("run").epsilon.max(),
            "simulated_epsilon": rounds.groupby("run").simulated_epsilon.max(),
        },
        index=finished.index,
        dtype=float,
    )
    return finished[["variant"]].join(table).reset_index()


def _scores(rounds: pd.DataFrame, tasks: pd.Series) -> pd.Series:
    """Return the metric of each row's task."""
    chosen = [tasks == name for name in TASKS], [rounds[task.metric] for task in TASKS.values()]
    return pd.Series(np.select(*chosen, math.nan), rounds.index)


def targets_by_task(runs: Runs, target: float | None) -> dict[str, float | None]:
    """Return `target` for the tasks whose metric can have that value, and None for the others."""
    metrics = {name: METRICS[TASKS[name].metric] for name in runs.runs.task.unique()}
    found = {name: target if target and m.allows(target) else None for name, m in metrics.items()}
    if target is not None and not any(found.values()):
        metric = next(iter(metrics.values()))
        bounds = "above 0" + " and up to 1" * metric.is_share
        raise InputError(f"target: should be a test {metric.name} {bounds}, not {target:g}")
    return found


def to_target(runs: Runs, target: float | None = None) -> pd.DataFrame:
    """Return the costs of each finished run until its metric on the test set reached `target`.

    An accuracy or a macro F1 must rise to the target, and an error must fall to it. Without one,
    or if it is above 1 and a run's metric is a share, it is the run's own stopping target, and runs
    that have none are left out. Where `reached` is false, the costs are NaN.
    """
    targets, rows, rounds = targets_by_task(runs, target), [], runs.bare("rounds")
    for run in runs.finished[["run", "variant", "task"]].itertuples():
        task, own = TASKS[run.task], runs.infos[run.run].get("target")
        if wanted := targets[run.task]:
            scores = rounds[task.metric]
            reached = scores <= wanted if task.lower_is_better else scores >= wanted
        elif own:
            reached = rounds["round"] == own["rounds"]
        else:
            continue
        met = rounds.index[reached & (rounds.run == run.run)]
        costs = {
            cost: rounds.at[met[0], column] if len(met) else np.nan
            for cost, column in COSTS.items()
        }
        rows.append({"run": run.run, "variant": run.variant, "reached": len(met) > 0, **costs})
    return pd.DataFrame(rows, columns=["run", "variant", "reached", *COSTS])


def summarize(
    runs: Runs, *, target: float | None = None, last: int | None = None, error: ErrorBar = "sd"
) -> pd.DataFrame:
    """Return a row for each variant: `n` finished runs, their means, and each mean's `_error`.

    `metric` names the column by which the variant's task is compared, and `score` repeats it.
    `ratio` is how many times fewer bytes it sent than the same exchanges take uncompressed, and
    `link_ratio` the same for all that the devices' sockets carried. A cost
    `_to_target` is NaN unless all n runs `reached` it: a mean of only those that did
    would be too low. `reruns` counts the runs that `Runs.finished` leaves out as repetitions.
    `best_for_bytes` compares a variant only with those of its `group` that beat their baseline.

    Args:
        target: A value of the runs' metric, as in `to_target`.
        last: The number of last evaluations whose mean is a run's score.
        error: The kind of error bar, a key of `ERROR_BARS`.
    """
    finished, targets, rows = results(runs, last), to_target(runs, target), []
    finished["ratio"] = finished.bytes_uncompressed / finished.bytes.where(finished.bytes > 0)
    finished["link_ratio"] = finished.bytes_uncompressed / finished.link_bytes
    variants, wanted = runs.runs.drop_duplicates("variant"), targets_by_task(runs, target)
    for variant in variants.variant:
        own, met = finished[finished.variant == variant], targets[targets.variant == variant]
        done = runs.runs.run_status[runs.runs.variant == variant] == "finished"
        row = {"variant": variant, "n": len(own), "error_bar": error}
        row |= {"left_out": int((~done).sum()), "reruns": int(done.sum()) - len(own)}
        measures = {name: own[name] for name in (*_SCORES[:2], "rounds", *_TOTALS[:-1], "ratio")}
        if len(targets):
            row["reached"] = met.reached.sum() if len(met) else np.nan
            complete = met if met.reached.all() else met[:0]
            measures |= {f"{cost}_to_target": complete[cost].astype(float) for cost in COSTS}
        later = (*_SCORES[2:], "score", "link_bytes", "link_ratio", "epsilon", "simulated_epsilon")
        measures |= {name: own[name] for name in later}
        for name, values in measures.items():
            row |= {name: values.mean(), f"{name}_error": spread(values, error)}
        rows.append(row)
    summary = pd.DataFrame(rows).set_index("variant")
    summary = summary.join(variants.set_index("variant")[["group", "name_in_group", "task"]])
    summary["metric"] = [TASKS[name].metric for name in summary.task]
    summary["target_score"] = summary.task.map(wanted).astype(float)
    beaten = [_is_beaten(runs, v.run, summary.loc[v.variant]) for v in variants.itertuples()]
    summary["best_for_bytes"] = _pareto_optimal(summary.assign(score=summary.score.mask(beaten)))
    return summary


def _is_beaten(runs: Runs, run: str, variant: pd.Series) -> bool:
    """Whether a variant's score is no better than its run's baseline, or than its first model."""
    baseline = runs.infos[run].get("baseline", {}).get(variant.metric)
    if baseline is None:
        return False
    first = runs.only(run=run).bare("rounds")[variant.metric][:1]
    gains = variant.score - np.array([baseline, *first])
    return bool((gains >= 0 if TASKS[variant.task].lower_is_better else gains <= 0).any())


def merits(summary: pd.DataFrame) -> pd.Series:
    """Return the variants' scores, with the sign that makes a higher one better."""
    return summary.score * [-1 if TASKS[name].lower_is_better else 1 for name in summary.task]


def _pareto_optimal(summary: pd.DataFrame) -> list[bool]:
    """Mark the variants that none of their group beats in score or bytes and loses in neither."""
    points, groups = np.column_stack([merits(summary), -summary.bytes]), summary.group.to_numpy()
    return [
        bool(
            np.isfinite(point).all()
            and not ((points >= point).all(1) & (points > point).any(1) & (groups == group)).any()
        )
        for point, group in zip(points, groups, strict=True)
    ]
