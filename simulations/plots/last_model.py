"""Figures of what a run's last model answers. Given several runs, they show the first."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fl_app.run_folder import ALARMS
from simulations.analysis import Runs
from simulations.plots.one_run import first_info, first_table
from simulations.plots.style import COLOURS, NothingToShow, Plot, literal, tidy, whole_numbers

_MAX_COUNTED, _MAX_CLASSES, _WORST_CLASSES, _MAX_TARGETS, _MAX_BARS = 30, 100, 25, 6, 60
_NODE_ERRORS = {"mae": "test", "self_mae": "training", "shared_mae": "shared"}
_LEGEND: dict[str, Any] = {"loc": "outside lower center", "frameon": False, "fontsize": 8.5}


def confusion(runs: Runs) -> Figure:
    """Draw the confusion matrix. Colour is the share of a row, so that a rare class shows too.

    Up to 30 classes have their counts in the cells. Of more than 100 classes, the 25 that are
    found least often are drawn.
    """
    pairs = first_table(runs, "confusion", "no confusion matrix; a finished classification has one")
    names = pd.unique(pd.Series([*first_info(runs)["classes"], *pairs.true, *pairs.predicted]))
    totals, found = (
        part.groupby("true").examples.sum().reindex(names, fill_value=0)
        for part in (pairs, pairs[pairs.true == pairs.predicted])
    )
    shown, others = list(names), len(names) > _MAX_CLASSES
    if others:
        shown = list((found / totals).nsmallest(_WORST_CLASSES).index)
    sums = pairs[pairs.true.isin(shown)].groupby(["true", "predicted"]).examples.sum()
    counts = sums.unstack(fill_value=0).reindex(index=shown, columns=shown, fill_value=0).to_numpy()
    columns = [literal(name, 20) for name in shown]
    rows = [f"{literal(name, 20)} ({found[name]:,} of {totals[name]:,})" for name in shown]
    if others:
        counts = np.column_stack([counts, totals[shown] - counts.sum(axis=1)])
        columns.append("all others")
    shares = counts / totals[shown].replace(0, np.nan).to_numpy()[:, None]

    side = float(np.clip(0.36 * len(shown), 3.2, 10))
    figure, cell = Plot(side + 3.2, side + 1), 72 * side / len(shown)  # A cell's side in points.
    axes, colours = figure.subplots(), colormaps["Blues"].with_extremes(bad="#e4e4e4")
    image = axes.imshow(shares, colours, PowerNorm(0.5, 0, 1), aspect="auto", interpolation="none")
    size, upright = min(9, 0.9 * cell), 6 * max(map(len, columns)) > cell
    axes.set_xticks(range(len(columns)), columns, fontsize=size, rotation=90 * upright)
    axes.set_yticks(range(len(rows)), rows, fontsize=size)
    if len(shown) <= _MAX_COUNTED:
        digits = len(str(int(counts.max())))
        style: dict[str, Any] = {"ha": "center", "va": "center", "in_layout": False}
        style["fontsize"] = min(9, 1.4 * cell / digits)
        for row, column in zip(*np.nonzero(counts), strict=True):
            colour = "white" if shares[row, column] > 0.36 else "black"
            axes.text(column, row, f"{counts[row, column]:.0f}", color=colour, **style)
    axes.set(xlabel="predicted class", ylabel="true class (test samples found)")
    if others:
        axes.set_title(f"the {len(shown)} of {len(names):,} classes that are found least often")
    figure.colorbar(
        image,
        format=PercentFormatter(1, decimals=0),
        ticks=[0, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 1],
        label="share of the true class",
        fraction=0.04,
    )
    return figure


def predictions(runs: Runs) -> Figure:
    """Draw predictions against the truth on the test set, for each of the first six targets."""
    table = first_table(runs, "predictions", "no predictions; a finished regression has them")
    targets = table.groupby("name", sort=False)
    count = min(len(targets), _MAX_TARGETS)
    rows = math.ceil(count / 3)
    columns = math.ceil(count / rows)
    figure = Plot(7.5, 4.6 if count == 1 else rows * (7.5 / columns + 0.1) + 0.4)
    for place, (name, own) in zip(range(1, count + 1), targets, strict=False):
        axes = tidy(figure.add_subplot(rows, columns, place))
        points = own[np.isfinite(own.prediction)]
        dots: dict[str, Any] = {"color": COLOURS[0], "linewidths": 0, "rasterized": True}
        alpha = float(np.clip(400 / len(own), 0.2, 0.8))
        axes.scatter(points.truth, points.prediction, 10, alpha=alpha, **dots)
        ends = [*axes.get_xlim(), *axes.get_ylim()]
        span = min(ends), max(ends)
        axes.plot(span, span, color="black", linewidth=0.8)
        lost = len(own) - len(points)
        mae = (points.prediction - points.truth).abs().mean()
        score = f"{lost:,} not finite" if lost else f"MAE {mae:.4g}"
        axes.set_title(f"{literal(name, 28)}\n{score}", fontsize=9)
        axes.set(xlim=span, ylim=span, aspect="equal")
        axes.locator_params(nbins=4 if count > 1 else 8)
        axes.tick_params(labelsize=8)
        if place + columns > count:
            axes.set_xlabel("truth")
        if (place - 1) % columns == 0:
            axes.set_ylabel("prediction")
    if len(targets) > count:
        figure.suptitle(f"the first {count} of {len(targets)} targets", fontsize=10)
    return figure


def node_errors(runs: Runs) -> Figure:
    """Draw the mean absolute error that each node last reported, beside that of the test set."""
    nodes = first_table(runs, "nodes", "no round yet")
    last = nodes.groupby("node")[list(_NODE_ERRORS)].last().replace(np.inf, np.nan)
    if (last := last.dropna(axis=1, how="all")).empty:
        raise NothingToShow("the run has no errors by node; node-evaluation asks for them")
    figure, width = Plot(7.5, 3.8), 0.8 / last.shape[1]
    axes = tidy(figure.subplots())
    for place, column in enumerate(last):
        label = f"the node's {_NODE_ERRORS[column]} samples"
        style: dict[str, Any] = {"color": COLOURS[place], "label": label}
        if len(last) <= _MAX_BARS:
            axes.bar(last.index - 0.4 + (place + 0.5) * width, last[column], width, **style)
        else:
            axes.plot(last[column], ".", markersize=4, rasterized=True, **style)
    whole = first_table(runs, "rounds", "no round yet").mae.dropna()
    if len(whole) and np.isfinite(whole.iloc[-1]):
        axes.axhline(whole.iloc[-1], color="black", linestyle="--", label="the whole test set")
    axes.set(xlabel="node", ylabel="last MAE", ylim=(0, None))
    axes.set_xlim(last.index.min() - 0.6, last.index.max() + 0.6)
    axes.xaxis.set_major_locator(whole_numbers(15))
    figure.legend(ncols=2, **_LEGEND)
    return figure


def reconstruction_errors(runs: Runs) -> Figure:
    """Draw a histogram of the test samples' errors. Its axes are logarithmic, to show anomalies."""
    every = first_table(
        runs, "errors", "no errors by sample; a finished autoencoder has them"
    ).error
    errors = every[np.isfinite(every)]
    if not (errors > 0).any():
        raise NothingToShow("no test sample has a finite error above 0")
    figure, least = Plot(7.5, 3.8), max(errors[errors > 0].min(), errors.median() / 1000)
    axes, bins = tidy(figure.subplots()), np.geomspace(least / 1.1, errors.max() * 1.1, 61)
    axes.stairs(np.histogram(errors.clip(lower=least), bins)[0], bins, fill=True, color=COLOURS[0])
    marks = {":": (f"median: {errors.median():.3g}", errors.median())}
    if (Path(runs.runs.folder.iloc[0]) / ALARMS).exists():
        marks["--"] = f"alarm: {(every > 1).mean():.1%} of the samples lie above", 1
    for dashes, (label, value) in marks.items():
        axes.axvline(max(value, least), color="black", linestyle=dashes, label=label)
    lost = f" ({len(every) - len(errors):,} more are not finite)" * (len(errors) < len(every))
    axes.set(xscale="log", yscale="log", ylim=(0.7, None), ylabel="test samples")
    axes.set_xlabel(f"a sample's error{lost}")
    figure.legend(ncols=2, **_LEGEND)
    return figure
