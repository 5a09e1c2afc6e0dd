"""`thinwire.load`. It opens a device's folder or an export with only what a device installs."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fl_app import run_folder
from fl_app.federation.folders import DeviceSettings
from fl_app.shelf import Shelf
from simulations import tflite
from thinwire.deployed import DeviceModel, Model
from thinwire.prediction import KerasLoader
from thinwire_link.common.errors import InputError

if TYPE_CHECKING:
    from thinwire.results import Run


def load(
    folder: str | os.PathLike[str],
    *,
    name: str | None = None,
    custom_objects: dict[str, Any] | None = None,
    model: Any = None,
) -> "Run | Model":
    """Open a run folder, whether its run is finished or not, a device's folder, or an export.

    Args:
        folder: The folder of one run. `simulations.analysis.load` opens many. For a device's folder
            or an export, the result is a `Model`, which has only `predict`.
        name: Which of a device's models.
        custom_objects: The model's own layers, by name. Those of your script or notebook are found
            without it.
        model: The function or the object of a subclassed model that Keras cannot rebuild, as it
            was given to `run`. The run's weights are put into a copy.
    """
    path = Path(folder).expanduser().absolute()
    if (path / DeviceSettings.FILE).is_file():
        return DeviceModel(Shelf.named(path, name), KerasLoader(custom_objects, model))
    if name is not None:
        raise InputError(f"name: it is for a device's folder, and {path} is none")
    if (path / tflite.FILE).is_file() and not (path / run_folder.INFO).is_file():
        return Model(path, KerasLoader())
    from simulations import analysis
    from thinwire.results import Run

    if (path / run_folder.INFO).is_file():
        return Run(path, custom_objects, model)
    found = len(analysis.load(path).runs)  # It raises if there are none.
    raise InputError(f"{path} holds {found} runs; name one, or use simulations.analysis.load")
