"""`thinwire report`: the comparison table and the figures that apply, as one HTML file."""

import base64
import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from fl_app.config import UNREPORTED, Config
from fl_app.config.types import shown
from fl_app.run_folder import atomic
from simulations import plots
from simulations.analysis import Runs, summarize
from simulations.analysis.summaries import ErrorBar
from simulations.analysis.tables import caption, parts
from simulations.plots.comparison import Against
from simulations.plots.style import write as write_figure
from thinwire_link.common.errors import InputError

_Drawing = Callable[[Runs], Figure]
_OF_ONE_RUN: dict[str, _Drawing] = {
    "Accuracy by class, node and round": plots.class_accuracy,
    "Label counts by node": plots.label_counts,
    "Participation and staleness": plots.participation,
    "Topology": plots.topology,
}
_AGAINST: dict[str, Against] = {
    "rounds": "rounds",
    "bytes": "bytes",
    "simulated time": "simulated_seconds",
}
_MAX_UNFOLDED = 2


@dataclass(frozen=True)
class _Picture:
    title: str
    data: str


def _pictures(
    runs: Runs, drawings: dict[str, _Drawing], folder: Path | None, prefix: str = ""
) -> list[_Picture]:
    pictures = []
    for title, draw in drawings.items():
        try:
            figure = draw(runs)
        except plots.NothingToShow:
            continue
        write_figure(figure, stream := io.BytesIO(), "svg", dpi=120)
        pictures.append(_Picture(title, base64.b64encode(stream.getvalue()).decode()))
        if folder:
            name = prefix + "-".join(title.lower().replace(",", "").split())
            plots.save(figure, folder / f"{name}.pdf", folder / f"{name}.png")
    return pictures


def _details(runs: Runs, variant: str, number: int, figures: Path | None) -> dict[str, object]:
    """Return a variant's section, which shows its first finished run, or else its longest."""
    own = runs.only(variant=variant).runs
    finished = own[own.run_status == "finished"]
    run = (finished if len(finished) else own.nlargest(1, "last_round")).run.iloc[0]
    info, one, usual = runs.infos[run], runs.only(run=run), Config().as_run_config()
    nodes, drawings = one.bare("nodes"), dict(_OF_ONE_RUN)
    if (nodes.status == "trained").all() and not nodes.staleness.any():
        del drawings["Participation and staleness"]
    given = {"nodes": info.get("nodes"), **info.get("config", {})}
    settings = {k: shown(v) for k, v in given.items() if v != usual.get(k) and k not in UNREPORTED}
    pictures = _pictures(one, drawings, figures, f"{number}-")
    return {
        "variant": variant,
        "run": run,
        "notes": info.get("notes", []),
        "settings": settings,
        "pictures": pictures,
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
    summary = summarize(runs, target=target, last=last, error=error)
    drawings: dict[str, _Drawing] = {
        f"Accuracy against {name}": partial(plots.accuracy, against=against, error=error)
        for name, against in _AGAINST.items()
    }
    if compares := summary.accuracy.count() > 1:
        drawings = {
            "Best for their bytes": partial(plots.best_for_bytes, last=last, error=error),
            **drawings,
        }
    drawings["Disagreement"] = partial(plots.disagreement, error=error)
    table, *costs = parts(summary)
    pages = jinja2.Environment(loader=jinja2.PackageLoader("simulations", "."), autoescape=True)
    page = pages.get_template("report.html").render(
        runs=len(runs.runs),
        table=table,
        costs=costs[0] if costs else None,
        best=list(summary.best_for_bytes & compares),
        caption=caption(summary),
        target=target,
        several_tasks=runs.runs.data_hash[runs.runs.data_hash != ""].nunique() > 1,
        left_out=list(runs.left_out.itertuples()),
        pictures=_pictures(runs, drawings, figures),
        details=[_details(runs, name, n, figures) for n, name in enumerate(runs.variants, 1)],
        unfolded=len(runs.variants) <= _MAX_UNFOLDED,
    )
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(out) as draft:
        draft.write_text(page, encoding="utf-8")
