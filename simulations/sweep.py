"""`thinwire sweep`: check every run, and then make those that the folder does not hold yet."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fl_app import run_folder
from fl_app.checkpoints import resumption
from fl_app.checkpoints.checkpoint import Checkpoint
from fl_app.config import Config
from fl_app.deployment.experiment import experiment_of
from fl_app.experiment import Experiment
from fl_app.run_folder import RunFolder
from simulations import settings
from simulations.engines import launcher
from simulations.progress import SweepProgress
from simulations.sweep_file import Planned, Sweep
from thinwire_link.common.errors import InputError

RUNS_PER_START = 30
"""TensorFlow keeps some memory of each model that a worker has compiled."""


@dataclass(frozen=True)
class _Job:
    planned: Planned
    folder: RunFolder

    def settings(self) -> tuple[Config, int]:
        """Return the config as the folder calls for it now: to start, or to go on."""
        start = Checkpoint(self.folder).start()
        place = {"output-dir": str(self.folder.path), "resume": bool(start)}
        config, nodes = settings.gather(None, self.planned.settings | place, None)
        if start.get("nodes", nodes) != nodes and self.folder.rows("rounds"):
            raise InputError(f"nodes: the run in its folder has {start['nodes']}, not {nodes}")
        return config, nodes


def run(
    sweep: Sweep | Mapping[str, Any],
    out: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    workers: int | None = None,
    only_check: bool = False,
) -> list[Path]:
    """Make a sweep in `out`, and return its run folders, whose `run.json` says how each ended.

    If any run cannot be made, `InputError` names it before the first starts. An interrupted run
    raises `KeyboardInterrupt`.
    """
    plans = (sweep if isinstance(sweep, Sweep) else Sweep.of(sweep)).runs(overrides)
    jobs = [_Job(plan, RunFolder(Path(out).expanduser().absolute() / plan.name)) for plan in plans]
    waiting = _unfinished(jobs)
    with SweepProgress(len(jobs), len(jobs) - len(waiting)) as progress:
        for batch in () if only_check else _batches(waiting):
            while batch:
                tried = _launched(batch, workers, progress)
                if tried[-1].info()["status"] == "interrupted":
                    raise KeyboardInterrupt
                batch = batch[len(tried) :]
    return [job.folder.path for job in jobs]


def _unfinished(jobs: list[_Job]) -> list[_Job]:
    """Return the jobs that have work left, or raise every problem at once."""
    waiting, problems = [], defaultdict(list)
    for job in jobs:
        try:
            config, nodes = job.settings()
            experiment = experiment_of(config)
            experiment.check(nodes)
            waiting += [] if _is_done(job.folder, experiment, nodes) else [job]
        except InputError as error:
            hint = "; move its folder away to start anew" * ("be resumed with" in str(error))
            problems[f"{error}{hint}"].append(job.planned.name)
    if problems:
        raise InputError(
            "\n".join(
                f"{first}{f' and {len(more)} more' if more else ''}: {problem}"
                for problem, (first, *more) in problems.items()
            )
        )
    return waiting


def _is_done(folder: RunFolder, experiment: Experiment, nodes: int) -> bool:
    """Refuse a folder that holds another run. A finished one needs no checkpoint."""
    config, info, digest = experiment.config, folder.info(), experiment.data.digest
    if info.get("data", {}).get("hash", digest) != digest:
        raise InputError("dataset: the run in its folder was made with other data")
    if config.resume:
        return launcher.is_done(config, patience=1)
    if not info:
        log = folder.path / run_folder.LOG
        if log.exists() and not log.stat().st_size:  # A kill has left the claim and nothing else.
            log.unlink()
        return False
    size = info.get("nodes"), info.get("config", {}).get("num-server-rounds")
    if info.get("status") != "finished" or size != (nodes, config.num_server_rounds):
        raise InputError(f"{folder.path} holds another run, and nothing is overwritten")
    resumption.check_same(info["config"], experiment.resolved_config())
    return True


def _batches(jobs: list[_Job]) -> Iterator[list[_Job]]:
    """Flower fixes the number of nodes at its start, and TensorFlow its threads."""
    groups: dict[object, list[_Job]] = defaultdict(list)
    for job in jobs:
        config, nodes = job.settings()
        groups[job.planned.name if _is_remote(config) else (nodes, config.threads)].append(job)
    for group in groups.values():
        for first in range(0, len(group), RUNS_PER_START):
            yield group[first : first + RUNS_PER_START]


def _is_remote(config: Config) -> bool:
    return bool(config.federation or config.ray_address)


def _launched(batch: list[_Job], workers: int | None, watch: launcher.Watcher) -> list[RunFolder]:
    configs, (nodes, *_) = zip(*(job.settings() for job in batch), strict=True)
    if _is_remote(configs[0]):
        return [launcher.launch(configs[0], nodes, watch=watch)]
    return launcher.launch_series(configs, nodes, workers=workers, watch=watch)
