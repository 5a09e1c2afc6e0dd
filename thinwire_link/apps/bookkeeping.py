"""Tells an app's user what would otherwise pass in silence: plain arrays, and failed rounds."""

import logging
from collections.abc import Iterable, Iterator

from flwr.app import ArrayRecord, Message

from thinwire_link.common import records
from thinwire_link.common.errors import FederationError, one_line
from thinwire_link.protocol import frames

MAX_FAILED_ROUNDS = 3
_MOD_HINT = " Is CompressionMod() the first of the ClientApp's mods?"

_log = logging.getLogger("flwr")


class Bookkeeper:
    """Counts the arrays that travel beside the frames, and the rounds without a usable reply."""

    def __init__(self, *, quiet: bool) -> None:
        self.plain = 0
        """The bytes of arrays that were not compressed."""
        self._quiet = quiet
        self._named: set[str] = set()
        self._failed = 0
        self._trained = False

    def count(self, messages: Iterable[Message]) -> int:
        """Return the bytes of the messages' plain arrays, and name each such record once."""
        total = 0
        for key, record in _array_records(messages):
            size = sum(len(array.data) for array in record.values())
            total += size
            if size and not self._quiet and key not in self._named and len(self._named) < 100:
                self._named.add(key)
                _log.warning(
                    "Compressed: the record %r is not the shared model, so it travels "
                    "uncompressed: %d bytes in one message. They are counted.",
                    *(one_line(key, 80), size),
                )
        self.plain += total
        return total

    def check(self, server_round: int, replies: list[Message]) -> None:
        """Log rejected updates. Fail if every node fails from the start, or for some rounds."""
        errors = [(m.metadata.src_node_id, m.error) for m in replies if m.has_error()]
        failures = [(node, error) for node, error in errors if error.code not in records.UNANSWERED]
        for node, error in failures:
            if error.code == records.REJECTED:
                reason = one_line(error.reason or "")
                _log.warning("Compressed: the update of node %d is left out: %s", node, reason)
        if len(errors) < len(replies):
            self._failed = 0
            self._trained = True
        elif failures:
            self._failed += 1
            if self._failed >= (MAX_FAILED_ROUNDS if self._trained else 1):
                node, error = failures[0]
                reason = one_line((error.reason or "no reason given")[-2000:])
                hint = "" if self._trained or error.code == records.REJECTED else _MOD_HINT
                raise FederationError(
                    f"no node sent a usable update in round {server_round}; "
                    f"node {node}: {reason}.{hint}"
                )


def _array_records(messages: Iterable[Message]) -> Iterator[tuple[str, ArrayRecord]]:
    for message in messages:
        for key, record in message.content.items() if message.has_content() else ():
            if isinstance(record, ArrayRecord) and key != frames.LARGE:
                yield key, record
