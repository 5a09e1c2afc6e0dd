"""The launcher: it checks a run, starts it on an engine, and follows it to its end."""

import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from clients.models import choice
from clients.models.from_python import PythonModel
from fl_app import run_folder
from fl_app.checkpoints import resumption
from fl_app.checkpoints.checkpoint import Checkpoint, locked
from fl_app.config import Config
from fl_app.experiment.federated import experiment_of
from fl_app.run_folder import RunFolder
from fl_app.server.stopping import Stop
from simulations.engines.engine import Engine
from simulations.engines.flower import FlowerEngine
from simulations.engines.followed_run import STOP_SECONDS, FollowedRun, Options, first_model, wait
from simulations.engines.local import LocalEngine
from thinwire_link.common.errors import ThinwireError, describe

ENGINES: dict[str, type[Engine]] = {"local": LocalEngine, "flower": FlowerEngine}

_LOG_SECONDS = 8


def engine_of(config: Config) -> type[Engine]:
    """Return a config's engine. A federation's server is always a local process."""
    if config.federation:
        return LocalEngine
    automatic = "flower" if config.ray_address else "local"
    return ENGINES[automatic if config.engine == "auto" else config.engine]


def launch(config: Config, nodes: int, **options: Any) -> RunFolder:
    """Make or resume a run, and return its folder, whose `run.json` says how it ended.

    Bad settings, data and shards raise `InputError` before a folder exists, and a resume that is
    refused raises before any file changes. Ctrl-C saves the model, and is then raised again.
    `options` are the fields of `Options`.
    """
    if not check(config, nodes, Options(**options).models):
        return RunFolder(config.path(config.output_dir))
    return launch_checked(config, nodes, Options(**options))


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
        resumption.check_data(folder, experiment.data)
    if info.get("status") == "finished":
        stop, last = Stop(info.get("stopped_by", Stop.ROUNDS)), len(folder.rows("rounds")) - 1
        if not (stop.can_go_on and config.num_server_rounds > last):
            return False
    # A function's network reaches devices as its configuration.
    is_stuck = config.ray_address or (config.federation and choice.is_saved(config.model))
    PythonModel.needed_by(config.model, models, first_model(config), bool(is_stuck))
    return True


def launch_checked(config: Config, nodes: int, options: Options) -> RunFolder:
    """Do as `launch` for a run that has passed `check`."""
    engine = engine_of(config)(config, nodes, options.workers, options.send_code)
    engine.check()
    with ExitStack() as stack:
        run = stack.enter_context(FollowedRun.prepared(config, nodes, options))
        log = run.folder.path / run_folder.LOG
        if run.protected:  # The output is copied into the run's log once the resume is accepted.
            log = run.output = Path(stack.enter_context(tempfile.NamedTemporaryFile()).name)
        try:
            cause = _followed(engine, run, log)
        except BaseException:  # Ctrl-C, or an error of `on_round`.
            run.settle("interrupted", "")
            raise
        outcome = run.settle("failed", cause)
    if isinstance(outcome, ThinwireError):
        raise outcome
    return outcome


def _followed(engine: Engine, run: FollowedRun, log: Path) -> str:
    """Start the engine and follow its run. Return why the engine ended first, if it did."""
    logged = log.stat().st_size if log.exists() else 0
    interruption = None
    try:
        with engine.started(run.config.as_run_config(), log):
            try:
                run.follow(engine)
            except BaseException as error:
                if error is not run.failure:
                    interruption = error
                    run.ask_to_stop(engine)
                raise
            if run.status == "finished":
                return ""
            if not run.refusal:
                wait(lambda: not engine.is_running(), _LOG_SECONDS)  # For the traceback.
            return engine.cause_of_end(log.read_bytes()[logged:])
    except Exception as error:
        if interruption:
            raise interruption from None
        return describe(error)
