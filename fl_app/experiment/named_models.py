"""Completes the settings of a run on devices, by those of its federation and of its named model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from clients.data.named import canonical_name
from clients.models.choice import LATEST
from clients.shards.local_data import TASK
from fl_app import migration
from fl_app.config import Config, absolute, keys_with, load_config, overlaid, parse_config
from fl_app.config.types import Flag
from fl_app.experiment import examples
from fl_app.federation.folders import ServerSettings, server_folder
from fl_app.federation.trail import EXAMPLE_SETTINGS, Entry, Trail
from fl_app.run_folder import MODEL, RunFolder
from fl_app.shelf import DEFAULT_NAME
from strategies.text_file import read_json
from thinwire_link.common import notation
from thinwire_link.common.errors import InputError

_GOAL = ("task", "target", "horizon")
_STOPPING = ("target-accuracy", "target-loss", "patience")
_OF_A_TASK = (
    *(*_GOAL, *_STOPPING, "features", "ignore", "window", "stride", "test-dataset"),
    *("model", "loss", "class-weights", "rebalance", "augment"),
)
"""A model with another goal than the federation's inherits none of these."""
_OF_AN_EXAMPLE = (*keys_with(Flag.DEALING), *_STOPPING, "model", "loss")
_FILES = ("dataset", "test-dataset")
_NO_SHARDS = {"partition": "iid", "shards": ""}


def completed(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's settings with the stored ones under them. A new example is read and stored."""
    base_dir = str(given.get("base-dir", ""))
    folder = server_folder(absolute(str(given["federation"]), base_dir))
    federation = ServerSettings.read(folder)
    asked = _parsed(given)
    trail, start = _start(folder, asked, has_name="name" in given)
    known = start or trail.latest or next(reversed(trail.finished), None)
    example = known.settings["example"] if known else ""
    stored = federation.settings
    is_new = not known and trail.name != DEFAULT_NAME
    if example or (is_new and _differing(given, stored, _GOAL)):
        stored = {key: value for key, value in stored.items() if key not in _OF_A_TASK}
    if example:
        stored = overlaid(stored, read_json(trail.example_folder(example) / EXAMPLE_SETTINGS))
    values = overlaid({**stored, "nodes": federation.nodes}, given)
    values |= {"name": trail.name, "example": example}
    if start:
        values |= start.settings | {"model": LATEST, "start-version": start.number}
        values |= {"loss": given["loss"]} if "loss" in given else {}
    elif asked.model == LATEST:
        values["model"] = stored.get("model", "auto")
    changed = _differing(given, stored, keys_with(Flag.DEALING))
    has_file = "dataset" in given and Path(asked.data_source).exists()
    if federation.own_data and (changed or has_file or (is_new and stored != federation.settings)):
        for key in (key for key in changed if start and key not in _FILES):
            raise InputError(f"{key}: a run that goes on from a version cannot change it")
        for key in (key for key in _FILES if key not in given and values.get(key)):
            values[key] = canonical_name(values[key]) or str(
                absolute(values[key], federation.made_in)
            )
        values |= _with_new_example(values, trail, is_new=is_new, goes_on=bool(start))
    return values


def _parsed(values: Mapping[str, Any]) -> Config:
    return parse_config({key: value for key, value in values.items() if key != "nodes"})


def _differing(
    given: Mapping[str, Any], stored: Mapping[str, Any], keys: tuple[str, ...]
) -> list[str]:
    ours = _parsed(given).as_run_config()
    theirs = _parsed({key: stored[key] for key in keys if key in stored}).as_run_config()
    return [key for key in keys if key in given and ours[key] != theirs[key]]


def _start(folder: Path, asked: Config, *, has_name: bool) -> tuple[Trail, Entry | None]:
    """Return the trail of the run's model, and the version that the setting `model` names."""
    if notation.is_path(asked.model):
        path = asked.path(asked.model)
        made = RunFolder(path.parent if path.name == MODEL else path)
        version = made.info().get("version", {}) if made.path.is_dir() else {}
        for trail in Trail.all_of(folder):
            for entry in trail.finished:
                is_it = entry.key == version.get("key") and entry.number == version["number"]
                if is_it and (trail.name == asked.name or not has_name):
                    return trail, entry
    trail = Trail.read(folder, asked.name)
    return trail, trail.latest if asked.model == LATEST else None


def _with_new_example(
    values: dict[str, Any], trail: Trail, *, is_new: bool, goes_on: bool
) -> dict[str, Any]:
    """Read the example that the settings name, and return the settings that then differ."""
    before = migration.description(read_json(trail.example_folder(values["example"]) / TASK))
    config = load_config({k: v for k, v in values.items() if k != "nodes"} | _NO_SHARDS)
    experiment = examples.experiment_of_example(config, json.dumps(before) if goes_on else "")
    found = examples.with_fixed_scale(experiment).description()
    if not is_new and _goal(found) != _goal(before):
        raise InputError(
            f"name: the model {trail.name} has another task, target or horizon; "
            "give this one a name of its own"
        )
    if goes_on and found["task"] != before["task"]:
        raise InputError("dataset: it has other classes than the version; leave out model")
    if json.loads(json.dumps(found)).items() <= before.items():
        return {}
    kept = {key: value for key, value in _parsed(values).as_run_config().items() if key in values}
    kept |= {"model": config.start_model or config.model}
    kept |= {"dataset": config.data_source}
    settings = {key: kept[key] for key in _OF_AN_EXAMPLE if key in kept}
    return {"example": examples.store(experiment, settings, trail), "dataset": config.data_source}


def _goal(description: Mapping[str, Any]) -> tuple[Any, ...]:
    columns = description["columns"] or {"targets": [], "horizons": []}
    targets = [target["name"] for target in columns["targets"]]
    return description["task"]["name"], targets, columns["horizons"]
