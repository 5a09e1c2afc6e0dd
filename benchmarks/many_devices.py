"""A real `thinwire server` with many devices on loopback, each with its own stream and certificate.

    python -m benchmarks.many_devices --devices 1000 --rounds 1000

One process holds all devices. In place of training they answer with the 500 bytes that they got,
and in place of a strategy this program sends those through the `StreamGrid`.
"""

import argparse
import asyncio
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from flwr.app import ConfigRecord, Message, RecordDict

from benchmarks.common import print_table
from benchmarks.testbed import THINWIRE, until
from fl_app.config import load_config
from fl_app.federation import folders
from fl_app.grids import packing
from fl_app.grids.hub_client import SOCKET, HubClient
from fl_app.grids.stream_grid import StreamGrid
from simulations.engines.superlink import free_ports
from thinwire.device.allowance import Allowance
from thinwire.device.checks import identity_of
from thinwire.device.connection import DeviceLink
from thinwire.stream.session import Kind, StreamMessage
from thinwire_link.common.flower_internals import act_as_server

PAYLOAD = 500


def content(payload: bytes) -> RecordDict:
    return RecordDict({"link": ConfigRecord({"f": payload})})


class Echo:
    """Stands in for a device's trainer."""

    app, head = "", packing.pack("", content(bytes(PAYLOAD)))[0]

    def deliver(self, message: StreamMessage, link: DeviceLink) -> None:
        if message.kind == Kind.REQUEST:
            link.reply(StreamMessage(Kind.REPLY, message.number, self.head, message.body))

    def restart(self) -> None:
        pass

    def cut_off(self, shards: list[int]) -> None:
        pass


def devices(federation: Path, count: int) -> None:
    """Be all the devices."""

    async def serve(folder: Path, delay: float) -> None:
        await asyncio.sleep(delay)
        usage = Allowance(folder / "usage.json", 0)
        await DeviceLink(identity_of(folder), usage, Echo()).serve(asyncio.Event())

    async def serve_all() -> None:
        await asyncio.gather(*(serve(federation / f"device{n}", n / 50) for n in range(count)))

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(serve_all())


def rounds(grid: StreamGrid, server: psutil.Process, args: argparse.Namespace) -> None:
    """Make the rounds, and print the memory as they go."""
    until(lambda: time.sleep(1) or len(list(grid.get_node_ids())) == args.devices)
    nodes, rows, start = list(grid.get_node_ids()), [], time.perf_counter()
    for number in range(1, args.rounds + 1):
        payload, first = os.urandom(PAYLOAD), number * (active := args.active or args.devices)
        chosen = [nodes[(first + n) % len(nodes)] for n in range(active)]
        replies = grid.send_and_receive([Message(content(payload), n, "train") for n in chosen])
        if sum(r.has_content() and r.content["link"]["f"] == payload for r in replies) != active:
            raise SystemExit(f"round {number} lacks a reply")
        if number == 10 or not number % max(args.rounds // 5, 1):
            sizes = [f"{p.memory_info().rss / 1e6:.0f}" for p in (server, psutil.Process())]
            seconds = f"{(time.perf_counter() - start) / number:.2f}"
            rows.append(dict(zip(COLUMNS, [number, *sizes, seconds], strict=True)))
            print(rows[-1], file=sys.stderr, flush=True)
    print_table(rows)


COLUMNS = ("round", "server MB", "the run's MB", "s a round")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--active", type=int, help="devices in a round; default: all")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out, address = Path(scratch, "federation"), f"127.0.0.1:{free_ports(1)[0]}"
        flags = ["--server", address, "--nodes", str(args.devices), "--out", str(out)]
        subprocess.run([*THINWIRE, "federate", *flags], check=True, stdout=subprocess.DEVNULL)
        server = psutil.Popen([*THINWIRE, "server", out], stdout=sys.stderr)
        spawn = multiprocessing.get_context("spawn")
        fleet = spawn.Process(target=devices, args=(out, args.devices), daemon=True)
        try:
            until((out / "server" / folders.STATE / SOCKET).exists)
            fleet.start()
            act_as_server(run_id=1)
            grid = StreamGrid(HubClient(out / "server"))
            grid.begin(bytes(8), load_config({}), args.devices)
            rounds(grid, server, args)
        finally:
            if fleet.is_alive():
                fleet.kill()
            server.kill()


if __name__ == "__main__":
    main()
