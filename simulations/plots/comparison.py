"""Figures that compare variants. A variant's number is its row in the summary."""

from collections.abc import Collection
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import (
    EngFormatter,
    Formatter,
    LogLocator,
    NullFormatter,
    PercentFormatter,
    StrMethodFormatter,
)

from clients.shards import listed
from clients.tasks import TASKS
from fl_app.config import INCIDENTAL
from simulations.analysis import Runs, summarize
from simulations.analysis.metrics import METRICS
from simulations.analysis.summaries import ERROR_BARS, ErrorBar, bar_in_deviations, merits
from simulations.plots.style import COLOURS, GREY, NothingToShow, Plot, literal, tidy, whole_numbers
from thinwire_link.common.errors import InputError

Against = Literal["rounds", "bytes", "simulated_seconds", "joules", "epsilon"]
_AXES = {
    "rounds": ("round", "round", ""),
    "bytes": ("total_bytes", "payload bytes so far, on all links", "B"),
    "simulated_seconds": ("total_simulated_seconds", "simulated time", "s"),
    "joules": ("total_joules", "simulated energy", "J"),
    "epsilon": ("any_epsilon", "ε spent so far by the worst node", ""),
}
_DECADES_ONLY = 1000
_WIDE_RANGE = 20
"""Where the variants' totals differ by this factor, the axis is logarithmic."""


@lru_cache(maxsize=2)  # A report draws several figures of the same runs.
def _summary(runs: Runs, last: int | None, error: ErrorBar) -> pd.DataFrame:
    return summarize(runs, last=last, error=error)


def score(runs: Runs, against: Against = "rounds", *, error: ErrorBar = "sd") -> Figure:
    """Draw each variant's metric on the test set, as the mean over its seeds with a band.

    The metric is the task's: accuracy, macro F1 or the mean absolute error.
    """
    figure, axes = _curves(runs, metric := _metric(runs), against, error)
    _baselines(axes, runs, metric)
    _y_axis(axes, metric, "test")
    return figure


accuracy = score
"""Another name of `score`."""


def _baselines(axes: Axes, runs: Runs, metric: str) -> None:
    """Draw a named line for the plain method on each of the runs' data sets."""
    found = (info.get("baseline", {}) for info in runs.infos.values())
    levels = {(each["name"], each[metric]) for each in found if each.get(metric) is not None}
    for name, level in sorted(levels):
        axes.axhline(level, color="#555555", linestyle="-.", linewidth=0.9)
        place: dict[str, Any] = {"xycoords": ("axes fraction", "data"), "ha": "right"}
        text: dict[str, Any] = {"xytext": (0, 3), "textcoords": "offset points", "fontsize": 8.5}
        axes.annotate(f"baseline: {literal(name)}", (1, level), **place, **text)


def _metric(runs: Runs) -> str:
    metrics = list(dict.fromkeys(TASKS[name].metric for name in runs.runs.task))
    if len(metrics) > 1:
        raise InputError(
            f"these runs are compared by {' and '.join(metrics)}, which share no axis; "
            "draw each of runs.groups.values()"
        )
    return metrics[0]


def _y_axis(axes: Axes, metric: str, title: str) -> None:
    """Name the axis. Errors of very different sizes, as at a run's start, get a logarithmic one."""
    axes.set_ylabel(f"{title} {METRICS[metric].name}")
    if METRICS[metric].is_share:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        return
    values = np.concatenate([np.asarray(line.get_ydata(), float) for line in axes.lines])
    low, high = np.nanmin(values), np.nanmax(values)
    if 0 < _WIDE_RANGE * low < high:
        axes.set(yscale="log", ylim=(low / 1.3, high * 1.3))
        _plain_ticks(axes.yaxis, StrMethodFormatter("{x:g}"), high / low)


def _plain_ticks(axis: Axis, formatter: Formatter, span: float) -> None:
    """Give a logarithmic axis, whose ends differ by the factor `span`, plain numbers."""
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if span < _DECADES_ONLY else (1,)))
    axis.set_major_formatter(formatter)
    axis.set_minor_formatter(NullFormatter())


def budget(runs: Runs, *, error: ErrorBar = "sd") -> Figure:
    """Draw the budget of one message in each round, for the variants under `auto` or `budget`."""
    figure, axes = _curves(runs, "budget_bytes", "rounds", error)
    values = np.concatenate([np.asarray(line.get_ydata(), float) for line in axes.lines])
    axes.set(ylabel="budget of one message", ylim=(0, None))
    axes.yaxis.set_major_formatter(EngFormatter("B"))
    if values.max() > _WIDE_RANGE * values.min():
        axes.set(yscale="log", ylim=(values.min() / 1.3, values.max() * 1.3))
        _plain_ticks(axes.yaxis, EngFormatter("B"), values.max() / values.min())
    return figure


def privacy(runs: Runs, *, last: int | None = None, error: ErrorBar = "sd") -> Figure:
    """Draw each private variant's final score against its ε. The others are dotted lines.

    A line joins the variants that differ only in `privacy` and the learning rate, since each ε
    needs its own rate. It goes through the best rate for each `privacy`.
    """
    metric, summary = _metric(runs), _summary(runs, last, error)
    scored = summary[np.isfinite(summary.score)]
    scored = scored.assign(epsilon=scored.epsilon.fillna(scored.simulated_epsilon))
    if (points := scored[scored.epsilon > 0]).empty:
        raise NothingToShow("no finished run is private")
    figure, colours = Plot(), _colours(summary, scored.index)
    axes, first = tidy(figure.subplots()), runs.runs.drop_duplicates("variant").set_index("variant")
    apart = {*INCIDENTAL, "privacy", "learning-rate"}
    configs = [runs.infos[run]["config"] for run in first.run[points.index]]
    best = points.assign(
        family=[str([item for item in each.items() if item[0] not in apart]) for each in configs],
        privacy=[each["privacy"] for each in configs],
        merit=merits(points),
    ).sort_values("merit")
    for _, family in best.drop_duplicates(["family", "privacy"], keep="last").groupby("family"):
        line = family.sort_values("epsilon")
        axes.plot(line.epsilon, line.score, color="#555555", linewidth=0.8)
    _marks(axes, summary, scored, points.epsilon, colours)
    label = "ε of the worst node" + _which_are_simulated(summary)
    label += " (dotted: no privacy)" if len(points) < len(scored) else ""
    axes.set(xlabel=label, xlim=(0, 1.1 * points.epsilon.max()))
    _y_axis(axes, metric, "final test")
    _legend(figure, summary, colours, len(scored), f"bars: {ERROR_BARS[error]}")
    return figure


def _which_are_simulated(summary: pd.DataFrame) -> str:
    """Return the end of an axis' title, with the numbers of the variants whose ε is simulated."""
    numbers = np.flatnonzero(summary.simulated_epsilon.notna()) + 1
    if not len(numbers):
        return ""
    return f", simulated for {listed(numbers)}" if summary.epsilon.notna().any() else ", simulated"


def _marks(
    axes: Axes, summary: pd.DataFrame, scored: pd.DataFrame, x: pd.Series, colours: dict[str, str]
) -> None:
    """Draw a numbered point for each scored variant that has an `x`, and a line for each other."""
    for number, (variant, row) in enumerate(summary.iterrows(), 1):
        colour = colours.get(str(variant), GREY)
        if variant in x.index:
            point, layer = (x[variant], row.score), 2 + (colour != GREY)
            axes.errorbar(*point, row.score_error, fmt="o", color=colour, zorder=layer)
            if colour != GREY:
                offset: dict[str, Any] = {"xytext": (5, 4), "textcoords": "offset points"}
                axes.annotate(str(number), point, color=colour, fontsize=9, **offset)
        elif variant in scored.index:
            axes.axhline(row.score, color=colour, linestyle=":")


def disagreement(runs: Runs, *, error: ErrorBar = "sd") -> Figure:
    """Draw how far the nodes' own models are from their mean."""
    figure, axes = _curves(runs, "disagreement", "rounds", error)
    axes.set(ylabel="RMS distance from the mean model", ylim=(0, None))
    return figure


def _colours(summary: pd.DataFrame, drawn: Collection[str]) -> dict[str, str]:
    """Return colours that are the same in all figures. Pareto-optimal variants come first."""
    order = ["best_for_bytes", "merit"]
    ranked = summary.assign(merit=merits(summary)).sort_values(order, ascending=False).index
    chosen = [variant for variant in summary.index if variant in ranked[: len(COLOURS)]]
    return {name: colour for name, colour in zip(chosen, COLOURS, strict=False) if name in drawn}


def _curves(runs: Runs, column: str, against: Against, error: ErrorBar) -> tuple[Figure, Axes]:
    if against not in _AXES:
        raise InputError(f"against: should be one of {', '.join(_AXES)}, not {against!r}")
    (x, title, unit), summary = _AXES[against], _summary(runs, None, error)
    curves = _means(runs, summary, x, column, error)
    ends = [curve.x.max() for curve in curves.values() if curve.x.max() > 0]
    if not ends:
        raise NothingToShow(f"no run has {column} against {against}")
    figure, colours = Plot(), _colours(summary, list(curves))
    axes, wide = tidy(figure.subplots()), max(ends) > _WIDE_RANGE * min(ends)
    for variant, whole in curves.items():
        curve, colour = whole[whole.x > 0] if wide else whole, colours.get(variant, GREY)
        style: dict[str, Any] = {"color": colour, "zorder": 1 if colour == GREY else 2}
        dashes, marker = "-" if summary.n[variant] else "--", "o" if len(curve) < 4 else ""
        axes.plot(
            curve.x, curve.y, dashes + marker, linewidth=0.7 if colour == GREY else 1.7, **style
        )
        if colour != GREY:
            axes.fill_between(
                curve.x, curve.y - curve.bar, curve.y + curve.bar, alpha=0.15, linewidth=0, **style
            )
    title += _which_are_simulated(summary) if against == "epsilon" else ""
    _x_axis(axes, title, unit, wide)
    _legend(figure, summary, colours, len(curves), f"band: {ERROR_BARS[error]}")
    return figure, axes


def _means(
    runs: Runs, summary: pd.DataFrame, x: str, y: str, error: ErrorBar
) -> dict[str, pd.DataFrame]:
    """Return each variant's mean curve; if no run has finished, that of its longest one."""
    rounds = runs.bare("rounds")
    unfinished = runs.runs[
        runs.runs.variant.map(summary.n).eq(0) & runs.runs.run_status.ne("failed")
    ]
    longest = unfinished.sort_values("last_round", ascending=False, kind="stable")
    shown = pd.concat([runs.finished, longest.drop_duplicates("variant")])
    rounds = rounds[rounds.run.isin(shown.run) & rounds[x].notna() & np.isfinite(rounds[y])]
    by_round = rounds.groupby(["variant", "round"])
    means = pd.DataFrame({"x": by_round[x].mean(), "y": by_round[y].mean(), "n": by_round.size()})
    means["deviation"], curves = by_round[y].std(), {}
    for variant, seeds in shown.variant.value_counts().reindex(runs.variants).dropna().items():
        own = means[means.index.get_level_values("variant") == variant]
        if len(own := own[own.n == seeds]):  # Only rounds that all seeds have.
            curves[variant] = own.assign(bar=own.deviation * bar_in_deviations(int(seeds), error))
    return curves


def _x_axis(axes: Axes, title: str, unit: str, logarithmic: bool) -> None:
    axes.set(xlabel=title, xscale="log" if logarithmic else "linear")
    if unit or logarithmic:
        axes.xaxis.set_major_formatter(EngFormatter(unit))
        axes.xaxis.set_minor_formatter(NullFormatter())
    elif title == _AXES["rounds"][1]:
        axes.xaxis.set_major_locator(whole_numbers())


def _legend(
    figure: Figure, summary: pd.DataFrame, colours: dict[str, str], drawn: int, bars: str
) -> None:
    entries = {}
    for variant, colour in colours.items():
        count = f"n = {summary.n[variant]}" if summary.n[variant] else "not finished"
        number = list(summary.index).index(variant) + 1
        entries[f"{number}  {literal(variant, 90)} ({count})"] = colour
    if drawn > len(colours):
        entries[f"{drawn - len(colours)} more"] = GREY
    columns = 2 if len(entries) > 3 and max(map(len, entries)) < 52 else 1
    title = bars if summary.n.max() > 1 else None
    figure.set_figheight(figure.get_figheight() + 0.2 * (len(entries) / columns + bool(title)))
    lines = [Line2D([], [], color=colour, linewidth=3) for colour in entries.values()]
    options: dict[str, Any] = {"fontsize": 8.5, "title_fontsize": 8.5, "frameon": False}
    figure.legend(
        lines, list(entries), loc="outside lower center", ncols=columns, title=title, **options
    )


def best_for_bytes(runs: Runs, *, last: int | None = None, error: ErrorBar = "sd") -> Figure:
    """Draw the final score against total bytes, with a line along each group's Pareto front."""
    metric, summary = _metric(runs), _summary(runs, last, error)
    scored = summary[np.isfinite(summary.score)]
    if (points := scored[scored.bytes > 0]).empty:
        raise NothingToShow("no finished run has sent any bytes")
    figure, colours = Plot(), _colours(summary, scored.index)
    axes = tidy(figure.subplots())
    for _, front in points[points.best_for_bytes].sort_values("bytes").groupby("group"):
        axes.step(front.bytes, front.score, where="post", color="#555555", linewidth=0.8)
    _marks(axes, summary, scored, points.bytes, colours)
    wide = points.bytes.max() > _WIDE_RANGE * points.bytes.min()
    _x_axis(axes, "payload bytes of the whole run", "B", wide)
    _y_axis(axes, metric, "final test")
    _legend(figure, summary, colours, len(scored), f"bars: {ERROR_BARS[error]}")
    return figure
