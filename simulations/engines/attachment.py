"""How `thinwire run` finds the running server of a federation."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fl_app.deployment.folders import AUTHORITY, STATE, ServerSettings
from simulations.engines.environment import private_environment
from simulations.engines.superlink import SuperLink, name_connection
from thinwire_link.common.errors import InputError

PORT_FILE = "private-port"
_LOCK = "lock"
_START_SECONDS = 10
"""The time for a server that was started just before the run."""


@contextmanager
def sole_user(folder: Path) -> Iterator[None]:
    """Be the one server or device that runs from a folder."""
    (folder / STATE).mkdir(exist_ok=True)
    try:
        lock = FileLock(folder / STATE / _LOCK, timeout=1).acquire()
    except Timeout:
        raise InputError(f"{folder} is in use: it has been started already") from None
    with lock:
        (folder / STATE / PORT_FILE).unlink(missing_ok=True)
        yield


def _port(folder: Path) -> str:
    """Return the private port of the server that is running, or nothing."""
    try:
        with FileLock(folder / STATE / _LOCK, timeout=0):
            return ""
    except Timeout:
        path = folder / STATE / PORT_FILE
        return path.read_text() if path.exists() else ""


@dataclass(frozen=True, kw_only=True)
class _Attached(SuperLink):
    folder: Path
    port: str

    def is_up(self) -> bool:
        return _port(self.folder) == self.port


def attached(folder: Path) -> AbstractContextManager[SuperLink]:
    """Return the SuperLink of a server's folder, or raise `InputError` if none runs."""
    deadline = time.monotonic() + _START_SECONDS
    while not (port := _port(folder)):
        if time.monotonic() > deadline:
            raise InputError(
                f"federation: its server is not running here; start thinwire server {folder}"
            )
        time.sleep(0.1)
    return _attached(folder, port)


@contextmanager
def _attached(folder: Path, port: str) -> Iterator[SuperLink]:
    secure = ServerSettings.read(folder).secure
    trust: dict[str, Any] = (
        {"root-certificates": str(folder / AUTHORITY)} if secure else {"insecure": True}
    )
    with tempfile.TemporaryDirectory(prefix="tw-") as scratch:
        environment = private_environment(Path(scratch))
        name_connection(environment, {"address": f"127.0.0.1:{port}", **trust})
        yield _Attached(Path(scratch), environment, folder=folder, port=port)
