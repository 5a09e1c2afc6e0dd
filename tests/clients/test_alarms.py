"""What raises an alarm, with a stand-in for the model that reconstructs every sample exactly."""

import numpy as np
import pytest

from clients.alarms import Alarms, Normal, Sensors
from clients.data.windows import Windows
from thinwire_link.common.errors import InputError

SENSORS = Sensors(["flow", "heat", "leak"], ["number"] * 3, [1.0] * 3)


def readings(seed, rows=600, level=0.0):
    noise = np.random.default_rng(seed).normal(size=(rows, 3))
    return np.float32(noise * [1, 0.01, 0] + [level, 50, 0])


def samples(rows, window):
    x = Windows(rows, np.arange(len(rows) - window + 1), window) if window > 1 else rows
    return x, np.zeros(len(x), int), np.nan_to_num


def alarms(window, levels=(0,)):
    normals = [Normal.of(SENSORS, *samples(readings(0, level=at), window)) for at in levels]
    return Alarms(SENSORS, normals, list(range(len(levels))))


def fault(column, change):
    rows = readings(1)
    rows[300:, column] = change(rows[300:, column])
    return rows


FAULTS = {
    "a shift of three deviations": (fault(1, lambda values: values + 0.03), "heat"),
    "a stuck sensor": (fault(0, lambda values: values[0]), "flow"),
    "a silent sensor": (fault(1, lambda values: np.nan), "heat"),
    "a constant sensor that moves a little": (fault(2, lambda values: 1e-6), "leak"),
}


@pytest.mark.parametrize("window", [1, 24])
@pytest.mark.parametrize("name", FAULTS)
def test_a_lasting_fault_keeps_the_alarm_on_and_names_its_sensor(name, window):
    rows, cause = FAULTS[name]
    found = alarms(window).judged(*samples(rows, window))
    assert not found["alarm"][: 301 - window].any()
    assert found["alarm"][-280:].all()
    assert set(found["cause"][-280:]) == {cause}


def test_sensors_that_all_go_silent_at_once_though_each_has_gaps():
    rows = readings(0)
    rows[np.arange(0, 600, 7), np.arange(86) % 3] = np.nan
    judge = Alarms(SENSORS, [Normal.of(SENSORS, *samples(rows, 1))], [0])
    new = np.float32([[np.nan, 50, 0], [0, 50, 0], [np.nan] * 3])
    assert judge.judged(*samples(new, 1))["alarm"].tolist() == [False, False, True]


def test_each_node_has_its_own_normal_and_a_log_finds_its_node(tmp_path):
    alarms(1, levels=(0, 30)).write(tmp_path / "alarms.json")
    judge = Alarms.read(tmp_path / "alarms.json")
    second = samples(readings(1, level=30), 1)
    shares = [judge.judged(*second, node)["alarm"].mean() for node in (0, 1, None)]
    assert shares == [1, 0, 0]
    with pytest.raises(InputError, match="node: should be from 0 to 1"):
        judge.judged(*second, 2)


def test_a_sensor_that_drifts_is_allowed_to_drift_on():
    rows = readings(2, 1200)
    rows[:, 0] = np.cumsum(rows[:, 0])
    judge = Alarms(SENSORS, [Normal.of(SENSORS, *samples(rows[:600], 1))], [0])
    assert not judge.judged(*samples(rows, 1))["alarm"].any()
