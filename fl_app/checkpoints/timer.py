"""The timer that decides when a checkpoint is saved."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class CheckpointTimer:
    """Keeps saving within a `share` of the time: 0 is never, and 1 is at every chance.

    The next save is expected to take as long as the last, and the first `guess` seconds.
    """

    def __init__(
        self,
        share: float,
        *,
        guess: float = 0.0,
        gap: float = 0.0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.share, self._expected, self._gap, self._clock = share, guess, gap, clock
        self._start = self._last = clock()
        self.spent = 0.0

    def is_due(self) -> bool:
        """Whether to save now. Saves are at least `gap` seconds apart."""
        if self.share in (0, 1):
            return bool(self.share)
        now = self._clock()
        affordable = self.spent + self._expected <= self.share * (now - self._start)
        return affordable and now - self._last >= self._gap

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Count the block as a save."""
        start = self._clock()
        yield
        self._last = self._clock()
        self._expected = self._last - start
        self.spent += self._expected
