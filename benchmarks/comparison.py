"""Accuracy against measured bytes for every codec and two rivals, on the MNIST reference task.

    pip install --no-deps nncodec==2.1.3
    python -m benchmarks.comparison mnist --out runs/mnist --plot docs/mnist.png

Finished runs in the output folder are used again.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from benchmarks.common import print_table
from benchmarks.reference import Result, Task

RATIOS = (1000, 2000, 2500, 4000)
STEP_SIZES = {"on": (-25, -22, -20, -17), "auto": (-26, -23, -21)}
"""NNCodec's `qp`, for each kind of error feedback."""
FEWER_ROUNDS = (12, 4, 1)
ALL_STEPS = 20 * 60
OTHERS = (
    "float16",
    "uniform(bits=4)",
    "sgq(bits=3)",
    "scalefit(bits=2)",
    "lossaware(bits=2)",
    "onebit",
    "sign",
    "nested",
    "dithered(levels=1)",
    "qsgd(levels=1)",
    "qcs",
    "topk(fraction=0.01, bits=4)",
    "ternary(fraction=0.01)",
    "lowrank(rank=2)",
)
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


@dataclass(frozen=True)
class Entry:
    family: str
    name: str
    result: Result
    accuracy: float


def entries(task: Task, seeds: list[int]) -> Iterator[Entry]:
    codecs = [(BUDGET, f"budget(ratio={ratio})") for ratio in RATIOS]
    codecs += [(OTHER, codec) for codec in OTHERS]
    for family, codec in codecs:
        result = task.result(codec, seeds)
        yield Entry(family, f"`{codec}`", result, result.accuracy)
    for feedback, sizes in STEP_SIZES.items():
        settings = {} if feedback == "auto" else {"error_feedback": feedback}
        for qp in sizes:
            result = task.result(f"benchmarks.nncodec_rival:NNCodec(qp={qp})", seeds, **settings)
            name = f"NNCodec, qp {qp}, feedback `{feedback}`"
            yield Entry(NNCODEC.format(feedback), name, result, result.accuracy)
    for rounds in FEWER_ROUNDS:
        steps = ALL_STEPS // rounds
        result = task.result("none", seeds, num_server_rounds=rounds, local_steps=steps)
        # Its last five rounds would be most of the run, so it is judged by its last.
        last = 100 * sum(run.accuracy.iloc[-1] for run in result.runs) / len(seeds)
        yield Entry(RARE, f"`none`, {rounds} × {steps} steps", result, last)


def plot(table: pd.DataFrame, baseline: float, path: Path) -> None:
    figure = Figure(figsize=(8.5, 4.8), layout="constrained")
    axes = figure.subplots()
    axes.axhline(baseline, color="black", linewidth=0.8, label="uncompressed FedAvg")
    axes.axhspan(baseline - 1, baseline, color="black", alpha=0.06, label="within 1 point")
    for family, colour in COLOURS.items():
        rows = table[table.family == family]
        style = {"linestyle": "none", "markersize": 4} if family == OTHER else {"linewidth": 2}
        axes.plot(rows.ratio, rows.accuracy, marker="o", color=colour, label=family, **style)
    for place, row in enumerate(table[table.family == OTHER].sort_values("ratio").itertuples()):
        above = place % 2 == 0  # Neighbours' labels would overlap.
        axes.annotate(
            row.name.strip("`").partition("(")[0],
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
    Task.add_arguments(parser)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--plot", type=Path, required=True)
    args = parser.parse_args()
    task = Task.of("reference-mnist", args)
    plain = task.result("none", args.seeds)
    found = [Entry("", "`none`", plain, plain.accuracy), *entries(task, args.seeds)]
    print_table(
        [
            {
                "both ways": entry.name,
                "accuracy %": f"{entry.accuracy:.2f}",
                "payload MB": f"{entry.result.payload / 1e6:.3f}",
                "payload ratio": f"{plain.payload / entry.result.payload:.1f}",
                "message ratio": f"{plain.messages / entry.result.messages:.1f}",
            }
            for entry in found
        ]
    )
    rows = [(e.family, e.name, plain.payload / e.result.payload, e.accuracy) for e in found]
    table = pd.DataFrame(rows, columns=["family", "name", "ratio", "accuracy"])
    plot(table, plain.accuracy, args.plot)


if __name__ == "__main__":
    main()
