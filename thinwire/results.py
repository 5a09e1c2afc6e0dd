"""A run folder as a `Run`, and the `report` that compares such folders."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from clients.alarms import Alarms
from fl_app import run_folder
from simulations import analysis
from simulations.analysis.summaries import ErrorBar
from thinwire.prediction import KerasLoader, Predictor
from thinwire_link.common.errors import InputError

PathLike = str | os.PathLike[str]


class Settings(dict[str, Any]):
    """A run's settings, spelt with underscores. Dashes and attributes work too.

    >>> settings = Settings(batch_size=32)
    >>> settings["batch_size"], settings["batch-size"], settings.batch_size
    (32, 32, 32)
    """

    def __missing__(self, key: str) -> Any:
        if "-" not in key:
            raise KeyError(key)
        return self[key.replace("-", "_")]

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(f"there is no setting {key!r}")
        return self[key]


class Run:
    """One run, as `thinwire.run`, `resume` and `load` return it. It can stand in for its folder.

    The frames have the columns of the folder's CSV files, up to the last round that was complete
    when the run was loaded.

    Attributes:
        folder: The run folder.
        config: The settings, with what `auto` came to for the model and its optimizer.
        status: `finished`, `interrupted`, `failed` or `running`.
        info: All of `run.json`.
    """

    def __init__(
        self, folder: Path, custom_objects: dict[str, Any] | None = None, network: Any = None
    ) -> None:
        self._runs = analysis.load(folder)
        self.folder, [self.info] = folder, self._runs.infos.values()
        self.status: str = self.info.get("status", "running")
        given = self.info.get("config", {})
        self.config = Settings({key.replace("-", "_"): value for key, value in given.items()})
        self._loader = KerasLoader(custom_objects, network)
        self._models: dict[str, Any] = {}

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return f"<Run {self.folder}: {self.status}, {max(len(self.rounds) - 1, 0)} rounds>"

    def _table(self, name: str) -> pd.DataFrame:
        return self._runs.bare(name).drop(columns=["run", "variant"])

    @cached_property
    def rounds(self) -> pd.DataFrame:
        """A row for each round, with `bytes` on all links and the running `total_bytes`."""
        return self._table("rounds")

    @cached_property
    def nodes(self) -> pd.DataFrame:
        """A row for each node in each round."""
        return self._table("nodes")

    @cached_property
    def classes(self) -> pd.DataFrame:
        """Each node's accuracy on each class, in each round."""
        return self._table("classes")

    @cached_property
    def shards(self) -> pd.DataFrame:
        """Each node's number of samples of each class."""
        return self._table("shards")

    @cached_property
    def confusion(self) -> pd.DataFrame:
        """Of a classifier: the test samples of each `true` class that got each `predicted` one."""
        return self._table("confusion")

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """Of a regression: each test sample's `truth` and `prediction`."""
        return self._table("predictions")

    @cached_property
    def errors(self) -> pd.DataFrame:
        """Of a reconstruction: each test sample's `error`. Above 1 it is an alarm."""
        return self._table("errors")

    @cached_property
    def devices(self) -> pd.DataFrame:
        """Each node's scores on its own held-out samples, and which model it `uses`."""
        return self._table("devices")

    def predict(self, data: Any, *, node: int | None = None) -> pd.DataFrame:
        """Return the model's answers for new data, in the user's terms.

        A classifier gives `class` and `probability`, a multilabel model each label's probability,
        a regression each target, and a reconstruction `error`, `alarm` and `cause`.

        Args:
            data: An array of raw samples. For a run on a table, also a DataFrame or a path; the
                result then has a row for each window, under the index of the window's last row.
            node: Answer as this node does: with its own model, scale and threshold.
        """
        return self.predictor(node).predict(
            data, self.info.get("model_node") if node is None else node
        )

    def predictor(self, node: int | None = None) -> Predictor:
        """Return what answers for a node: its own model if it has one, or else `model.keras`."""
        nodes = self.info.get("nodes", 0)
        if node is not None and node not in range(nodes):
            raise InputError(f"node: should be from 0 to {nodes - 1}, not {node!r}")
        own = f"{run_folder.NODE_MODELS}/node{node}.keras"
        has_own = node is not None and ("model_node" in self.info or (self.folder / own).exists())
        model = self._loaded(own if has_own else run_folder.MODEL)
        description = run_folder.RunFolder(self.folder).description()
        assert description
        path = self.folder / run_folder.ALARMS
        alarms = Alarms.read(path) if path.exists() else None
        return Predictor.of_keras(model, description, alarms)

    @property
    def model(self) -> Any:
        """The trained Keras model, which takes raw samples. It loads in Keras' safe mode."""
        return self._loaded(run_folder.MODEL)

    def _loaded(self, name: str) -> Any:
        if name in self._models:
            return self._models[name]
        if not (path := self.folder / name).exists():
            raise InputError(f"{self.folder} has no {name}: the run has not made a round")
        self._models[name] = self._loader.load(path)
        return self._models[name]


def report(
    *runs: PathLike | analysis.Runs | list[PathLike],
    out: PathLike = "report.html",
    figures: PathLike | None = None,
    target: float | None = None,
    last: int | None = None,
    error: ErrorBar = "sd",
) -> Path:
    """Compare runs in one HTML file, with a table and figures, and return its path.

    Args:
        runs: Runs, what `sweep` returns, run folders, or folders of run folders.
        figures: A folder in which to write each figure as PDF and PNG too.
        target: A value of the runs' metric, such as an accuracy of 0.9. The table shows what it
            took to reach it.
        last: Take the mean of a run's last so many scores.
        error: The error bars over seeds: `sd`, `sem` or `ci95`.
    """
    from simulations.report import write

    folders: list[PathLike] = []
    for given in runs:
        listed = list(given.runs.folder) if isinstance(given, analysis.Runs) else given
        folders += listed if isinstance(listed, list | tuple) else [listed]
    path, pictures = Path(out).expanduser(), Path(figures).expanduser() if figures else None
    write(analysis.load(*folders), path, target=target, last=last, error=error, figures=pictures)
    return path
