"""The links between devices, as the relay plays them: packets under way, and when they arrive."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from strategies.consensus.messages import Item
from thinwire_link.common.saving import Saved, State, savable


@savable("_Flight")
@dataclass(frozen=True)
class _Flight:
    server_round: int
    arrival: float
    packet: bytes | None
    """None if it is lost."""


@savable("_Link")
@dataclass
class _Link:
    flights: list[_Flight] = field(default_factory=list)
    held: int = 0
    heard: float = -float("inf")
    """The round of the last packet that has arrived."""


class Links(Saved):
    """Keeps each link's packets in their order, and each device's simulated time.

    A sender learns at once that a packet is lost, as from a radio's acknowledgements.
    """

    SAVED = {"times": "times", "_incoming": "_incoming"}

    def __init__(self) -> None:
        self.times: dict[int, float] = defaultdict(float)
        self._incoming: dict[int, dict[int, _Link]] = defaultdict(lambda: defaultdict(_Link))

    def restore(self, state: State) -> None:
        """Take on a state."""
        self.times.update(state["times"])
        for receiver, links in state["_incoming"].items():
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
        """Put a packet on its way, behind any that is still going out."""
        link = self._incoming[receiver][sender]
        free = max([self.times[sender], *(flight.arrival - latency for flight in link.flights)])
        link.flights.append(_Flight(server_round, free + sending + latency, packet))
        if packet is not None and version is not None:
            link.held = version

    def deliver(
        self, receiver: int, neighbours: Collection[int], since: int, *, wait: bool
    ) -> list[Item]:
        """Return the packets that have arrived once the receiver has waited as long as it must.

        It waits for each neighbour that it has not heard from `since` that round, or with `wait`
        for all that is under way.
        """
        links, time = self._incoming[receiver], self.times[receiver]
        for link in (links[sender] for sender in neighbours if sender in links):
            if wait or link.heard < since:
                due = [flight for flight in link.flights if wait or flight.server_round >= since]
                enough = next((f.server_round for f in due if f.packet and not wait), float("inf"))
                time = max([time, *(f.arrival for f in due if f.server_round <= enough)])
        self.times[receiver], items = time, list[Item]()
        for sender, link in sorted(links.items()):
            while link.flights and link.flights[0].arrival <= time:
                if (flight := link.flights.pop(0)).packet is not None:
                    items.append(([sender], flight.packet))
                    link.heard = flight.server_round
        return items

    def acknowledge(self, receiver: int, versions: Mapping[int, int]) -> None:
        """Take the receiver's word for what it holds, on links that have nothing under way."""
        links = self._incoming[receiver]
        for sender, link in list(links.items()):
            if (version := versions.get(sender, 0)) < 0 or not link.flights:
                link.held = version
            if not (link.flights or link.held):
                del links[sender]
