"""The functions that read run folders: `load` and `report`."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from clients import tasks
from clients.data import tables
from clients.models.from_python import custom_objects_of
from fl_app import run_folder
from simulations import analysis
from simulations.analysis.summaries import ErrorBar
from strategies.text_file import read_json
from thinwire_link.common.errors import InputError, describe, one_line

PathLike = str | os.PathLike[str]
_BATCH = 1024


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
        config: The settings, with what `auto` came to for the model and the learning rate.
        status: `finished`, `interrupted`, `failed` or `running`.
        info: All of `run.json`.
    """

    def __init__(self, folder: Path, custom_objects: dict[str, Any] | None = None) -> None:
        self._runs = analysis.load(folder)
        self.folder, [self.info] = folder, self._runs.infos.values()
        self.status: str = self.info.get("status", "running")
        given = self.info.get("config", {})
        self.config = Settings({key.replace("-", "_"): value for key, value in given.items()})
        self._custom_objects = custom_objects or {}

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
        """Of an autoencoder: each test sample's `error`."""
        return self._table("errors")

    def predict(self, data: Any) -> pd.DataFrame:
        """Return the model's answers for new data, in the user's terms.

        A classifier gives `class` and `probability`, a multilabel model each label's probability,
        a regression each target, and an autoencoder each sample's `error`.

        Args:
            data: An array of raw samples. For a run on a table, also a DataFrame or a path; the
                result then has a row for each window, under the index of the window's last row.
        """
        path = self.folder / run_folder.TASK
        names = {"name": "classification", "outputs": self.info.get("data", {}).get("classes")}
        described: Any = read_json(path) if path.exists() else {"task": names, "columns": None}
        task, index = tasks.restored(described["task"]), None
        if described["columns"] and isinstance(data, pd.DataFrame | str | os.PathLike):
            x, rows, _ = tables.samples(data, described["columns"])
            index = data.index[rows] if isinstance(data, pd.DataFrame) else rows
        elif (x := np.asarray(data, np.float32)).shape[1:] != (shape := self.model.input_shape[1:]):
            raise InputError(f"predict: each sample needs the shape {shape}, not {x.shape[1:]}")
        if not len(x):
            raise InputError("predict: there is no sample")
        batches = (x[first : first + _BATCH] for first in range(0, len(x), _BATCH))
        parts = [
            pd.DataFrame(task.predicted_columns(b, self.model.predict_on_batch(b))) for b in batches
        ]
        answers = pd.concat(parts, ignore_index=True)
        return answers if index is None else answers.set_axis(index)

    @cached_property
    def model(self) -> Any:
        """The trained Keras model, which takes raw samples. It loads in Keras' safe mode."""
        if not (path := self.folder / run_folder.MODEL).exists():
            raise InputError(f"{self.folder} has no model: the run has not made a round")
        import keras  # With the user's own backend.

        try:
            return keras.saving.load_model(path, custom_objects_of() | self._custom_objects)
        except Exception as error:
            raise InputError(
                f"{path} cannot be loaded ({one_line(describe(error), 200)}); for layers of your "
                "own, pass custom_objects to thinwire.load, or use keras.saving.load_model"
            ) from error


def load(folder: PathLike, *, custom_objects: dict[str, Any] | None = None) -> Run:
    """Open a run folder, whether its run is finished or not.

    Args:
        folder: The folder of one run. `simulations.analysis.load` opens many.
        custom_objects: The model's own layers, by name. Those of your script or notebook are found
            without it.
    """
    path = Path(folder).expanduser().absolute()
    if not (path / run_folder.INFO).is_file():
        found = len(analysis.load(path).runs)  # It raises if there are none.
        raise InputError(f"{path} holds {found} runs; name one, or use simulations.analysis.load")
    return Run(path, custom_objects)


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
