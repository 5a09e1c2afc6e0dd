"""A device's count of its bytes in this month, and the limit that its owner has set on them."""

import logging
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel, Field

from fl_app import atomic
from fl_app.federation.pipe import USAGE_FILE
from thinwire.stream.delivery import MAX_WINDOW, MIN_WINDOW

FILE = USAGE_FILE
_WARNING_SHARE = 0.8
_CONNECTION_BYTES = 16_000
"""More than it takes to open a connection, say why the device leaves, and close it."""
_UNSAVED_BYTES = 1 << 18
_HEADER_SHARE = 0.1
_FIRST_MONTH = "2020-01"
"""A clock that shows an earlier one has not been set."""
_KEPT_MONTHS = 4
_log = logging.getLogger("thinwire")


def this_month() -> str:
    """Return the calendar month in UTC, such as 2026-12."""
    return datetime.now(UTC).strftime("%Y-%m")


class Usage(BaseModel):
    """The content of the file."""

    month: str = Field(pattern=r"^\d{4}-\d\d$")
    bytes: int = Field(ge=0)
    others: dict[str, int] = {}
    """The counts of the last months that the clock has shown, in case it returns to one."""


class Allowance:
    """Counts a device's bytes in a file, and says whether more would fit in `limit`, if not 0.

    Under a limit the file is written ahead of the count, so a power cut forgets nothing, and costs
    at most 2% of the limit. A clock that goes back frees no bytes, and one that has been ahead
    does not hold the next month up.
    """

    def __init__(self, path: Path, limit: int, month: Callable[[], str] = this_month) -> None:
        self._path, self.limit, self._now = path, limit, month
        found = Usage.model_validate_json(path.read_bytes()) if path.exists() else None
        self.month, self.used = (found.month, found.bytes) if found else (month(), 0)
        self._others = found.others if found else {}
        self._saved, self._has_warned = self.used, False
        self.max_window = min(max(limit // 100, MIN_WINDOW), MAX_WINDOW) if limit else MAX_WINDOW
        """The most bytes that either end may have in flight, and so not counted yet."""
        self.renew()

    def renew(self) -> bool:
        """Go on with the count of the clock's month, and say whether that is another month."""
        month = self._now()
        if month == self.month or month < _FIRST_MONTH:
            return False
        # What was counted under a clock that was ahead, or not set, belongs to this month.
        was_wrong = not _FIRST_MONTH <= self.month < month
        used = self._others.pop(month, 0) + (self.used if was_wrong else 0)
        self._others = dict([*self._others.items(), (self.month, self.used)][-_KEPT_MONTHS:])
        self.month = month
        self.used = used
        self._has_warned = False
        self.save()
        return True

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
                usage = Usage(month=self.month, bytes=self._saved, others=self._others)
                draft.write_text(usage.model_dump_json())
        except OSError:
            if self.limit:
                raise

    def __str__(self) -> str:
        return f"{self.used / 1e6:.2f} of its monthly-megabytes={self.limit / 1e6:g} are used"
