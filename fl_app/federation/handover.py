"""The messages with which a finished run's model becomes a version on the devices.

The server first sends an `Offer`, which changes no model in use. Once it has stored the version,
it sends a `Release`.
"""

from typing import Annotated, TypeVar

from flwr.app import ConfigRecord, RecordDict
from pydantic import BaseModel, Field, ValidationError

from fl_app.shelf import Number, Orders, Verdict
from thinwire_link.common import notation, records
from thinwire_link.common.errors import PayloadError

OFFER, RELEASE = "offer", "release"
"""The two messages' actions. Their type is `query`."""
_KEY = "version"
_Message = TypeVar("_Message", bound=BaseModel)


class Offer(BaseModel, frozen=True, ser_json_bytes="base64", val_json_bytes="base64"):
    """A version to judge. `checksum` is that of its weights on the server."""

    number: Number
    checksum: int
    beats_baseline: bool
    steps: bytes = b""
    """If the run has saved an earlier round than its last: the way there from its first model."""


class Holdings(BaseModel, frozen=True):
    """The answer to an `Offer`. In a private run, it has no verdict."""

    exact: Annotated[list[Number], Field(max_length=64)] = []
    """The versions whose weights the device holds bit for bit."""
    verdict: Verdict | None = None


class Release(BaseModel, frozen=True):
    """The orders under which a device uses a version that it has taken."""

    orders: Orders


def as_content(message: BaseModel) -> RecordDict:
    """Return a message as Flower's records."""
    return RecordDict({_KEY: ConfigRecord({_KEY: message.model_dump_json(exclude_defaults=True)})})


def from_content(kind: type[_Message], content: RecordDict) -> _Message:
    """Read an untrusted message, or raise `PayloadError`."""
    try:
        return kind.model_validate_json(str(records.part(content, _KEY, ConfigRecord).get(_KEY)))
    except ValidationError as error:
        raise PayloadError(f"its message is damaged: {notation.complaints(error)[0]}") from None
