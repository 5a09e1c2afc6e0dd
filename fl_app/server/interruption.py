"""Requests to stop a run, from the launcher or from `flwr stop`."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from flwr.supercore.exit import add_exit_handler

from fl_app import run_folder

_GRACE_SECONDS = 10


class Interrupted(Exception):
    """The run was asked to stop. The message says by whom."""


@contextmanager
def watching(folder: run_folder.RunFolder) -> Iterator[Callable[[], None]]:
    """Give a function that raises `Interrupted` once a stop is asked for.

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
