"""Formats a summary as Markdown, LaTeX or CSV."""

import math
import os
from collections.abc import Callable
from operator import methodcaller
from pathlib import Path

import pandas as pd

from fl_app.run_folder import cell
from simulations.analysis.metrics import METRICS
from simulations.analysis.summaries import ERROR_BARS
from thinwire_link.common.errors import InputError

NOT_REACHED, TO_TARGET = "not reached", " to target"
_LATEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"},
    **{"±": r"$\pm$", "×": r"$\times$", "λ": r"$\lambda$", "ε": r"$\varepsilon$"},
}


def _decimals(value: float, digits: int = 3) -> int:
    """Return the decimals that give so many significant digits.

    >>> [_decimals(x) for x in (0, 0.012345, 1.5, 12345.6)]
    [0, 4, 2, 0]
    """
    return max(digits - 1 - math.floor(math.log10(value)), 0) if value else 0


_COSTS: dict[str, tuple[str, float]] = {
    "rounds": ("rounds", 1),
    "bytes": ("MB", 1e-6),
    "simulated_seconds": ("simulated s", 1),
    "joules": ("simulated kJ", 1e-3),
}


def _cells(
    summary: pd.DataFrame,
    column: str,
    scale: float = 1,
    *,
    bars: bool | pd.Series = False,
    form: Callable[[float], str] = lambda mean: f",.{_decimals(mean)}f",
) -> list[str]:
    """Return a column's means as text, with error bars in the rows that `bars` marks."""
    shown = (summary[f"{column}_error"] * scale).where(pd.Series(bars, summary.index))
    return [
        "not finite"
        if math.isinf(mean)
        else " ± ".join(f"{number:{form(mean)}}" for number in (mean, bar) if pd.notna(number))
        for mean, bar in zip(summary[column] * scale, shown, strict=True)
    ]


def _error_format(mean: float) -> str:
    """Return a format with four significant digits, for an error in any units.

    >>> [format(x, _error_format(x)) for x in (4.0312, 12345.6, 0.00123456, 2.5e-9)]
    ['4.031', '12,346', '0.001235', '2.500e-09']
    """
    return f",.{_decimals(mean, 4)}f" if 1e-4 <= mean < 1e9 or not mean else ".3e"


def _score_cells(summary: pd.DataFrame) -> dict[str, list[str]]:
    """Return the scores by heading, those first by which the variants are compared."""
    cells, columns = {}, dict.fromkeys([*summary.metric, *METRICS])
    headings = {c: METRICS[c].name + " %" * METRICS[c].is_share for c in columns}
    headings |= {"worst_accuracy": "worst node %", "worst_mae": "worst node MAE"}
    for column, heading in headings.items():
        bars = summary.metric == column
        if METRICS[column.removeprefix("worst_")].is_share:
            cells[heading] = _cells(summary, column, 100, bars=bars, form=lambda _: ".2f")
        else:
            cells[heading] = _cells(summary, column, bars=bars, form=_error_format)
    return cells


def presented(summary: pd.DataFrame) -> pd.DataFrame:
    """Return a summary as text, with units, and without the columns that are empty.

    If the variants have different data, the first column names each one's group.
    """
    names = {"variant": list(summary.index)}
    if summary.group.nunique() > 1:
        names = {"data": list(summary.group), "variant": list(summary.name_in_group)}
    table = pd.DataFrame({**names, "n": list(map(str, summary.n)), **_score_cells(summary)})
    table["ε"] = _cells(summary, "epsilon")
    table["simulated ε"] = _cells(summary, "simulated_epsilon")
    table["payload MB"] = _cells(summary, "bytes", 1e-6)
    table["× fewer"] = _cells(summary, "ratio")
    table["messages MB"] = _cells(summary, "message_bytes", 1e-6)
    table["link MB"] = _cells(summary, "link_bytes", 1e-6)
    table["× fewer on the link"] = _cells(summary, "link_ratio")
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
    targets = summary.dropna(subset="target_score").drop_duplicates("metric")
    for metric, target in zip(targets.metric, targets.target_score, strict=True):
        rest += f" The target is {METRICS[metric].describe(target)}."
    return f"Means over n finished runs.{bars}{rest}"


def _by_group(summary: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """Return a title and a summary for each group. An only group needs no title."""
    if summary.group.nunique() < 2:
        return [("", summary)]
    return [
        (f"Data: {name}", own.set_index(own.name_in_group.rename("variant")))
        for name, own in summary.groupby("group", sort=False)
    ]


def parts(summary: pd.DataFrame) -> list[pd.DataFrame]:
    """Return the table in pieces that fit a page: the results, and the costs to the target."""
    table = presented(summary)
    costs = [name for name in table if name.endswith(TO_TARGET)]
    return [table.drop(columns=costs), *([table[["variant", "n", *costs]]] if costs else [])]


def as_text(summary: pd.DataFrame) -> str:
    """Return a table for each group, as Markdown that also lines up in a terminal."""
    return "\n\n".join(
        paragraph
        for title, own in _by_group(summary)
        for paragraph in (title, *map(_markdown, parts(own)), caption(own))
        if paragraph
    )


def _markdown(part: pd.DataFrame) -> str:
    table = part.map(lambda text: text.replace("|", "\\|"))
    widths = [max(3, len(name), *map(len, table[name])) for name in table]
    rows = [list(table), ["-" * width for width in widths], *table.to_numpy().tolist()]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def as_latex(summary: pd.DataFrame) -> str:
    """Return tables for the package booktabs."""
    return "\n".join(
        _latex(part, f"{title}. " * bool(title) + caption(own))
        for title, own in _by_group(summary)
        for part in parts(own)
    )


def _latex(part: pd.DataFrame, title: str) -> str:
    escaped = methodcaller("translate", str.maketrans(_LATEX))
    style, layout = part.map(escaped).rename(columns=escaped).style, "l" + "r" * (part.shape[1] - 1)
    return str(style.hide().to_latex(column_format=layout, hrules=True, caption=escaped(title)))


def as_csv(summary: pd.DataFrame) -> str:
    """Return every number in full, and "not reached" for the costs of a missed target."""
    table = summary.reset_index().astype(object)
    for cost in _COSTS if "reached" in summary else ():
        table.loc[(summary.reached < summary.n).to_numpy(), f"{cost}_to_target"] = NOT_REACHED
    for name in ("variant", "group", "name_in_group"):
        table[name] = table[name].map(cell)
    return str(table.to_csv(index=False, lineterminator="\n"))


def write_table(summary: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write a summary as `.csv`, `.tex` or `.md`."""
    forms, target = {".csv": as_csv, ".tex": as_latex, ".md": as_text}, Path(path).expanduser()
    if (form := forms.get(target.suffix.lower())) is None:
        raise InputError(f"{target}: a table's file ends in {', '.join(forms)}")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(form(summary).rstrip("\n") + "\n", encoding="utf-8")
