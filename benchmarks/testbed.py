"""A federation whose machines are network namespaces on one bridge. It needs root and iproute2.

Nothing here touches the host's own network.
"""

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat, load_pem_public_key

from fl_app.federation import folders
from fl_app.grids.hub_client import SOCKET
from fl_app.run_folder import RunFolder
from simulations.engines.superlink import name_connection
from tests.commands import service_environment

SERVER = "server"
THINWIRE = [sys.executable, "-m", "thinwire"]
_ROOT = str(Path(__file__).parent.parent)


def _ip(*words: object) -> str:
    return subprocess.check_output(["ip", *map(str, words)], text=True)


def pairs(settings: Mapping[str, Any]) -> list[str]:
    """Return settings as arguments of `thinwire`."""
    return [word for key, value in settings.items() for word in ("-c", f"{key}={value}")]


def until(condition: Callable[[], object], seconds: float = 600) -> None:
    """Wait for something, but not forever."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {seconds} s")
        time.sleep(0.02)


def supernode_command(folder: Path, port: int) -> list[str]:
    """Return the command of Flower's own SuperNode for a device's folder."""
    settings = folders.DeviceSettings.read(folder)
    node = f"partition-id={settings.shard} num-partitions={settings.nodes} device='{folder}'"
    return [
        *("flower-supernode", "--superlink", settings.server, "--port", str(port)),
        *("--root-certificates", str(folder / folders.AUTHORITY), "--node-config", node),
        *("--auth-supernode-private-key", str(folder / folders.NODE_KEY)),
    ]


class Testbed:
    """The hosts are `server`, `device0`, `device1`, … and `stranger`. Logs go to `folder`."""

    launcher: subprocess.Popen[bytes]
    """The last `thinwire run`."""

    def __init__(self, folder: Path, nodes: int) -> None:
        self.folder, self.federation = folder, folder / "federation"
        self.devices = [f"device{shard}" for shard in range(nodes)]
        hosts = [SERVER, *self.devices, "stranger"]
        self.addresses = {host: f"10.77.0.{n}" for n, host in enumerate(hosts, 1)}
        self.services: dict[str, subprocess.Popen[bytes]] = {}
        self._ports: dict[str, str] = {}
        self._prefix = f"tw{secrets.token_hex(3)}-"
        self._started: list[subprocess.Popen[bytes]] = []

    @classmethod
    @contextlib.contextmanager
    def made(
        cls, folder: Path, nodes: int, settings: Mapping[str, Any], release: Path | None = None
    ) -> Iterator["Testbed"]:
        """Give a network with a federation's folders. Afterwards no process or host is left.

        `release` is a checkout of release d4fd53f, which then writes the folders.
        """
        folder.mkdir(parents=True)
        bed = cls(folder.absolute(), nodes)
        with contextlib.ExitStack() as stack:
            for host in ("switch", *bed.addresses):
                _ip("netns", "add", bed._prefix + host)
                stack.callback(_ip, "netns", "delete", bed._prefix + host)
            stack.callback(bed.stop_all)
            bed._wire()
            bed.federate(bed.federation, settings, release)
            yield bed

    def _in(self, host: str, *words: object) -> str:
        return _ip("-n", self._prefix + host, *words)

    def _wire(self) -> None:
        for host in ("switch", *self.addresses):  # IPv6's own chatter is none of ours.
            off = "echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6"
            subprocess.run(
                ["ip", "netns", "exec", self._prefix + host, "sh", "-c", off], check=False
            )
        self._in("switch", "link", "add", "bridge", "up", "type", "bridge")
        whole_frames = ("gso_max_segs", 1)  # Or the counters would miss the headers of most.
        for host, address in self.addresses.items():
            peer = ("peer", "eth0", *whole_frames, "netns", self._prefix + host)
            self._in("switch", "link", "add", host, *whole_frames, "type", "veth", *peer)
            self._in("switch", "link", "set", host, "master", "bridge", "up")
            self._in(host, "address", "add", f"{address}/24", "dev", "eth0")
            for interface in ("eth0", "lo"):
                self._in(host, "link", "set", interface, "up")

    def federate(self, out: Path, settings: Mapping[str, Any], release: Path | None = None) -> None:
        """Write the folders of a federation of these hosts."""
        devices = ",".join(self.addresses[host] for host in self.devices)
        places = ["--server", self.addresses[SERVER], "--devices", devices, "--out", str(out)]
        if self._thinwire(SERVER, ["federate", *places, *pairs(settings)], release).wait():
            raise SystemExit(self.log(SERVER))

    def _thinwire(
        self, host: str, arguments: list[str], release: Path | None, **environment: str
    ) -> subprocess.Popen[bytes]:
        if release:
            command = [sys.executable, "-m", "thinwire", *arguments]
            return self.spawn(host, command, PYTHONPATH=str(release.absolute()))
        return self.spawn(host, [*THINWIRE, *arguments], **environment)

    def spawn(
        self, host: str, command: list[str], log: str = "", **environment: str
    ) -> subprocess.Popen[bytes]:
        """Start a command on a host."""
        usual = service_environment(self.folder / f"flwr-{host}") | {"PYTHONPATH": _ROOT}
        with (self.folder / f"{log or host}.log").open("ab") as output:
            process = subprocess.Popen(
                ["ip", "netns", "exec", self._prefix + host, *command],
                env=usual | environment,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        self._started.append(process)
        return process

    def log(self, name: str) -> str:
        """Return what has been printed."""
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def start(self, *hosts: str, release: Path | None = None, **environment: str) -> None:
        """Start `thinwire server` or `thinwire device` on some hosts, or on all."""
        for host in hosts or (SERVER, *self.devices):
            arguments = [host.rstrip("0123456789"), str(self.federation / host)]
            self.services[host] = self._thinwire(host, arguments, release, **environment)

    def start_stock(self) -> None:
        """Start `flower-superlink` and `flower-supernode` as they come, with the same keys."""
        own = self.federation / SERVER
        files = {
            "ca-certfile": folders.AUTHORITY,
            "certfile": folders.CERTIFICATE,
            "keyfile": folders.TLS_KEY,
        }
        tls = [f"--ssl-{flag}={own / name}" for flag, name in files.items()]
        self.spawn(
            SERVER,
            ["flower-superlink", "--host=0.0.0.0", "--port=9092", "--enable-supernode-auth", *tls],
        )
        self._connect_flwr(9092)
        until(lambda: not self.spawn(SERVER, ["flwr", "list"], "flwr").wait())
        for host in self.devices:
            key = own / folders.PUBLIC_KEYS / f"{host}.pem"
            openssh = load_pem_public_key(key.read_bytes()).public_bytes(
                Encoding.OpenSSH, PublicFormat.OpenSSH
            )
            (public := self.folder / f"{host}.pub").write_bytes(openssh)
            self.spawn(SERVER, ["flwr", "supernode", "register", str(public)], "flwr").wait()
            self.spawn(host, supernode_command(self.federation / host, 9094))

    def _connect_flwr(self, port: int | str) -> None:
        shutil.rmtree(home := self.folder / f"flwr-{SERVER}", ignore_errors=True)
        trust = str(self.federation / SERVER / folders.AUTHORITY)
        name_connection(
            {"FLWR_HOME": str(home)}, {"address": f"127.0.0.1:{port}", "root-certificates": trust}
        )

    def flwr_run(self, app: Path) -> subprocess.Popen[bytes]:
        """Start an app with Flower's own command, on its SuperLink or on that of the release."""
        if SERVER in self.services:
            until((port := self.federation / SERVER / folders.STATE / "private-port").exists)
            self._connect_flwr(port.read_text())
        return self.spawn(SERVER, ["flwr", "run", str(app), "--stream"], "flwr")

    def submit(self, name: str, settings: Mapping[str, Any] | None) -> subprocess.Popen[bytes]:
        """Start a run in the folder `name`, or without settings resume it."""
        until((self.federation / SERVER / folders.STATE / SOCKET).exists)
        new = ["--federation", str(self.federation), "--out", name, *pairs(settings or {})]
        arguments = ["--resume", name] if settings is None else new
        self.launcher = self.spawn(SERVER, [*THINWIRE, "run", *arguments], name)
        return self.launcher

    def run(self, name: str, settings: Mapping[str, Any]) -> pd.DataFrame:
        """Make a run, and return its rounds."""
        if self.submit(name, settings).wait():
            raise SystemExit(self.log(name))
        return pd.read_csv(self.folder / name / "rounds.csv", index_col="round")

    def rounds_done(self, name: str) -> int:
        """Return the last round that a run has recorded."""
        return len(RunFolder(self.folder / name).rows("rounds")) - 1

    def kill(self, host: str) -> None:
        """End all that was started on a host at once, as a power cut would."""
        for _ in range(2):
            for pid in _ip("netns", "pids", self._prefix + host).split():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
        self.services.pop(host, None)
        (self.federation / host / folders.STATE / SOCKET).unlink(missing_ok=True)

    def stop_all(self) -> None:
        """End every process on every host."""
        for host in self.addresses:
            self.kill(host)
        self.kill("switch")
        for process in self._started:
            process.wait()

    def plug(self, host: str, connected: bool) -> None:
        """Have the bridge drop a host's frames, or carry them again."""
        master = ["master", "bridge"] if connected else ["nomaster"]
        self._in("switch", "link", "set", self._ports.get(host, host), *master)

    def impair(self, rate: float, round_trip: float, loss: float) -> None:
        """Put a `bad_link` before each device. The `rate` is in bits a second, each way."""
        for seed, host in enumerate(self.devices):
            near, far, side = (f"{name}{seed}" for name in ("near", "far", "side"))
            self._in("switch", "link", "add", side, "up", "type", "bridge")
            for tap in (near, far):
                self._in("switch", "tuntap", "add", "dev", tap, "mode", "tap")
            for port, bridge in ((host, side), (near, side), (far, "bridge")):
                self._in("switch", "link", "set", port, "master", bridge, "up")
            numbers = map(str, (rate, round_trip / 2, loss, seed))
            self.spawn("switch", [sys.executable, "-m", "benchmarks.bad_link", near, far, *numbers])
            self._ports[host] = far

    def throttle(self, rate: str) -> None:
        """Hold each device's link to a rate, each way."""
        bucket = ["root", "tbf", "rate", rate, "burst", "4kb", "latency", "400ms"]
        for host in self.devices:
            for side, interface in ((host, "eth0"), ("switch", host)):
                place = ["-n", self._prefix + side, "qdisc", "add", "dev", interface]
                subprocess.run(["tc", *place, *bucket], check=True)

    def counters(self, *hosts: str) -> pd.Series:
        """Return the bytes and the frames that the hosts' interfaces have sent and received."""
        links = json.loads(self._in("switch", "-json", "-statistics", "link"))
        ways = [
            link["stats64"][way]
            for link in links
            if link["ifname"] in hosts
            for way in ("rx", "tx")
        ]
        return pd.DataFrame(ways)[["bytes", "packets"]].sum()
