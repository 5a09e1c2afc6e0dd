"""Runs a command, and ends it with all its descendants when this process's input closes.

The input closes however the parent ends, even by SIGKILL. Flower and Ray detach their processes,
so a process group would miss them.

    python supervisor.py SCRATCH COMMAND [ARG...]

SCRATCH is deleted at the end.
"""

import contextlib
import select
import shutil
import subprocess
import sys

import psutil

_POLL_SECONDS = 1.0


def _with_descendants(known: set[psutil.Process]) -> set[psutil.Process]:
    """Remember every descendant, since an orphan no longer shows as one."""
    alive = {process for process in known if process.is_running()}
    pids = {process.pid for process in alive}
    for process in list(alive):
        with contextlib.suppress(psutil.Error):
            if process.ppid() not in pids:
                alive.update(process.children(recursive=True))
    return alive


def _end(known: set[psutil.Process]) -> None:
    # Freeze them first, so that none starts another while the rest are being killed.
    frozen: set[psutil.Process] = set()
    while fresh := _with_descendants(known | frozen) - frozen:
        for process in fresh:
            with contextlib.suppress(psutil.Error):
                process.suspend()
        frozen |= fresh
    for process in frozen:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(frozen, timeout=2)


def supervise(scratch: str, command: list[str]) -> None:
    """Run `command` until it ends or standard input closes."""
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    known = {psutil.Process(child.pid)}
    try:
        while child.poll() is None and not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
            known = _with_descendants(known)
    finally:
        _end(known)
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    supervise(sys.argv[1], sys.argv[2:])
