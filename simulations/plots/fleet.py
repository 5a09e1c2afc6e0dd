"""Figures of what each device scores on its own held-out samples."""

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from simulations.analysis import Runs
from simulations.analysis.metrics import METRICS
from simulations.plots.one_run import first_table
from simulations.plots.style import COLOURS, NothingToShow, Plot, literal, tidy, whole_numbers

_MOST_PANELS, _MOST_BARS = 12, 40
_STYLES: dict[str, dict[str, Any]] = {
    "baseline": {"color": "#777777", "label": "baseline"},
    "previous": {"color": COLOURS[4], "label": "the model before"},
    "shared": {"color": COLOURS[0], "label": "shared"},
    "personal": {"color": COLOURS[2], "label": "personal"},
}
_FAR = 2.5
"""An error above so many times the worst of the baseline and the used model is off the scale."""


def _in_use(table: pd.DataFrame) -> pd.Series:
    return pd.Series([row.get(row.uses, np.nan) for _, row in table.iterrows()], table.index, float)


def _metric(runs: Runs) -> str:
    key = next(iter(runs.infos.values())).get("baseline", {}).get("compared_by", "loss")
    return METRICS[key].name if key in METRICS else "loss"


def device_scores(runs: Runs) -> Figure:
    """Draw each node's scores at the end of the first run, and mark the model that it uses."""
    table = first_table(
        runs, "devices", "no scores by device; a federation or personal-epochs gives them"
    )
    columns = [name for name in _STYLES if table[name].notna().any()]
    if not columns:
        raise NothingToShow("no node has held-out samples")
    figure = Plot(7.5, 3.8)
    axes = tidy(figure.subplots())
    width = 0.8 / len(columns)
    shifts = {name: (place + 0.5) * width - 0.4 for place, name in enumerate(columns)}
    for name in columns:
        if len(table) <= _MOST_BARS:
            axes.bar(table.node + shifts[name], table[name], width, **_STYLES[name])
        else:
            axes.plot(table.node + shifts[name], table[name], ".", **_STYLES[name])
    places = table.node + table.uses.map(shifts)
    axes.plot(places, _in_use(table), "o", color="black", fillstyle="none", label="in use")
    axes.set(xlabel="node", ylabel=f"{_metric(runs)} on its held-out samples", ylim=(0, None))
    axes.xaxis.set_major_locator(whole_numbers(15))
    figure.legend(ncols=5, loc="outside lower center", frameon=False, fontsize=8.5)
    return figure


def versions(runs: Runs, name: str | None = None) -> Figure:
    """Draw each device's scores over the versions of a model, for up to 12 devices.

    Of a larger fleet, those are drawn whose last score is the furthest from the median.
    """
    made = {run: info["version"] for run, info in runs.infos.items() if info.get("version")}
    name = name or next((version["name"] for version in made.values()), None)
    numbers = {run: version["number"] for run, version in made.items() if version["name"] == name}
    table = runs.bare("devices")
    table = table.assign(version=table.run.map(numbers)).dropna(subset=["version", "baseline"])
    if table.version.nunique() < 2:
        raise NothingToShow("there are no two versions of a model with the devices' scores")
    table = table.assign(used=_in_use(table)).sort_values("version")
    last = table.groupby("node").used.last()
    nodes = sorted((last - last.median()).abs().nlargest(_MOST_PANELS).index)
    rows = math.ceil(len(nodes) / 3)
    columns = math.ceil(len(nodes) / rows)
    figure = Plot(9.5, 2.4 * rows + 1)
    top = _FAR * table[["baseline", "used"]].max().max()
    for place, node in enumerate(nodes):
        first = figure.axes[0] if figure.axes else None
        axes = tidy(figure.add_subplot(rows, columns, place + 1, sharex=first, sharey=first))
        _draw_device(axes, table[table.node == node], top)
        axes.set_title(f"device {node}", fontsize=9)
        axes.set_xlabel("version" if place + columns >= len(nodes) else "")
        axes.set_ylabel("" if place % columns else _metric(runs))
    some = f", for {len(nodes)} of {len(last)} devices" if len(nodes) < len(last) else ""
    figure.suptitle(f"{literal(name)}: on each device's newest held-out rows{some}", fontsize=10)
    found = {
        text: handle
        for axes in figure.axes
        for handle, text in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(
        found.values(), found, ncols=5, loc="outside lower center", frameon=False, fontsize=8.5
    )
    return figure


def _draw_device(axes: Axes, own: pd.DataFrame, top: float) -> None:
    axes.plot(own.version, own.used, color="black", linewidth=1.6, label="in use")
    axes.plot(own.version, own.baseline, linestyle="--", linewidth=1, **_STYLES["baseline"])
    for name in ("shared", "personal"):
        if own[name].notna().any():
            axes.plot(
                own.version, own[name].where(own[name] <= top), "o", markersize=4, **_STYLES[name]
            )
    if len(far := own[own.shared > top]):
        edge = axes.get_xaxis_transform()
        style: dict[str, Any] = {
            "color": COLOURS[1],
            "transform": edge,
            "label": "shared, off the scale",
        }
        axes.plot(far.version, np.full(len(far), 0.96), "^", **style)
    axes.xaxis.set_major_locator(whole_numbers(6))
