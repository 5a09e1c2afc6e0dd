"""Whom a device hears and serves in every round. It gets all of that before the first one."""

import zlib
from collections.abc import Iterable
from typing import Self

import networkx as nx
from pydantic import BaseModel, ValidationError

from thinwire_link.common.errors import PayloadError

MAX_BYTES = 1 << 26


class Turn(BaseModel, frozen=True):
    """A device's part in one round. It is idle unless `active`."""

    active: bool = False
    hears: tuple[int, ...] = ()
    senders: tuple[int, ...] = ()
    """Those of `hears` that are active."""
    listeners: tuple[int, ...] = ()

    @classmethod
    def of(cls, shard: int, graph: nx.DiGraph, active: set[int]) -> "Turn":
        """Return a shard's turn."""
        if shard not in active:
            return cls()
        hears = tuple(sorted(graph.predecessors(shard)))
        return cls(
            active=True,
            hears=hears,
            senders=tuple(n for n in hears if n in active),
            listeners=tuple(sorted(active.intersection(graph.successors(shard)))),
        )


class PeerSchedule(BaseModel, frozen=True):
    """The distinct `turns`, which of them each round has, and where each sender listens."""

    turns: list[Turn]
    order: list[int]
    addresses: dict[int, str]

    @classmethod
    def of(cls, rounds: Iterable[Turn], addresses: list[str]) -> "PeerSchedule":
        """Return the itinerary of these turns, from round 1."""
        places: dict[Turn, int] = {}
        order = [places.setdefault(turn, len(places)) for turn in rounds]
        known = {n: addresses[n] for turn in places for n in turn.senders}
        return cls(turns=list(places), order=order, addresses=known)

    @property
    def rounds(self) -> int:
        """The length of the run."""
        return len(self.order)

    @property
    def listeners(self) -> set[int]:
        """The shards that may ever ask this device for a packet."""
        return {shard for turn in self.turns for shard in turn.listeners}

    def turn(self, server_round: int) -> Turn:
        """Return the turn of a round."""
        return self.turns[self.order[server_round - 1]]

    def to_bytes(self) -> bytes:
        """Return it as compressed JSON."""
        return zlib.compress(self.model_dump_json(exclude_defaults=True).encode())

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Read untrusted bytes."""
        try:
            return cls.model_validate_json(zlib.decompressobj().decompress(data, MAX_BYTES))
        except (zlib.error, ValidationError):
            raise PayloadError("the itinerary cannot be read") from None
