"""The launcher: it checks a run, starts it on an engine, and follows it to its end."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from clients.models.from_python import PythonModel
from fl_app import run_folder
from fl_app.checkpoints import resumption
from fl_app.checkpoints.checkpoint import Checkpoint, locked
from fl_app.config import Config
from fl_app.deployment.experiment import experiment_of
from fl_app.run_folder import RunFolder
from fl_app.server.stopping import Stop
from simulations.engines.engine import Engine
from simulations.engines.federation import FederationEngine
from simulations.engines.flower import FlowerEngine
from simulations.engines.followed_run import STOP_SECONDS, FollowedRun, Options, first_model, wait
from simulations.engines.local import LocalEngine
from thinwire_link.common.errors import ThinwireError, describe

ENGINES: dict[str, type[Engine]] = {"local": LocalEngine, "flower": FlowerEngine}

_LOG_SECONDS = 8


def engine_of(config: Config) -> type[Engine]:
    """Return a config's engine. `auto` is `local` unless other machines take part."""
    if config.federation:
        return FederationEngine
    automatic = "flower" if config.is_remote else "local"
    return ENGINES[automatic if config.engine == "auto" else config.engine]


def launch(config: Config, nodes: int, **options: Any) -> RunFolder:
    """Make or resume a run, and return its folder, whose `run.json` says how it ended.

    Bad settings, data and shards raise `InputError` before a folder exists, and a resume that is
    refused raises before any file changes. Ctrl-C saves the model, and is then raised again.
    `options` are the fields of `Options`.
    """
    if not check(config, nodes, Options(**options).models):
        return RunFolder(config.path(config.output_dir))
    [outcome] = launch_checked([config], nodes, Options(**options))
    if isinstance(outcome, ThinwireError):
        raise outcome
    return outcome


def check(
    config: Config, nodes: int, models: Mapping[str, PythonModel], patience: float = STOP_SECONDS
) -> bool:
    """Refuse a run that cannot be made or resumed, and say whether it has rounds left to make.

    A run that was just killed has `patience` seconds to let go of its folder.
    """
    folder, info = RunFolder(config.path(config.output_dir)), {}
    if config.resume:
        resumption.started_with(folder)
        with locked(folder.path, folder), locked(Checkpoint(folder).path, folder, patience):
            resumption.check_settings(folder, config)
            info = folder.info()
    experiment = experiment_of(config)
    experiment.check(nodes)
    if config.resume:
        resumption.check_data(folder, experiment)
    if info.get("status") == "finished":
        stop, last = Stop(info.get("stopped_by", Stop.ROUNDS)), len(folder.rows("rounds")) - 1
        if not (stop.can_go_on and config.num_server_rounds > last):
            return False
    PythonModel.needed_by(config.model, models, first_model(config), config.is_remote)
    return True


def launch_checked(
    configs: Sequence[Config], nodes: int, options: Options
) -> list[RunFolder | ThinwireError]:
    """Make runs on one start of their engine. Return each one's folder, or why it was refused.

    If the engine crashes, the runs that it never got to are left out.
    """
    busiest = max(configs, key=lambda config: config.active(nodes) + config.delayed_nodes)
    engine = engine_of(busiest)(busiest, nodes, options.workers, options.send_code)
    with ExitStack() as stack:
        runs = [
            stack.enter_context(FollowedRun.prepared(config, nodes, options)) for config in configs
        ]
        # Where the output is not the run's log from the start, it is copied there or left out.
        log = runs[0].folder.path / run_folder.LOG
        if runs[0].protected or runs[1:]:
            log = Path(stack.enter_context(tempfile.NamedTemporaryFile()).name)
            runs[0].output = None if runs[1:] else log
        logged, place = log.stat().st_size if log.exists() else 0, 0
        status, cause, interruption = "failed", "", None
        try:
            with engine.started([run.run_config for run in runs], log):
                for place, run in enumerate(runs):  # noqa: B007
                    try:
                        run.follow(engine)
                    except BaseException as error:  # Ctrl-C, or an error of `on_round`.
                        if error is not run.failure:
                            status, interruption = "interrupted", error
                            run.ask_to_stop(engine)
                        raise
                    if not (run.refusal or run.status in ("finished", "failed")):
                        break
                if run.status != "finished" and not run.refusal:
                    wait(lambda: not engine.is_running(), _LOG_SECONDS)  # For the traceback.
                if run.status != "finished":
                    cause = engine.cause_of_end(log.read_bytes()[logged:])
        except Exception as error:
            cause = describe(error)
        except BaseException as error:
            status, interruption = "interrupted", error
        tried = runs[: max(place + (bool(interruption) or runs[place].has_ended_or_begun), 1)]
        outcomes = [run.settle(status, cause) for run in tried]
    if interruption:
        raise interruption
    return outcomes
