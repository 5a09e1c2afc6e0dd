"""A device's neighbours in every round of a direct consensus, which it gets before the first."""

import zlib
from collections.abc import Iterable
from typing import Self

import networkx as nx
from pydantic import BaseModel, ValidationError

from thinwire_link.common.errors import PayloadError

MAX_BYTES = 1 << 26


class RoundPlan(BaseModel, frozen=True):
    """A device's neighbours in one round. It is idle unless `active`."""

    active: bool = False
    neighbours: tuple[int, ...] = ()
    senders: tuple[int, ...] = ()
    """Those of `neighbours` that are active."""
    receivers: tuple[int, ...] = ()

    @classmethod
    def of(cls, shard: int, graph: nx.DiGraph, active: set[int]) -> "RoundPlan":
        """Return a shard's plan for a round with this graph and these active shards."""
        if shard not in active:
            return cls()
        neighbours = tuple(sorted(graph.predecessors(shard)))
        return cls(
            active=True,
            neighbours=neighbours,
            senders=tuple(n for n in neighbours if n in active),
            receivers=tuple(sorted(active.intersection(graph.successors(shard)))),
        )


class PeerSchedule(BaseModel, frozen=True):
    """The distinct `plans`, the index of each round's plan, and each sender's address."""

    plans: list[RoundPlan]
    order: list[int]
    addresses: dict[int, str]

    @classmethod
    def of(cls, rounds: Iterable[RoundPlan], addresses: list[str]) -> "PeerSchedule":
        """Return the schedule of these plans, from round 1."""
        places: dict[RoundPlan, int] = {}
        order = [places.setdefault(plan, len(places)) for plan in rounds]
        known = {n: addresses[n] for plan in places for n in plan.senders}
        return cls(plans=list(places), order=order, addresses=known)

    @property
    def rounds(self) -> int:
        """The length of the run."""
        return len(self.order)

    @property
    def receivers(self) -> set[int]:
        """The shards that may ever ask this device for a packet."""
        return {shard for plan in self.plans for shard in plan.receivers}

    def plan(self, server_round: int) -> RoundPlan:
        """Return the plan of a round."""
        return self.plans[self.order[server_round - 1]]

    def to_bytes(self) -> bytes:
        """Return it as compressed JSON."""
        return zlib.compress(self.model_dump_json(exclude_defaults=True).encode())

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Read untrusted bytes."""
        try:
            return cls.model_validate_json(zlib.decompressobj().decompress(data, MAX_BYTES))
        except (zlib.error, ValidationError):
            raise PayloadError("the peer schedule cannot be read") from None
