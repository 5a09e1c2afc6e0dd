"""How a run is controlled from outside: requests to stop, and the launcher that started it."""

import json
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fl_app import atomic, run_folder
from thinwire_link.common.errors import InputError, describe
from thinwire_link.common.flower_internals import add_exit_handler

ON_ROUND = "on-round"
"""The socket on which a launcher with a callback takes each round's row, and answers."""
GO_ON, END_RUN = b"0", b"1"
_GRACE_SECONDS = 10


class Interrupted(Exception):
    """The run was asked to stop. The message says by whom."""


@contextmanager
def stop_requests(folder: run_folder.RunFolder) -> Iterator[Callable[[], None]]:
    """Give a function that raises `Interrupted` after `flwr stop`, or once a file `STOP` exists.

    When Flower ends the process, it first waits briefly for the block to finish.
    """
    asked, done = threading.Event(), threading.Event()
    request = folder.path / run_folder.STOP

    def on_exit() -> None:
        asked.set()
        done.wait(_GRACE_SECONDS)

    def check() -> None:
        if request.exists():
            raise Interrupted(run_folder.BY_REQUEST)
        if asked.is_set():
            raise Interrupted(run_folder.BY_FLOWER)

    add_exit_handler(on_exit, run_before_force_exit=True)
    try:
        yield check
    finally:
        done.set()
        request.unlink(missing_ok=True)


@dataclass(frozen=True)
class LauncherChannel:
    """The temporary folder through which a ServerApp tells its launcher what `run.json` cannot.

    Under plain `flwr run` there is no launcher, and whatever is said goes unheard.
    """

    folder: str

    def tell(self, key: str, value: Any) -> None:
        """Leave a JSON value for the launcher."""
        if self.folder:
            with suppress(OSError), atomic.replacing(Path(self.folder, f"{key}.json")) as draft:
                draft.write_text(json.dumps(value))

    def told(self, key: str) -> Any:
        """Return the value that the ServerApp has left, or None."""
        path = Path(self.folder, f"{key}.json")
        return json.loads(path.read_text()) if path.exists() else None

    def refuse(self, error: Exception) -> None:
        """Say why a run was not resumed. Its own folder stays untouched."""
        self.tell("refusal", {"cause": describe(error), "bad_input": isinstance(error, InputError)})

    def ends_run(self, row: Mapping[str, Any]) -> bool:
        """Hand a round's row to the launcher's `on_round`, and say whether that ends the run."""
        if not (self.folder and (path := Path(self.folder, ON_ROUND)).exists()):
            return False
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(path))
            connection.sendall(json.dumps(row).encode() + b"\n")
            return connection.recv(1) == END_RUN
        return False
