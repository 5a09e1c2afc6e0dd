"""A SuperLink of one's own, for as long as a simulation lasts."""

import contextlib
import itertools
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import tomli_w

from simulations.engines import supervisor
from simulations.engines.environment import (
    joining_cluster,
    private_environment,
    short_temporary_folder,
)
from thinwire_link.common.errors import FederationError

_START_SECONDS = 120
# Above those of Ray's workers, and below those that outgoing connections and port 0 get.
_PORTS = range(20_000, 32_768)


@dataclass(frozen=True)
class SuperLink:
    """A running SuperLink. `flwr` commands that get `environment` talk to it."""

    scratch: Path
    environment: dict[str, str]
    supervisor: subprocess.Popen[bytes]

    def is_up(self) -> bool:
        """Whether it is still running."""
        return self.supervisor.poll() is None

    def simulations(self) -> set[int]:
        """Return the ids of the `flwr-simulation` processes that it has started."""
        parents = {}
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(self.supervisor.pid).children(True):
                if child.name() == "flwr-simulation":
                    parents[child.pid] = child.ppid()
        # For a moment, a process that a simulation starts has the simulation's name.
        return {pid for pid, parent in parents.items() if parent not in parents}

    @contextlib.contextmanager
    def run(
        self, app: Path, federation_config: str, log: Path
    ) -> Iterator[subprocess.Popen[bytes]]:
        """Start `flwr run` on `app`. The process ends with the run, and streams to `log`."""
        command = ["flwr", "run", str(app), "--stream", "--federation-config", federation_config]
        with log.open("ab") as output:
            process = subprocess.Popen(
                command,
                env=self.environment,
                cwd=self.scratch,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C is for the launcher to handle.
            )
        try:
            yield process
        finally:
            process.kill()
            process.wait()


@contextlib.contextmanager
def private_superlink(ray_address: str = "") -> Iterator[SuperLink]:
    """Start a SuperLink on free loopback ports. Afterwards no process or file of it is left.

    With a `ray_address`, its runs use that cluster, whose workers get the folder `scratch/app`.
    """
    scratch = short_temporary_folder()
    environment = private_environment(scratch)
    if ray_address:
        environment = joining_cluster(environment, ray_address, scratch / "app")
    port, control_port = free_ports(2)
    name_connection(environment, {"address": f"127.0.0.1:{port}", "insecure": True})
    command = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1"]
    command += ["--port", str(port), "--control-api-address", f"127.0.0.1:{control_port}"]
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(
            [sys.executable, "-P", supervisor.__file__, str(scratch), *command],
            env=environment,
            cwd=scratch,  # Ray imports from here first: the user's clients.py would hide ours.
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as process,
    ):
        try:
            if not _listens(port, process):
                output.seek(0)
                last_words = output.read().decode(errors="replace").strip().splitlines()[-1:]
                raise FederationError(f"Flower's SuperLink did not start: {''.join(last_words)}")
            yield SuperLink(scratch, environment, process)
        finally:
            process.communicate()  # Close the supervisor's input, and wait for it.


def name_connection(environment: Mapping[str, str], connection: Mapping[str, Any]) -> None:
    """Make a SuperLink the one that `flwr` commands with this environment talk to."""
    flower_home = Path(environment["FLWR_HOME"])
    flower_home.mkdir()
    text = tomli_w.dumps({"superlink": {"default": "own", "own": connection}})
    (flower_home / "config.toml").write_text(text, encoding="utf-8")


def free_ports(count: int) -> list[int]:
    """Return loopback ports that are free now, and that the system gives to nobody meanwhile."""
    shuffled = random.SystemRandom().sample(_PORTS, len(_PORTS))
    if len(ports := list(itertools.islice(filter(_is_free, shuffled), count))) < count:
        raise FederationError(
            f"cannot listen on any loopback port from {_PORTS[0]} to {_PORTS[-1]}"
        )
    return ports


def _is_free(port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def _listens(port: int, process: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
            return True
        time.sleep(0.05)
    return False
