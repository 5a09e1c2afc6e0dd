"""What `thinwire run` and `thinwire sweep` show: a progress bar, then a summary."""

import shlex
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any, Self

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from clients.shards import listed
from fl_app import run_folder
from fl_app.run_folder import RunFolder
from simulations.engines.launcher import Watcher
from thinwire_link.common.errors import one_line

Rows = Sequence[dict[str, str]]
_LINES_WITHOUT_TERMINAL = 20
_SIMULATED = ("simulated_seconds", "joules")


def _console(stderr: bool = False) -> Console:
    # Paths and class names are the user's text, not markup.
    plain: dict[str, Any] = dict.fromkeys(("markup", "emoji", "highlight", "force_jupyter"), False)
    # A notebook asks for colours, but would keep every frame of a bar.
    terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, soft_wrap=True, force_terminal=terminal, **plain)


def _total(rows: Rows, *columns: str) -> int:
    return sum(int(row[column]) for row in rows for column in columns)


def _last_scored(rows: Rows) -> dict[str, str] | None:
    return next((row for row in reversed(rows) if row["accuracy"]), None)


def _standing(rows: Rows) -> str:
    scored = _last_scored(rows)
    accuracy = f"accuracy {float(scored['accuracy']):.1%}, " if scored else ""
    return f"{accuracy}{decimal(_total(rows, 'bytes_up', 'bytes_down', 'bytes_peer'))} sent"


def _bar(console: Console) -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        TextColumn("{task.fields[standing]}"),
        TimeElapsedColumn(),
        console=console,
        refresh_per_second=2,
        transient=True,
        disable=not console.is_terminal,
    )


@contextmanager
def progress(
    rounds: int, opening: str = "Starting Flower, Ray and TensorFlow"
) -> Iterator[Watcher]:
    """Give a function that shows a run's progress: as a bar, or as lines where none can be."""
    console = _console()
    bar = _bar(console)
    task = bar.add_task("starting", total=None, standing="")
    seen_size = next_line = 0
    announced, awaited = False, list[int]()

    def show(folder: RunFolder) -> None:
        nonlocal seen_size, next_line, announced, awaited
        if not announced:
            console.print(f"{opening} for {folder.path}")
            announced = True
        if (absent := folder.info().get("awaited", [])) != awaited and (awaited := absent):
            console.print(f"No device yet for shard{'s' * (len(absent) > 1)} {listed(absent)}")
        table = folder.path / "rounds.csv"
        size = table.stat().st_size if table.exists() else 0
        if size == seen_size or not (rows := folder.rows("rounds")):
            return
        if not seen_size:
            for note in folder.info().get("notes", ()):
                console.print(f"Note: {one_line(note)}")
        seen_size, done = size, len(rows) - 1
        title, standing = f"round {done}/{rounds}", _standing(rows)
        bar.update(task, description=title, total=rounds, completed=done, standing=standing)
        if bar.disable and done >= next_line:
            console.print(f"{title}: {standing}")
            next_line = done + max(1, rounds // _LINES_WITHOUT_TERMINAL)

    with bar:
        yield show


class SweepProgress:
    """A `Watcher` of many runs: a bar for the one under way, and a line for each that has ended."""

    def __init__(self, runs: int, finished: int) -> None:
        self._console, self._runs, self._done = _console(), runs, finished
        self._bar, self._told = _bar(self._console), set[RunFolder]()
        self._task = self._bar.add_task("starting", total=None, standing="")

    def __enter__(self) -> Self:
        skipped = f", of which {self._done} are finished" if self._done else ""
        self._console.print(f"The sweep has {self._runs} run{'s' * (self._runs != 1)}{skipped}.")
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def __call__(self, folder: RunFolder) -> None:
        if folder in self._told:
            return
        info, rows = folder.info(), folder.rows("rounds")
        title = f"{self._done + 1}/{self._runs} {folder.path.name}"
        if (status := info.get("status")) in ("finished", "failed", "interrupted"):
            outcome = one_line(info["error"]) if status == "failed" else _standing(rows)
            self._console.print(f"{title}: {status}: {outcome}")
            self._told.add(folder)
            self._done += 1
            self._bar.reset(self._task, description="starting", standing="")
        elif rows:
            total, standing = info["config"]["num-server-rounds"], _standing(rows)
            self._bar.update(
                self._task,
                description=title,
                total=total,
                completed=len(rows) - 1,
                standing=standing,
            )


def summarize(folder: RunFolder) -> None:
    """Print how a run ended, its figures and its folder."""
    info, rows, console = folder.info(), folder.rows("rounds"), _console()
    rounds = max(len(rows) - 1, 0)
    if info["status"] == "failed":
        _console(stderr=True).print(f"thinwire: the run failed: {info['error']}")
        lines = {"Log": str(folder.path / run_folder.LOG)}
    else:
        console.print(f"{info['status'].capitalize()} after {rounds} round{'s' * (rounds != 1)}.")
        nodes = folder.rows("nodes")
        lines = (
            (_figures(info, rows) | _staleness(nodes) | _faults(nodes) | _lost(nodes))
            if rows
            else {}
        )
    if info["status"] != "finished" and rounds:
        lines["To go on"] = f"thinwire run --resume {shlex.quote(str(folder.path))}"
    for label, text in {**lines, "Run folder": str(folder.path)}.items():
        console.print(f"{label + ':':<14}{text}")


def _figures(info: dict[str, Any], rows: Rows) -> dict[str, str]:
    up, down = _total(rows, "bytes_up"), _total(rows, "bytes_down")
    peer = _total(rows, "bytes_peer")
    sent, plain = up + down + peer, _total(rows, "bytes_uncompressed")
    lines = {}
    if scored := _last_scored(rows):
        samples, worst = f" on {info['data']['test']} test samples", scored.get("worst_accuracy")
        if worst:  # Devices may each have test samples of their own.
            samples = "" if info["config"].get("federation") else samples
            samples += f", as the mean of the nodes; the worst has {float(worst):.2%}"
        lines["Accuracy"] = f"{float(scored['accuracy']):.2%}{samples}"
    ways = "between neighbours" if peer else f"({decimal(up)} up, {decimal(down)} down)"
    lines["Bytes sent"] = f"{decimal(sent)} {ways}"
    if sent < plain:
        ratio = f"{plain / sent:.2f}× fewer than the {decimal(plain)} of the same run uncompressed"
        lines["Bytes saved"] = f"{decimal(plain - sent)}: {ratio}"
    elif info["config"]["strategy"] not in ("centralized", "local"):
        lines["Bytes saved"] = "none; uplink and downlink choose the codecs"
    if rows[0].get("simulated_seconds"):
        seconds, joules = (sum(float(row[key]) for row in rows) for key in _SIMULATED)
        lines["Simulated"] = f"{seconds:,.1f} s and {joules:,.0f} J"
    if (target := info.get("target")) and target["reached"]:
        cost = f"{target['rounds']} rounds and {decimal(target['bytes'])}"
        lines["Target"] = f"reached on validation data in {cost}"
    elif target:
        lines["Target"] = "not reached"
    if info.get("stopped_by") == "patience":
        lines["Patience"] = "ran out: validation accuracy had stopped rising"
    return lines


def _faults(nodes: Rows) -> dict[str, str]:
    faulty = (
        row for row in nodes if row["reason"] or row["status"] in ("dropped", "stale", "offline")
    )
    unused = [row for row in faulty if row["status"] != "trained"]
    if not unused:
        return {}
    counts = Counter(row["status"] for row in unused)
    text = ", ".join(f"{count} {status}" for status, count in counts.items())
    if last := next((row for row in reversed(unused) if row["reason"]), None):
        text += f"; last, node {last['node']} in round {last['round']}: {last['reason']}"
    return {"Left out": text}


def _lost(nodes: Rows) -> dict[str, str]:
    lost = [
        f"node {row['node']} in round {row['round']}"
        for row in nodes
        if row.get("lost_state") == "1"
    ]
    return {"Lost state": one_line(", ".join(lost), 200)} if lost else {}


def _staleness(nodes: Rows) -> dict[str, str]:
    used = [int(row["staleness"]) for row in nodes if row["status"] == "trained"]
    return {"Staleness": f"mean {fmean(used):.1f}, at most {max(used)}"} if any(used) else {}
