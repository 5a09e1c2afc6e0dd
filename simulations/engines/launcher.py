"""`thinwire run`: check the settings, start `flwr run`, and see the run to its end."""

import re
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from fl_app import run_folder
from fl_app.checkpoints import resumption
from fl_app.checkpoints.checkpoint import Checkpoint
from fl_app.config import Config
from fl_app.deployment.experiment import experiment_of
from fl_app.deployment.folders import server_folder
from fl_app.run_folder import RunFolder
from fl_app.server import series
from fl_app.server.stopping import Stop
from simulations.engines import bundle
from simulations.engines.attachment import attached
from simulations.engines.resources import Resources
from simulations.engines.superlink import SuperLink, private_superlink
from thinwire_link.common.errors import describe, one_line

_POLL_SECONDS = 0.25
_STOP_SECONDS = 15
_LOG_SECONDS = 8
_INTERRUPTS = (KeyboardInterrupt, SystemExit)  # Rich exits when its output is a closed pipe.
_ENDED = ("finished", "failed", "interrupted")

Watcher = Callable[[RunFolder], None]


def launch(
    config: Config,
    nodes: int,
    *,
    workers: int | None = None,
    watch: Watcher = lambda _: None,
    send_code: bool = False,
) -> RunFolder:
    """Make or resume a run, and return its folder, whose `run.json` says how it ended.

    Bad settings, data and shards raise `InputError` before a folder or a process exists.
    `watch` is called a few times a second. With `send_code`, a federation's devices get
    thinwire's code as it is here, and do not use their own.
    """
    experiment_of(config).check(nodes)
    if is_done(config):
        return RunFolder(config.path(config.output_dir))
    place = _place(config)
    folder, run_config = _begin(config, nodes)
    log = folder.path / run_folder.LOG
    status, cause, logged = "failed", "", log.stat().st_size if log.exists() else 0
    try:
        with place as superlink:
            app = superlink.scratch / "app"
            bundle.write_app(app, run_config, code=send_code or not config.federation)
            if config.federation or config.ray_address:
                bundle.add_own_modules(app, run_config)
            with superlink.run(app, _federation_config(config, nodes, workers), log) as flwr:
                try:
                    if _follow(folder, flwr, superlink, watch) in ("failed", "interrupted"):
                        # The traceback is still on its way to the log.
                        _wait(lambda: flwr.poll() is not None, _LOG_SECONDS)
                except _INTERRUPTS:
                    _ask_to_stop(folder, flwr, patiently=bool(config.federation))
                    raise
            if config.federation and not superlink.is_up():
                cause = "the server has stopped"
    except _INTERRUPTS:
        status = "interrupted"
    except Exception as error:
        cause = describe(error)
    if not config.federation:  # There, the request must outlast us if it has not been seen yet.
        (folder.path / run_folder.STOP).unlink(missing_ok=True)
    _settle(folder, run_config, status, cause or _last_error(log, logged))
    watch(folder)
    return folder


def launch_series(
    configs: Sequence[Config],
    nodes: int,
    *,
    workers: int | None = None,
    watch: Watcher = lambda _: None,
) -> list[RunFolder]:
    """Simulate checked runs on one set of workers. Return the folders of those that were tried.

    That is all of them, unless Flower crashed or the last one was interrupted.
    """
    folders, run_configs = zip(*(_begin(config, nodes) for config in configs), strict=True)
    busiest = max(configs, key=lambda config: config.active(nodes) + config.delayed_nodes)
    status, cause, place = "failed", "", 0
    try:
        with private_superlink() as superlink:
            app, log, listed = (superlink.scratch / name for name in ("app", "log", "series.json"))
            series.write(listed, nodes, list(run_configs))
            bundle.write_app(app, run_configs[0] | {"series": str(listed)})
            with superlink.run(app, _federation_config(busiest, nodes, workers), log) as flwr:
                for place, folder in enumerate(folders):  # noqa: B007
                    try:
                        if _follow(folder, flwr, superlink, watch) not in ("finished", "failed"):
                            break
                    except _INTERRUPTS:
                        _ask_to_stop(folder, flwr, patiently=False)
                        raise
                if folder.info().get("status") != "finished":
                    _wait(lambda: flwr.poll() is not None, _LOG_SECONDS)
            cause = _last_error(log, 0)
    except _INTERRUPTS:
        status = "interrupted"
    except Exception as error:
        cause = describe(error)
    # A run that Flower never got to has not failed, unless it got to none.
    tried = max(place + (status == "interrupted" or _has_begun(folders[place])), 1)
    for folder, run_config in zip(folders[:tried], run_configs, strict=False):
        (folder.path / run_folder.STOP).unlink(missing_ok=True)
        _settle(folder, run_config, status, cause)
        watch(folder)
    for folder in folders[tried:]:
        if folder.info().get("status") == "running":
            folder.update_info(status="interrupted")
    return list(folders[:tried])


def _has_begun(folder: RunFolder) -> bool:
    return bool(info := folder.info()) and "waiting" not in info


def is_done(config: Config, patience: float = _STOP_SECONDS) -> bool:
    """Whether a config resumes a run that has nothing left to do. Refuse one that cannot go on.

    A run that was just killed has `patience` seconds to let go of its folder.
    """
    if not config.resume:
        return False
    folder = RunFolder(config.path(config.output_dir))
    resumption.check_changes(folder, config)
    with Checkpoint(folder).held(patience):
        info = folder.info()
    if info.get("status") != "finished":
        return False
    longer = config.num_server_rounds > info["config"]["num-server-rounds"]
    return not (longer and info["stopped_by"] == Stop.ROUNDS)


def _place(config: Config) -> AbstractContextManager[SuperLink]:
    if config.federation:
        return attached(server_folder(config.path(config.federation)))
    return private_superlink(config.ray_address)


def _begin(config: Config, nodes: int) -> tuple[RunFolder, dict[str, Any]]:
    """Leave on disk what a resume needs, however soon the run is killed."""
    if config.resume:
        folder = RunFolder(config.path(config.output_dir))
        (folder.path / run_folder.STOP).unlink(missing_ok=True)
        folder.reopen(waiting=True, config=folder.info().get("config", config.as_run_config()))
    else:
        folder = RunFolder.claim(config.output_dir, config.base_dir, by=run_folder.LOG)
    run_config = config.as_run_config() | {"output-dir": str(folder.path)}
    if not config.resume:
        Checkpoint(folder).update_start(config=run_config, nodes=nodes)
    return folder, run_config


def _federation_config(config: Config, nodes: int, workers: int | None) -> str:
    if config.federation:
        return ""
    if config.ray_address:
        return Resources.of_cluster(nodes, config.threads)
    busy_nodes = config.active(nodes) + config.delayed_nodes
    return Resources.of_this_machine(busy_nodes, config.threads, workers).federation_config(nodes)


def _follow(
    folder: RunFolder, flwr: subprocess.Popen[bytes], superlink: SuperLink, watch: Watcher
) -> str | None:
    """Return the run's status once it has ended, or Flower has."""
    while flwr.poll() is None and superlink.is_up():
        watch(folder)
        if folder.info().get("status") in _ENDED:
            break
        time.sleep(_POLL_SECONDS)
    return folder.info().get("status")


def _ask_to_stop(folder: RunFolder, flwr: subprocess.Popen[bytes], *, patiently: bool) -> None:
    """Give the ServerApp time to save its model. A second Ctrl-C cuts that short."""
    if patiently or folder.rows("rounds"):
        (folder.path / run_folder.STOP).touch()
        seconds = _STOP_SECONDS * (4 if patiently else 1)
        _wait(lambda: flwr.poll() is not None or folder.info().get("status") in _ENDED, seconds)


def _wait(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _settle(folder: RunFolder, run_config: dict[str, object], status: str, cause: str) -> None:
    """Leave a true status where the ServerApp could not: `flwr run` exits 0 whatever happens."""
    info = folder.info()
    # Nobody else uses this SuperLink, so Flower stops a run on it only by ending itself.
    if info.get("status") not in _ENDED or info.get("stopped_by") == run_folder.BY_FLOWER:
        error = {"error": cause} if status == "failed" else {}
        folder.update_info(status=status, config=info.get("config", run_config), **error)


def _last_error(log: Path, start: int) -> str:
    text = log.read_bytes()[start:].decode(errors="replace") if log.exists() else ""
    text = re.sub(r"\x1b\[[0-9;]*m", "", text)
    errors = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", text, re.MULTILINE)
    if errors:
        return f"Flower stopped: {one_line(errors[0])}"
    return "Flower stopped without a cause; the system may have ended it for lack of memory"
