"""Answers the calls of a `HubClient`: those of a run, and of `thinwire status`."""

import asyncio
import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

from fl_app.grids import hub_client
from fl_app.grids.hub_client import Answer, RunStart
from thinwire.server.hub import Hub
from thinwire.server.member import ActiveRun, Member


class HubService:
    """One client's calls. Its run ends when it disconnects, however that comes about."""

    def __init__(self, hub: Hub, runs: list[ActiveRun]) -> None:
        self._hub, self._runs = hub, runs
        self._run: ActiveRun | None = None
        self._members: dict[int, Member] = {}

    async def begin(self, start: RunStart) -> None:
        """Start a run on the devices of its shards. The caller holds the federation's lock."""
        self._hub.reload()
        while self._runs:  # The last run's process has ended, and that is about to be noticed.
            await asyncio.sleep(0.01)
        self._runs.append(run := ActiveRun(start))
        self._run, self._members = run, {n: self._hub.members[n] for n in range(len(start.apps))}
        for member in self._hub.members.values():
            member.count()
        for member in self._members.values():
            member.join(run)

    async def change_settings(self, settings: dict[str, Any]) -> None:
        """Give the devices of this client's run other settings."""
        assert self._run
        self._run.start = dataclasses.replace(self._run.start, settings=settings)
        for member in self._members.values():
            member.join(self._run)

    async def end(self) -> None:
        """End this client's run, if it has one."""
        if self._run:
            for member in self._members.values():
                member.leave()
            self._runs.clear()
        self._run, self._members = None, {}

    async def limit(self, max_reply: int) -> None:
        """Set the most bytes that a reply's body may have."""
        for member in self._members.values():
            member.max_reply = max_reply

    async def shards(self) -> list[int]:
        """Return the shards in the run. One that has restarted is left out once, to be met anew."""
        for member in self._members.values():
            member.tick(time.monotonic())
            member.is_listed = member.is_available and not member.has_restarted
            member.has_restarted = False
        return [shard for shard, member in self._members.items() if member.is_listed]

    async def push(self, shard: int, number: int, head: bytes, body: bytes, life: float) -> None:
        """Queue a request, which has `life` seconds to be answered."""
        self._members[shard].request(number, head, body, life)

    async def pull(self, seconds: float) -> list[Answer]:
        """Return the new answers, after waiting up to `seconds` for one."""
        run = self._runs[0]
        if seconds and not run.answers:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(run.news.wait(), seconds)
        run.news.clear()
        answers, run.answers = run.answers, []
        return answers

    async def link_bytes(self) -> int:
        """Return what the run's connections have carried since the last call."""
        run = self._runs[0]
        for member in self._members.values():
            member.count()
        size, run.link_bytes = run.link_bytes, 0
        return size

    async def trained(self, server_round: int, shards: list[int]) -> None:
        """Note the last round in which these shards have trained."""
        for shard in shards:
            self._members[shard].activity.round = server_round

    async def refused(self, shard: int, cause: str) -> None:
        """Note why a shard sits out the run."""
        self._members[shard].activity.note = cause

    async def of_other_versions(self, version: str) -> set[int]:
        """Return the shards that are not known to have this version of thinwire."""
        self._hub.reload()
        return {n for n, member in self._hub.members.items() if member.activity.version != version}

    async def status(self) -> tuple[dict[int, dict[str, Any]], list[int]]:
        """Follow the folder, and return each shard's activity, and the connected shards."""
        self._hub.reload()
        activity = {shard: each.model_dump() for shard, each in self._hub.activity().items()}
        return activity, [shard for shard, member in self._hub.members.items() if member.connection]


@contextlib.contextmanager
def serving(hub: Hub) -> Iterator[None]:
    """Within the block, take calls on the folder's socket, and run them in the current loop."""
    loop, runs = asyncio.get_running_loop(), list[ActiveRun]()

    def answer(connection: Connection) -> None:
        service = HubService(hub, runs)

        def call(name: str, arguments: tuple) -> Any:
            work = getattr(service, name)(*arguments)
            return asyncio.run_coroutine_threadsafe(work, loop).result()

        with connection, contextlib.suppress(EOFError, OSError, RuntimeError):
            try:
                while True:
                    connection.send(call(*connection.recv()))
            finally:
                if loop.is_running():
                    call("end", ())

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                connection = Connection(listener.accept()[0].detach())
                threading.Thread(target=answer, args=(connection,), daemon=True).start()

    with hub_client.listening(hub.folder) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield
