"""The manual's plot of MNIST, from the sweeps codecs, nncodec and fewer-rounds in one folder.

python -m benchmarks.headline runs/mnist --out docs/mnist.png
"""

import argparse
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from simulations import analysis

BUDGET, NNCODEC, RARE, OTHER = (
    "thinwire's budget",
    "NNCodec, error feedback {}",
    "no compression, fewer rounds",
    "thinwire's other codecs",
)
COLOURS = {
    BUDGET: "#0b62a4",
    NNCODEC.format("on"): "#c4500b",
    NNCODEC.format("auto"): "#e8a87c",
    RARE: "#3a8a4a",
    OTHER: "#707070",
}


def family_of(run: pd.Series) -> str:
    """Return the line that a run belongs to."""
    if "NNCodec" in run.uplink:
        return NNCODEC.format(run.error_feedback)
    return {"none": RARE, "budget": BUDGET}.get(run.uplink.partition("(")[0], OTHER)


def plot(table: pd.DataFrame, baseline: float, path: Path) -> None:
    figure = Figure(figsize=(8.5, 4.8), layout="constrained")
    axes = figure.subplots()
    axes.axhline(baseline, color="black", linewidth=0.8, label="uncompressed FedAvg")
    axes.axhspan(baseline - 1, baseline, color="black", alpha=0.06, label="within 1 point")
    for family, colour in COLOURS.items():
        rows = table[table.family == family].sort_values("ratio")
        style = {"linestyle": "none", "markersize": 4} if family == OTHER else {"linewidth": 2}
        axes.plot(rows.ratio, rows.accuracy, marker="o", color=colour, label=family, **style)
    for place, row in enumerate(table[table.family == OTHER].sort_values("ratio").itertuples()):
        above = place % 2 == 0  # Neighbours' labels would overlap.
        axes.annotate(
            row.uplink.partition("(")[0],
            (row.ratio, row.accuracy),
            xytext=(0, 5 if above else -5),
            textcoords="offset points",
            color=COLOURS[OTHER],
            fontsize=8,
            rotation=90,
            ha="center",
            va="bottom" if above else "top",
        )
    axes.set(xscale="log", ylim=(baseline - 3, baseline + 0.8), ylabel="test accuracy, %")
    axes.set(xlabel="times fewer payload bytes, both directions, whole run")
    axes.set_title("MNIST on 10 nodes with uneven classes", loc="left")
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}×"))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    runs = analysis.load(args.runs)
    if len(runs.groups) > 1:
        parser.error(f"{args.runs} has runs on different data: {'; '.join(runs.groups)}")
    settings = runs.runs.groupby("variant")[["uplink", "error_feedback"]].first()
    table = analysis.summarize(runs).join(settings)
    plain = table.loc[table.bytes.idxmax()]
    table = table.drop(plain.name).assign(
        accuracy=100 * table.accuracy, ratio=plain.bytes / table.bytes
    )
    plot(table.assign(family=table.apply(family_of, axis=1)), 100 * plain.accuracy, args.out)


if __name__ == "__main__":
    main()
