"""`thinwire device`: Flower's SuperNode, started anew whenever it ends, and a resident trainer."""

import contextlib
import itertools
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from fl_app.config import absolute
from fl_app.deployment import folders
from fl_app.deployment.folders import DeviceFolder, DeviceSettings
from simulations.engines import supervisor
from simulations.engines.attachment import sole_user
from simulations.engines.environment import service_environment
from simulations.engines.superlink import free_ports
from thinwire.deployment.checks import Uplink, check_data
from thinwire.deployment.executor import Executor
from thinwire_link.common.errors import FederationError, ThinwireError

_RETRY_SECONDS = (1, 2, 3, 5)
_TROUBLE = (b"ERROR", b"WARNING")


def _say(text: str) -> None:
    print(text, flush=True)


def start(folder: Path, data: str = "", *, only_check: bool = False) -> None:
    """Check the device, and then serve runs until interrupted. It waits for an absent server."""
    settings = DeviceSettings.read(folder)
    device = DeviceFolder(folder, str(absolute(data, "")) if data else "")
    uplink = Uplink(folder, settings)
    with sole_user(folder):
        os.environ.update(service_environment(folder / folders.STATE / "flwr"))
        _say(f"Data:        {check_data(device)}")
        _say(f"Connection:  {uplink.check_clock() if only_check else _reached(uplink)}")
        _say(f"Key:         {uplink.check_key()}")
        if only_check:
            return
        with contextlib.closing(Executor(device)) as executor:
            while True:
                _say("Waiting for runs.")
                _serve(uplink, executor)
                _say("The connection has ended.")
                _rejoin(uplink)


def _reached(uplink: Uplink, passing: type[Exception] = FederationError, key: bool = False) -> str:
    """Try until the server answers, and say why not whenever that changes."""
    said = ""
    for attempt in itertools.count():
        try:
            found = uplink.check_clock()
            return uplink.check_key() if key else found
        except passing as error:
            if (cause := re.sub(r"\d+", "", str(error))) != said:
                _say(f"Trying again, since {error}")
            said = cause
        time.sleep(_RETRY_SECONDS[min(attempt, len(_RETRY_SECONDS) - 1)])
    raise AssertionError


def _rejoin(uplink: Uplink) -> None:
    """A device that has been part of the federation gives up for no reason."""
    _reached(uplink, ThinwireError, key=True)


def supernode_command(folder: Path, settings: DeviceSettings, port: int) -> list[str]:
    """Return the command of Flower's SuperNode for a device's folder."""
    command = ["flower-supernode", "--superlink", settings.server, "--port", str(port)]
    command += ["--node-config", f"partition-id={settings.shard} num-partitions={settings.nodes}"]
    if not settings.secure:
        return [*command, "--insecure"]
    command += ["--root-certificates", str(folder / folders.AUTHORITY)]
    return [*command, "--auth-supernode-private-key", str(folder / folders.NODE_KEY)]


def _serve(uplink: Uplink, executor: Executor) -> None:
    [port], active = free_ports(1), threading.Event()
    command = [*supernode_command(uplink.folder, uplink.settings, port), "--isolation", "process"]
    try:
        with _kept(command) as process:
            threading.Thread(target=_watch, args=(process.stdout, active), daemon=True).start()
            executor.serve(port, active, lambda: process.poll() is None)
    finally:
        uplink.sign_off()


@contextlib.contextmanager
def _kept(command: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    # A second request at a time would need a second connection, and so a TLS handshake.
    serial = {f"FLWR_PRIVATE_MAX_CONCURRENT_OBJ_{way}": "1" for way in ("PULLS", "PUSHES")}
    process = subprocess.Popen(
        [sys.executable, "-P", supervisor.__file__, tempfile.mkdtemp("", "tw-"), *command],
        env=serial | dict(os.environ) | {"FLWR_LOG_LEVEL": "INFO"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        assert process.stdin
        process.stdin.close()
        process.wait()


def _watch(output: IO[bytes], active: threading.Event) -> None:
    """The SuperNode logs each message that it has received, which saves asking it all the time."""
    with output:
        for line in output:
            if b"Received" in line:
                active.set()
            elif any(word in line for word in _TROUBLE):
                _say(line.decode(errors="replace").rstrip())
