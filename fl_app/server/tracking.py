"""Takes a run's folder for the ServerApp, and writes into `run.json` how the run ended."""

import logging
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from typing import Any

from fl_app.checkpoints import resumption
from fl_app.checkpoints.checkpoint import Checkpoint, locked
from fl_app.config import Config, absolute, load_config
from fl_app.grids.envelope import KEY_BYTES
from fl_app.run_folder import RunFolder
from fl_app.server.control import Interrupted, LauncherChannel, stop_requests
from thinwire_link.common.errors import describe

_LOCK_SECONDS = 0.5


class TrackedRun:
    """A run's folder while its ServerApp holds it.

    Attributes:
        key: Under which devices keep their state. A run that starts over gets a new one.
        check_for_stop: Raises `Interrupted` once the run has been asked to stop.
    """

    config: Config
    key: str
    check_for_stop: Callable[[], None]

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self._is_resumed = values.get("resume") is True
        place = str(values.get("output-dir", "")), str(values.get("base-dir", ""))
        self.folder = RunFolder(absolute(*place)) if self._is_resumed else RunFolder.claim(*place)
        self.checkpoint = Checkpoint(self.folder)
        self.launcher = LauncherChannel(str(values.get("launcher-dir", "")))
        self._has_begun = False

    def begin(self) -> None:
        """Mark the run as under way. Until then, no file of a resumed run changes."""
        if self._has_begun:
            return
        self._has_begun = True
        info = self.folder.info()
        if self._is_resumed and "started" in info:
            self.folder.reopen(resumed=[*info.get("resumed", []), _now()])
        else:
            self.folder.reopen(started=_now(), config=resumption.recorded(self._values))

    def _take(self, stack: ExitStack) -> None:
        """Lock the folder, and read the settings."""
        if self._is_resumed:
            resumption.check_settings(self.folder, load_config(self._values))
        stack.enter_context(locked(self.checkpoint.path, self.folder, _LOCK_SECONDS))
        self.check_for_stop = stack.enter_context(stop_requests(self.folder))
        has_results = resumption.has_results(self.folder)
        if not has_results:
            self.begin()
        self.config = load_config({**self._values, "output-dir": str(self.folder.path)})
        is_saved = self.checkpoint.round is not None
        self.key = self.checkpoint.start()["key"] if is_saved else secrets.token_hex(KEY_BYTES)
        if not has_results:
            self.checkpoint.update_start(config=resumption.recorded(self.config.as_run_config()))

    @contextmanager
    def held(self) -> Iterator["TrackedRun"]:
        """Hold the folder for the block, whose end is the run's. An interruption is no error."""
        logging.getLogger("flwr").info("Run folder: %s", self.folder.path)
        with ExitStack() as stack:
            try:
                self._take(stack)
                yield self
            except Interrupted as cause:
                if self._has_begun:
                    self._end("interrupted", stopped_by=str(cause))
            except Exception as error:
                if self._has_begun:
                    self._end("failed", error=describe(error))
                else:
                    self.launcher.refuse(error)
                raise
            else:
                self._end("finished")

    def _end(self, status: str, **details: str) -> None:
        self.folder.update_info(status=status, ended=_now(), **details)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
