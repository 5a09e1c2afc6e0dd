"""The links between devices as the relay simulates them: packets in transit, and their timing."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from strategies.consensus.messages import Item
from thinwire_link.common.saving import Saved, State, savable


@savable("PacketInTransit")
@dataclass(frozen=True)
class _InTransit:
    server_round: int
    arrival: float
    packet: bytes | None
    """None if it is lost."""


@savable("PeerLink")
@dataclass
class _Link:
    queue: list[_InTransit] = field(default_factory=list)
    held: int = 0
    last_round: float = -float("inf")
    """The round of the last packet that has arrived."""


class SimulatedLinks(Saved):
    """Keeps each link's packets in their order, and each device's simulated time.

    A sender learns at once that a packet is lost, as from a radio's acknowledgements.
    """

    SAVED = {"times": "times", "incoming": "_incoming"}

    def __init__(self) -> None:
        self.times: dict[int, float] = defaultdict(float)
        self._incoming: dict[int, dict[int, _Link]] = defaultdict(lambda: defaultdict(_Link))

    def restore(self, state: State) -> None:
        """Load a state."""
        self.times.update(state["times"])
        for receiver, links in state["incoming"].items():
            self._incoming[receiver].update(links)

    def held(self, sender: int, receiver: int) -> int:
        """Return the version of the sender's model that the receiver has, or has coming."""
        return self._incoming[receiver].get(sender, _Link()).held

    def send(
        self,
        sender: int,
        receiver: int,
        packet: bytes | None,
        *,
        server_round: int,
        version: int | None,
        sending: float,
        latency: float,
    ) -> None:
        """Queue a packet behind any that is still being sent. None stands for a lost one."""
        link = self._incoming[receiver][sender]
        free = max([self.times[sender], *(p.arrival - latency for p in link.queue)])
        link.queue.append(_InTransit(server_round, free + sending + latency, packet))
        if packet is not None and version is not None:
            link.held = version

    def deliver(
        self, receiver: int, neighbours: Collection[int], since: int, *, wait: bool
    ) -> list[Item]:
        """Return the packets that have arrived once the receiver has waited as long as it must.

        It waits for each neighbour from which it has no packet `since` that round, or with `wait`
        for all that are in transit.
        """
        links = self._incoming[receiver]
        time = self.times[receiver]
        for link in (links[sender] for sender in neighbours if sender in links):
            if wait or link.last_round < since:
                due = [p for p in link.queue if wait or p.server_round >= since]
                enough = next((p.server_round for p in due if p.packet and not wait), float("inf"))
                time = max([time, *(p.arrival for p in due if p.server_round <= enough)])
        self.times[receiver] = time
        items: list[Item] = []
        for sender, link in sorted(links.items()):
            while link.queue and link.queue[0].arrival <= time:
                first = link.queue.pop(0)
                if first.packet is not None:
                    items.append(([sender], first.packet))
                    link.last_round = first.server_round
        return items

    def acknowledge(self, receiver: int, versions: Mapping[int, int]) -> None:
        """Note the versions that the receiver reports, on links that have nothing in transit."""
        links = self._incoming[receiver]
        for sender, link in list(links.items()):
            version = versions.get(sender, 0)
            if version < 0 or not link.queue:
                link.held = version
            if not (link.queue or link.held):
                del links[sender]
