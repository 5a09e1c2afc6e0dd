"""What the two long-running programs of a federation, the server and the device, have in common."""

import asyncio
import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fl_app.federation.pipe import STATE


def log_to_terminal() -> None:
    """Print what the logger `thinwire` is told, as plain lines."""
    logger = logging.getLogger("thinwire")
    logger.handlers, logger.propagate = [logging.StreamHandler(sys.stdout)], False
    logger.setLevel(logging.INFO)


def stop_on_signals() -> asyncio.Event:
    """Return an event that Ctrl-C, `kill` and a closed terminal set, unless they are ignored."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def user_error(message: str, *, bad_input: bool) -> Exception:
    """Return an error for the user. Its class is imported only now, since that loads Flower."""
    from thinwire_link.common.errors import FederationError, InputError

    return (InputError if bad_input else FederationError)(message)


@contextmanager
def sole_user(folder: Path) -> Iterator[None]:
    """Be the one server or device that runs from a folder."""
    (folder / STATE).mkdir(exist_ok=True)
    try:
        lock = FileLock(folder / STATE / "lock", timeout=1).acquire()
    except Timeout:
        cause = f"{folder} is in use: it has been started already"
        raise user_error(cause, bad_input=True) from None
    with lock:
        yield
