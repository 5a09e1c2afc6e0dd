import asyncio

import pytest

from thinwire.deployment.gate import MAX_OBJECT, MAX_OTHER, Gate

PRIVATE, PUBLIC, POLL = 1, 2, "/v1/fleet/pull-messages"


class SuperLink:
    """Gives each message that was pushed to one poll."""

    def __init__(self, hold=20):
        self.paths, self.messages, self.gate = [], [], Gate(self, PRIVATE, hold)

    async def __call__(self, scope, receive, send):
        self.paths.append(scope["path"])
        body = (await receive())["body"]
        if scope["path"] == "/v1/runtime/push-messages":
            self.messages.append(body)
        answer = self.messages.pop() if scope["path"] == POLL and self.messages else b""
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": answer})

    async def call(self, port, path, body=b"node", inbox=None):
        inbox, events = inbox or asyncio.Queue(), []
        inbox.put_nowait({"type": "http.request", "body": body})

        async def send(event):
            events.append(event)

        await self.gate({"type": "http", "server": ("", port), "path": path}, inbox.get, send)
        return events[0]["status"], events[1].get("body", b"")

    async def polling(self, inbox=None):
        poll = asyncio.ensure_future(self.call(PUBLIC, POLL, inbox=inbox))
        await asyncio.sleep(0.01)
        return poll

    async def push(self):
        await self.call(PRIVATE, "/v1/runtime/push-messages", b"work")


@pytest.mark.parametrize(
    "path", ["/v1/control/start-run", "/v1/runtime/acquire-task", "/docs", "/v1/fleet/../control/x"]
)
def test_only_the_private_port_reaches_more_than_the_fleet(path):
    link = SuperLink()
    assert asyncio.run(link.call(PUBLIC, path))[0] == 404
    assert not link.paths
    assert asyncio.run(link.call(PRIVATE, path))[0] == 200


@pytest.mark.parametrize(
    ("name", "limit"), [("push-object", MAX_OBJECT), ("activate-node", MAX_OTHER)]
)
def test_a_long_request_never_reaches_flower(name, limit):
    link = SuperLink()
    assert asyncio.run(link.call(PUBLIC, f"/v1/fleet/{name}", bytes(limit + 1)))[0] == 413
    assert not link.paths
    assert asyncio.run(link.call(PUBLIC, f"/v1/fleet/{name}", bytes(limit)))[0] == 200


def test_a_poll_is_held_until_there_is_a_message():
    async def scene(link):
        poll = await link.polling()
        assert not poll.done()
        await link.push()
        return await poll

    assert asyncio.run(scene(SuperLink())) == (200, b"work")
    assert asyncio.run(SuperLink(hold=0.01).call(PUBLIC, POLL)) == (200, b"")


def test_a_poll_that_was_given_up_swallows_no_message():
    async def scene(link):
        closed = await link.polling(inbox := asyncio.Queue())
        inbox.put_nowait({"type": "http.disconnect"})
        await closed
        old, new = await link.polling(), await link.polling()
        await link.push()
        return [(await poll)[1] for poll in (closed, old, new)]

    assert asyncio.run(scene(SuperLink())) == [b"", b"", b"work"]
