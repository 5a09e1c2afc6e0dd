"""One device of a consensus. It takes and gives packets, and knows nothing of how they travel."""

import math
from collections.abc import Callable, Collection
from dataclasses import asdict
from functools import cached_property

from flwr.app import RecordDict

from strategies.consensus.peer.gradients import Gradients
from strategies.consensus.peer.mixing import PeerInfo, mixed
from strategies.consensus.peer.packets import Kind, ModelPackets, OutgoingPacket, Packet
from strategies.consensus.peer.publishing import publish
from strategies.consensus.peer.rules import Rules
from thinwire_link import PayloadError, Replica
from thinwire_link.common import records
from thinwire_link.common.records import Weights
from thinwire_link.protocol.feedback import ErrorFeedback
from thinwire_link.protocol.frames import DownFrame, UpFrame
from thinwire_link.protocol.store import NodeStore
from thinwire_link.protocol.whole import whole_size

_OWN = "own"
_PUBLIC = "public"
OUT_OF_STEP = -1
"""The version of a neighbour's replica that only a whole model can repair."""


class Device:
    """A device of consensus-based federated averaging, CFA (Savazzi, Nicoli and Rampa, 2020).

    In each round it trains and publishes its model w, receives its neighbours' models wⱼ, and
    moves to w + ε Σⱼ aⱼ(wⱼ − w), where ε is the `step` of its `rules` and aⱼ their `mixing`.
    All that it remembers is in `state`, so it may be made anew for each call.

    >>> import numpy as np
    >>> w = {"w": np.zeros(1)}
    >>> first, second = (Device(shard, PeerInfo(), Rules(), w, RecordDict()) for shard in (0, 1))
    >>> first.apply_training(w, {"w": np.array([8.0])}, 1, public=True)
    >>> second.receive(0, first.model_packets(1).for_versions({1: 0})[0].data)
    >>> second.mix(1, neighbours=[0]), second.model
    (0, {'w': array([4.])})
    """

    def __init__(
        self, shard: int, peer_info: PeerInfo, rules: Rules, initial: Weights, state: RecordDict
    ) -> None:
        self.shard = shard
        self.peer_info = peer_info
        self.rules = rules
        self._initial = initial
        self._store = NodeStore(state, "peer.")
        self._header = len(Packet(Kind.MODEL, peer_info).to_bytes())

    @cached_property
    def _gradients(self) -> Gradients:
        return Gradients(self.rules, self._initial, self._store)

    @property
    def model(self) -> Weights:
        """The device's own model."""
        return self._store.arrays(_OWN) or self._initial

    @property
    def finished(self) -> bool:
        """Whether it has reached its target."""
        return bool(self._store.notes(_OWN).get("finished"))

    def finish(self) -> None:
        """Keep the present model for good."""
        self._store.put(_OWN, finished=True)

    def start_of_training(self) -> Weights:
        """Return the model to train from: the device's own, with the codec's lookahead."""
        return self.rules.link.start_of_training(self.model, self._store.feedback().residual)

    def apply_training(
        self, start: Weights, trained: Weights, server_round: int, *, public: bool
    ) -> None:
        """Add `trained` − `start`, and publish if `public`; or raise `PayloadError`, unchanged."""
        layout = self.rules.link.layout
        before = self.model
        model = layout.with_frozen(records.checked(trained, before), before)
        if not records.are_equal(start, before):
            model = layout.applied(before, layout.change(model, start))
        self._store.put(_OWN, self._publish(before, model, server_round) if public else model)

    def publish_untrained(self, server_round: int) -> None:
        """Publish the model as it is. A finished device does so once; to hand over, exactly."""
        if self._store.notes(_OWN).get("announced"):
            return
        model = self.model
        if self.finished and self.rules.hand_over:
            self._store.put_replica(_PUBLIC, self._public.jump(model))
        else:
            model = self._publish(model, model, server_round)
        self._store.put(_OWN, None if self.finished else model, announced=self.finished)

    def _publish(self, before: Weights, model: Weights, server_round: int) -> Weights:
        link = self.rules.link_of(self.shard)
        old = self._store.feedback().residual
        public, residual = publish(
            link, self._public, old, before, model, server_round, self._header
        )
        self._store.put_replica(_PUBLIC, public)
        self._store.put_feedback(ErrorFeedback(residual))
        return public.model

    @property
    def _public(self) -> Replica:
        """The replica of its own model that its neighbours hold."""
        return self._store.replica(_PUBLIC, self._initial)

    def model_packets(self, server_round: int) -> ModelPackets:
        """Return the public model as it is now, for neighbours whose versions are not known yet."""
        head = Packet(Kind.FINAL_MODEL if self.finished else Kind.MODEL, self.peer_info).to_bytes()
        link = self.rules.link
        return ModelPackets(head, server_round, self._public, link.up.is_identity, link.frozen)

    def gradient_packets(
        self,
        server_round: int,
        shards: Collection[int],
        gradient: Callable[[Weights], Weights],
        max_age: int,
    ) -> list[OutgoingPacket]:
        """Return this device's gradient at each shard's model, if its replica is young enough."""
        packets = []
        for shard in (n for n in shards if self._age(n, server_round) <= max_age):
            replica = self.replica(shard)
            found = gradient(replica.model)
            body = self._gradients.encode(found, self.shard, shard, server_round, self._header)
            plain = self._header + len(UpFrame(server_round, shard).to_bytes())
            plain += whole_size(replica.model, self.rules.link.frozen)
            data = Packet(Kind.GRADIENT, self.peer_info, body).to_bytes()
            packets.append(OutgoingPacket([shard], data, plain))
        return packets

    def receive(self, sender: int, data: bytes) -> None:
        """Take an untrusted packet, or raise `PayloadError`. A bad frame drops the replica."""
        packet = Packet.from_bytes(data)
        name = f"copy.{sender}"
        if packet.kind is Kind.GRADIENT:
            self._gradients.receive(sender, packet.body)
            return
        try:
            frame = DownFrame.from_bytes(packet.body)
            replica = self.replica(sender).follow(self.rules.link_of(sender), frame)
        except PayloadError:
            self._store.drop(name)
            self._store.put(name, version=OUT_OF_STEP)
            raise
        notes = {"round": frame.server_round, "final": packet.kind is Kind.FINAL_MODEL}
        self._store.put_replica(name, replica, **notes, **asdict(packet.peer_info))

    def replica(self, shard: int) -> Replica:
        """Return its replica of a neighbour's public model. Until a packet comes, the initial."""
        return self._store.replica(f"copy.{shard}", self._initial)

    def versions(self) -> dict[int, int]:
        """Return the version of its replica of each shard, where that is not 0."""
        return {n: self._notes(n)["version"] for n in self._store.numbers("copy")}

    def is_final(self, shard: int) -> bool:
        """Whether a neighbour has finished, with the model that this device holds of it."""
        return bool(self._notes(shard).get("final"))

    def _notes(self, shard: int) -> dict:
        return self._store.notes(f"copy.{shard}")

    def _age(self, shard: int, server_round: int) -> float:
        """Return the rounds since a neighbour's model was published. A final one is never old."""
        published = self._notes(shard).get("round", -math.inf)
        return 0 if self.is_final(shard) else float(max(server_round - published, 0))

    def mix(self, server_round: int, neighbours: Collection[int]) -> int | None:
        """Mix with the replicas that are at most `max_lag` rounds old. Return the oldest one's age.

        With `hand_over`, take the model of the first neighbour that has finished instead.
        """
        rules = self.rules
        ages = {n: self._age(n, server_round) for n in sorted(neighbours)}
        ages = {shard: age for shard, age in ages.items() if age <= rules.max_lag}
        final = next(filter(self.is_final, ages), None)
        if final is not None and rules.hand_over:
            self._store.put(_OWN, self.replica(final).model, copied=server_round)
            return 0
        infos = [PeerInfo(notes["examples"], notes["degree"]) for notes in map(self._notes, ages)]
        weights = zip(rules.mixing(self.peer_info, infos), ages, strict=True)
        others = ((rules.step * weight, self.replica(n).model) for weight, n in weights)
        self._move_to(mixed(self.model, others))
        self._prune(neighbours, server_round)
        return int(max(ages.values())) if ages else None

    def _prune(self, neighbours: Collection[int], server_round: int) -> None:
        """Keep the neighbours' replicas, and the youngest others up to `max_copies` in all."""
        rules = self.rules
        others = set(self._store.numbers("copy")).difference(neighbours)
        room = max(rules.max_copies - len(neighbours), 0)
        for place, (age, n) in enumerate(sorted((self._age(n, server_round), n) for n in others)):
            # Without compression, a replica that is too old to be mixed saves no bytes.
            if place >= room or (rules.link.up.is_identity and age >= rules.max_lag):
                self._store.drop(f"copy.{n}")

    def descend(self, server_round: int, neighbours: Collection[int], *, smooth: bool) -> None:
        """Step against the gradients that have come, unless the model was just handed over."""
        model = self._gradients.descended(self.model, neighbours, smooth=smooth)
        if self._store.notes(_OWN).get("copied") != server_round:
            self._move_to(model)

    def _move_to(self, model: Weights) -> None:
        self._store.put(_OWN, self.rules.link.layout.with_frozen(model, self._initial))
