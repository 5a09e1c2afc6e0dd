"""The process that trains on a device. It exists only during a run, so an idle device is small."""

import asyncio
import contextlib
import hashlib
import json
import logging
import re
import shutil
import socket
import sys
import zipfile
import zlib
from pathlib import Path
from typing import Any

from fl_app import atomic
from fl_app.federation import pipe
from fl_app.federation.device_report import HEALTH, DeviceReport
from fl_app.shelf import ORDERS_BY_NAME, Shelf
from thinwire.device import trainer
from thinwire.device.connection import DeviceLink
from thinwire.stream.session import Kind, StreamMessage

_FINISH_SECONDS = 30
_ORPHAN_SECONDS = 3600
"""How long a trainer waits for its run to be resumed, once a restarted server has forgotten it."""
_DATA_FILE = re.compile(rf"{pipe.PARCEL}/[a-z]+")
_MOST_FILE_BYTES = 1 << 26
_ENDED = b"its trainer ended; the system may have ended it for lack of memory"
_log = logging.getLogger("thinwire")


def digest(app: bytes) -> str:
    """Return the hash by which both ends know a run's files."""
    return hashlib.sha256(app).hexdigest()[:16] if app else ""


class TrainingProcess:
    """Hands the server's requests to a process of `trainer.py`, and its replies to the link.

    The process outlives a restart of the server, if the run is then resumed.

    Args:
        state: The folder for what the device writes.
        node_config: What the ClientApp is told of this device.
        runs_code: Whether it takes code among the files that a run sends.
    """

    def __init__(self, state: Path, node_config: dict[str, Any], runs_code: bool = False) -> None:
        self._state, self._node_config, self._runs_code = state, node_config, runs_code
        self._archive = state / "app.zip"
        self.app = digest(self._archive.read_bytes()) if self._archive.exists() else ""
        self._inbox: asyncio.Queue[StreamMessage] = asyncio.Queue()
        self._start: dict[str, Any] = {}
        self._running: tuple[asyncio.subprocess.Process, asyncio.StreamWriter] | None = None
        self._reader: asyncio.Task[None] | None = None
        self._awaited: tuple[int, int, DeviceLink] | None = None
        self._requests, self._is_orphan = 0, False
        self._report = b""
        self._reported_at = -1

    @property
    def is_running(self) -> bool:
        """Whether there is a trainer."""
        return self._running is not None

    def deliver(self, message: StreamMessage, link: DeviceLink) -> None:
        """Queue a message for `serve`."""
        if message.kind == Kind.REMOVED:
            return self.cut_off(json.loads(message.head))
        if message.kind == Kind.ORDERS:
            return self._obey(message.head)
        if message.kind == Kind.REQUEST:  # Its number may be used again after a `restart`.
            self._requests += 1
            self._awaited = self._requests, message.number, link
            message = StreamMessage(message.kind, self._requests, message.head, message.body)
        else:
            self._awaited, self._is_orphan = None, False
        return self._inbox.put_nowait(message)

    def _obey(self, orders: bytes) -> None:
        try:
            for name, own in ORDERS_BY_NAME.validate_json(orders).items():
                Shelf(self._state.parent, name).obey(own)
        except (OSError, ValueError) as error:
            _log.warning("The models in use stay as they were: %s", error)
        self._reported_at = -1

    def report(self) -> bytes:
        """Return the `DeviceReport`. It is made anew after orders, and after a look at the log."""
        health = self._state.parent / HEALTH
        stamp = health.stat().st_mtime_ns if health.exists() else 0
        if stamp != self._reported_at:
            self._reported_at = stamp
            found = DeviceReport.of(self._state.parent)
            self._report = found.model_dump_json(exclude_defaults=True).encode()
        return self._report

    def restart(self) -> None:
        """Drop the reply that is under way."""
        self._awaited, self._is_orphan = None, True
        self._inbox.put_nowait(StreamMessage(0))  # So that `serve` starts counting.

    def cut_off(self, shards: list[int]) -> None:
        """Leave the removed shards where the peer links look for them."""
        path, text = self._state / pipe.REMOVED, json.dumps(shards)
        if shards and not (path.exists() and path.read_text() == text):
            with atomic.replacing(path) as draft:
                draft.write_text(text)

    async def serve(self) -> None:
        """Work through the messages, until cancelled."""
        while True:
            try:
                async with asyncio.timeout(_ORPHAN_SECONDS if self._is_orphan else None):
                    message = await self._inbox.get()
            except TimeoutError:
                message = StreamMessage(Kind.END)
            try:
                await self._handle(message)
            except OSError as error:
                _log.warning("The trainer cannot be started: %s", error)
                self._answer(Kind.FAILURE, f"its trainer cannot be started: {error}".encode())
            del message

    async def _handle(self, message: StreamMessage) -> None:
        if message.kind == Kind.START:
            start = json.loads(message.head)
            if any(start[key] != self._start.get(key) for key in ("key", "app")):
                await self.finish()
                _log.info("A run has started.")
            self._start = start
            if message.body:
                with atomic.replacing(self._archive) as draft:
                    draft.write_bytes(message.body)
                self.app = digest(message.body)
            self._send_settings() if self._running else await self._launch()
        elif message.kind == Kind.REQUEST and self._start:
            if not self._running:
                await self._launch()
            self._write(message.number, message.head, message.body)
        elif message.kind == Kind.END:
            await self.finish()

    async def _launch(self) -> None:
        shutil.rmtree(folder := self._state / "app", ignore_errors=True)
        folder.mkdir()
        if self._start["app"]:
            if self._start["app"] != self.app:
                raise OSError(f"{self._archive} could not be written")
            self._unpack(folder)
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", trainer.__file__, str(theirs.fileno()), str(folder)]
            process = await asyncio.create_subprocess_exec(
                *command, pass_fds=[theirs.fileno()], cwd=folder, start_new_session=True
            )
        reader, writer = await asyncio.open_unix_connection(sock=ours, limit=1 << 20)
        self._running = process, writer
        self._reader = asyncio.create_task(self._read(reader, writer))
        self._send_settings()

    def _unpack(self, folder: Path) -> None:
        """Write the run's files, or raise `OSError` if the device does not take them."""
        try:
            with zipfile.ZipFile(self._archive) as archive:
                code = [name for name in archive.namelist() if not _DATA_FILE.fullmatch(name)]
                if code and not self._runs_code:
                    cause = f"the run sends code, and the device {pipe.TO_ACCEPT_CODE}"
                    raise PermissionError(f"{cause} (the code is in {code[0][:60]})")
                if sum(file.file_size for file in archive.infolist()) > _MOST_FILE_BYTES:
                    raise OSError(f"the run's files have over {_MOST_FILE_BYTES >> 20} MB")
                archive.extractall(folder)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError):
            raise OSError("the run's files are damaged") from None

    def _send_settings(self) -> None:
        node = self._node_config | {"files": str(self._state / "app")}
        self._write(pipe.SETTINGS, json.dumps(self._start | {"node": node}).encode())

    def _write(self, number: int, head: bytes = b"", body: bytes = b"") -> None:
        assert self._running
        for part in (pipe.HEADER.pack(number, len(head), len(body)), head, body):
            self._running[1].write(part)

    async def _read(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, OSError), contextlib.closing(writer):
            while True:
                number, *sizes = pipe.HEADER.unpack(await reader.readexactly(pipe.HEADER.size))
                parts = [await reader.readexactly(size) for size in sizes]
                if self._awaited and self._awaited[0] == number:
                    self._answer(Kind.REPLY, *parts)
                del parts
        if self._running and self._running[1] is writer:
            self._running = None
            self._answer(Kind.FAILURE, _ENDED)

    def _answer(self, kind: Kind, head: bytes, body: bytes = b"") -> None:
        if awaited := self._awaited:
            self._awaited = None
            awaited[2].reply(StreamMessage(kind, awaited[1], head, body))

    async def finish(self) -> None:
        """Have the trainer save its state, and end."""
        self._start, self._is_orphan = {}, False
        if not self._running:
            return
        self._write(pipe.FINISH)
        (process, _), self._running = self._running, None
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), _FINISH_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
        _log.info("The run has ended.")
