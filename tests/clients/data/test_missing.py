"""What loggers write for "no reading"."""

import numpy as np
import pandas as pd
import pytest

from clients.data import DataOptions, tables
from clients.data.tables import missing
from tests.clients.data.logs import assert_same_samples, has_note, hourly
from thinwire_link.common.errors import InputError

FORECAST = {"window": 4, "horizons": (1,)}
LOG = hourly()
RNG = np.random.default_rng(0)


def holed(*values):
    table = LOG.astype({"y": object})
    table.loc[[20, 90, 180], "y"] = np.resize(np.array(values, object), 3)
    return table


@pytest.mark.parametrize(
    "values",
    [
        *([code] for code in (-999, -200, 9999, 65535, 6553.5, -99.9, -127, 85, -273.15, 1e9)),
        ["ERR"],
        [-9999, -999, 32767],
        ["unavailable", "INF", -999],
    ],
    ids=str,
)
def test_no_reading_is_an_empty_cell_wherever_it_is_read(read, tmp_path, values):
    clean, source = read(holed(None), **FORECAST), read(holed(*values), **FORECAST)
    assert_same_samples(source, clean)
    assert has_note(source, "counts as no reading")
    assert_same_samples(tables.read(tmp_path, DataOptions(), source.columns), clean)
    assert_same_samples(tables.read_like(str(tmp_path), clean.columns), clean)
    with pytest.warns(UserWarning, match="counts as no reading"):
        x = tables.samples(holed(*values), clean.columns).x
    np.testing.assert_array_equal(x[:], tables.samples(holed(None), clean.columns).x[:])


@pytest.mark.filterwarnings("ignore:.*no reading")
def test_a_single_new_row_may_hold_a_code(read):
    columns = read(LOG.drop(columns="time")).columns
    found = [
        tables.samples(pd.DataFrame({"damp": [v]}), columns).x.item() for v in (-999, 999, 500)
    ]
    np.testing.assert_array_equal(found, [np.nan, np.nan, 500])


def test_the_setting_names_or_clears_the_codes(read):
    assert read(holed(-999), missing="none").y_train.min() == -999
    source = read(holed(0, "calm", -999), missing="0,Calm")
    assert (len(source.y_train), source.y_test.min()) == (158, -999)
    assert read(holed(0, "calm", -999), missing="auto,0,calm").y_test.min() > 0
    for text, setting in (("unavailable", "none"), ("calm", "auto")):
        with pytest.raises(InputError, match=f"row 22: '{text}' is not a number.* missing"):
            read(holed(text), missing=setting)


def test_a_class_may_be_called_unknown(read):
    table = LOG.assign(y=["unknown", "error", "on", "unavailable"] * 50)
    assert set(read(table).y_train) == {"unknown", "error", "on"}


READINGS = {
    "rare spikes": np.where(
        RNG.random(6000) < 0.004, RNG.uniform(20, 200, 6000), RNG.normal(size=6000)
    ),
    "pressure around 999": [999, 999.9, *RNG.uniform(1005, 1010, 99)],
    "a switch": [0] * 99 + [255, 255],
    "a full dimmer": [0] * 99 + [65535] * 9,
    "a saturated converter": [*RNG.integers(0, 65535, 99), 65535, 65535],
    "a heater": [*RNG.uniform(0, 50, 99), 2000, 2000, 2000],
    "a stopped motor": [*RNG.uniform(1400, 1500, 99), 0, 0, 0],
    "signs": [-1, 0, 1] * 30,
    "a frost": [*RNG.integers(0, 25, 99), -1, -1],
    "a constant that moves": [0] * 99 + [0.03],
    "rain": [0] * 300 + [*RNG.exponential(1, 30)],
}


@pytest.mark.parametrize("name", READINGS)
def test_readings_stay(name):
    values = np.array(READINGS[name], float)
    assert missing.codes(values) == []
    assert not missing.wild(values).any()


def test_a_code_may_be_most_of_a_column_or_close_to_it():
    assert missing.codes(np.array([*RNG.uniform(2, 1500, 50), *[-200] * 500])) == [-200]
    assert missing.codes(np.full(9, -999.0)) == [-999]


def test_a_wild_cell_is_empty_but_to_an_autoencoder(read):
    table = LOG.assign(damp=LOG.damp.mask(LOG.index == 50, 1048))
    source = read(table)
    assert np.flatnonzero(np.isnan(source.x_train[:, -1])).tolist() == [50]
    assert has_note(source, "1048, a value far beyond all others, counts as no reading in 1 cell")
    columns = read(table, task="reconstruction").columns
    assert tables.samples(table, columns).x[50, -1] == 1048


def test_what_the_training_data_had_or_a_whole_table_has_is_not_wild(read):
    spiky = LOG.assign(damp=LOG.damp.mask(LOG.index % 20 == 0, 2000 + LOG.y))
    assert tables.samples(spiky[:19], read(spiky).columns).x[0, -1] > 2000
    assert not np.isnan(tables.samples(LOG.assign(damp=LOG.damp * 1e5), read(LOG).columns).x).any()
