"""A message's records as one. Flower makes a request for each record, at a kilobyte apiece."""

from flwr.app import ArrayRecord, ConfigRecord, RecordDict

from thinwire_link.common import records

KEY_BYTES = 8
_ENVELOPE, _KEY, _BODY = "tw", "k", "b"


def sealed(content: RecordDict, key: bytes = b"") -> RecordDict:
    """Return the content for the wire. `key` names the run, whatever Flower's id for it is.

    Arrays stay outside, since Flower cuts only those into chunks.
    """
    arrays = {name: record for name, record in content.items() if isinstance(record, ArrayRecord)}
    rest = RecordDict({name: record for name, record in content.items() if name not in arrays})
    values = {_KEY: key, _BODY: records.to_bytes(rest)}
    return RecordDict({_ENVELOPE: ConfigRecord({k: v for k, v in values.items() if v}), **arrays})


def key_of(content: RecordDict) -> bytes:
    """Return the run's key, or nothing if the content is not sealed."""
    key = content.get(_ENVELOPE, ConfigRecord()).get(_KEY)
    return key if isinstance(key, bytes) and len(key) == KEY_BYTES else b""


def opened(content: RecordDict) -> RecordDict:
    """Return what was sealed, or raise `PayloadError`."""
    body = records.from_bytes(content.get(_ENVELOPE, ConfigRecord()).get(_BODY, b""))
    return RecordDict({**body, **{k: record for k, record in content.items() if k != _ENVELOPE}})
