"""What stands between the network and Flower's SuperLink.

Flower serves all its APIs on one port, and asks nobody who submits a run for a key. It also has
each node poll every three seconds, which on a thin link costs more than the training.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, MutableMapping
from email.utils import formatdate
from typing import Any

from flwr.proto.message_pb2 import PullObjectResponse

Event = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]
App = Callable[[Event, Receive, Send], Awaitable[None]]

HEALTH = "/health"
MAX_OBJECT, MAX_OTHER = 6 << 20, 1 << 20
"""The most bytes of a request. Flower cuts arrays into objects of 5 MiB."""
_FLEET = "/v1/fleet/"
_HOLD_SECONDS = 25
"""A SuperNode gives up on a request after 30."""
_AWAITS = {
    f"{_FLEET}pull-messages": "/v1/runtime/push-messages",
    f"{_FLEET}pull-object": "/v1/runtime/push-object",
}
"""The requests that are held, and the ServerApp's requests that may end the wait."""
_NOT_YET = (b"", PullObjectResponse(object_found=True).SerializeToString())


class Gate:
    """An ASGI wrapper. Only the `private_port`, which is on loopback, reaches the whole app.

    Any other port has the Fleet API alone, with limits on size. A poll that finds nothing is held
    until there is something.
    """

    def __init__(self, app: App, private_port: int, hold: float = _HOLD_SECONDS) -> None:
        self._app, self._private_port, self._hold = app, private_port, hold
        self._news = {path: asyncio.Event() for path in _AWAITS.values()}
        self._polls: dict[bytes, object] = {}

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["server"][1] == self._private_port:
            await self._app(scope, receive, send)
            if (path := scope.get("path", "")) in self._news:
                self._news[path].set()
                self._news[path] = asyncio.Event()
        elif scope["path"] == HEALTH:
            await _answer(send, 200, (b"date", formatdate(usegmt=True).encode()))
        elif not scope["path"].startswith(_FLEET) or ".." in scope["path"]:
            await _answer(send, 404)
        elif (body := await _body(receive, scope["path"])) is None:
            await _answer(send, 413, (b"connection", b"close"))
        else:
            for event in await self._fleet(scope, body, receive):
                await send(event)

    async def _fleet(self, scope: Event, body: bytes, receive: Receive) -> list[Event]:
        if scope["path"] not in _AWAITS:
            return await self._call(scope, body)
        deadline, ticket = time.monotonic() + self._hold, object()
        hang_up = asyncio.ensure_future(receive())
        try:
            while True:
                news = self._news[_AWAITS[scope["path"]]]
                response = await self._call(scope, body)
                content = b"".join(event.get("body", b"") for event in response)
                if response[0]["status"] != 200 or content not in _NOT_YET:
                    return response
                self._polls[body] = ticket
                woken = asyncio.ensure_future(news.wait())
                left = max(deadline - time.monotonic(), 0)
                await asyncio.wait([woken, hang_up], timeout=left, return_when="FIRST_COMPLETED")
                woken.cancel()
                # A poll that its node has given up, or made anew, would swallow the message.
                if hang_up.done() or not news.is_set() or self._polls.get(body) is not ticket:
                    return response
        finally:
            hang_up.cancel()
            if self._polls.get(body) is ticket:
                del self._polls[body]

    async def _call(self, scope: Event, body: bytes) -> list[Event]:
        inbox: asyncio.Queue[Event] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        response: list[Event] = []

        async def keep(event: Event) -> None:
            response.append(event)

        await self._app({**scope, "state": dict(scope.get("state", {}))}, inbox.get, keep)
        return response


async def _body(receive: Receive, path: str) -> bytes | None:
    """Return a request's body, or None as soon as it is too long."""
    limit, body = MAX_OBJECT if path.endswith("push-object") else MAX_OTHER, bytearray()
    while True:
        event = await receive()
        body += event.get("body", b"")
        if len(body) > limit or event["type"] != "http.request":
            return None
        if not event.get("more_body"):
            return bytes(body)


async def _answer(send: Send, status: int, *headers: tuple[bytes, bytes]) -> None:
    fields = [(b"content-length", b"0"), *headers]
    await send({"type": "http.response.start", "status": status, "headers": fields})
    await send({"type": "http.response.body"})
