"""Fetches packets from a device's neighbours, and decides how long to wait for each."""

import contextlib
import math
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Protocol

from strategies.consensus.direct.requests import MAX_WAIT, STAGES, Answer, Request
from thinwire_link.common.errors import FederationError, PayloadError

_LONGEST_SILENCE = 60.0
_RETRY_SECONDS = 0.25
_THREADS = 16


class RemovedError(FederationError):
    """A neighbour is no longer in the federation, so nobody waits for it."""


class Transport(Protocol):
    """Carries a request to a neighbour's `Outbox`."""

    def ask(self, shard: int, request: bytes, timeout: float) -> bytes:
        """Return the answer. Raise `FederationError` without one, or `PayloadError`."""


class Fetcher:
    """Waits `timeout` seconds for a neighbour that is busy, and less for one that is silent.

    One that has missed its time is `absent`. It is still asked, but not waited for until it is
    at most a round behind. So a dead device holds its neighbours up once, and their own neighbours,
    who wait longer, do not give up on them meanwhile.
    """

    def __init__(self, transport: Transport, timeout: float, halted: threading.Event) -> None:
        self._transport = transport
        self._timeout = timeout
        self._halted = halted
        self._silence = min(_LONGEST_SILENCE, timeout / 2)
        self.absent: set[int] = set()
        self._sizes: list[int] = []

    def take_bytes(self) -> int:
        """Return the length of the requests and answers since the last call."""
        sizes = self._sizes
        self._sizes = []
        return sum(sizes)

    def fetch(self, requests: Mapping[int, Request]) -> dict[int, Answer | PayloadError]:
        """Ask neighbours in parallel. Those that do not answer in time are left out."""
        with ThreadPoolExecutor(_THREADS) as pool:
            answers = list(pool.map(self._fetch_one, requests, requests.values()))
        return {shard: answer for shard, answer in zip(requests, answers, strict=True) if answer}

    def _fetch_one(self, shard: int, request: Request) -> Answer | PayloadError | None:
        try:
            if request.oldest <= request.newest:
                return self._poll(shard, request)
            with contextlib.suppress(FederationError):
                self._ask(shard, request)
        except PayloadError as error:
            return error
        return None

    def _poll(self, shard: int, request: Request) -> Answer | None:
        start = answered = time.monotonic()
        while not self._halted.is_set():
            left = 0 if shard in self.absent else start + self._timeout - time.monotonic()
            try:
                wait = min(max(math.ceil(left), 0), MAX_WAIT)
                answer = self._ask(shard, replace(request, wait=wait))
                answered = time.monotonic()
            except FederationError as error:
                silent = time.monotonic() - answered > self._silence
                if left <= 0 or silent or isinstance(error, RemovedError):
                    break
                self._halted.wait(_RETRY_SECONDS)
                continue
            if answer.step or answer.latest >= request.newest:
                self.absent.discard(shard)
                return answer
            if shard in self.absent and answer.latest // STAGES >= request.oldest // STAGES - 1:
                self.absent.discard(shard)
            elif left <= 0:
                break
            else:
                self._halted.wait(_RETRY_SECONDS)  # A halted neighbour answers at once.
        self.absent.add(shard)
        return None

    def _ask(self, shard: int, request: Request) -> Answer:
        sent = request.to_bytes()
        data = self._transport.ask(shard, sent, request.wait + self._timeout)
        self._sizes.append(len(sent) + len(data))
        return Answer.from_bytes(data)
