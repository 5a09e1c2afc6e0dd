"""How a connection of the device link is opened, and the times that both of its ends rely on."""

from typing import Annotated

from pydantic import BaseModel, Field

from fl_app.federation import pipe
from thinwire.stream.delivery import MAX_PIECE, MAX_WINDOW, MIN_WINDOW

FORMAT = 1
SERVICE, METHOD = "thinwire.Device", "Connect"
GRPC_OPTIONS = {
    # gRPC would otherwise measure the link with pings, and announce its window in small steps.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 2 * MAX_WINDOW,
    "grpc.max_receive_message_length": MAX_PIECE,
    "grpc.enable_channelz": 0,
}
ACKNOWLEDGE_SECONDS = 10.0
"""The server acknowledges a reply with its next request, or else after this time."""
PATIENCE_SECONDS = 30.0
"""A device that is owed an answer for this long connects anew."""
OPENING_SECONDS = pipe.OPENING_SECONDS
"""The time for TLS, and then as much for a `Hello`."""
GRACE_SECONDS = 120.0
"""A device stays in a run for this long after its connection has ended, or its ping was due."""

_Count = Annotated[int, Field(ge=0, lt=2**63)]
_Word = Annotated[str, Field(max_length=64)]


class Hello(BaseModel, frozen=True, strict=True):
    """A device's first message on a connection."""

    format: int
    federation: _Word
    shard: _Count
    only_check: bool = False
    """It only asks whether it may join."""
    session: _Word = ""
    """The session that it wants to go on with, of which it has `received` so many bytes."""
    received: _Count = 0
    keep_alive: Annotated[float, Field(ge=0, le=86_400)] = 0
    """Its own setting, if it has one."""
    max_window: Annotated[int, Field(ge=MIN_WINDOW, le=MAX_WINDOW)] = MAX_WINDOW
    used: _Count = 0
    """Its bytes in this month."""
    app: _Word = ""
    """A hash of the run's files that it holds."""
    protocol: _Count = 1
    version: _Word = ""
    """Of its thinwire."""


class Welcome(BaseModel, frozen=True, strict=True):
    """The server's answer to a `Hello`. If `session` is not the device's, a new one begins."""

    keep_alive: float
    session: _Word = ""
    received: _Count = 0
    removed: list[int] = []
    protocol: _Count = 1


def mismatch(device: int, server: int) -> str:
    """Return why a device sits out, if it has another protocol than the server."""
    older = "it" if device < server else "the server"
    cause = f"it speaks protocol {device}, and the server {server}; upgrade thinwire on {older}"
    return "" if device == server else cause


def as_bytes(message: BaseModel) -> bytes:
    """Return a `Hello` or a `Welcome` as it is sent."""
    return message.model_dump_json(exclude_defaults=True).encode()
