"""How a run reaches `thinwire server`: a Unix socket in the server's folder, for its owner alone.

Calls cross it as pickles, between one user's processes on one machine. What devices have sent stays
bytes until it is checked.
"""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from fl_app.federation.pipe import STATE
from thinwire_link.common.errors import FederationError

SOCKET = "server.socket"
STOPPED = "the server has stopped"


@dataclass(frozen=True)
class RunStart:
    """What devices are told once: the run's key, its settings, and for each shard its files."""

    key: str
    settings: dict[str, Any]
    apps: list[bytes]

    def head(self, app_digest: str) -> bytes:
        """Return all but the files, as JSON."""
        values = {"key": self.key, "nodes": len(self.apps), "settings": self.settings}
        return json.dumps(values | {"app": app_digest}, separators=(",", ":")).encode()


class Result(Enum):
    """What has become of a request."""

    REPLY = auto()
    LOST = auto()
    FAILURE = auto()
    REJECTED = auto()


class Answer(NamedTuple):
    """The end of a request. Unless it is a reply, `head` has the cause."""

    number: int
    result: Result
    head: bytes
    body: bytes


@contextmanager
def _address(folder: Path) -> Iterator[str]:
    """A socket's address has at most 107 characters, so the folder is named by a descriptor."""
    descriptor = os.open(folder / STATE, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/{SOCKET}"
    finally:
        os.close(descriptor)


@contextmanager
def listening(folder: Path) -> Iterator[socket.socket]:
    """Give the server's end of the socket."""
    (path := folder / STATE / SOCKET).unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        with _address(folder) as address:
            listener.bind(address)
        path.chmod(0o600)
        listener.listen()
        try:
            yield listener
        finally:
            path.unlink(missing_ok=True)


class HubClient:
    """Calls the methods of a running server's `HubService`, or raises `FederationError`."""

    def __init__(self, folder: Path) -> None:
        try:
            with socket.socket(socket.AF_UNIX) as connection, _address(folder) as address:
                connection.connect(address)
                self._connection = Connection(connection.detach())
        except (FileNotFoundError, ConnectionError):
            raise FederationError(STOPPED) from None

    def call(self, name: str, *arguments: Any) -> Any:
        """Return what a method returns."""
        try:
            self._connection.send((name, arguments))
            return self._connection.recv()
        except (EOFError, OSError):
            raise FederationError(STOPPED) from None

    def close(self) -> None:
        """Disconnect. That ends a run which this client has begun."""
        self._connection.close()
