"""What a device's monthly allowance leaves for each message of a run."""

import json
from pathlib import Path

from fl_app.federation.pipe import STATE, USAGE_FILE

_USABLE_SHARE = 0.95
_RESERVE = 30_000
"""With that share: what is in flight, the run's start and end, and saying goodbye."""
_ROUND_BYTES = 700
_HEADER_FACTOR = 1.15
"""The link's bytes in a round beside its two frames, and for each byte of those."""


def frame_bytes(folder: Path, monthly_megabytes: float | None, rounds: int) -> int:
    """Return the longest frame with which a device lasts a run, or 0 if it has no allowance."""
    if not monthly_megabytes:
        return 0
    usage = folder / STATE / USAGE_FILE
    used = json.loads(usage.read_bytes())["bytes"] if usage.exists() else 0
    left = _USABLE_SHARE * 1e6 * monthly_megabytes - _RESERVE - used
    return max(int((left / max(rounds, 1) - _ROUND_BYTES) / (2 * _HEADER_FACTOR)), 1)
