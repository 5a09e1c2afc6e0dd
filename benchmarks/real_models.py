"""The README's plot, from the first table under "Real models" in docs/benchmarks.md.

python -m benchmarks.real_models docs/benchmarks.md --out docs/real-models.png
"""

import argparse
import io
from itertools import dropwhile, takewhile
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

COLOURS = ("#0b62a4", "#c4500b", "#3a8a4a", "#7a4ca0", "#8a6d1d", "#707070")


def read(page: Path) -> pd.DataFrame:
    lines = page.read_text().partition("## Real models")[2].splitlines()
    rows = takewhile(bool, dropwhile(lambda line: not line.startswith("|"), lines))
    text = "\n".join(row.strip("|").replace("*", "").replace("−", "-") for row in rows)
    table = pd.read_csv(io.StringIO(text), sep=r"\s*\|\s*", skiprows=[1], engine="python")
    table.columns = table.columns.str.strip()
    ratios = table["fewer bytes"].str.replace(r"[,×]", "", regex=True).astype(float)
    return table.assign(task=table.task.ffill(), ratio=ratios).dropna(subset="ratio")


def plot(table: pd.DataFrame, path: Path) -> None:
    figure = Figure(figsize=(8.5, 4.8), layout="constrained")
    axes = figure.subplots()
    axes.axhline(0, color="black", linewidth=0.8)
    axes.axhspan(-1, 0, color="black", alpha=0.06, label="within 1 point")
    for (task, rows), colour in zip(table.groupby("task", sort=False), COLOURS, strict=False):
        ours = rows.method.str.startswith("`budget")
        axes.plot(
            rows.ratio[ours], rows.points[ours], "o-", color=colour, label=task.replace("`", "")
        )
        axes.plot(rows.ratio[~ours], rows.points[~ours], "o", color=colour, fillstyle="none")
        for row in rows[~ours].itertuples():
            place = {"xytext": (6, -3), "textcoords": "offset points", "fontsize": 8}
            axes.annotate(
                row.method.replace("`", ""), (row.ratio, row.points), color=colour, **place
            )
    axes.set(xscale="log", ylabel="accuracy against the uncompressed run, points")
    axes.set(xlabel="times fewer bytes, both directions, whole run")
    axes.set_title("thinwire's budget (filled), and what one would do instead (hollow)", loc="left")
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}×"))
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    plot(read(args.page), args.out)


if __name__ == "__main__":
    main()
