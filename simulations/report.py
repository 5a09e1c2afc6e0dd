"""`thinwire report`: a table and the figures that apply for each data set, as one HTML file."""

import base64
import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jinja2
import numpy as np
from matplotlib.figure import Figure

from clients.tasks import TASKS
from fl_app import atomic
from fl_app.config import UNREPORTED, Config
from fl_app.config.definitions import LINKS
from fl_app.config.types import shown
from simulations import plots
from simulations.analysis import Runs, summarize
from simulations.analysis.metrics import METRICS, has_classes
from simulations.analysis.summaries import ErrorBar, targets_by_task
from simulations.analysis.tables import caption, parts
from simulations.plots.comparison import Against
from simulations.plots.one_run import first_table
from simulations.plots.style import write as write_figure
from thinwire_link.common.errors import InputError


def _uneven_participation(runs: Runs) -> Figure:
    nodes = first_table(runs, "nodes", "no round yet")
    if (nodes.status == "trained").all() and not nodes.staleness.any():
        raise plots.NothingToShow("every node trained in every round")
    return plots.participation(runs)


_Drawing = Callable[[Runs], Figure]
_OF_ONE_RUN: dict[str, _Drawing] = {
    "Scores and choice by node": plots.device_scores,
    "Confusion matrix": plots.confusion,
    "Predictions against the truth": plots.predictions,
    "Reconstruction errors": plots.reconstruction_errors,
    "Error by node": plots.node_errors,
    "Accuracy by class, node and round": plots.class_accuracy,
    "Label counts by node": plots.label_counts,
    "Training samples by node": plots.label_counts,
    "Participation and staleness": _uneven_participation,
    "Topology": plots.topology,
}
_AGAINST: dict[str, Against] = {
    "rounds": "rounds",
    "bytes": "bytes",
    "simulated time": "simulated_seconds",
}
_MAX_UNFOLDED = 2
_WIDE_INCHES = 9
"""A figure that is wider gets the page's whole width."""


@dataclass(frozen=True)
class _Picture:
    title: str
    data: str
    wide: bool


def _pictures(
    runs: Runs, drawings: dict[str, _Drawing], folder: Path | None, prefix: str
) -> list[_Picture]:
    pictures = []
    explained: set[str] = set()
    for title, draw in drawings.items():
        try:
            figure = draw(runs)
        except plots.NothingToShow:
            continue
        if folder:
            name = prefix + "-".join(title.lower().replace(",", "").split())
            plots.save(figure, folder / f"{name}.pdf", folder / f"{name}.png")
        _drop_repeated_legend(figure, explained)
        write_figure(figure, stream := io.BytesIO(), "svg", dpi=120)
        data = base64.b64encode(stream.getvalue()).decode()
        pictures.append(_Picture(title, data, figure.get_figwidth() > _WIDE_INCHES))
    return pictures


def _drop_repeated_legend(figure: Figure, explained: set[str]) -> None:
    """Remove a legend whose entries are all `explained` further up, and note any others."""
    for legend in list(figure.legends):
        entries = {text.get_text() for text in legend.get_texts()}
        if entries <= explained:
            legend.remove()
        explained |= entries


def _details(runs: Runs, variant: str, figures: Path | None, prefix: str) -> dict[str, object]:
    """Return a variant's section, which shows its first finished run, or else its longest."""
    own = runs.runs[runs.runs.variant == variant]
    finished = own[own.run_status == "finished"]
    run = (finished if len(finished) else own.nlargest(1, "last_round")).run.iloc[0]
    info, one, usual = runs.infos[run], runs.only(run=run), Config().as_run_config()
    drawings = dict(_OF_ONE_RUN)
    del drawings["Training samples by node" if has_classes(info) else "Label counts by node"]
    given = {"nodes": info.get("nodes"), **info.get("config", {})}
    usual |= dict.fromkeys(LINKS, given.get("compression", "none"))
    settings = {k: shown(v) for k, v in given.items() if v != usual.get(k) and k not in UNREPORTED}
    pictures = _pictures(one, drawings, figures, prefix)
    return {
        "variant": variant,
        "run": run,
        "notes": info.get("notes", []),
        "warnings": [(n, text) for n in own.run for text in runs.infos[n].get("warnings", [])],
        "settings": settings,
        "pictures": pictures,
    }


def _section(
    runs: Runs,
    target: float | None,
    last: int | None,
    error: ErrorBar,
    figures: Path | None,
    prefix: str,
) -> dict[str, object]:
    """Return the tables and figures of one group. Its figures' files begin with `prefix`."""
    summary = summarize(runs, target=target, last=last, error=error)
    task = TASKS[runs.runs.task.iloc[0]]
    metric = METRICS[task.metric]
    drawings: dict[str, _Drawing] = {}
    names = {info["version"]["name"] for info in runs.infos.values() if info.get("version")}
    for name in sorted(names):
        drawings[f"Versions of {name}"] = partial(plots.versions, name=name)
    for name, against in _AGAINST.items():
        title = f"{metric.name[0].upper()}{metric.name[1:]} against {name}"
        drawings[title] = partial(plots.score, against=against, error=error)
        drawings["Budget against rounds"] = partial(plots.budget, error=error)  # After the first.
    if compares := np.isfinite(summary.score).sum() > 1:
        drawings["Best for their bytes"] = partial(plots.best_for_bytes, last=last, error=error)
    title = f"{metric.name[0].upper()}{metric.name[1:]} against epsilon"
    drawings[title] = partial(plots.privacy, last=last, error=error)
    drawings["Disagreement"] = partial(plots.disagreement, error=error)
    table, *costs = parts(summary)
    return {
        "runs": len(runs.runs),
        "better": f"{'lower' if task.lower_is_better else 'higher'} mean {metric.name}",
        "table": table,
        "costs": costs[0] if costs else None,
        "best": list(summary.best_for_bytes & compares),
        "caption": caption(summary),
        "target": metric.describe(target) if target else "each run's own target",
        "left_out": list(runs.left_out.itertuples()),
        "pictures": _pictures(runs, drawings, figures, prefix),
        "details": [
            _details(runs, name, figures, f"{prefix}{number}-")
            for number, name in enumerate(runs.variants, 1)
        ],
        "unfolded": len(runs.variants) <= _MAX_UNFOLDED,
    }


def write(
    runs: Runs,
    out: Path,
    *,
    target: float | None = None,
    last: int | None = None,
    error: ErrorBar = "sd",
    figures: Path | None = None,
) -> None:
    """Write the report, and with `figures` each of its figures as PDF and PNG into that folder."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out: {out} should end in .html")
    targets, sections = targets_by_task(runs, target), {}
    for number, (name, group) in enumerate(runs.groups.items(), 1):
        prefix, wanted = f"data{number}-" * (len(runs.groups) > 1), targets[group.runs.task.iloc[0]]
        sections[name] = _section(group, wanted, last, error, figures, prefix)
    pages = jinja2.Environment(loader=jinja2.PackageLoader("simulations", "."), autoescape=True)
    page = pages.get_template("report.html").render(runs=len(runs.runs), sections=sections)
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(out) as draft:
        draft.write_text(page, encoding="utf-8")
