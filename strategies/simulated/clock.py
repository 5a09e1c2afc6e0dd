"""Simulated time: how long a node's training and its measured bytes would take."""

from collections.abc import Sequence
from dataclasses import dataclass

from strategies.registry import NodeRegistry
from thinwire_link.common.randomness import generator
from thinwire_link.common.reports import RoundMetrics, Status, Traffic


@dataclass(frozen=True, kw_only=True)
class Connection:
    """A node's link to the server: bits a second each way, and seconds for one way."""

    uplink_rate: float
    downlink_rate: float
    latency: float


def _profile(up_kbit: float, down_kbit: float, latency_ms: float) -> Connection:
    rates = {"uplink_rate": 1e3 * up_kbit, "downlink_rate": 1e3 * down_kbit}
    return Connection(**rates, latency=latency_ms / 1e3)


PROFILES = {
    "fibre": _profile(5000, 20_000, 2),
    "dsl": _profile(384, 1500, 25),
    "3g": _profile(768, 1600, 150),
    "2g": _profile(32, 35, 650),
    "lte-m": _profile(1000, 1000, 15),
    "nb-iot": _profile(62, 26, 1600),
    "lora": _profile(5.47, 5.47, 0),
}
"""docs/time-and-energy.md has their sources."""


@dataclass(frozen=True, kw_only=True)
class Clock:
    """Each shard's speed and link. Links share no capacity; the server and coding take no time.

    The lists repeat if there are more shards. `jitter` is the σ of a log-normal factor on each
    training time, drawn from the seed.
    """

    speeds: Sequence[float] = (1.0,)
    connections: Sequence[Connection] = (PROFILES["fibre"],)
    seconds_per_example: float = 0.01
    jitter: float = 0.0
    seed: int = 0

    def connection(self, shard: int) -> Connection:
        """Return a shard's link."""
        return self.connections[shard % len(self.connections)]

    def training(self, shard: int, examples: int, server_round: int) -> float:
        """Return the seconds in which a node trains on `examples`."""
        seconds = examples * self.seconds_per_example / self.speeds[shard % len(self.speeds)]
        if not self.jitter:
            return seconds
        return seconds * generator(self.seed, "time", server_round, shard).lognormal(0, self.jitter)

    def transfer(self, shard: int, *, down: int = 0, up: int = 0, round_trips: int = 0) -> float:
        """Return the seconds that bytes take on a node's link.

        >>> link = Connection(uplink_rate=800, downlink_rate=1600, latency=0.25)
        >>> Clock(speeds=[1], connections=[link]).transfer(0, down=200, up=300, round_trips=1)
        4.5
        """
        link = self.connection(shard)
        sending = 8 * down / link.downlink_rate + 8 * up / link.uplink_rate
        return sending + 2 * link.latency * round_trips

    def round(self, server_round: int, metrics: RoundMetrics, registry: NodeRegistry) -> float:
        """Return the length of a synchronous round: that of the slowest node that it waits for."""
        seconds = 0.0
        for outcome in metrics.outcomes:
            if outcome.node_id is None or outcome.staleness or outcome.status is Status.DELAYED:
                continue
            shard = outcome.shard
            sent = metrics.traffic.get(outcome.node_id, Traffic())
            work = 0 if outcome.status is Status.FINISHED else registry.infos[shard].work
            trips = 1 + sent.resent + sent.further_trips
            transfer = self.transfer(
                shard, down=sent.bytes_down, up=sent.bytes_up, round_trips=trips
            )
            seconds = max(seconds, self.training(shard, work, server_round) + transfer)
        return seconds
