"""Figures of one run's nodes and classes. Given several runs, they show the first."""

import math
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, PercentFormatter

from clients.tasks import TASKS
from simulations.analysis import Runs
from simulations.analysis.metrics import METRICS, has_classes
from simulations.plots.style import COLOURS, NothingToShow, Plot, literal, tidy, whole_numbers

_MAX_PANELS, _MAX_NAMES, _MAX_NUMBERED, _MAX_SPRING_LAYOUT, _MAX_ROWS = 12, 20, 30, 200, 100
_ACCURACY: dict[str, Any] = {
    "cmap": colormaps["viridis"].with_extremes(bad="#f2f2f2"),
    "vmin": 0,
    "vmax": 1,
}
# fmt: off
_STATUSES = {
    "idle": "#f2f2f2", "busy": "#cfe3f2", "empty": "#d9d9d9", "finished": "#009e73",
    "delayed": "#56b4e9", "trained": "#0072b2", "stale": "#cc79a7", "unused": "#7b3294",
    "dropped": "#e69f00", "offline": "#777777", "missing": "#8c6d31", "rejected": "#d55e00",
    "failed": "#000000",
}
# fmt: on


def first_table(runs: Runs, table: str, lack: str) -> pd.DataFrame:
    """Return a table of the first run. If it is empty, say that the run has `lack`."""
    name, folder = runs.runs.run.iloc[0], runs.runs.folder.iloc[0]
    exists = Path(folder, f"{table}.csv").exists()  # Most runs lack most tables.
    if not exists or (found := runs.only(run=name).bare(table)).empty:
        raise NothingToShow(f"the run has {lack}")
    return found


def first_info(runs: Runs) -> dict[str, Any]:
    """Return what the first run's `run.json` says of its data."""
    return {"classes": [], **runs.infos[runs.runs.run.iloc[0]].get("data", {})}


def _heatmap(axes: Axes, grid: pd.DataFrame, names: pd.Series | None = None, **options: Any) -> Any:
    """Draw a frame, whose rows are nodes, or classes with these `names`."""
    image = axes.imshow(grid.to_numpy(float), aspect="auto", interpolation="nearest", **options)
    for axis, index in ((axes.xaxis, grid.columns), (axes.yaxis, grid.index)):
        labels = [
            literal(names[n], 24) if index.name == "class" and names is not None else str(n)
            for n in index
        ]
        axis.set_major_locator(
            whole_numbers(4 if axis is axes.xaxis and index.name == "round" else 10)
        )
        if index.name == "class" and len(index) <= _MAX_NAMES:
            axis.set_ticks(range(len(index)))
        axis.set_major_formatter(_naming(labels))
    axes.tick_params(labelsize=8)
    return image


def _naming(labels: list[str]) -> FuncFormatter:
    return FuncFormatter(lambda at, _: labels[int(at)] if 0 <= at < len(labels) else "")


def _names(table: pd.DataFrame) -> pd.Series:
    return table.groupby("class").name.first()


def _strata_title(data: dict[str, Any]) -> str:
    """Return what the rows of `shards.csv` tell apart."""
    if has_classes({"data": data}):
        return "class"
    if set(data["outputs"]) < set(data["classes"]):
        return "a sample's rarest label"
    return f"range of {literal(data['outputs'][0], 30)}"


def label_counts(runs: Runs) -> Figure:
    """Draw each node's training samples: by class, by rarest label, or by range of the target."""
    shards = first_table(runs, "shards", "not begun")
    if shards.examples.isna().all():
        raise NothingToShow("private devices withhold their label counts")
    counts, figure = shards.pivot(index="class", columns="node", values="examples"), Plot(8, 3.6)
    if len(counts) == 1:
        (axes := tidy(figure.subplots())).bar(counts.columns, counts.iloc[0], color=COLOURS[0])
        axes.set(xlabel="node", ylabel="training samples")
        axes.xaxis.set_major_locator(whole_numbers(15))
        return figure
    image = _heatmap(axes := figure.subplots(), counts, _names(shards), cmap="Blues", vmin=0)
    if max(counts.shape) <= _MAX_NAMES:
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if count > 0.6 * counts.to_numpy().max() else "black"
            axes.text(column, row, count or "", ha="center", va="center", fontsize=7, color=colour)
    axes.set(xlabel="node", ylabel=_strata_title(first_info(runs)))
    figure.colorbar(image, label="training samples")
    return figure


def _pooled(classes: pd.DataFrame, rows: str, columns: str) -> pd.DataFrame:
    sums = (
        classes.assign(right=classes.accuracy * classes.examples)
        .groupby([rows, columns])[["right", "examples"]]
        .sum()
    )
    return (sums.right / sums.examples.where(sums.examples > 0)).unstack()


def class_accuracy(runs: Runs) -> Figure:
    """Draw each class's accuracy by round and node. Many nodes are pooled, and shown at the end."""
    classes = first_table(
        runs, "classes", "no scores by class; they need classes and node-evaluation"
    )
    names, nodes = _names(classes), sorted(classes.node.unique())
    if len(nodes) > _MAX_PANELS:
        figure = Plot(8, 6)
        upper, lower = panels = figure.subplots(2)
        latest = classes[classes["round"] == classes.groupby("node")["round"].transform("max")]
        image = _heatmap(upper, _pooled(classes, "class", "round"), names, **_ACCURACY)
        _heatmap(lower, _pooled(latest, "class", "node"), names, **_ACCURACY)
        upper.set(xlabel="round", ylabel="class", title="all nodes together")
        lower.set(xlabel="node", ylabel="class", title="each node's last scores")
    else:
        rows = math.ceil(len(nodes) / 5)
        figure = Plot(8, 0.7 + 2 * rows)
        rounds = pd.Index(sorted(classes["round"].unique()), name="round")
        panels = figure.subplots(rows, math.ceil(len(nodes) / rows), squeeze=False)
        for axes in panels.flat[len(nodes) :]:
            axes.set_visible(False)
        for axes, node in zip(panels.flat, nodes, strict=False):
            own = _pooled(classes[classes.node == node], "class", "round").reindex(columns=rounds)
            image = _heatmap(axes, own.ffill(axis=1), names, **_ACCURACY)
            axes.set_title(f"node {node}", fontsize=9)
            axes.tick_params(labelleft=axes in panels[:, 0])
        figure.supxlabel("round", fontsize=10)
        figure.supylabel("class", fontsize=10)
    figure.colorbar(
        image, ax=panels, format=PercentFormatter(1), label="accuracy; grey: no samples"
    )
    return figure


def participation(runs: Runs) -> Figure:
    """Draw each node's status in each round, and a histogram of staleness if there was any."""
    nodes = first_table(runs, "nodes", "no round yet")
    ranks = nodes.assign(rank=nodes.status.map({status: n for n, status in enumerate(_STATUSES)}))
    grid, stale = ranks.groupby(["node", "round"])["rank"].max().unstack(), nodes.staleness.dropna()
    figure, colours = Plot(8, 3.6), ListedColormap(list(_STATUSES.values()))
    panels = figure.subplots(
        1, 1 + stale.any(), squeeze=False, width_ratios=[5, 2][: 1 + stale.any()]
    )[0]
    if len(grid) <= _MAX_ROWS:
        _heatmap(panels[0], grid, cmap=colours, vmin=-0.5, vmax=len(_STATUSES) - 0.5)
        panels[0].set(xlabel="round", ylabel="node")
    else:  # A row would be thinner than a pixel, and a rare fault would vanish.
        counts = [(grid == rank).sum() for rank in reversed(range(len(_STATUSES)))]
        panels[0].stackplot(grid.columns, counts, colors=[*_STATUSES.values()][::-1], step="mid")
        panels[0].set(xlabel="round", ylabel="nodes")
        panels[0].xaxis.set_major_locator(whole_numbers())
    present = [
        Patch(color=c, label=status)
        for status, c in _STATUSES.items()
        if (nodes.status == status).any()
    ]
    figure.legend(handles=present, loc="outside lower center", ncols=7, frameon=False, fontsize=8.5)
    if stale.any():
        bins = np.arange(0, stale.max() + 2 * (width := math.ceil(stale.max() / 40)), width) - 0.5
        tidy(panels[1]).hist(stale, bins.tolist(), color=COLOURS[0])
        panels[1].set(xlabel="staleness", ylabel="updates")
        panels[1].xaxis.set_major_locator(whole_numbers(4))
        panels[1].yaxis.set_major_locator(whole_numbers())
    return figure


def topology(runs: Runs) -> Figure:
    """Draw the links between nodes and their last scores. A link that is rarely up is faint."""
    links, nodes = (
        first_table(runs, "links", "no list of links"),
        first_table(runs, "nodes", "no round yet"),
    )
    graph, figure = nx.empty_graph(int(nodes.node.max()) + 1), Plot(6, 4.4)
    graph.add_edges_from(ends := links[["sender", "receiver"]].to_numpy().tolist())
    layout = nx.circular_layout(graph)
    if len(graph) <= _MAX_SPRING_LAYOUT and nx.is_connected(graph) and nx.density(graph) < 0.5:
        layout = nx.kamada_kawai_layout(graph, pos=layout)
    places = np.array([layout[node] for node in graph])
    axes, few = figure.subplots(), len(graph) <= _MAX_NUMBERED
    strength = np.clip(links.share / links.share.max() * min(1, 300 / len(links) + 0.1), 0.03, 1)
    axes.add_collection(
        LineCollection(
            list(places[ends]), colors="#555555", alpha=strength, linewidths=0.9, zorder=1
        )
    )
    for start, end in (places[pair] for pair in ends if few and pair[::-1] not in ends):
        arrow = {"arrowstyle": "->", "color": "#555555"}
        axes.annotate("", 0.35 * start + 0.65 * end, 0.45 * start + 0.55 * end, arrowprops=arrow)
    task = TASKS[runs.runs.task.iloc[0]]
    scores = nodes.groupby("node")[task.node_metric].last().reindex(graph).replace(np.inf, np.nan)
    metric, colours = METRICS[task.node_metric], _ACCURACY["cmap"]
    (x, y), size = places.T, 260 if few else 4000 / len(graph) + 4
    dots = axes.scatter(x, y, size, scores, zorder=2, plotnonfinite=True, cmap=colours)
    for node, shade in enumerate(np.asarray(dots.norm(scores))) if few else ():
        colour = "white" if shade < 0.6 else "black"
        axes.text(x[node], y[node], str(node), ha="center", va="center", fontsize=8, color=colour)
    axes.set(aspect="equal", xlim=(-1.15, 1.15), ylim=(-1.15, 1.15))
    axes.set_axis_off()
    ticks = PercentFormatter(1) if metric.is_share else None
    figure.colorbar(dots, format=ticks, label=f"test {metric.name} of the node's own model")
    return figure
