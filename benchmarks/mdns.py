"""A federation whose machines know each other only by mDNS names, in network namespaces.

    python -m benchmarks.mdns --out runs/mdns

It needs root, `avahi-daemon`, and `libnss-mdns` in /etc/nsswitch.conf. Each host gets a daemon and
a /run of its own. The first row shows that gRPC's own resolver does not find the server.
"""

import argparse
import subprocess
from pathlib import Path

import pandas as pd

from benchmarks.common import print_table
from benchmarks.testbed import SERVER, THINWIRE, Testbed, until

_AVAHI = (
    "[server]\nhost-name={name}\nuse-ipv6=no\nenable-dbus=no\n[wide-area]\nenable-wide-area=no\n"
)


class NamedHosts(Testbed):
    """The server is `laptop.local`, and the devices are `pi0.local`, `pi1.local` and so on."""

    def federate(self, out: Path, *_: object) -> None:
        """Start the daemons, and write folders that have only names."""
        names = {SERVER: "laptop"} | {host: f"pi{n}" for n, host in enumerate(self.devices)}
        for host, name in names.items():
            (self.folder / f"run-{host}").mkdir()
            (file := self.folder / f"{host}.conf").write_text(_AVAHI.format(name=name))
            options = ["--no-drop-root", "--no-chroot", "--no-rlimits", f"--file={file}"]
            self.spawn(host, ["avahi-daemon", *options], f"avahi-{host}")
        for host in names:
            until(lambda host=host: "startup complete" in self.log(f"avahi-{host}"), 60)
        devices = ",".join(f"{names[host]}.local" for host in self.devices)
        places = ["--server", "laptop.local", "--devices", devices, "--out", str(out)]
        if self.spawn(SERVER, [*THINWIRE, "federate", *places]).wait():
            raise SystemExit(self.log(SERVER))

    def spawn(
        self, host: str, command: list[str], log: str = "", **environment: str
    ) -> subprocess.Popen[bytes]:
        """Start a command that sees the host's own /run, in the mount namespace that `ip` makes."""
        own = ["sh", "-c", 'mount --bind "$0" /run && exec "$@"', str(self.folder / f"run-{host}")]
        return super().spawn(host, [*own, *command], log, **environment)


def main(out: Path, seeds: list[int]) -> None:
    """Print whether devices reach the server, and each other."""
    with NamedHosts.made(out, 2, {}) as bed:
        bed.start(SERVER)
        check = [*THINWIRE, "device", str(bed.federation / "device0"), "--check"]
        until((bed.federation / SERVER / "state/server.socket").exists)
        failed = bed.spawn("device0", check, GRPC_DNS_RESOLVER="ares").wait()
        rows = [{"link": "to the server, by gRPC's resolver", "works": not failed}]
        bed.start(*bed.devices)
        for link, strategy in (("to the server", "fedavg"), ("between devices", "consensus")):
            for seed in seeds:
                name = f"{strategy}-{seed}"
                settings = {"strategy": strategy, "num-server-rounds": 3, "quorum": 2, "seed": seed}
                rounds = bed.run(name, settings)
                nodes = pd.read_csv(out / name / "nodes.csv")
                works = (nodes.status == "trained").all() and nodes.reason.isna().all()
                if strategy == "consensus":  # Two devices that hear each other have one model.
                    works &= (rounds.bytes_peer[1:] > 0).all() and rounds.disagreement.max() < 1e-4
                rows.append({"link": f"{link}, seed {seed}", "works": works})
    print_table(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    given = parser.parse_args()
    main(given.out.absolute(), given.seeds)
