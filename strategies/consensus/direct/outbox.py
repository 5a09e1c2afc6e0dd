"""A device's outgoing packets on direct links."""

import threading
from collections.abc import Collection

from strategies.consensus.direct.requests import Answer, Request
from strategies.consensus.peer.stages import StageOutput

KEPT = 6
"""The steps whose packets a device keeps, and so how far it can run ahead of a receiver."""


class Outbox:
    """Holds this device's latest packets until its neighbours have fetched them. Thread-safe.

    When it is full, a receiver has `timeout` seconds to fetch the oldest.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._outputs: dict[int, tuple[Collection[int], StageOutput]] = {}
        self._latest = 0
        self._asked: dict[int, int] = {}
        self._absent: set[int] = set()
        self._closed = False
        self._change = threading.Condition()

    def put(self, step: int, receivers: Collection[int], output: StageOutput) -> None:
        """Add a step's packets. The oldest make room, once their receivers have asked for them."""
        with self._change:
            if receivers:
                self._outputs[step] = receivers, output
            self._latest = step
            self._change.notify_all()
            if len(self._outputs) > KEPT:
                oldest = min(self._outputs)
                self._change.wait_for(
                    lambda: self._closed or not self._behind(oldest), self._timeout
                )
                self._absent |= self._behind(oldest)
                del self._outputs[oldest]

    def _behind(self, step: int) -> set[int]:
        return {n for n in self._outputs[step][0] if self._asked.get(n, 0) < step} - self._absent

    def give_up(self, shard: int) -> None:
        """Keep nothing more for a receiver, until it asks again."""
        with self._change:
            self._absent.add(shard)

    def close(self) -> None:
        """End all waiting."""
        with self._change:
            self._closed = True
            self._change.notify_all()

    def answer(self, shard: int, request: Request) -> Answer:
        """Return a receiver's packets, once there are some or the device has passed that step."""

        def newest() -> int:
            steps = (step for step, (receivers, _) in self._outputs.items() if shard in receivers)
            return max((s for s in steps if request.oldest <= s <= request.newest), default=0)

        with self._change:
            self._change.wait_for(
                lambda: self._closed or newest() or self._latest >= request.newest, request.wait
            )
            step = newest()
            latest = self._latest
            output = self._outputs[step][1] if step > request.after else StageOutput()
            passed = step or latest >= request.newest or request.oldest > request.newest
            self._asked[shard] = request.newest if passed else request.oldest - 1
            self._absent.discard(shard)
            self._change.notify_all()
        packets = output.packets({shard: request.held})
        plain = sum(packet.uncompressed for packet in packets)
        return Answer(latest, step, plain, tuple(packet.data for packet in packets))
