"""A device's copies of its neighbours' public models."""

from collections.abc import Collection
from dataclasses import asdict

from strategies.consensus.peer.mixing import PeerInfo
from strategies.consensus.peer.packets import Kind, Packet
from strategies.consensus.peer.rules import Rules
from strategies.consensus.peer.store import Store
from thinwire_link.common.errors import PayloadError
from thinwire_link.common.records import Weights
from thinwire_link.protocol.frames import DownFrame
from thinwire_link.server.broadcast import follow_remembering

WRONG = -1
"""The version of a copy that only a whole model can mend."""


class Copies:
    """Of a neighbour that it has not heard from, a device holds version 0: the initial model."""

    def __init__(self, rules: Rules, initial: Weights, store: Store) -> None:
        self._rules, self._initial, self._store = rules, initial, store

    def versions(self) -> dict[int, int]:
        """Return the version that is held of each shard, where that is not 0."""
        return {n: self._store.notes(f"copy.{n}")["version"] for n in self._store.shards("copy")}

    def follow(self, sender: int, packet: Packet) -> None:
        """Bring a copy up to an untrusted packet, or raise `PayloadError` and give the copy up."""
        name, link = f"copy.{sender}", self._rules.link_of(sender)
        notes = self._store.notes(name)
        try:
            frame = DownFrame.from_bytes(packet.body)
            held = (self.model(sender), notes.get("version", 0), notes.get("memory", b""))
            model, memory = follow_remembering(link, frame, *held)
        except PayloadError:
            self._store.drop(name)
            self._store.put(name, version=WRONG)
            raise
        said = {"round": frame.server_round, "final": packet.kind is Kind.FINAL_MODEL}
        self._store.put(
            name, model, version=frame.version, memory=memory, **said, **asdict(packet.peer_info)
        )

    def model(self, shard: int) -> Weights:
        """Return a copy."""
        return self._store.model(f"copy.{shard}") or self._initial

    def peer_info(self, shard: int) -> PeerInfo:
        """Return what a neighbour has last said of itself."""
        notes = self._store.notes(f"copy.{shard}")
        return PeerInfo(notes["examples"], notes["degree"])

    def is_final(self, shard: int) -> bool:
        """Whether a neighbour has finished with this model."""
        return bool(self._store.notes(f"copy.{shard}").get("final"))

    def age(self, shard: int, server_round: int) -> float:
        """Return the rounds since a copy was published. A final one is never old."""
        if (published := self._store.notes(f"copy.{shard}").get("round")) is None:
            return float("inf")
        return 0 if self.is_final(shard) else max(server_round - published, 0)

    def prune(self, neighbours: Collection[int], server_round: int) -> None:
        """Keep the present neighbours' copies, and the youngest others up to `max_copies` in all.

        Without compression an old copy saves no bytes, so only those that could be mixed stay.
        """
        rules, others = self._rules, [n for n in self._store.shards("copy") if n not in neighbours]
        others.sort(key=lambda shard: self.age(shard, server_round))
        room = max(rules.max_copies - len(neighbours), 0)
        for place, shard in enumerate(others):
            useless = rules.link.up.is_identity and self.age(shard, server_round) >= rules.max_lag
            if place >= room or useless:
                self._store.drop(f"copy.{shard}")
