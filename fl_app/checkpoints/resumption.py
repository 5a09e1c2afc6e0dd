"""Which runs can be resumed, and what may change when they are. No check here changes a run."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from clients.data.cache import cache_folder
from clients.data.dataset import Dataset, digest_of
from fl_app import atomic
from fl_app.checkpoints.checkpoint import Checkpoint
from fl_app.config import Config, load_config
from fl_app.run_folder import MODEL, RunFolder
from strategies.registry import NodeRegistry
from thinwire_link.common import notation
from thinwire_link.common.errors import InputError

OTHER_MODEL = "model: its layers or shapes are not those that the run started with"


def recorded(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run config as a run folder has it: without what holds for one start alone."""
    return {k: v for k, v in values.items() if k != "launcher-dir"} | {"resume": False}


def started_with(folder: RunFolder) -> dict[str, Any]:
    """Return the `config` and the `nodes` of a run that can be resumed."""
    if not (start := Checkpoint(folder).start()):
        lack = "has no checkpoint" if folder.info() else "holds no run"
        raise InputError(f"resume: {folder.path} {lack}")
    return start


def has_results(folder: RunFolder) -> bool:
    """Whether a run has anything to lose. One that has not may start over with any settings."""
    return Checkpoint(folder).round is not None or bool(folder.rows("rounds"))


def check_same(stored: Mapping[str, Any], config: Config) -> None:
    """Refuse a config that differs from a stored one in any setting that must stay as it is."""
    first = load_config({**stored, "base-dir": config.base_dir})
    before, given = first.as_run_config(), config.as_run_config()
    if lines := [
        f"{key}: the run has {before[key]!r}, and cannot be resumed with {given[key]!r}"
        for key in first.changes_to(config)
    ]:
        raise InputError("\n".join(lines))
    if bool(first.federation) != bool(config.federation):
        raise InputError("federation: a run cannot move between simulation and devices")


def changed_codecs(stored: Mapping[str, Any], config: Config) -> dict[str, tuple[str, str]]:
    """Return the stored and the new codec of each link on which they differ."""
    before = load_config({**stored, "base-dir": config.base_dir}).codecs
    return {key: (before[key], new) for key, new in config.codecs.items() if before[key] != new}


def check_settings(folder: RunFolder, config: Config) -> None:
    """Refuse settings that would make the rest of a run another experiment."""
    start, checkpoint = started_with(folder), Checkpoint(folder)
    if (saved := checkpoint.round) is not None:
        if "key" not in start:
            raise InputError(f"{checkpoint.path / 'start.json'} is damaged: it has no key")
    elif not has_results(folder):
        return
    check_same(start["config"], config)
    changed = changed_codecs(start["config"], config)
    if any(text.startswith("summable") for texts in changed.values() for text in texts):
        raise InputError("compression: a resumed run cannot change to or from summable")
    if config.num_server_rounds < (done := max(len(folder.rows("rounds")) - 1, saved or 0)):
        raise InputError(f"num-server-rounds: the run has already made {done} rounds")


def check_data(folder: RunFolder, data: Dataset) -> None:
    """Refuse a data set other than the one that a folder's results were made with."""
    info = folder.info()
    is_same = info.get("data", {}).get("hash", data.digest) == data.digest
    if data.is_private and "started" in info:
        # A hash of private samples would confirm a guess at one, so it stays in the cache.
        name = f"{info['started']} {info['config'].get('output-dir')} {data.digest}"
        kept = cache_folder() / "private-runs" / hashlib.sha256(ascii(name).encode()).hexdigest()
        if not has_results(folder):
            kept.parent.mkdir(0o700, parents=True, exist_ok=True)
            with atomic.replacing(kept) as draft:
                draft.write_text(digest_of(data))
        elif kept.exists():
            is_same &= kept.read_text() == digest_of(data)
    if not is_same and has_results(folder):
        raise InputError(f"dataset: the run in {folder.path} was made with other data")


def hashed_inputs(config: Config, registry: NodeRegistry, model: Sequence[str]) -> dict[str, str]:
    """Return a hash of the model's outline, of each node's data, and of the files in settings."""
    inputs = {"layers": repr(model).encode()}
    inputs |= {f"node {n}": info.digest.encode() for n, info in registry.infos.items()}
    for key in ("model", "schedule", "topology"):
        if notation.is_path(text := getattr(config, key)) and (path := config.path(text)).exists():
            inputs[key] = (path / MODEL if path.is_dir() else path).read_bytes()
    return {key: hashlib.sha256(data).hexdigest()[:16] for key, data in inputs.items()}


def check_inputs(folder: RunFolder, inputs: Mapping[str, str], nodes: int, parameters: int) -> None:
    """Refuse nodes, a model or files other than those that a folder's results were made with.

    This needs no saved round, without which a resumed run starts over and replaces its results.
    """
    start = Checkpoint(folder).start()
    if start.get("nodes", nodes) != nodes:
        raise InputError(f"nodes: the run has {start['nodes']}, not {nodes}")
    before = start.get("inputs", {})
    changed = [key for key, value in inputs.items() if before.get(key, value) != value]
    if "layers" in changed or folder.info().get("parameters", parameters) != parameters:
        raise InputError(OTHER_MODEL)
    for key in changed:
        change = " has other data than" if key.startswith("node") else ": its file is not the one"
        raise InputError(f"{key}{change} the run started with")
