"""Real `thinwire` commands."""

import contextlib
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
import time
from pathlib import Path

import psutil

from simulations.engines.environment import QUIET, without_proxy_for_loopback

THINWIRE = Path(sysconfig.get_path("scripts")) / "thinwire"
PATIENCE = 600


class Command:
    """A running `thinwire`, and every process that it has been seen to start."""

    def __init__(self, folder, *arguments, program=THINWIRE, **environment):
        self.process = psutil.Popen(
            [program, *map(str, arguments)],
            cwd=folder,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.descendants = set()
        threading.Thread(target=self._track, daemon=True).start()

    def _track(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            while self.process.is_running():
                self.descendants = self.descendants | set(self.process.children(recursive=True))
                time.sleep(0.3)

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.1)

    def has_ended(self):
        return self.process.poll() is not None

    def survivors(self):
        alive = []
        for process in self.descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive

    def finish(self, code, *, alone=False):
        self.until(self.has_ended)
        output = self.process.communicate()[0]
        assert self.process.returncode == code, output
        assert "Traceback" not in output
        assert alone or self.descendants
        assert not self.survivors()
        return output


@contextlib.contextmanager
def commands_in(folder):
    """Yield what starts a `Command` in a user's folder, which has `own.py` and `linear.py`."""
    for name in ("own.py", "linear.py"):
        shutil.copy(Path(__file__).with_name(name), folder)
    (folder / "strategies.py").write_text("raise SystemExit('a file of the user was imported')")
    started = []
    search_path = list(sys.path)

    def start(*arguments, **options):
        started.append(Command(folder, *arguments, **options))
        return started[-1]

    try:
        yield start
    finally:
        for command in started:
            if command.process.poll() is None:
                command.process.kill()
        sys.path[:] = search_path
        for module in ("own", "linear"):
            sys.modules.pop(module, None)


def service_environment(folder):
    """Return the environment of a server or a device, with Flower's files in `folder`."""
    path = os.pathsep.join([str(THINWIRE.parent), *os.get_exec_path()])
    private = {"FLWR_HOME": str(folder), "PATH": path, **without_proxy_for_loopback()}
    return QUIET | {"PYTHONUNBUFFERED": "1"} | dict(os.environ) | private


def settings(*pairs):
    return [part for pair in pairs for part in ("-c", pair)]
