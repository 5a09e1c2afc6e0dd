"""A process that imports TensorFlow once, and forks a fresh process for each local run.

Training never happens in the user's own process, whose Keras may have another backend, other
threads or mixed precision. Forking spares each run and each worker the seconds of that import.
`multiprocessing` has a fork server too, but it runs the user's main script again.
"""

import atexit
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from multiprocessing.connection import Connection
from typing import IO, Any, NoReturn

from simulations.engines.environment import QUIET

_READ_AT_IMPORT = ("TF_", "KERAS_", "CUDA_", "XLA_", "NUMBA_", "OMP_", "OPENBLAS_", "FLWR_")
_BOOT = (
    f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); import {__name__} as m; m.serve()"
)


class ForkServer:
    """The user's end. The server lives as long as the user's process does."""

    _current: "ForkServer | None" = None
    _lock = threading.Lock()

    def __init__(self, environment: dict[str, str]) -> None:
        self._read_at_import = _read_at_import(environment)
        self._control, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _BOOT, json.dumps(_search_path())],
                env=environment,
                stdin=theirs.fileno(),
                stdout=self._output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C is for the launcher to handle.
            )
        atexit.register(self._close)

    @classmethod
    def shared(cls) -> "ForkServer":
        """Return this process's server. It is started if need be, and imports in the background."""
        environment = QUIET | {"OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES"} | dict(os.environ)
        with cls._lock:
            if (old := cls._current) and old._serves(environment):
                return old
            if old:
                old._close()
            cls._current = cls(environment)
            return cls._current

    def _serves(self, environment: dict[str, str]) -> bool:
        return self._process.poll() is None and self._read_at_import == _read_at_import(environment)

    def fork(self, job: dict[str, Any], log: IO[bytes]) -> Connection:
        """Have a new process do `job`, with its output in `log`.

        Return the process's lifeline: when either end closes it, the other end sees that.
        """
        ours, theirs = socket.socketpair()
        lifeline = Connection(ours.detach())
        with theirs:
            socket.send_fds(self._control, [b"."], [theirs.fileno(), log.fileno()])
            lifeline.send_bytes(json.dumps(job | {"path": _search_path()}).encode())
        return lifeline

    def last_words(self) -> bytes:
        """Return the server's own output if it has ended, as when TensorFlow cannot be imported."""
        try:
            self._process.wait(0.5)
        except subprocess.TimeoutExpired:
            return b""
        self._output.seek(0)
        return self._output.read()

    def _close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._control.close()
        self._output.close()


def _read_at_import(environment: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in environment.items() if key.startswith(_READ_AT_IMPORT)}


def _search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


def serve() -> NoReturn:
    """Import all that a run needs, then fork for each request until standard input closes."""
    gc.disable()  # Collecting takes a fifth of the time of these imports.
    from simulations.engines import local

    local.preload()
    gc.freeze()  # Or each process would copy the pages that its collector visits.
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        if not os.fork():
            control.close()
            os.setsid()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            try:
                for stream in (1, 2):
                    os.dup2(descriptors[1], stream)
                os.set_inheritable(descriptors[0], False)
                lifeline = Connection(descriptors[0])
                local.run_job(json.loads(lifeline.recv_bytes()), lifeline)
            except BaseException:
                traceback.print_exc()
            finally:
                os.killpg(0, signal.SIGKILL)  # The workers too.
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)
