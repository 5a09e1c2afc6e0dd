"""The models that answer outside a run folder: that of a device, and that of an export."""

from pathlib import Path
from typing import Any, Literal

import pandas as pd

from clients import tasks
from clients.alarms import Alarms
from fl_app import migration
from fl_app.shelf import ALARMS, MODEL, TASK, Shelf
from simulations import tflite
from strategies.text_file import read_json
from thinwire.prediction import KerasLoader, Predictor
from thinwire_link.common.errors import InputError


class Model:
    """A model with all that it takes to answer a raw log, as `thinwire.load` returns it."""

    def __init__(self, folder: Path, loader: KerasLoader) -> None:
        self.folder = folder
        self._loader = loader
        self._loaded: tuple[Path, Predictor] | None = None
        self._predictor()

    def __repr__(self) -> str:
        return f"<Model {self._files()}>"

    def _files(self) -> Path:
        return self.folder

    def _predictor(self) -> Predictor:
        files = self._files()
        if not self._loaded or self._loaded[0] != files:
            self._loaded = files, _read(files, self._loader)
        return self._loaded[1]

    def predict(
        self, data: Any, *, last: int | Literal["all"] | None = None, node: int | None = None
    ) -> pd.DataFrame:
        """Return the answers of `Run.predict`, and for a log with dates their times.

        Args:
            data: The path of a log, a DataFrame, or an array of raw samples.
            last: Answer only so many of the newest rows of each series, and read no more of a log
                than that takes. By default it is 10,000 for the path of a log, and otherwise all.
            node: For the export of a run that raises alarms: whose thresholds to use.
        """
        return self._predictor().newest(data, last, node)


class DeviceModel(Model):
    """The model that a device uses. Each `predict` takes the version that is in use then."""

    def __init__(self, shelf: Shelf, loader: KerasLoader) -> None:
        self._shelf = shelf
        super().__init__(shelf.device, loader)

    def _files(self) -> Path:
        if not (files := self._shelf.folder_in_use()):
            raise InputError(
                f"{self.folder} has no model {self._shelf.name!r}; {self._shelf.other_names()}"
            )
        return files


def _read(folder: Path, loader: KerasLoader) -> Predictor:
    if not (folder / TASK).exists():
        raise InputError(f"{folder} has no {TASK}; export the run again")
    description = migration.description(read_json(folder / TASK))
    alarms = Alarms.read(folder / ALARMS) if (folder / ALARMS).exists() else None
    if (folder / MODEL).exists():
        return Predictor.of_keras(loader.load(folder / MODEL), description, alarms)
    if (folder / tflite.FILE).exists():
        return Predictor.of_litert(folder / tflite.FILE, description, alarms)
    baseline = tasks.restored(description["task"]).baseline_outputs
    return Predictor(baseline, tuple(description["sample_shape"]), description, alarms)
