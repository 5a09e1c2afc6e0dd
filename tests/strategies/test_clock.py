import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from strategies.registry import NodeInfo, NodeRegistry
from strategies.simulated.clock import Clock, Connection
from strategies.simulated.energy import Energy
from thinwire_link.common.reports import Outcome, RoundMetrics, Status, Traffic

LINK = Connection(uplink_rate=800, downlink_rate=8000, latency=0.5)
CLOCK = Clock(speeds=[1, 0.1, 0.01], connections=[LINK] * 3, seconds_per_example=0.5)


def metrics_of(*statuses, resent=False):
    outcomes = [Outcome(n, status, node_id=n + 7) for n, status in enumerate(statuses)]
    metrics = RoundMetrics({}, outcomes)
    metrics.traffic = {o.node_id: Traffic(300, 2000, resent=resent) for o in outcomes}
    return metrics


@pytest.mark.parametrize(
    ("statuses", "resent", "seconds"),
    [
        (["trained"], False, 2 + 2 + 3 + 1),
        (["trained"], True, 2 + 2 + 3 + 2),
        (["trained", "dropped"], False, 20 + 6),
        (["trained", "trained", "delayed"], False, 20 + 6),
        (["trained", "finished"], False, 8),
    ],
)
def test_a_round_lasts_as_long_as_the_slowest_node_that_it_waits_for(statuses, resent, seconds):
    registry = NodeRegistry(3)
    registry.infos = {n: NodeInfo(shard=n, nodes=3, examples=2, work=4) for n in range(3)}
    metrics = metrics_of(*map(Status, statuses), resent=resent)
    assert CLOCK.round(1, metrics, registry) == pytest.approx(seconds)


def test_jitter_is_log_normal_and_derives_from_seed_round_and_shard():
    def times(seed, shard):
        clock = Clock(speeds=[1, 1], connections=[], seconds_per_example=1, jitter=0.5, seed=seed)
        return [clock.training(shard, 1, number) for number in range(400)]

    assert times(0, 0) == times(0, 0) != times(1, 0)
    assert times(0, 0) != times(0, 1)
    assert np.log(times(0, 0)).std() == pytest.approx(0.5, abs=0.05)


def test_energy_and_carbon_by_hand():
    energy = Energy(
        device_joules=3,
        server_joules=40,
        averaging_share=0.25,
        pue=2,
        uplink_bits_per_joule=100,
        downlink_bits_per_joule=1000,
        device_carbon=0.9,
        server_carbon=0.1,
    )
    footprint = energy.of_round(metrics_of(Status.TRAINED, Status.DROPPED, Status.BUSY))
    devices, server = 2 * 3 + 7200 / 100, 2 * (0.25 * 40 + 48000 / 1000)
    assert footprint.joules == devices + server
    assert footprint.carbon_kg == pytest.approx((0.9 * devices + 0.1 * server) / 3.6e6)
    assert energy.of_round(RoundMetrics()).joules == 0


@pytest.mark.parametrize(("sidelink", "joules"), [(800, 1), (None, 800 / 100 + 2 * 800 / 400)])
def test_a_consensus_has_no_term_for_a_server(sidelink, joules):
    rates = {"uplink_bits_per_joule": 100, "downlink_bits_per_joule": 400}
    energy = Energy(device_joules=3, pue=2, sidelink_bits_per_joule=sidelink, **rates)
    metrics = metrics_of(Status.TRAINED)
    metrics.traffic = {7: Traffic(bytes_peer=100)}
    assert energy.of_round(metrics, averaging=False).joules == 3 + joules


@given(st.integers(0, 10**9), st.integers(0, 10**9))
def test_energy_is_linear_in_bits(up, down):
    none, once, twice = (
        Energy()
        .of(trainings=5, bytes_up=n * up, bytes_down=n * down, bytes_peer=n * up, server=0.1)
        .joules
        for n in range(3)
    )
    assert twice - once == pytest.approx(once - none)
