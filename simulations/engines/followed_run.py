"""One run as its launcher sees it, from taking its folder to settling its status."""

import json
import select
import shutil
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from clients.models.from_python import PythonModel
from fl_app import run_folder
from fl_app.checkpoints import resumption
from fl_app.checkpoints.checkpoint import FIRST_MODEL, Checkpoint, locked
from fl_app.config import Config
from fl_app.run_folder import RunFolder
from fl_app.server import control
from simulations.engines.engine import Engine
from simulations.engines.environment import short_temporary_folder
from thinwire_link.common.errors import FederationError, InputError, ThinwireError

_POLL_SECONDS = 0.25
STOP_SECONDS = 15
_ENDED = ("finished", "failed", "interrupted")

Watcher = Callable[[RunFolder], None]
RoundCallback = Callable[[dict[str, Any]], object]


@dataclass(frozen=True, kw_only=True)
class Options:
    """How runs are started and followed. None of it changes a result.

    Args:
        watch: Called with the folder a few times a second, once the run has begun.
        on_absence: Gets the shards whose devices the run is waiting for, a few times a second.
        on_round: Gets each round's row, while the run waits. Returning True ends the run.
        models: The models that were given as Python objects, by their names in the configs.
    """

    workers: int | None = None
    send_code: bool = False
    watch: Watcher = lambda folder: None
    on_absence: Callable[[list[int]], None] = lambda shards: None
    on_round: RoundCallback | None = None
    models: Mapping[str, PythonModel] = field(default_factory=dict)


def first_model(config: Config) -> Path | None:
    """Return the model object that a resumed run was started with, if it was."""
    path = Checkpoint(RunFolder(config.path(config.output_dir))).path / FIRST_MODEL
    return path if config.resume and path.exists() else None


@dataclass
class FollowedRun:
    """A run that has been handed to an engine.

    A `protected` run has results: none of its files changes until the ServerApp accepts it.
    """

    config: Config
    folder: RunFolder
    options: Options
    channel: control.LauncherChannel
    listener: socket.socket | None
    protected: bool
    info_before: dict[str, Any]
    output: Path | None = None
    failure: FederationError | None = None
    _copied: int = 0
    _refusal: ThinwireError | None = None

    @classmethod
    @contextmanager
    def prepared(cls, config: Config, nodes: int, options: Options) -> Iterator["FollowedRun"]:
        """Take the folder, and leave in it what a resume needs, however soon the run is killed."""
        model = PythonModel.needed_by(config.model, options.models, first_model(config))
        with ExitStack() as stack:
            scratch = short_temporary_folder()
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            if config.resume:
                folder = RunFolder(config.path(config.output_dir))
            else:
                folder = RunFolder.claim(config.output_dir, config.base_dir, by=run_folder.LOG)
            stack.enter_context(locked(folder.path, folder))
            places = {"output_dir": str(folder.path), "launcher_dir": str(scratch)}
            config = config.model_copy(update=places)
            checkpoint = Checkpoint(folder)
            if not config.resume:
                recorded = resumption.recorded(config.as_run_config())
                checkpoint.update_start(config=recorded, nodes=nodes)
            protected = resumption.has_results(folder)
            if model and model.saved and not protected:
                (checkpoint.path / FIRST_MODEL).write_bytes(model.saved)
            (folder.path / run_folder.STOP).unlink(missing_ok=True)
            if model:
                model.write(scratch)
            listener = None
            if options.on_round:
                address = str(scratch / control.ON_ROUND)
                listener = stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
            channel = control.LauncherChannel(str(scratch))
            yield cls(config, folder, options, channel, listener, protected, folder.info())

    @property
    def status(self) -> str | None:
        """The status that this start has given the run. It is None until the run has begun."""
        info = self.folder.info()
        return None if info == self.info_before else info.get("status")

    @property
    def refusal(self) -> ThinwireError | None:
        """Why the ServerApp has not resumed the run, if it has said so."""
        if self._refusal is None and (told := self.channel.told("refusal")):
            self._refusal = (InputError if told["bad_input"] else FederationError)(told["cause"])
        return self._refusal

    def follow(self, engine: Engine) -> None:
        """Return once the run has ended or was refused, or the engine has stopped."""
        next_look = 0.0
        handles = [*engine.handles, *filter(None, [self.listener])]
        while engine.is_running():
            if time.monotonic() >= next_look:
                if self.refusal or self._look(engine) in _ENDED:
                    return
                next_look = time.monotonic() + _POLL_SECONDS
            if self.listener in select.select(handles, [], [], _POLL_SECONDS)[0]:
                self._answer_round()

    def _look(self, engine: Engine) -> str | None:
        self.options.on_absence(self.channel.told("awaited") or [])
        if status := self.status:
            self._copy_output()
            self.options.watch(self.folder)
            return status
        try:
            engine.check_start()
        except FederationError as error:
            self.failure = error
            raise
        return None

    def _answer_round(self) -> None:
        assert self.listener
        assert self.options.on_round
        connection, _ = self.listener.accept()
        with connection, connection.makefile("rb") as lines:
            if line := lines.readline():
                row = dict.fromkeys(run_folder.TABLES["rounds"]) | json.loads(line)
                try:
                    answer = self.options.on_round(row)
                except BaseException:
                    (self.folder.path / run_folder.STOP).touch()  # Before the run goes on.
                    raise
                ends = isinstance(answer, bool | np.bool_) and answer
                with suppress(OSError):
                    connection.sendall(control.END_RUN if ends else control.GO_ON)

    def ask_to_stop(self, engine: Engine) -> None:
        """Give the ServerApp time to save its model. A second Ctrl-C cuts that short."""
        if self.listener:
            self.listener.close()
        if self.config.federation or (self.status and self.folder.rows("rounds")):
            (self.folder.path / run_folder.STOP).touch()
            seconds = STOP_SECONDS * (4 if self.config.federation else 1)
            wait(lambda: not engine.is_running() or self.status in _ENDED, seconds)

    def _copy_output(self) -> None:
        if self.output:
            with (
                self.output.open("rb") as source,
                (self.folder.path / run_folder.LOG).open("ab") as log,
            ):
                source.seek(self._copied)
                self._copied += log.write(source.read())

    def settle(self, status: str, cause: str) -> RunFolder | ThinwireError:
        """Write the status if the ServerApp could not. Return the folder, or else the refusal."""
        (self.folder.path / run_folder.STOP).unlink(missing_ok=True)
        if self.refusal or (self.protected and not self.status):
            return self.refusal or FederationError(f"the run was not resumed: {cause}")
        self._copy_output()
        info = self.folder.info()
        # Nobody else uses this SuperLink, so Flower stops a run on it only by ending itself.
        if self.status not in _ENDED or info.get("stopped_by") == run_folder.BY_FLOWER:
            error = {"error": cause} if status == "failed" else {}
            config = info.get("config", resumption.recorded(self.config.as_run_config()))
            self.folder.update_info(status=status, config=config, **error)
        self.options.watch(self.folder)
        return self.folder


def wait(condition: Callable[[], bool], seconds: float) -> None:
    """Return once `condition` holds, or after `seconds`."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
