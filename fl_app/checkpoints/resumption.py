"""Which runs can be resumed, and what may change when they are."""

from collections.abc import Mapping
from typing import Any

from fl_app.checkpoints.checkpoint import Checkpoint
from fl_app.config import Config, load_config
from fl_app.run_folder import RunFolder
from thinwire_link.common.errors import InputError

CHANGEABLE = (
    *("num-server-rounds", "round-timeout", "join-timeout", "quorum", "checkpoint-share"),
    *("output-dir", "base-dir", "resume", "federation", "ray-address", "dataset", "shards"),
    *("label", "engine", "launcher-dir"),
)
"""The paths may move. Their content is checked by its hash."""


def started_with(folder: RunFolder) -> dict[str, Any]:
    """Return the `config` and the `nodes` of a run that can be resumed."""
    if not (start := Checkpoint(folder).start()):
        lack = "has no checkpoint" if folder.info() else "holds no run"
        raise InputError(f"resume: {folder.path} {lack}")
    return start


def check_same(before: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Refuse a change to any setting that is not `CHANGEABLE`."""
    if lines := [
        f"{key}: the run has {value!r}, and cannot be resumed with {given[key]!r}"
        for key, value in before.items()
        if key not in CHANGEABLE and given[key] != value
    ]:
        raise InputError("\n".join(lines))


def check_changes(folder: RunFolder, config: Config) -> None:
    """Refuse settings that would make the rest of a run another experiment."""
    start = started_with(folder)
    if not folder.rows("rounds") and Checkpoint(folder).round is None:
        return  # It has nothing to lose, and may have failed for want of this change.
    first = load_config({**start["config"], "base-dir": config.base_dir})
    check_same(first.as_run_config(), config.as_run_config())
    if bool(first.federation) != bool(config.federation):
        raise InputError("federation: a run cannot move between simulation and devices")
    if config.num_server_rounds < (done := len(folder.rows("rounds")) - 1):
        raise InputError(f"num-server-rounds: the run has already made {done} rounds")
