"""Makes a sweep: it checks every run, and then makes those that the folder does not hold yet."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clients.models.from_python import PythonModel
from fl_app import run_folder
from fl_app.checkpoints import resumption
from fl_app.checkpoints.checkpoint import Checkpoint
from fl_app.config import Config, load_config
from fl_app.experiment.federated import experiment_of
from fl_app.run_folder import RunFolder
from simulations import settings
from simulations.analysis.metrics import METRICS
from simulations.engines import launcher
from simulations.engines.followed_run import Options
from simulations.progress import SweepProgress
from simulations.sweep_file import Planned, Sweep
from thinwire_link.common.errors import InputError, ThinwireError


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
    quiet: bool = False,
    models: Mapping[str, PythonModel] | None = None,
) -> list[Path]:
    """Make a sweep in `out`, and return its run folders, whose `run.json` says how each ended.

    If any run cannot be made, `InputError` names it before the first starts. A resume that is
    refused only once its model is built raises after the other runs. An interrupted run raises
    `KeyboardInterrupt`. `models` are those that the sweep names as Python objects.
    """
    plans = (sweep if isinstance(sweep, Sweep) else Sweep.of(sweep)).runs(overrides)
    jobs = [_Job(plan, RunFolder(Path(out).expanduser().absolute() / plan.name)) for plan in plans]
    waiting, refused = _unfinished(jobs, models or {}), defaultdict(list)
    with SweepProgress(len(jobs), len(jobs) - len(waiting), quiet=quiet) as progress:
        options = Options(workers=workers, watch=progress, models=models or {})
        for job in () if only_check else waiting:
            try:
                folder = launcher.launch_checked(*job.settings(), options)
            except ThinwireError as error:
                refused[str(error)].append(job.planned.name)
                continue
            if folder.info()["status"] == "interrupted":
                raise KeyboardInterrupt
    _raise_all(refused)
    return [job.folder.path for job in jobs]


def check_target(sweep: Sweep, overrides: Mapping[str, Any], target: float) -> None:
    """Refuse a value for the table's `--target` that the metric of no run can have."""
    for plan in sweep.runs(overrides):
        config, _ = settings.gather(None, plan.settings, None)
        if (metric := METRICS[experiment_of(config).data.task.metric]).allows(target):
            return
    raise InputError(f"--target: {metric.name} is from 0 to 1, and never {target:g}")


def _unfinished(jobs: list[_Job], models: Mapping[str, PythonModel]) -> list[_Job]:
    """Return the jobs that have work left, or raise every problem at once."""
    waiting, problems = [], defaultdict(list)
    for job in jobs:
        try:
            config, nodes = job.settings()
            _check_codecs(job.folder, config)
            if launcher.check(config, nodes, models, patience=1) and (
                config.resume or not _is_finished(job.folder, config, nodes)
            ):
                waiting.append(job)
        except InputError as error:
            hint = "; move its folder away to start anew" * ("be resumed with" in str(error))
            problems[f"{error}{hint}"].append(job.planned.name)
    _raise_all(problems)
    return waiting


def _raise_all(problems: Mapping[str, list[str]]) -> None:
    if lines := [
        f"{first}{f' and {len(more)} more' if more else ''}: {problem}"
        for problem, (first, *more) in problems.items()
    ]:
        raise InputError("\n".join(lines))


def _check_codecs(folder: RunFolder, config: Config) -> None:
    """Refuse other codecs than a run has had. One run may change them, but not a sweep's."""
    if resumption.has_results(folder):
        for key, (old, new) in resumption.changed_codecs(folder.info()["config"], config).items():
            raise InputError(f"{key}: the run has {old!r}, and cannot be resumed with {new!r}")


def _is_finished(folder: RunFolder, config: Config, nodes: int) -> bool:
    """Whether a folder without a checkpoint holds this run, finished. Refuse any other run."""
    if not (info := folder.info()):
        log = folder.path / run_folder.LOG
        if log.exists() and not log.stat().st_size:  # A kill has left the claim and nothing else.
            log.unlink()
        return False
    experiment = experiment_of(config)
    resumption.check_data(folder, experiment.data)
    size = info.get("nodes"), info.get("config", {}).get("num-server-rounds")
    if info.get("status") != "finished" or size != (nodes, config.num_server_rounds):
        raise InputError(f"{folder.path} holds another run, and nothing is overwritten")
    resumption.check_same(info["config"], load_config(experiment.resolved_config()))
    return True
