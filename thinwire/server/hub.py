"""The server's end of the device link: it admits devices, and carries their connections."""

import asyncio
import contextlib
import json
import logging
import time
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import grpc
from pydantic import ValidationError

from fl_app.federation import trail
from fl_app.federation.folders import PUBLIC_KEYS, ServerSettings, node_name
from fl_app.federation.pipe import PROTOCOL
from fl_app.grids.hub_client import Result
from fl_app.shelf import MODELS, ORDERS_BY_NAME
from thinwire.server import status
from thinwire.server.member import Activity, Member
from thinwire.stream import handshake
from thinwire.stream.counters import SocketCounter, plain_host
from thinwire.stream.delivery import ProtocolError
from thinwire.stream.handshake import Hello, Welcome
from thinwire.stream.session import Kind, StreamMessage
from thinwire_link.common.errors import InputError

_TICK_SECONDS, _SAVE_SECONDS = 0.5, 60.0
_PROBE_SECONDS = 10.0
"""How long a connected device has to answer, before another holder of its key takes its place."""
_MAX_HELLO = 1024
_Code = grpc.StatusCode
_log = logging.getLogger("thinwire")


class _Refusal(Exception):
    """A connection is refused, with a gRPC code and a cause."""


class Hub:
    """The `members` of the federation in a server's `folder`, whether they are connected or not."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._stamp = folder, (0, 0)
        self.members: dict[int, Member] = {}
        self.shut_out: list[int] = []
        self._saved = status.read_activity(folder)
        self._trail_stamps: list[int] = []
        self._orders: StreamMessage | None = None
        self.settings = ServerSettings.read(folder)
        self.reload()

    def reload(self) -> None:
        """Follow the folder, if its devices or its models' versions have changed."""
        self._reload_members()
        try:
            stamps = [
                path.stat().st_ino + path.stat().st_mtime_ns
                for path in self.folder.glob(f"{MODELS}/*/{trail.FILE}")
            ]
            if stamps != self._trail_stamps:
                self._trail_stamps = stamps
                self._give_orders()
        except (InputError, OSError) as error:
            _log.warning("The devices' models stay as they were: %s", error)

    def _give_orders(self) -> None:
        orders = {each.name: each.orders for each in trail.Trail.all_of(self.folder)}
        head = ORDERS_BY_NAME.dump_json(orders, exclude_defaults=True)
        if not self._orders or head != self._orders.head:
            self._orders = StreamMessage(Kind.ORDERS, head=head)
            for member in self.members.values():
                member.tell(self._orders)

    def _reload_members(self) -> None:
        try:
            paths = (self.folder / ServerSettings.FILE, self.folder / PUBLIC_KEYS)
            file, keys = (path.stat().st_mtime_ns if path.exists() else 0 for path in paths)
            if (file, keys) == self._stamp:
                return
            self._stamp, self.settings = (file, keys), ServerSettings.read(self.folder)
        except (InputError, OSError) as error:
            _log.warning("The settings stay as they were: %s", error)
            return
        for shard in range(self.settings.nodes):
            if shard not in self.members:
                self.members[shard] = Member(shard, self._saved.get(shard, Activity()))
        before, self.shut_out = self.shut_out, self.settings.shut_out(self.folder)
        if self.shut_out != before:
            news = StreamMessage(Kind.REMOVED, head=json.dumps(self.shut_out).encode())
            for member in self.members.values():
                if member.shard in self.shut_out:
                    member.drop()
                elif member.session:
                    member.session.send(news)

    async def keep_time(self) -> None:
        """Look after the members' deadlines, and save their activity. This sends no poll."""
        next_save = time.monotonic() + _SAVE_SECONDS
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self.reload()
            now = time.monotonic()
            for member in self.members.values():
                if member.tick(now):
                    _log.info("Device %d is offline.", member.shard)
            if now > next_save:
                next_save = now + _SAVE_SECONDS
                self.save()

    def activity(self) -> dict[int, Activity]:
        """Return each device's activity up to this moment."""
        now = time.monotonic()
        for member in self.members.values():
            member.tick(now)
            member.count()
        return {shard: member.activity for shard, member in self.members.items()}

    def save(self) -> None:
        """Write the activity, for `thinwire status` while the server is down."""
        with contextlib.suppress(OSError):
            status.write_activity(self.folder, self.activity())

    async def connect(self, _: Any, call: Any) -> None:
        """Serve one stream: this is the gRPC method."""
        try:
            hello = await self._hello(call)
            member = await self._admitted(hello, call.peer_identities() or ())
        except _Refusal as refusal:
            _log.warning("Refused %s: %s.", unquote(call.peer()), refusal.args[1])
            await call.abort(*refusal.args)
        keep_alive = hello.keep_alive or self.settings.keep_alive
        if hello.only_check:
            await call.write(handshake.as_bytes(Welcome(keep_alive=keep_alive, protocol=PROTOCOL)))
            return
        if not (member.session and hello.session == member.name):
            member.new_session(hello)
            if self._orders:
                member.tell(self._orders)
            hello = hello.model_copy(update={"received": 0})
            _log.info("Device %d is online.", member.shard)
        elif member.connection:
            member.count()
            member.connection.cancel()
        member.keep_alive = keep_alive
        member.connection = task = asyncio.create_task(self._carry(member, hello, call))
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            if member.connection is task:
                member.count()
                member.connection, member.disconnected = None, time.monotonic()

    async def _hello(self, call: Any) -> Hello:
        try:
            async with asyncio.timeout(handshake.OPENING_SECONDS):
                data = await call.read()
            if not isinstance(data, bytes) or len(data) > _MAX_HELLO:
                raise _Refusal(_Code.INVALID_ARGUMENT, "its first message is no hello")
            return Hello.model_validate_json(data)
        except TimeoutError:
            raise _Refusal(_Code.DEADLINE_EXCEEDED, "it has sent nothing") from None
        except ValidationError:
            raise _Refusal(_Code.INVALID_ARGUMENT, "its first message is no hello") from None

    async def _admitted(self, hello: Hello, names: Any) -> Member:
        member = self._member(hello, names)
        if (session := member.session) and member.connection and hello.session != member.name:
            heard, deadline = session.delivery.heard, time.monotonic() + _PROBE_SECONDS
            session.ping()
            while member.connection and time.monotonic() < deadline:
                await asyncio.sleep(0.05)
                if member.session and member.session.delivery.heard != heard and member.connection:
                    cause = f"another device is connected as shard {hello.shard}"
                    raise _Refusal(_Code.ALREADY_EXISTS, cause)
        return self._member(hello, names)

    def _member(self, hello: Hello, names: Any) -> Member:
        self.reload()
        shard, settings = hello.shard, self.settings
        if hello.format != handshake.FORMAT:
            raise _Refusal(_Code.FAILED_PRECONDITION, "it has another version of thinwire")
        causes = {
            "it has the folder of another federation": hello.federation != settings.id,
            f"its certificate is not that of shard {shard}": settings.secure
            and node_name(shard).encode() not in names,
            f"the federation has no shard {shard}": shard >= settings.nodes,
            f"shard {shard} has been removed from the federation": shard in self.shut_out,
        }
        for cause in (cause for cause, holds in causes.items() if holds):
            raise _Refusal(_Code.PERMISSION_DENIED, cause)
        return self.members[shard]

    async def _carry(self, member: Member, hello: Hello, call: Any) -> None:
        if not (session := member.session):
            return
        host, _, port = unquote(call.peer()).partition(":")[2].rpartition(":")
        peer = plain_host(host), int(port)
        member.counter = SocketCounter(lambda *found: found == peer)
        member.counter.find()
        member.activity.add(0)
        member.activity.bytes = max(member.activity.bytes, hello.used)
        welcome = Welcome(
            keep_alive=member.keep_alive,
            session=member.name,
            received=session.delivery.received,
            removed=self.shut_out,
            protocol=PROTOCOL,
        )
        try:
            session.delivery.resume(hello.received, hello.max_window)
            await call.write(handshake.as_bytes(welcome))
            await session.carry(call.read, call.write, member.receive, member.count)
        except ProtocolError as error:
            _log.warning("Device %d is cut off: %s.", member.shard, error)
            member.drop(Result.REJECTED, str(error))
        except (grpc.RpcError, grpc.aio.BaseError):
            pass  # The connection has broken, and the device will make another.
