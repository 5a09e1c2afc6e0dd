"""One device as the server sees it: its session, its requests, and what it has used."""

import asyncio
import secrets
import time
from collections import deque
from dataclasses import dataclass, field

from pydantic import BaseModel, ValidationError

from fl_app.federation.device_report import DeviceReport
from fl_app.federation.pipe import PROTOCOL
from fl_app.grids.hub_client import Answer, Result, RunStart
from thinwire.device.allowance import this_month
from thinwire.device.training_process import digest
from thinwire.stream import handshake
from thinwire.stream.counters import PACKET_HEADERS, SocketCounter
from thinwire.stream.delivery import ProtocolError
from thinwire.stream.session import Kind, Session, StreamMessage
from thinwire_link.common.errors import one_line


class Activity(BaseModel):
    """What `thinwire status` shows of a device. The server keeps it across restarts."""

    last_seen: float | None = None
    round: int | None = None
    month: str = ""
    bytes: int = 0
    note: str = ""
    version: str = ""
    report: DeviceReport = DeviceReport()

    def add(self, size: int) -> None:
        """Count bytes, from 0 if a new month has begun."""
        if (month := this_month()) != self.month:
            self.month, self.bytes = month, 0
        self.bytes += size


@dataclass
class ActiveRun:
    """The run that is using the federation, and the answers that it has not fetched yet."""

    start: RunStart
    answers: list[Answer] = field(default_factory=list)
    news: asyncio.Event = field(default_factory=asyncio.Event)
    link_bytes: int = 0


@dataclass(eq=False)
class _Request:
    message: StreamMessage
    deadline: float
    is_answered: bool = False


class Member:
    """A device. It is sent one request at a time, so that those which expire are never sent."""

    def __init__(self, shard: int, activity: Activity) -> None:
        self.shard, self.activity = shard, activity
        self.session: Session | None = None
        self.name = self.app = ""
        self.mismatch = ""
        """Why it takes part in no run, if it has another protocol."""
        self.connection: asyncio.Task[None] | None = None
        self.counter: SocketCounter | None = None
        self.keep_alive = self.disconnected = self._missed = 0.0
        self.max_reply = 0
        self.is_listed = self.has_restarted = False
        self._run: ActiveRun | None = None
        self._start: StreamMessage | None = None
        self._waiting: deque[_Request] = deque()
        self._current: _Request | None = None

    @property
    def takes_part(self) -> bool:
        """Whether it has been sent the run's start, and has neither declined nor gone."""
        return self._start is not None

    @property
    def is_available(self) -> bool:
        """Whether it takes part, and has been heard since it last missed a deadline."""
        is_asked = self._start or self.mismatch  # The run is to hear of a mismatch.
        return bool(is_asked and self.session and self.session.delivery.heard > self._missed)

    def new_session(self, hello: handshake.Hello) -> None:
        """Begin a session. What the last one left unanswered is lost."""
        self.drop()
        self.session = Session(self._announced)
        self.name = secrets.token_hex(6)
        self.app = hello.app
        self.has_restarted = self.is_listed
        self.mismatch = self.activity.note = handshake.mismatch(hello.protocol, PROTOCOL)
        self.activity.version = one_line(hello.version)
        if self._run:
            self.join(self._run)

    def drop(self, result: Result = Result.LOST, cause: str = "") -> None:
        """End the session and its connection, and answer its requests with a `result`."""
        self._withdraw(result, cause)
        self.count()
        if self.connection:
            self.connection.cancel()
        self.session, self.connection, self.counter, self.name = None, None, None, ""

    def join(self, run: ActiveRun) -> None:
        """Make it part of a run, now or when it connects."""
        self._run, self.activity.round = run, self.activity.round if self._run else None
        if self.session and not self.mismatch:
            files = run.start.apps[self.shard]
            app = digest(files)
            head = run.start.head(app)
            self._start = StreamMessage(Kind.START, 0, head, b"" if self.app == app else files)
            self.session.send(self._start)
            self.app = app or self.app
            self.activity.note = ""

    def tell(self, message: StreamMessage) -> None:
        """Send a message that needs no answer, if the device is there and would understand it."""
        if self.session and not self.mismatch:
            self.session.send(message)

    def leave(self) -> None:
        """End its part in the run."""
        self._withdraw(Result.LOST, "")
        if self._run:
            self.tell(StreamMessage(Kind.END))
        self._run, self.is_listed, self.has_restarted = None, False, False

    def _withdraw(self, result: Result, cause: str) -> None:
        if self.session and self._start and self.session.cancel(self._start):
            self.app = ""
        if self.session and self._current:
            self.session.cancel(self._current.message)
        for request in filter(None, [self._current, *self._waiting]):
            self._answer(request, result, cause.encode())
        self._start, self._current, self._waiting = None, None, deque()

    def request(self, number: int, head: bytes, body: bytes, seconds: float) -> None:
        """Queue a request, which is lost if it has no reply within `seconds`."""
        message = StreamMessage(Kind.REQUEST, number, head, body)
        self._waiting.append(_Request(message, time.monotonic() + seconds))
        if self.takes_part:
            self._send_next()
        elif self.session and self.mismatch:
            self._withdraw(Result.FAILURE, self.mismatch)
        else:
            self._withdraw(Result.LOST, "")

    def _send_next(self) -> None:
        if self.session and self._waiting and not self._current:
            self._current = self._waiting.popleft()
            self.session.send(self._current.message)

    def _answer(
        self, request: _Request, result: Result, head: bytes = b"", body: bytes = b""
    ) -> None:
        if self._run and not request.is_answered:
            self._run.answers.append(Answer(request.message.number, result, head, body))
            self._run.news.set()
        request.is_answered = True

    def _announced(self, size: int) -> None:
        if size > self.max_reply:
            raise ProtocolError(f"its reply has more than {self.max_reply} bytes")

    def receive(self, message: StreamMessage) -> None:
        """Take an untrusted message. A reply that nobody awaits is dropped."""
        if message.kind in (Kind.REPLY, Kind.FAILURE):
            if (request := self._current) and request.message.number == message.number:
                result = Result.REPLY if message.kind == Kind.REPLY else Result.FAILURE
                self._answer(request, result, message.head, message.body)
                self._current = None
                self._send_next()
        elif message.kind in (Kind.DECLINE, Kind.LEAVE):
            cause = self.activity.note = one_line(message.head.decode(errors="replace"), 200)
            end = self.drop if message.kind == Kind.LEAVE else self._withdraw
            end(Result.FAILURE if cause else Result.LOST, cause)
            self.app = ""
        elif message.kind == Kind.REPORT:
            try:
                self.activity.report = DeviceReport.model_validate_json(message.head)
            except ValidationError:
                raise ProtocolError("its report cannot be read") from None
        else:
            raise ProtocolError(f"it has sent a message of kind {message.kind}")

    def count(self) -> None:
        """Add what its connection has carried since the last call."""
        size, packets = self.counter.take() if self.counter else (0, 0)
        self.activity.add(size + PACKET_HEADERS * packets)
        if self._run:
            self._run.link_bytes += size

    def tick(self, now: float) -> bool:
        """Acknowledge, and let requests expire. Say whether the device has just been given up."""
        if not (session := self.session):
            return False
        heard = session.delivery.heard
        self.activity.last_seen = time.time() - (now - heard)
        last = heard + self.keep_alive if self.connection else self.disconnected
        if now > last + handshake.GRACE_SECONDS:
            self.drop()
            return True
        if session.delivery.untold_seconds > handshake.ACKNOWLEDGE_SECONDS:
            session.acknowledge()
        for request in [r for r in (self._current, *self._waiting) if r and now > r.deadline]:
            if not request.is_answered:
                self._missed = now
                session.ping()
            self._answer(request, Result.LOST)
            if request is not self._current:
                self._waiting.remove(request)
            elif session.cancel(request.message):
                self._current = None
        self._send_next()
        return False
