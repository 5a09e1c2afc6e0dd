"""A device's end of the link: it connects, keeps the connection alive, and connects again."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, NoReturn, Protocol

import grpc
from pydantic import BaseModel, ValidationError

from fl_app.federation import pipe
from thinwire.device.allowance import Allowance
from thinwire.stream import handshake
from thinwire.stream.counters import PACKET_HEADERS, SocketCounter
from thinwire.stream.delivery import ProtocolError
from thinwire.stream.handshake import Hello, Welcome
from thinwire.stream.session import Kind, Session, StreamMessage, first_to_end

_TICK_SECONDS = 1.0
_CONNECT_SECONDS = 10.0
"""An attempt with no TCP connection by then is given up, since TCP's own pauses keep doubling."""
_LEAVE_SECONDS = 3.0
_WAIT_SHARE = 0.05
"""The pause between two attempts to connect, as a share of the time that the link has been down."""
_UNSEEN_BYTES = 600
"""What is charged for packets that no counter shows: those of an attempt, and of closing."""
_FAILED_TLS_BYTES = 8000
_NO_CONNECTION = ("connection refused", "resol", "no route", "unreachable")
"""gRPC's words for an attempt that has not come as far as TLS."""
_CHANNEL = {
    "grpc.enable_http_proxy": 0,
    "grpc.use_local_subchannel_pool": 1,
    **pipe.PATIENT_TLS,
}
_FINAL = (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.FAILED_PRECONDITION)
_log = logging.getLogger("thinwire")


class Identity(BaseModel, frozen=True):
    """Who a device is, and where its server is. `tls` is the files of `tls_files`."""

    federation: str
    shard: int
    server: str
    tls: list[Path] = []
    keep_alive: float = 0
    version: str = ""
    valid: tuple[float, float] | None = None
    """The first and the last time at which TLS accepts the federation's certificates."""

    def clock_problem(self) -> str:
        """Return what is wrong with the device's clock, if TLS would fail because of it."""
        now = time.time()
        if not self.valid or self.valid[0] <= now <= self.valid[1]:
            return ""
        expired = ", or the certificates have expired" if now > self.valid[1] else ""
        return f"its clock is wrong{expired}: it shows the year {time.gmtime(now).tm_year}"


class Refused(Exception):
    """The device cannot join. With `needs_user`, waiting will not help."""

    def __init__(self, cause: str, *, needs_user: bool) -> None:
        super().__init__(cause)
        self.needs_user = needs_user


class Unreachable(Exception):
    """The server does not answer, or the connection has broken."""


class Receiver(Protocol):
    """The part of a device that does what the server asks."""

    app: str
    """A hash of the run's files that it holds."""

    def deliver(self, message: StreamMessage, link: "DeviceLink") -> None:
        """Take a message, without blocking."""

    def report(self) -> bytes:
        """Return what `thinwire status` is to show of the device."""

    def restart(self) -> None:
        """Forget all requests: the server has."""

    def cut_off(self, shards: list[int]) -> None:
        """Have no more to do with these shards."""


class DeviceLink:
    """Keeps a session with the server, within the device's `allowance`."""

    def __init__(self, identity: Identity, allowance: Allowance, receiver: Receiver) -> None:
        self._identity, self._allowance, self._receiver = identity, allowance, receiver
        self._keep_alive = identity.keep_alive or handshake.GRACE_SECONDS
        self._has_joined = self._was_up = self._is_welcome = False
        self._said = self._mismatch = ""
        self._start_session("")

    def _start_session(self, name: str) -> None:
        self._session, self._id = Session(self._announced), name
        self._reply: StreamMessage | None = None
        self._declined = False
        self._reported = b""

    def report(self) -> None:
        """Send the receiver's report, unless the server has it."""
        report = self._receiver.report()
        if self._id and not self._mismatch and report != self._reported:
            self._reported = report
            self._session.send(StreamMessage(Kind.REPORT, head=report))

    def reply(self, message: StreamMessage) -> None:
        """Send a reply, if the allowance has room for it."""
        self.report()
        self._announced(len(message.body))
        if not self._declined:
            self._reply = message
            self._session.send(message)

    def _announced(self, size: int) -> None:
        if size and not self._declined and not self._allowance.fits(size):
            cause = f"a message of {size / 1e6:.2f} MB does not fit: {self._allowance}"
            _log.warning("Sitting out this run, since %s.", cause)
            self._declined = True
            self._session.send(StreamMessage(Kind.DECLINE, head=cause.encode()))
            self._receiver.deliver(StreamMessage(Kind.END), self)

    def _deliver(self, message: StreamMessage) -> None:
        if message.kind == Kind.END:
            self._declined = False
            self._withdraw_reply()
        if message.kind == Kind.START and self._mismatch:
            self._declined = True
            self._session.send(StreamMessage(Kind.DECLINE, head=self._mismatch.encode()))
        if not (self._declined and message.kind in (Kind.START, Kind.REQUEST)):
            self._receiver.deliver(message, self)

    def _withdraw_reply(self) -> None:
        if self._reply:
            self._session.cancel(self._reply)
        self._reply = None

    async def check(self) -> None:
        """Ask the server whether this device may join. Raise `Refused` or `Unreachable` if not."""
        if not self._allowance.fits():
            raise Refused(f"it sits out this month: {self._allowance}", needs_user=False)
        if problem := self._identity.clock_problem():
            raise Refused(problem, needs_user=False)
        async with self._connected(only_check=True) as (_, welcome, _):
            if cause := handshake.mismatch(pipe.PROTOCOL, welcome.protocol):
                raise Refused(cause, needs_user=False)

    async def serve(self, stop: asyncio.Event) -> None:
        """Stay connected until `stop` is set. Raise `Refused` if trying again is of no use."""
        down_since = time.monotonic()
        while not stop.is_set():
            pause, self._was_up = _TICK_SECONDS, False
            self._allowance.renew()
            if problem := self._identity.clock_problem():
                self._say(f"Waiting, since {problem}.")
            elif not self._allowance.fits():
                self._say(f"Sitting out until next month, since {self._allowance}.")
            else:
                await self._try(stop)
                down_since = time.monotonic() if self._was_up else down_since
                pause = min(max(_WAIT_SHARE * (time.monotonic() - down_since), 1), self._keep_alive)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), pause * random.uniform(0.5, 1))

    async def _try(self, stop: asyncio.Event) -> None:
        try:
            await first_to_end(self._converse(stop), _some_time_after(stop))
        except Refused as error:
            if error.needs_user or not self._has_joined:
                raise
            self._say(f"Trying again, since {error}")
        except Unreachable as error:
            if not self._said.startswith("Trying"):
                self._say(f"Trying again, since {error}")

    def _say(self, text: str) -> None:
        if text != self._said:
            _log.info(text)
        self._said = text

    async def _converse(self, stop: asyncio.Event) -> None:
        async with self._connected() as (call, welcome, count):
            if welcome.session != self._id:
                self._start_session(welcome.session)
                self._receiver.restart()
            self._receiver.cut_off(welcome.removed)
            self._session.delivery.resume(welcome.received, self._allowance.max_window)
            self._keep_alive, self._has_joined = welcome.keep_alive, True
            self._mismatch = handshake.mismatch(pipe.PROTOCOL, welcome.protocol)
            self._say(
                f"Sitting out, since {self._mismatch}."
                if self._mismatch
                else "Connected. Waiting for runs."
            )
            self.report()
            began, spent = time.monotonic(), asyncio.Event()

            def count_and_check() -> None:
                count()
                if not self._allowance.fits():
                    spent.set()

            carrying = self._session.carry(call.read, call.write, self._deliver, count_and_check)
            try:
                await first_to_end(carrying, self._watch(stop, spent, count_and_check))
            finally:  # A connection that keeps breaking at once must back off too.
                self._was_up = time.monotonic() - began > _LEAVE_SECONDS

    async def _watch(self, stop: asyncio.Event, spent: asyncio.Event, count: Any) -> None:
        """Return once the device has left its session, or raise `Unreachable`."""
        session = self._session
        await first_to_end(self._keep_connected(count), stop.wait(), spent.wait())
        cause = f"it sits out this month: {self._allowance}" if spent.is_set() else ""
        self._withdraw_reply()
        session.send(StreamMessage(Kind.LEAVE, head=cause.encode()))
        self._id = ""
        self._receiver.deliver(StreamMessage(Kind.END), self)
        await asyncio.sleep(_LEAVE_SECONDS)  # The server closes the connection sooner.

    async def _keep_connected(self, count: Any) -> None:
        """Ping when the link has been quiet. Return if a new month ends its sitting out."""
        session = self._session
        while not (self._allowance.renew() and self._declined):
            await asyncio.sleep(_TICK_SECONDS)
            count()
            self.report()
            if session.is_awaiting and session.delivery.silence > handshake.PATIENCE_SECONDS:
                raise Unreachable(f"the server {self._identity.server} does not answer")
            if not session.is_awaiting and session.delivery.silence >= self._keep_alive:
                session.ping()

    @contextlib.asynccontextmanager
    async def _connected(self, only_check: bool = False) -> AsyncIterator[tuple[Any, Welcome, Any]]:
        """Give the open stream, the server's welcome, and a function that counts its bytes."""
        identity, allowance = self._identity, self._allowance
        port = int(identity.server.rpartition(":")[2])
        counter = SocketCounter(lambda _, found: found == port)

        def count() -> None:
            size, packets = counter.take()
            allowance.charge(size + PACKET_HEADERS * packets)

        hello = Hello(
            format=handshake.FORMAT,
            federation=identity.federation,
            shard=identity.shard,
            only_check=only_check,
            session=self._id,
            received=self._session.delivery.received,
            keep_alive=identity.keep_alive,
            max_window=allowance.max_window,
            used=allowance.used,
            app=self._receiver.app,
            protocol=pipe.PROTOCOL,
            version=identity.version,
        )
        allowance.charge(_UNSEEN_BYTES)
        self._is_welcome = False
        async with self._channel() as channel:
            call = channel.stream_stream(f"/{handshake.SERVICE}/{handshake.METHOD}")()
            try:
                answer = await _greeted(call, hello, counter)
                self._is_welcome = True
                yield call, Welcome.model_validate_json(answer), count
            except (grpc.RpcError, asyncio.InvalidStateError):
                self._fail(await call.code(), await call.details())
            except TimeoutError:
                raise Unreachable(f"the server {identity.server} does not answer") from None
            except (ProtocolError, ValidationError) as error:
                self._id = ""
                cause = error if isinstance(error, ProtocolError) else "its welcome cannot be read"
                raise Unreachable(f"{identity.server} broke the protocol: {cause}") from None
            finally:
                count()
                counter.discard_on_close()

    def _channel(self) -> Any:
        target = f"dns:///{self._identity.server}"
        options = list((handshake.GRPC_OPTIONS | _CHANNEL).items())
        if not (files := self._identity.tls):
            return grpc.aio.insecure_channel(target, options)
        credentials = grpc.ssl_channel_credentials(*(path.read_bytes() for path in files))
        return grpc.aio.secure_channel(target, credentials, options)

    def _fail(self, code: Any, details: str) -> NoReturn:
        server = self._identity.server
        text = "".join(c for c in details.rpartition("last error: ")[2][:200] if c.isprintable())
        if code in _FINAL or code is grpc.StatusCode.ALREADY_EXISTS:
            raise Refused(f"the server refuses this device: {text}", needs_user=code in _FINAL)
        if not (self._is_welcome or any(words in details.lower() for words in _NO_CONNECTION)):
            self._allowance.charge(_FAILED_TLS_BYTES)
        if "CERTIFICATE_VERIFY_FAILED" in details or "verification" in details.lower():
            cause = f"{server} does not have this federation's certificate ({text})"
            raise Refused(cause, needs_user=not self._has_joined)
        raise Unreachable(f"the server {server} does not answer: {text}")


async def _greeted(call: Any, hello: Hello, counter: SocketCounter) -> bytes:
    """Send the hello, and return the answer."""

    async def greet() -> Any:
        await call.write(handshake.as_bytes(hello))
        return await call.read()

    greeting = asyncio.create_task(greet())
    try:
        await asyncio.wait([greeting], timeout=_CONNECT_SECONDS)
        if not (counter.find() or greeting.done()):
            raise TimeoutError
        answer = await asyncio.wait_for(greeting, handshake.OPENING_SECONDS)
    finally:
        greeting.cancel()
    if not isinstance(answer, bytes):
        raise grpc.RpcError
    return answer


async def _some_time_after(event: asyncio.Event) -> None:
    await event.wait()
    await asyncio.sleep(_LEAVE_SECONDS)
