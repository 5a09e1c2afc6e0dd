"""Formats a summary as Markdown, LaTeX or CSV."""

import math
import os
from operator import methodcaller
from pathlib import Path

import pandas as pd

from fl_app.run_folder import cell
from simulations.analysis.summaries import ERROR_BARS
from thinwire_link.common.errors import InputError

NOT_REACHED, TO_TARGET = "not reached", " to target"
_LATEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"},
    **{"±": r"$\pm$", "×": r"$\times$", "λ": r"$\lambda$"},
}


def _decimals(value: float) -> int:
    """Return the decimals that give three significant digits.

    >>> [_decimals(x) for x in (0, 0.012345, 1.5, 12345.6)]
    [0, 4, 2, 0]
    """
    return max(2 - math.floor(math.log10(value)), 0) if value else 0


_COSTS: dict[str, tuple[str, float]] = {
    "rounds": ("rounds", 1),
    "bytes": ("MB", 1e-6),
    "simulated_seconds": ("simulated s", 1),
    "joules": ("simulated kJ", 1e-3),
}


def _cells(
    summary: pd.DataFrame, column: str, scale: float = 1, *, bars: bool = False
) -> list[str]:
    cells = []
    for mean, bar in zip(summary[column] * scale, summary[f"{column}_error"] * scale, strict=True):
        numbers = [] if pd.isna(mean) else [mean, bar] if bars and pd.notna(bar) else [mean]
        places = 2 if "accuracy" in column or not numbers else _decimals(mean)
        cells.append(" ± ".join(f"{number:,.{places}f}" for number in numbers))
    return cells


def presented(summary: pd.DataFrame) -> pd.DataFrame:
    """Return a summary as text, with units, and without the columns that are empty."""
    table = pd.DataFrame({"variant": summary.index, "n": summary.n.astype(str).to_numpy()})
    table["accuracy %"] = _cells(summary, "accuracy", 100, bars=True)
    table["worst node %"] = _cells(summary, "worst_accuracy", 100)
    table["payload MB"] = _cells(summary, "bytes", 1e-6)
    table["× fewer"] = _cells(summary, "ratio")
    table["messages MB"] = _cells(summary, "message_bytes", 1e-6)
    for cost in ("simulated_seconds", "joules"):
        table[_COSTS[cost][0]] = _cells(summary, cost, _COSTS[cost][1])
    for cost, (unit, scale) in _COSTS.items() if "reached" in summary else ():
        means = _cells(summary, f"{cost}_to_target", scale, bars=True)
        table[unit + TO_TARGET] = list(map(_reached, means, summary.reached, summary.n))
    return table.loc[:, (table != "").any()]


def _reached(mean: str, reached: float, n: int) -> str:
    if pd.isna(reached) or reached == n:
        return mean
    return f"{NOT_REACHED} by {n - reached:.0f} of {n}" if reached else NOT_REACHED


def caption(summary: pd.DataFrame) -> str:
    """Return the caption, which explains n and the error bars."""
    bars = f" ± is the {ERROR_BARS[summary.error_bar.iloc[0]]}." if summary.n.max() > 1 else ""
    count = summary.left_out.sum()
    rest = f" Left out: {count} that failed or did not finish." if count else ""
    if count := summary.reruns.sum():
        rest += f" Not counted again: {count} with the seed and the results of another run."
    return f"Means over n finished runs.{bars}{rest}"


def parts(summary: pd.DataFrame) -> list[pd.DataFrame]:
    """Return the table in pieces that fit a page: the results, and the costs to the target."""
    table = presented(summary)
    costs = [name for name in table if name.endswith(TO_TARGET)]
    return [table.drop(columns=costs), *([table[["variant", "n", *costs]]] if costs else [])]


def as_text(summary: pd.DataFrame) -> str:
    """Return the table as Markdown that also lines up in a terminal."""
    return "\n\n".join([*map(_markdown, parts(summary)), caption(summary)])


def _markdown(part: pd.DataFrame) -> str:
    table = part.map(lambda text: text.replace("|", "\\|"))
    widths = [max(3, len(name), *map(len, table[name])) for name in table]
    rows = [list(table), ["-" * width for width in widths], *table.to_numpy().tolist()]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def as_latex(summary: pd.DataFrame) -> str:
    """Return tables for the package booktabs."""
    return "\n".join(_latex(part, caption(summary)) for part in parts(summary))


def _latex(part: pd.DataFrame, title: str) -> str:
    escaped = methodcaller("translate", str.maketrans(_LATEX))
    style, layout = part.map(escaped).rename(columns=escaped).style, "l" + "r" * (part.shape[1] - 1)
    return str(style.hide().to_latex(column_format=layout, hrules=True, caption=escaped(title)))


def as_csv(summary: pd.DataFrame) -> str:
    """Return every number in full, and "not reached" for the costs of a missed target."""
    table = summary.reset_index().astype(object)
    for cost in _COSTS if "reached" in summary else ():
        table.loc[(summary.reached < summary.n).to_numpy(), f"{cost}_to_target"] = NOT_REACHED
    table["variant"] = table.variant.map(cell)
    return str(table.to_csv(index=False, lineterminator="\n"))


def write_table(summary: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write a summary as `.csv`, `.tex` or `.md`."""
    forms, target = {".csv": as_csv, ".tex": as_latex, ".md": as_text}, Path(path).expanduser()
    if (form := forms.get(target.suffix.lower())) is None:
        raise InputError(f"{target}: a table's file ends in {', '.join(forms)}")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(form(summary).rstrip("\n") + "\n", encoding="utf-8")
