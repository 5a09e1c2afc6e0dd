"""Where a device posts its packets, for its neighbours to fetch."""

import threading
from collections.abc import Collection

from strategies.consensus.direct.requests import Answer, Request
from strategies.consensus.peer.stages import StageOutput

KEPT = 6
"""The posts that a device keeps, and so how far it can run ahead of one that listens to it."""


class Outbox:
    """One thread posts, and others answer. A listener has `timeout` seconds to catch up."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._posts: dict[int, tuple[Collection[int], StageOutput]] = {}
        self._latest = 0
        self._asked: dict[int, int] = {}
        self._gone: set[int] = set()
        self._closed = False
        self._change = threading.Condition()

    def post(self, step: int, listeners: Collection[int], output: StageOutput) -> None:
        """Offer a step's packets. The oldest post makes room, once its listeners have asked."""
        with self._change:
            if listeners:
                self._posts[step] = listeners, output
            self._latest = step
            self._change.notify_all()
            if len(self._posts) > KEPT:
                oldest = min(self._posts)
                self._change.wait_for(
                    lambda: self._closed or not self._behind(oldest), self._timeout
                )
                self._gone |= self._behind(oldest)
                del self._posts[oldest]

    def _behind(self, step: int) -> set[int]:
        return {n for n in self._posts[step][0] if self._asked.get(n, 0) < step} - self._gone

    def give_up(self, shard: int) -> None:
        """Keep nothing more for a listener, until it asks again."""
        with self._change:
            self._gone.add(shard)

    def close(self) -> None:
        """End all waiting."""
        with self._change:
            self._closed = True
            self._change.notify_all()

    def answer(self, shard: int, request: Request) -> Answer:
        """Return a listener's packets, once there are some or the device has passed that step."""

        def newest() -> int:
            steps = (step for step, (listeners, _) in self._posts.items() if shard in listeners)
            return max((s for s in steps if request.oldest <= s <= request.newest), default=0)

        with self._change:
            self._change.wait_for(
                lambda: self._closed or newest() or self._latest >= request.newest, request.wait
            )
            step, latest = newest(), self._latest
            output = self._posts[step][1] if step > request.after else StageOutput()
            passed = step or latest >= request.newest or request.oldest > request.newest
            self._asked[shard] = request.newest if passed else request.oldest - 1
            self._gone.discard(shard)
            self._change.notify_all()
        parcels = output.parcels({shard: request.held})
        plain = sum(parcel.uncompressed for parcel in parcels)
        return Answer(latest, step, plain, tuple(parcel.packet for parcel in parcels))
