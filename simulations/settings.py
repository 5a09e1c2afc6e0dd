"""A run's settings, from a TOML file and the command line."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from clients import data
from clients.shards import partitions
from clients.shards.index_files import node_folders
from fl_app.checkpoints import resumption
from fl_app.config import Config, absolute, keys_with, load_config, overlaid
from fl_app.config.types import Flag
from fl_app.experiment import named_models
from fl_app.run_folder import RunFolder
from strategies.registry import MAX_NODES
from strategies.text_file import read_toml as read_file
from thinwire_link.common.errors import InputError

__all__ = ["DEFAULT_NODES", "gather", "gather_resumed", "overlaid", "read_file"]
DEFAULT_NODES = 10


def over_federation(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings on top of those of the federation that they name, if any."""
    return named_models.completed(values) if values.get("federation") else dict(values)


def gather(
    file: Path | None, overrides: Mapping[str, Any], nodes: int | None
) -> tuple[Config, int]:
    """Return the config and the number of nodes.

    The command line wins over the file, and both over the settings of a federation.
    """
    values = over_federation(overlaid(read_file(file) if file else {}, overrides))
    listed = values.pop("nodes", None)
    config = load_config(values)
    wanted = nodes or listed
    if wanted is None:
        wanted = _natural_nodes(config)
    if not str(wanted).isdecimal() or not 1 <= int(wanted) <= MAX_NODES:
        raise InputError(f"nodes: should be a whole number from 1 to {MAX_NODES}, not {wanted!r}")
    return config, int(wanted)


def _natural_nodes(config: Config) -> int:
    if config.shards:
        return len(node_folders(config.path(config.shards)))
    if not isinstance(partitions.parse(config.partition), partitions.Files):
        return DEFAULT_NODES
    dataset = data.load(config.data_source, config.data_options())
    try:
        return partitions.Files.count(dataset)
    except InputError as error:
        raise InputError(f"partition: files: {error}") from None


def gather_resumed(folder: Path, overrides: Mapping[str, Any]) -> tuple[Config, int]:
    """Return the config and the number of nodes of a stored run, with `overrides` on top."""
    start = resumption.started_with(RunFolder(folder))
    moved = {
        key: str(path)
        for key in keys_with(Flag.MOVABLE)
        if key in overrides and (path := absolute(overrides[key], "")).exists()
    }
    values = overlaid(start["config"], overrides) | moved
    values |= {"output-dir": str(folder), "resume": True}
    if "nodes" not in start:
        raise InputError(f"resume: the run in {folder} never met its nodes; start a new one")
    return load_config(values), start["nodes"]
