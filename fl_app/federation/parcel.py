"""What a run brings to its devices at its start: its settings, and a parcel of data."""

import json
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from clients import tasks
from clients.data import Dataset
from clients.data.scaling import Scaling
from fl_app.config import Config
from fl_app.federation.pipe import PARCEL

_OF_THE_SERVER = (
    *("output-dir", "launcher-dir", "label", "resume", "engine"),
    *("start-model", "dataset", "test-dataset"),
    *("partition", "topology", "aggregation", "server-optimizer", "staleness-discount"),
)
"""The settings that mean nothing to a device."""


def settings_for_devices(config: Config) -> dict[str, Any]:
    """Return the settings that a device needs, and that are not at their defaults."""
    config = config.model_copy(update={"model": config.start_model or config.model})
    values = config.as_run_config()
    return {name: values[name] for name in config.given() if name not in _OF_THE_SERVER}


@dataclass(frozen=True)
class Parcel:
    """The files of a run that are no code. A device keeps them, and is not sent the same again.

    Each field is a file, and is empty where the device's own folder and the settings suffice.

    Args:
        description: JSON with the task and the scaling, in place of those of the device's folder.
        network: The `text` of the model's `Configuration`, in place of its function or file.
        weights: That configuration's `weights`.
        steps: For a device that lacks the version which the run goes on from: the number of one
            that it holds, or 0 for the fresh model, and the payload of `replay` from there.
    """

    description: bytes = b""
    network: bytes = b""
    weights: bytes = b""
    steps: bytes = b""

    def files(self) -> dict[str, bytes]:
        """Return the content of each file, by its path among the run's files."""
        return {f"{PARCEL}/{name}": data for name, data in vars(self).items() if data}

    @classmethod
    def read(cls, folder: Path | None) -> "Parcel":
        """Return the parcel among a run's files, if a device has any."""
        paths = [folder / PARCEL / field.name for field in fields(cls)] if folder else []
        return cls(**{path.name: path.read_bytes() for path in paths if path.is_file()})

    def describing(self, data: Dataset, *, whole: bool = False) -> "Parcel":
        """Return the parcel with a data set's task and scale, or with its `whole` description."""
        found = data.description() | {"sample_shape": data.sample_shape}
        part = found if whole else {key: found[key] for key in ("task", "scaling", "full_scale")}
        return replace(self, description=json.dumps(part, separators=(",", ":")).encode())

    def described(self, data: Dataset) -> Dataset:
        """Return a device's data as the parcel describes it."""
        if not self.description:
            return data
        part = json.loads(self.description)
        task = tasks.restored(part["task"])
        scaling = Scaling(**part["scaling"])
        return replace(data, task=task, scaling=scaling, full_scale=part["full_scale"])


EMPTY = Parcel()
