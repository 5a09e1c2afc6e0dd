"""A device's count of its bytes in this month, and the limit that its owner has set on them."""

import logging
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel, Field

from fl_app import atomic
from thinwire.stream.delivery import MAX_WINDOW, MIN_WINDOW

FILE = "usage.json"
_WARNING_SHARE = 0.8
_CONNECTION_BYTES = 16_000
"""More than it takes to open a connection, say why the device leaves, and close it."""
_UNSAVED_BYTES = 1 << 18
_HEADER_SHARE = 0.1
_log = logging.getLogger("thinwire")


def this_month() -> str:
    """Return the calendar month in UTC, such as 2026-12."""
    return datetime.now(UTC).strftime("%Y-%m")


class Usage(BaseModel):
    """The content of the file."""

    month: str = Field(pattern=r"^\d{4}-\d\d$")
    bytes: int = Field(ge=0)


class Allowance:
    """Counts a device's bytes in a file, and says whether more would fit in `limit`, if not 0.

    Under a limit the file is written ahead of the count, so a power cut forgets nothing, and costs
    at most 2% of the limit. A clock that goes back does not begin a new month.
    """

    def __init__(self, path: Path, limit: int, month: Callable[[], str] = this_month) -> None:
        self._path, self.limit, self._now = path, limit, month
        found = Usage.model_validate_json(path.read_bytes()) if path.exists() else None
        self.month, self.used = (found.month, found.bytes) if found else (month(), 0)
        self._saved, self._has_warned = self.used, False
        self.max_window = min(max(limit // 100, MIN_WINDOW), MAX_WINDOW) if limit else MAX_WINDOW
        """The most bytes that either end may have in flight, and so not counted yet."""
        self.renew()

    def renew(self) -> bool:
        """Start from 0 if a new month has begun, and say whether it has."""
        if is_new := (month := self._now()) > self.month:
            self.month, self.used, self._has_warned = month, 0, False
            self.save()
        return is_new

    def fits(self, size: int = 0) -> bool:
        """Whether `size` more bytes leave enough for what is in flight, and for leaving."""
        reserve = 3 * self.max_window + _CONNECTION_BYTES
        return not self.limit or self.used + size * (1 + _HEADER_SHARE) + reserve <= self.limit

    def charge(self, size: int) -> None:
        """Count bytes that have crossed the link."""
        self.used += size
        if not self.limit:
            if self.used > self._saved + _UNSAVED_BYTES:
                self.save()
            return
        if self.used + self.max_window > self._saved:
            self.save(ahead=2 * self.max_window)
        if self.used > _WARNING_SHARE * self.limit and not self._has_warned:
            self._has_warned = True
            _log.warning("Warning: %s.", str(self))

    def save(self, ahead: int = 0) -> None:
        """Write the count. A full disk ends a device only if it has a limit to keep."""
        self._saved = self.used + ahead
        try:
            with atomic.replacing(self._path) as draft:
                draft.write_text(Usage(month=self.month, bytes=self._saved).model_dump_json())
        except OSError:
            if self.limit:
                raise

    def __str__(self) -> str:
        return f"{self.used / 1e6:.2f} of its monthly-megabytes={self.limit / 1e6:g} are used"
