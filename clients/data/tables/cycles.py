"""Turns times into features: the phases of the day, the week and the year."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from clients.data.tables.dates import DAY

CYCLES = {"day": DAY, "week": 7 * DAY, "year": 365.2425 * DAY}
"""The length of each cycle, in seconds."""
_STRAY = 0.005
"""This share of the times may lie anywhere, as those of a clock that was reset do."""


def learnable(files: Sequence[NDArray[np.float64]], repeats: float) -> list[str]:
    """Return the cycles in which the times of some files differ, and which they span so often.

    The time between files does not count: the phase of a short recording would only name it.

    >>> learnable([np.arange(30) * DAY], repeats=2)
    ['week']
    """
    times = np.concatenate(files)
    if not (times := times[~np.isnan(times)]).size:
        return []
    span = min(_span(times), sum(map(_span, files)))
    steps = {
        "day": times % DAY,
        "week": times // DAY % 7,
        "year": times % CYCLES["year"] // (7 * DAY),
    }
    return [
        cycle
        for cycle, length in CYCLES.items()
        if span >= repeats * length and np.ptp(steps[cycle]) > 0
    ]


def _span(times: NDArray[np.float64]) -> float:
    times = np.sort(times[~np.isnan(times)])
    stray = int(_STRAY * len(times))
    return float(times[-1 - stray] - times[stray]) if times.size else 0.0


def phases(times: NDArray[np.float64], cycles: Sequence[str]) -> NDArray[np.float64]:
    """Return the sine and the cosine of each cycle, with a row for each time.

    >>> phases(np.array([DAY / 12]), ["day"]).round(3).tolist()
    [[0.5, 0.866]]
    """
    angles = [2 * np.pi * (times % CYCLES[cycle]) / CYCLES[cycle] for cycle in cycles]
    return np.column_stack([wave(angle) for angle in angles for wave in (np.sin, np.cos)])
