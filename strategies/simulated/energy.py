"""Simulated energy and carbon. The model is thinwire's own, and its constants are assumptions."""

from dataclasses import dataclass

from thinwire_link.common.reports import RoundMetrics, Status

_JOULES_PER_KWH = 3.6e6
_WORKED = (Status.TRAINED, Status.STALE, Status.REJECTED, Status.DROPPED)


@dataclass(frozen=True)
class Footprint:
    """Joules, and the kilograms of CO₂e that making them emits."""

    joules: float = 0.0
    carbon_kg: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Energy:
    """The constants of the energy model, in which a round takes E joules.

    E = A·E_dev + (uplink bits)/EE_U on the devices, + γ(β·E_dc + (downlink bits)/EE_D).

    A counts the local trainings, γ is the server's `pue`, and β its `averaging_share`. Each site's
    carbon is in kg CO₂e for a kWh.
    """

    device_joules: float = 10.0
    server_joules: float = 10.0
    averaging_share: float = 0.1
    pue: float = 1.5
    uplink_bits_per_joule: float = 50_000.0
    downlink_bits_per_joule: float = 50_000.0
    device_carbon: float = 0.4
    server_carbon: float = 0.4
    sidelink_bits_per_joule: float | None = 200_000.0
    """EE_S between devices. Without a sidelink, their bits go up and down again."""

    def of(
        self, *, trainings: int, bytes_up: int, bytes_down: int, bytes_peer: int = 0, server: float
    ) -> Footprint:
        """Return the footprint of local trainings, measured bytes, and a share of E_dc.

        >>> Energy().of(trainings=2, bytes_up=6250, bytes_down=12500, server=0.1).joules
        25.5
        """
        devices = trainings * self.device_joules
        if self.sidelink_bits_per_joule:
            devices += 8 * bytes_peer / self.sidelink_bits_per_joule
        else:
            bytes_up = bytes_up + bytes_peer
            bytes_down = bytes_down + bytes_peer
        devices += 8 * bytes_up / self.uplink_bits_per_joule
        sending = 8 * bytes_down / self.downlink_bits_per_joule
        centre = self.pue * (server * self.server_joules + sending)
        carbon = devices * self.device_carbon + centre * self.server_carbon
        return Footprint(devices + centre, carbon / _JOULES_PER_KWH)

    def of_round(self, metrics: RoundMetrics, *, averaging: bool = True) -> Footprint:
        """Return the footprint of a round. Without `averaging`, a server at most relays."""
        traffic = metrics.traffic.values()
        outcomes = metrics.outcomes
        averaged = averaging and any(outcome.status is Status.TRAINED for outcome in outcomes)
        return self.of(
            trainings=sum(outcome.status in _WORKED for outcome in outcomes),
            bytes_up=sum(node.bytes_up for node in traffic),
            bytes_down=sum(node.bytes_down for node in traffic),
            bytes_peer=sum(node.bytes_peer for node in traffic),
            server=1.0 if metrics.server_trained else averaged * self.averaging_share,
        )
