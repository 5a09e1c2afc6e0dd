"""One device of a consensus. It takes and gives packets, and knows nothing of how they travel."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from flwr.app import RecordDict

from strategies.consensus.peer.copies import Copies
from strategies.consensus.peer.gradients import Gradients
from strategies.consensus.peer.mixing import PeerInfo, mixed
from strategies.consensus.peer.packets import Kind, Packet
from strategies.consensus.peer.publication import Publication, residual
from strategies.consensus.peer.rules import Rules
from strategies.consensus.peer.store import Store
from thinwire_link.common import records
from thinwire_link.common.records import Weights
from thinwire_link.common.stepping import stepped
from thinwire_link.protocol.frames import UpFrame
from thinwire_link.server.broadcast import Broadcast

_OWN = "own"


@dataclass(frozen=True)
class Parcel:
    """A packet, the shards that it is for, and its length if it were not compressed."""

    receivers: Sequence[int]
    packet: bytes
    uncompressed: int
    version: int | None = None
    """The version of the public model that it brings, unless it is a gradient."""


@dataclass(frozen=True)
class Offer:
    """One version of a public model, and the `head` of its packets."""

    head: bytes
    server_round: int
    broadcast: Broadcast

    def parcels(self, held: Mapping[int, int]) -> list[Parcel]:
        """Return the shortest packet for each shard, from the version that it holds."""
        broadcast, groups = self.broadcast, defaultdict(list)
        plain = len(self.head) + len(broadcast.frame(self.server_round, None, steps=False))
        for shard, version in held.items():
            known = 0 <= version <= broadcast.version and not broadcast.link.down.is_identity
            groups[version if known else None].append(shard)
        return [
            Parcel(
                shards, self.head + broadcast.frame(self.server_round, n), plain, broadcast.version
            )
            for n, shards in groups.items()
        ]


class Device:
    """CFA (Savazzi, Nicoli and Rampa, 2020): in each round `train`, `publish`, `receive`, `mix`.

    All that it remembers is in `state`, so it may be made anew for each call.
    """

    def __init__(
        self, shard: int, peer_info: PeerInfo, rules: Rules, initial: Weights, state: RecordDict
    ) -> None:
        self.shard, self.peer_info, self.rules = shard, peer_info, rules
        self._initial, self._store = initial, Store(state)
        self.copies = Copies(rules, initial, self._store)

    @cached_property
    def publication(self) -> Publication:
        """The model that the neighbours hold."""
        return Publication(self.rules.link_of(self.shard), self._initial, self._store)

    @cached_property
    def _gradients(self) -> Gradients:
        return Gradients(self.rules, self._initial, self._store)

    @property
    def model(self) -> Weights:
        """The device's own model."""
        return self._store.model(_OWN) or self._initial

    @property
    def finished(self) -> bool:
        """Whether it has reached its target."""
        return bool(self._store.notes(_OWN).get("finished"))

    def finish(self) -> None:
        """Keep the present model for good."""
        self._store.put(_OWN, finished=True)

    def start_of_training(self) -> Weights:
        """Return the model to train from, which may be ahead by what the device still owes."""
        return self.rules.link.start_of_training(self.model, residual(self._store))

    def adopt(self, start: Weights, trained: Weights, server_round: int, *, publish: bool) -> None:
        """Take on what training made of `start`, or raise `PayloadError` and change nothing."""
        link, before = self.rules.link, self.model
        trained = records.screened(records.to_record(trained), before)
        model = stepped(before, trained, 1, origin=start, statistics=link.exact)
        model |= {name: before[name] for name in link.frozen}
        if publish:
            model = self.publication.advance(before, model, server_round, self._header)
        self._store.put(_OWN, model)

    def announce(self, server_round: int) -> None:
        """Publish the model as it is. A finished device does so once; to hand over, exactly."""
        if self._store.notes(_OWN).get("announced"):
            return
        model = self.model
        if self.finished and self.rules.hand_over:
            self.publication.jump(model)
        else:
            model = self.publication.advance(model, model, server_round, self._header)
        self._store.put(_OWN, None if self.finished else model, announced=self.finished)

    @property
    def _header(self) -> int:
        return len(Packet(Kind.MODEL, self.peer_info, b"").to_bytes())

    def parcels(self, server_round: int, held: Mapping[int, int]) -> list[Parcel]:
        """Return the packets that bring each shard from its version to the public model."""
        return self.offer(server_round).parcels(held)

    def offer(self, server_round: int) -> Offer:
        """Return the public model as it is now, for shards whose versions are not known yet."""
        kind = Kind.FINAL_MODEL if self.finished else Kind.MODEL
        head = Packet(kind, self.peer_info, b"").to_bytes()
        return Offer(head, server_round, copy.copy(self.publication.broadcast))

    def gradient_parcels(
        self,
        server_round: int,
        shards: Collection[int],
        gradient: Callable[[Weights], Weights],
        max_age: int,
    ) -> list[Parcel]:
        """Return this device's gradient at each shard's model, if its copy is young enough."""
        parcels, whole = [], self._header + len(self.publication.broadcast.whole)
        for shard in shards:
            if self.copies.age(shard, server_round) <= max_age:
                found = gradient(self.copies.model(shard))
                body = self._gradients.encode(found, self.shard, shard, server_round, self._header)
                plain = whole + len(UpFrame(server_round, shard, b"").to_bytes())
                packet = Packet(Kind.GRADIENT, self.peer_info, body).to_bytes()
                parcels.append(Parcel([shard], packet, plain))
        return parcels

    def receive(self, sender: int, data: bytes) -> None:
        """Take an untrusted packet, or raise `PayloadError`."""
        packet = Packet.from_bytes(data)
        if packet.kind is Kind.GRADIENT:
            self._gradients.take(sender, packet.body)
        else:
            self.copies.follow(sender, packet)

    def mix(self, server_round: int, neighbours: Collection[int]) -> int | None:
        """Mix with the copies that are at most `max_lag` rounds old. Return the oldest one's age.

        With `hand_over`, take the model of the first neighbour that has finished instead.
        """
        rules, copies = self.rules, self.copies
        ages = {shard: copies.age(shard, server_round) for shard in sorted(neighbours)}
        ages = {shard: age for shard, age in ages.items() if age <= rules.max_lag}
        if (final := next(filter(copies.is_final, ages), None)) is not None and rules.hand_over:
            self._store.put(_OWN, copies.model(final), copied=server_round)
            return 0
        weights = rules.mixing(self.peer_info, [copies.peer_info(shard) for shard in ages])
        others = ((rules.step * w, copies.model(n)) for w, n in zip(weights, ages, strict=True))
        self._move_to(mixed(self.model, others))
        copies.prune(neighbours, server_round)
        return int(max(ages.values())) if ages else None

    def descend(self, server_round: int, neighbours: Collection[int], *, smooth: bool) -> None:
        """Step against the gradients that have come, unless the model was just handed over."""
        model = self._gradients.descended(self.model, neighbours, smooth=smooth)
        if self._store.notes(_OWN).get("copied") != server_round:
            self._move_to(model)

    def _move_to(self, model: Weights) -> None:
        self._store.put(_OWN, model | {n: self._initial[n] for n in self.rules.link.frozen})
