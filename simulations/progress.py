"""The progress of a run or a sweep: a bar in a terminal or in Jupyter, and lines elsewhere."""

import html
import sys
from collections.abc import Sequence
from typing import Any, Self

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from clients.shards import listed
from fl_app.run_folder import RunFolder
from thinwire_link.common.errors import one_line

Rows = Sequence[dict[str, str]]

_LINES_WITHOUT_BAR = 20


def plain_console(quiet: bool = False) -> Console:
    """Return a console that prints text as it is: paths and class names are not markup."""
    plain: dict[str, Any] = dict.fromkeys(("markup", "emoji", "highlight", "force_jupyter"), False)
    return Console(soft_wrap=True, force_terminal=sys.stdout.isatty(), quiet=quiet, **plain)


def total(rows: Rows, *columns: str) -> int:
    """Return the sum of some columns of `rounds.csv`."""
    return sum(int(row[column]) for row in rows for column in columns)


def last_scored(rows: Rows) -> dict[str, str] | None:
    """Return the last row that has a test score."""
    return next((row for row in reversed(rows) if row["loss"]), None)


def shown_score(name: str, value: str, digits: int) -> str:
    """Return a cell of `rounds.csv` as text: an accuracy in percent, and others as they are."""
    return (
        f"{float(value):.{digits}%}"
        if name.endswith("accuracy")
        else f"{float(value):#.{digits + 2}g}"
    )


def _figures(info: dict[str, Any], rows: Rows) -> str:
    metric, scored = info.get("data", {}).get("metric", "accuracy"), last_scored(rows)
    score = (
        f"{metric} {shown_score(metric, scored[metric], 1)}, " if scored and scored[metric] else ""
    )
    return f"{score}{decimal(total(rows, 'bytes_up', 'bytes_down', 'bytes_peer'))} sent"


class _Display:
    """A console with one bar. Jupyter gets an HTML bar that is updated in place, with no widget."""

    def __init__(self, quiet: bool) -> None:
        self.console = plain_console(quiet)
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=24),
            TextColumn("{task.fields[figures]}"),
            TimeElapsedColumn(),
            console=self.console,
            refresh_per_second=2,
            transient=True,
            disable=quiet or not self.console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=None, figures="")
        self._in_jupyter = Console().is_jupyter and not quiet
        self._cell_output: Any = None
        self.has_bar = self._in_jupyter or not self._bar.disable

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        self.show("starting")
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, title: str, done: int = 0, rounds: int | None = None, figures: str = "") -> None:
        """Update the bar. Without `rounds`, its length is not known yet."""
        self._bar.update(
            self._task, description=title, total=rounds, completed=done, figures=figures
        )
        if self._in_jupyter:
            filled = f' value="{done}" max="{rounds}"' if rounds else ""
            bar = f"{html.escape(title)} <progress{filled}></progress> {html.escape(figures)}"
            forms = {"text/html": bar, "text/plain": f"{title} {figures}"}
            if self._cell_output:
                self._cell_output.update(forms, raw=True)
            else:
                display = sys.modules["IPython.display"].display
                self._cell_output = display(forms, raw=True, display_id=True)


class RunProgress(_Display):
    """Shows one run. Call it with the run's folder whenever there may be news."""

    def __init__(self, rounds: int, *, quiet: bool = False) -> None:
        super().__init__(quiet)
        self._rounds, self._seen_size, self._next_line = rounds, 0, 0
        self._absent: list[int] = []
        self.folder: RunFolder | None = None

    def awaiting(self, shards: list[int]) -> None:
        """Say which devices the run is waiting for, if that has changed."""
        if shards and shards != self._absent:
            self.console.print(f"No device yet for shard{'s' * (len(shards) > 1)} {listed(shards)}")
        self._absent = shards

    def __call__(self, folder: RunFolder) -> None:
        self.folder, table = folder, folder.path / "rounds.csv"
        size = table.stat().st_size if table.exists() else 0
        if self.console.quiet or size == self._seen_size or not (rows := folder.rows("rounds")):
            return
        if not self._seen_size:
            self.console.print(f"Training in {folder.path}")
            for note in folder.info().get("notes", ()):
                self.console.print(f"Note: {one_line(note)}")
        self._seen_size, done = size, len(rows) - 1
        title, figures = f"round {done}/{self._rounds}", _figures(folder.info(), rows)
        self.show(title, done, self._rounds, figures)
        if not self.has_bar and done >= self._next_line:
            self.console.print(f"{title}: {figures}")
            self._next_line = done + max(1, self._rounds // _LINES_WITHOUT_BAR)


class SweepProgress(_Display):
    """Shows many runs: a bar for the one under way, and a line for each that has ended."""

    def __init__(self, runs: int, finished: int, *, quiet: bool = False) -> None:
        super().__init__(quiet)
        self._runs, self._done, self._ended = runs, finished, set[RunFolder]()
        skipped = f", of which {finished} are finished" if finished else ""
        self.console.print(f"The sweep has {runs} run{'s' * (runs != 1)}{skipped}.")

    def __call__(self, folder: RunFolder) -> None:
        if folder in self._ended:
            return
        info, rows = folder.info(), folder.rows("rounds")
        title = f"{self._done + 1}/{self._runs} {folder.path.name}"
        if rows:
            self.show(
                title, len(rows) - 1, info["config"]["num-server-rounds"], _figures(info, rows)
            )
        if (status := info.get("status")) in ("finished", "failed", "interrupted"):
            outcome = one_line(info["error"]) if status == "failed" else _figures(info, rows)
            self.console.print(f"{title}: {status}: {outcome}")
            self._ended.add(folder)
            self._done += 1
