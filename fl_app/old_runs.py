"""Brings the `task.json` of an earlier release up to date. Nothing else knows its old keys."""

from collections.abc import Mapping
from typing import Any

from clients.data.tables import upgraded_columns
from fl_app.run_folder import TASK, RunFolder
from strategies.text_file import read_json

_DETECTED_IN_FORMAT_2 = ["channels", "scaling", "activation", "axes"]


def upgraded_description(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored `task.json` as today's `Dataset.description`."""
    description = dict(stored)
    if "task" not in description:  # Format 1 had only the names of classes.
        names = description.pop("class_names")
        task = {"name": "classification", "outputs": names}
        description |= {"task": task, "columns": None, "format_1": True}
    if "format_1" in description:
        description["detected"] = [] if description.pop("format_1") else _DETECTED_IN_FORMAT_2
        description |= {"feature_names": [], "feature_means": [], "input_shapes": None}
        description["validated"] = False
    if description["columns"]:
        description["columns"] = upgraded_columns(description["columns"])
    return description


def description_of(folder: RunFolder) -> dict[str, Any] | None:
    """Return the description of a run's data, if the run has got as far as writing one."""
    if (folder.path / TASK).exists():
        return upgraded_description(read_json(folder.path / TASK))
    info = folder.info()
    if info.get("format") == 1 and "data" in info:
        return upgraded_description({"class_names": info["data"]["classes"]})
    return None
