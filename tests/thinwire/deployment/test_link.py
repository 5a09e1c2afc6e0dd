"""The server and devices' links in one event loop, with real gRPC and TLS on loopback.

Devices echo in place of training. They reach the server through a relay that can fail.
"""

import asyncio
import contextlib
import os
import shutil
import socket
import time
from types import SimpleNamespace

import grpc
import pytest
from flwr.app import ConfigRecord, Message, RecordDict

from fl_app.config import load_config
from fl_app.federation.parcel import Parcel
from fl_app.federation.trail import Entry, Trail
from fl_app.grids import packing
from fl_app.grids.hub_client import SOCKET, HubClient
from fl_app.grids.stream_grid import StreamGrid
from fl_app.shelf import Shelf
from simulations.engines.superlink import free_ports
from tests.fl_app.test_shelf import switch
from thinwire.cli import main
from thinwire.device import connection
from thinwire.device.allowance import Allowance
from thinwire.device.checks import identity_of
from thinwire.device.connection import DeviceLink, Refused, Unreachable
from thinwire.device.training_process import TrainingProcess
from thinwire.federate import membership
from thinwire.server import hub, models, status
from thinwire.server.program import run_hub
from thinwire.stream import handshake
from thinwire.stream.session import Kind, StreamMessage
from thinwire_link.common import records


class Echo:
    def __init__(self):
        self.app, self.requests, self.removed, self.extra, self.silent = "", [], [], b"", False
        self.files = []

    def report(self):
        return b"{}"

    def deliver(self, message, link):
        if message.kind == Kind.START:
            self.files.append(message.body)
        if message.kind == Kind.REMOVED:
            self.removed = message.head
        if message.kind == Kind.REQUEST:
            self.requests.append(message.body)
            if not self.silent:
                head, body = packing.pack("", content(message.body + self.extra))
                link.reply(StreamMessage(Kind.REPLY, message.number, head, body))

    def restart(self):
        pass

    def cut_off(self, shards):
        pass


def content(payload):
    return RecordDict({"link": ConfigRecord({"f": payload})})


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.02)


class Bed:
    def __init__(self, folder, port):
        self.folder, self.port, self.tasks = folder, port, []
        self.carried, self.fail_at, self.failure = 0, [], "close"

    async def relay(self, *near):
        far = await asyncio.open_connection("127.0.0.1", self.port)
        broken = False

        async def copy(reader, writer):
            nonlocal broken
            with contextlib.suppress(OSError), contextlib.closing(writer):
                while data := await reader.read(4096):
                    self.carried += len(data) * (not broken)
                    if self.fail_at and self.carried > self.fail_at[0] and not broken:
                        broken = self.fail_at.pop(0)
                    if broken and self.failure == "close":
                        return
                    if not broken:
                        writer.write(data)

        await asyncio.gather(copy(near[0], far[1]), copy(far[0], near[1]))

    def link(self, number, limit=0, **changes):
        folder = self.folder / f"device{number}"
        identity = identity_of(folder).model_copy(update={"server": self.address, **changes})
        link = DeviceLink(identity, allowance := Allowance(folder / "usage", limit), echo := Echo())
        echo.link, echo.allowance, echo.stop = link, allowance, asyncio.Event()
        return echo

    async def device(self, number, **options):
        echo, member = self.link(number, **options), self.hub.members[number]
        echo.task, before = asyncio.create_task(echo.link.serve(echo.stop)), member.name
        self.tasks.append(echo.task)
        await until(lambda: member.connection and member.name != before)
        return echo

    async def run(self, own_code=dict, **settings):
        self.client = HubClient(self.folder / "server")
        self.grid = StreamGrid(self.client, own_code=own_code)
        await asyncio.to_thread(self.grid.begin, bytes(8), load_config(settings), [Parcel()] * 2)

    async def ask(self, payload, *shards):
        messages = [Message(content(payload), 1000 + shard, "train") for shard in shards]
        replies = await asyncio.to_thread(self.grid.send_and_receive, messages, timeout=30)
        replies = sorted(replies, key=lambda reply: reply.metadata.src_node_id)
        return [r.error if r.has_error() else r.content["link"]["f"] for r in replies]

    async def nodes(self):
        return [node - 1000 for node in await asyncio.to_thread(self.grid.get_node_ids)]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    out, [port] = tmp_path_factory.mktemp("federation"), free_ports(1)
    for name in ("ours", "theirs"):
        place = ["--server", f"127.0.0.1:{port}", "--nodes", "2", "--out", str(out / name)]
        assert main(["federate", *place]) == 0
    return out, port


@pytest.fixture
def within(made, tmp_path, monkeypatch):
    """Gives a decorator that runs a coroutine function with a `Bed`."""
    monkeypatch.setattr(connection, "_TICK_SECONDS", 0.05)
    monkeypatch.setattr(hub, "_TICK_SECONDS", 0.05)
    bed = Bed(shutil.copytree(made[0] / "ours", tmp_path / "ours"), made[1])
    (bed.folder / "server/state").mkdir()

    async def run(test):
        bed.hub, stop = hub.Hub(bed.folder / "server"), asyncio.Event()
        server = asyncio.create_task(run_hub(bed.hub, stop))
        relay = await asyncio.start_server(bed.relay, "127.0.0.1", 0)
        bed.address = f"127.0.0.1:{relay.sockets[0].getsockname()[1]}"
        await until((bed.folder / "server/state" / SOCKET).exists)
        try:
            await test(bed)
        finally:
            for task in bed.tasks:
                task.cancel()
            await asyncio.gather(*bed.tasks, return_exceptions=True)
            stop.set()
            await server
            relay.close()

    return lambda test: asyncio.run(run(test))


def test_link_bytes_are_what_the_sockets_carried_and_a_round_adds_little(within):
    @within
    async def _(bed):
        await bed.device(0)
        await bed.run()
        await bed.ask(b"first", 0)
        await asyncio.to_thread(bed.grid.take_link_bytes)
        before = bed.carried
        for _ in range(20):
            assert await bed.ask(payload := os.urandom(500), 0) == [payload]
        counted = await asyncio.to_thread(bed.grid.take_link_bytes)
        assert counted == pytest.approx(bed.carried - before, abs=200)
        assert 0 < counted / 20 - 2 * 500 < 200


@pytest.mark.parametrize("failure", ["close", "silence"])
def test_a_large_message_goes_on_from_where_it_was(within, monkeypatch, failure):
    monkeypatch.setattr(handshake, "PATIENCE_SECONDS", 1.0)

    @within
    async def _(bed):
        device = await bed.device(0, limit=5_000_000)  # Its window is then 50 kB.
        await bed.run()
        bed.failure, bed.fail_at = failure, [400_000, 1_000_000]
        assert await bed.ask(payload := os.urandom(500_000), 0) == [payload]
        assert (len(device.requests), bed.fail_at) == (1, [])
        assert bed.carried < 1_200_000


def test_an_idle_device_only_pings_and_a_silent_one_is_given_up(within, monkeypatch):
    monkeypatch.setattr(handshake, "GRACE_SECONDS", 2.0)
    monkeypatch.setattr(handshake, "ACKNOWLEDGE_SECONDS", 0.1)

    @within
    async def _(bed):
        await bed.device(0, keep_alive=0.5)
        await bed.run()
        await bed.ask(b"first", 0)
        before, start = bed.carried, time.monotonic()
        await asyncio.sleep(3)
        assert await bed.nodes() == [0]
        assert bed.carried - before < 150 * (time.monotonic() - start) / 0.5
        bed.failure, bed.fail_at = "silence", [1]
        [error] = await bed.ask(b"lost", 0)
        assert (error.code in records.UNANSWERED, await bed.nodes()) == (True, [])


def test_a_device_that_stalls_holds_up_no_other_and_gets_no_old_round(within):
    @within
    async def _(bed):
        stalled, _ = await bed.device(0), await bed.device(1)
        await bed.run(**{"round-timeout": 2})
        stalled.silent = True
        for payload in (b"one", b"two"):
            error, reply = await bed.ask(payload, 0, 1)
            assert (error.code in records.UNANSWERED, reply) == (True, payload)
        assert stalled.requests == [b"one"]


def test_a_silent_device_costs_one_deadline_and_comes_back_when_it_is_heard(within, monkeypatch):
    monkeypatch.setattr(handshake, "PATIENCE_SECONDS", 2.0)

    @within
    async def _(bed):
        await bed.device(0, keep_alive=1)
        await bed.run(**{"round-timeout": 0.5})
        await bed.ask(b"first", 0)
        bed.failure, bed.fail_at = "silence", [1]
        await bed.ask(b"lost", 0)
        assert await bed.nodes() == []
        await until(lambda: bed.hub.members[0].is_available)
        assert await bed.nodes() == [0]


def test_a_restarted_device_is_met_anew_and_its_lost_request_is_not_awaited(within):
    @within
    async def _(bed):
        first = await bed.device(0)
        await bed.run()
        assert await bed.nodes() == [0]
        first.silent, asking = True, asyncio.create_task(bed.ask(b"lost", 0))
        await until(lambda: first.requests)
        first.task.cancel()
        second = await bed.device(0)
        assert (await asking)[0].code in records.UNANSWERED
        assert [await bed.nodes(), await bed.nodes()] == [[], [0]]
        assert (await bed.ask(b"new", 0), second.requests) == ([b"new"], [b"new"])


def test_an_oversized_reply_is_refused_before_it_has_arrived(within):
    @within
    async def _(bed):
        greedy, _ = await bed.device(0), await bed.device(1)
        await bed.run()
        await asyncio.to_thread(bed.grid.limit_replies, 4000)
        greedy.extra = bytes(20_000_000)
        error, reply = await bed.ask(b"x", 0, 1)
        assert (error.code, error.reason) == (
            records.REJECTED,
            "its reply has more than 4000 bytes",
        )
        assert reply == b"x"
        assert bed.carried < 50_000


def test_strangers_impostors_and_doubles_are_refused(within, made, monkeypatch):
    monkeypatch.setattr(handshake, "OPENING_SECONDS", 3.0)

    @within
    async def _(bed):
        await bed.device(0)
        await bed.run()
        own, foreign = identity_of(bed.folder / "device1"), identity_of(made[0] / "theirs/device1")
        for changes, kind, cause in [
            ({"shard": 0}, Refused, "its certificate is not that of shard 0"),
            ({"federation": "other"}, Refused, "another federation"),
            ({"tls": foreign.tls}, Refused, "does not have this federation's certificate"),
            ({"tls": [own.tls[0], *foreign.tls[1:]]}, Unreachable, "does not answer"),
            ({"tls": []}, Unreachable, "does not answer"),
        ]:
            with pytest.raises(kind, match=cause):
                await bed.link(1, **changes).link.check()
        with pytest.raises(Refused, match="another device is connected as shard 0"):
            await bed.link(0).link.check()
        keys = grpc.ssl_channel_credentials(*(path.read_bytes() for path in own.tls))
        for first, code in ((None, "DEADLINE_EXCEEDED"), (b"junk", "INVALID_ARGUMENT")):
            async with grpc.aio.secure_channel(bed.address, keys) as channel:
                call = channel.stream_stream(f"/{handshake.SERVICE}/{handshake.METHOD}")()
                await (call.write(first) if first else asyncio.sleep(0))
                assert (await call.code()).name == code
        assert await bed.ask(b"still here", 0) == [b"still here"]


def test_a_removed_device_is_cut_off_at_once_and_the_others_are_told(within):
    @within
    async def _(bed):
        removed, other = await bed.device(0), await bed.device(1)
        await bed.run()
        await asyncio.to_thread(membership.remove, bed.folder, 0)
        assert await bed.nodes() == [1]
        with pytest.raises(Refused, match="shard 0 has been removed"):
            await removed.task
        assert other.removed == b"[0]"
        [row], is_up = await asyncio.to_thread(status.devices, bed.folder)
        assert (row["node"], row["online"], is_up) == (1, True, True)


@pytest.mark.parametrize("size", [500, 30_000, 2_000_000])
def test_a_device_sits_out_before_it_exceeds_its_allowance(within, size):
    @within
    async def _(bed):
        device = await bed.device(0, limit=150_000)
        await bed.run()
        while isinstance(reply := (await bed.ask(os.urandom(size), 0))[0], bytes):
            pass
        assert "monthly-megabytes=0.15" in reply.reason
        assert await bed.nodes() == []
        assert "monthly-megabytes" in bed.hub.members[0].activity.note
        await asyncio.sleep(0.3)
        assert bed.carried < device.allowance.used <= 150_000
        assert len(device.requests) >= 60_000 // (2 * size + 400)
        assert Allowance(bed.folder / "device0/usage", 150_000).used >= device.allowance.used


@pytest.mark.parametrize("year", [1970, 2100])
def test_a_device_waits_for_its_clock_and_says_so(within, monkeypatch, caplog, year):
    clock = SimpleNamespace(**vars(time) | {"time": lambda: (year - 1970) * 31_557_600 + 1e6})
    monkeypatch.setattr(connection, "time", clock)
    caplog.set_level("INFO", "thinwire")

    @within
    async def _(bed):
        with pytest.raises(Refused, match="its clock is wrong") as refusal:
            await bed.link(0).link.check()
        joining = asyncio.create_task(bed.device(0))
        await until(lambda: f"it shows the year {year}" in caplog.text)
        assert (refusal.value.needs_user, bed.carried) == (False, 0)
        clock.time = time.time
        await joining


def test_the_command_finds_its_server_by_the_systems_resolver(made, thinwire, tmp_path):
    """Only that resolver takes 127.1 for 127.0.0.1, as only it knows mDNS."""
    folder = shutil.copytree(made[0] / "ours/device0", tmp_path / "device0")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        place = f"127.1:{listener.getsockname()[1]}"
        text = (folder / "device.toml").read_text().replace(f"127.0.0.1:{made[1]}", place)
        (folder / "device.toml").write_text(text)
        thinwire("device", "device0", "--check")
        listener.settimeout(60)
        with listener.accept()[0] as attempt:
            assert attempt.recv(1) == b"\x16"  # TLS begins.


def test_only_a_device_of_another_version_is_sent_the_servers_code(within):
    @within
    async def _(bed):
        same, older = await bed.device(0), await bed.device(1, version="0.0.9+00000000")
        await bed.run(own_code=lambda: {"fl_app/__init__.py": b"code"})
        assert await bed.ask(b"x", 0, 1) == [b"x", b"x"]
        assert (same.files, b"fl_app/__init__.py" in older.files[0]) == ([b""], True)
        rows, _ = await asyncio.to_thread(status.devices, bed.folder)
        assert rows[1]["version"] == "0.0.9+00000000"


def test_a_device_of_another_protocol_stays_connected_sits_out_and_is_named(within, monkeypatch):
    @within
    async def _(bed):
        current = await bed.device(0)
        await until(lambda: current.link._has_joined)
        with monkeypatch.context() as patch:
            patch.setattr(connection.pipe, "PROTOCOL", 1)
            older = await bed.device(1)
        await bed.run()
        assert await bed.nodes() == [0, 1]
        answer, error = await bed.ask(b"x", 0, 1)
        cause = "it speaks protocol 1, and the server 2; upgrade thinwire on it"
        assert (answer, error.reason, older.files) == (b"x", cause, [])
        rows, _ = await asyncio.to_thread(status.devices, bed.folder)
        assert (rows[1]["online"], rows[1]["note"]) == (True, cause)


def test_a_rollback_takes_few_bytes_and_reaches_an_offline_device_when_it_returns(within):
    @within
    async def _(bed):
        shelves = [Shelf(bed.folder / f"device{shard}") for shard in (0, 1)]
        with Trail.changing(bed.folder / "server", "default") as trail:
            for number in (1, 2):
                known = {"run": "", "key": "", "made": "", "first_checksum": 0, "settings": {}}
                trail.versions.append(Entry(number=number, status="released", base=0, **known))
                for shelf in shelves:
                    switch(shelf, number)

        def connect(shard):
            device = bed.link(shard)
            device.link._receiver = TrainingProcess(shelves[shard].device / "state", {})
            bed.tasks.append(asyncio.create_task(device.link.serve(device.stop)))

        connect(0)
        await until(lambda: bed.hub.members[0].activity.report.models)
        before = bed.carried
        said = await asyncio.to_thread(models.rollback, bed.folder, None, None)
        assert said == "default is rolled back to version 1."
        assert 0 < bed.carried - before < 600
        assert [shelf.in_use().number for shelf in shelves] == [1, 2]
        connect(1)
        await until(lambda: shelves[1].in_use().number == 1)
        assert (shelves[1].device / "model.keras").read_text() == "1"
