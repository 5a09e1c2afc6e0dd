"""A log is a series in time."""

import numpy as np
import pandas as pd
import pytest

from clients.data import DataOptions, tables
from tests.clients.data.logs import assert_same_samples, every_row, has_note, hourly
from tests.support import shared_data
from thinwire_link.common.errors import InputError

FORECAST = {"window": 4, "horizons": (1,)}
LOG = hourly()
EPOCH = (LOG.time - pd.Timestamp(0)) // pd.Timedelta("1s")


def with_time(**columns):
    return pd.concat([pd.DataFrame(columns), LOG.drop(columns="time")], axis=1)


def written(form):
    return LOG.time.dt.strftime(form)


TIMES = {
    "iso": LOG,
    "seconds": with_time(ts=EPOCH),
    "milliseconds": with_time(a=EPOCH * 1000),
    "microseconds": with_time(createdAt=EPOCH * 10**6),
    "nanoseconds": with_time(_time=EPOCH * 10**9),
    "digits": with_time(TIMESTAMP_START=written("%Y%m%d%H%M")),
    "serial": with_time(Date=EPOCH / 86400 + 25569),
    "compact": with_time(when=written("%Y%m%dT%H%M%SZ")),
    "dots": with_time(when=written("%d.%m.%Y %H.%M.%S")),
    "unpadded": with_time(when=[f"{t.year}/{t.month}/{t.day} {t.hour}:0:0" for t in LOG.time]),
    "ctime": with_time(when=written("%a %b %d %H:%M:%S UTC %Y")),
    "date and time": with_time(Date=written("%d/%m/%Y"), Time=written("%H.%M.%S")),
    "time and date": with_time(Clock=written("%I:%M %p"), Day=written("%d %b %Y")),
}
ORDERS = {
    "newest first": lambda table: table[::-1],
    "shuffled": lambda table: table.sample(frac=1, random_state=0),
    "exported twice": lambda table: pd.concat([table[:120], table[90:]]),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("form", TIMES)
def test_any_time_in_any_order_gives_the_samples_of_the_sorted_log(read, form, order):
    clean = read(LOG, **FORECAST)
    assert (clean.y_train[0], clean.y_test[-1]) == (LOG.y[4], LOG.y[199])
    assert_same_samples(read(ORDERS[order](TIMES[form]), **FORECAST), clean)


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (with_time(date=written("%Y-%m-%d"), hr=LOG.time.dt.hour), {}),
        (with_time(**{n: getattr(LOG.time.dt, n) for n in ("year", "month", "day", "hour")}), {}),
        (with_time(millis=np.arange(200) * 250), {}),
        (with_time(age=np.arange(200) ** 1.5), {"time": "age"}),
        (with_time(a=written("%Y-%m-%d"), b=LOG.time.dt.hour * 3600), {"time": "a, b"}),
        (LOG.assign(exported=LOG.time[::-1].to_numpy()), {}),
        (LOG.assign(_start="2024-01-01", day=written("%Y-%m-%d")), {"ignore": ("time",)}),
    ],
)
@pytest.mark.parametrize("order", ["newest first", "shuffled"])
def test_other_times_order_the_rows(read, table, options, order):
    source = read(ORDERS[order](table), **FORECAST, **options)
    assert source.y_test.tolist() == LOG.y[164:].tolist()
    assert not {"year", "millis", "age"} & set(source.columns["features"])


def test_a_time_that_is_in_doubt_is_asked_for(read):
    two = with_time(sent=LOG.time[::-1].to_numpy(), read=LOG.time)
    with pytest.raises(InputError, match="time: 'sent' and 'read' put the rows in different"):
        read(two, **FORECAST)
    assert read(two, time="sent", **FORECAST).y_test[-1] == LOG.y[0]
    births = with_time(
        born=pd.to_datetime(np.random.default_rng(0).integers(9**9, size=200), unit="s")
    )
    with pytest.raises(InputError, match="the dates in 'born' are in no order"):
        read(births, **FORECAST)
    assert read(births, time="none", **FORECAST).y_test[-1] == LOG.y[199]
    assert not read(births).columns["ordered"]


def test_single_dated_rows_are_tested_on_the_newest(read):
    source = read(ORDERS["shuffled"](LOG))
    assert (source.y_train.tolist(), source.y_test.tolist()) == (
        list(LOG.y[:160]),
        list(LOG.y[160:]),
    )
    assert source.columns["ordered"]
    assert "sequence" in source.groups
    assert "sequence" not in read(LOG.drop(columns="time")).groups


def test_a_few_days_show_whether_the_day_comes_first(read):
    log = hourly(60).assign(time=lambda table: table.time - pd.Timedelta(days=7))
    for form in ("%m/%d/%y %I:%M:%S %p", "%d/%m/%Y %H:%M"):
        assert_same_samples(read(log.assign(time=log.time.dt.strftime(form))), read(log))


def test_rows_that_share_a_coarse_time_all_stay(read):
    log = LOG.assign(time=LOG.time.dt.floor("4h"))
    for table in (log, log[::-1]):
        assert read(table, **FORECAST).y_test.tolist() == LOG.y[164:].tolist()


def devices(column="device", names="ABC", late=0):
    logs = [hourly(100, n, 15 * n).assign(**{column: name}) for n, name in enumerate(names)]
    shifted = [
        log.assign(time=log.time + pd.Timedelta(seconds=late * n)) for n, log in enumerate(logs)
    ]
    return pd.concat(shifted, ignore_index=True)


def in_turns(table):
    return table.sort_values("time", kind="stable")


DEVICES = {
    "in turns": in_turns(devices()),
    "newest first": in_turns(devices())[::-1],
    "shuffled": devices().sample(frac=1, random_state=0),
    "in blocks": devices("place"),
    "numbered in turns": in_turns(devices("k", (7, 8, 12))),
    "numbered in blocks": devices("k", (7, 8, 12), late=5),
    "at their own times": in_turns(devices("sensorId", (7, 8, 12), late=5)),
    "named, at their own times": in_turns(devices("Station", late=5)),
    "undated": in_turns(devices()).drop(columns="time"),
    "undated blocks": devices("unit", (1, 2, 3)).drop(columns="time"),
    "counting anew": devices("k", (1, 2, 3)).assign(time=np.tile(range(100), 3)),
}


@pytest.mark.parametrize("layout", DEVICES)
def test_each_device_in_a_file_is_a_series(read, layout):
    table, expected = DEVICES[layout], devices().y.to_numpy().reshape(3, 100)
    source, column = read(table, **FORECAST), table.columns[-1]
    assert source.y_train.tolist() == expected[:, 4:80].ravel().tolist()
    assert source.y_test.tolist() == expected[:, 84:].ravel().tolist()
    assert source.groups[column.lower()].tolist() == np.repeat([0, 1, 2], 76).tolist()
    assert column not in source.columns["feature_columns"]
    found = tables.samples(table, source.columns)
    x, last, series = found.x, found.rows, found.series
    assert table.y.iloc[last].tolist() == expected[:, 3:].ravel().tolist()
    np.testing.assert_allclose(x[:][:, -1, source.forecast[0][0]], table.y.iloc[last], rtol=1e-6)
    assert series.tolist() == np.repeat([0, 1, 2], 97).tolist()


def test_two_columns_name_a_series_together(read):
    table = pd.concat([devices().assign(height=height) for height in ("low", "high")])
    for options in ({}, {"sequence": "device,height"}):
        source = read(in_turns(table), **FORECAST, **options)
        assert np.bincount(source.groups["sequence"]).tolist() == [76] * 6


@pytest.mark.parametrize("names", ["ABC", (1, 2, 3)])
def test_a_series_that_is_in_doubt_is_asked_for(read, names):
    table = in_turns(devices("k", names, late=5))
    with pytest.raises(InputError, match="set sequence=k, and otherwise sequence=none"):
        read(table, **FORECAST)
    assert len(read(table, sequence="k", **FORECAST).y_train) == 3 * 76
    assert len(read(table, sequence="none", **FORECAST).y_train) == 236


def test_states_and_calendars_name_no_series(read):
    rng = np.random.default_rng(0)
    others = {
        "machine": np.where(LOG.y > 20, "running", "idle"),
        "weather_id": rng.choice([800, 801, 500], 200),
        "wind": rng.choice(list("NESW"), 200),
        "hour": LOG.time.dt.hour,
        "sensor": rng.integers(500, 510, 200),
        "rounded": LOG.y.round(),
    }
    assert read(LOG.assign(**others), **FORECAST).columns["series"] == []


def test_a_new_table_may_lack_the_time_and_the_series(read):
    columns = read(DEVICES["in turns"], ignore=("time",), **FORECAST).columns
    assert tables.samples(LOG[["y", "damp"]][:6], columns).rows.tolist() == [3, 4, 5]


def test_a_restart_of_the_clock_begins_a_series(read):
    source = read(with_time(millis=np.arange(200) % 120 * 250), **FORECAST)
    assert np.bincount(source.groups["sequence"]).tolist() == [96 - 4, 64 - 4]


@pytest.mark.parametrize(
    "cuts",
    [[(0, 70), (70, 140), (140, 200)], [(190, 200), (90, 190), (0, 90)], [(0, 150), (0, 200)]],
)
def test_rotated_files_are_one_series(read, cuts, tmp_path):
    parts = [LOG[first:stop] for first, stop in cuts]
    clean = read(LOG, **FORECAST)
    assert_same_samples(read(*parts, **FORECAST), clean)
    found = tables.samples(tmp_path, clean.columns)
    last, series = found.rows, found.series
    assert len(last) == sum(map(len, parts)) - 3 * len(set(series))


def test_files_of_other_devices_stay_apart(read):
    def series(*parts, **options):
        return len(set(read(*parts, **FORECAST, **options).groups["sequence"]))

    other = hourly(seed=1)
    assert series(LOG[:100], LOG[100:], files_apart=True) == 2
    assert series(LOG, other) == 2
    assert series(LOG[:80], other[120:]) == 2
    assert series(LOG[:100], LOG[100:], other[:100], other[100:]) == 2


def test_no_target_lies_beyond_a_long_gap(read):
    log = LOG.assign(y=np.arange(200.0)).drop([50, *range(100, 130)])
    source = read(log, window=4, horizons=(6,))
    ahead = source.y_train - source.x_train[:][:, -1, source.forecast[0][0]]
    assert (set(ahead), len(ahead)) == ({6, 7}, 135 - 9 - 6)
    workdays = LOG.assign(time=pd.bdate_range("2024-01-01", periods=200))
    assert len(read(workdays, **FORECAST).y_train) == 156


def test_a_stride_thins_the_training_samples_only(read):
    source = read(hourly(480), window=24, stride=24, horizons=(6,))
    assert (len(source.x_train), len(source.x_test)) == (15, 96 - 29)


def test_many_test_samples_are_drawn_from_every_phase(read):
    rows = pd.DataFrame({"y": np.arange(25_000) + 0.5})
    targets = read(rows, horizons=(1,), stride=4, test_fraction=0.9).y_test
    assert len(targets) == 5625
    assert np.bincount((targets % 4).astype(int)).min() > 1300


def test_ids_and_counters_are_no_features_but_a_total_is(read):
    rng = np.random.default_rng(0)
    others = {
        "RECORD": np.arange(200) % 150,
        "ticket": 1000 + rng.permutation(200),
        "customerId": rng.integers(0, 50, 200),
        "key": [f"k{n:x}" for n in range(200)],
        "seconds": np.arange(200) / 50,
        "Wh": 1_700_000_000 + np.cumsum(rng.integers(1, 99, 200)),
        "NO": rng.integers(0, 50, 200),
    }
    table = LOG.drop(columns="time").assign(**others)
    assert read(table).columns["features"] == ["damp", "Wh", "NO"]
    assert read(table, features=("ticket",)).columns["features"] == ["ticket"]


TOA5 = '"TOA5","mast","CR300"\n"TIMESTAMP","y","damp"\n"TS","°C","%"\n"","Avg","Smp"\n'
INFLUX = """#group,false,false,true,false,false,false
#datatype,string,long,dateTime:RFC3339,dateTime:RFC3339,double,double
#default,_result,,,,,
,result,table,_start,_time,y,damp
"""
HOBO = '"Plot Title: 7"\n"#","Date Time, GMT-05:00","y, °F (LGR S/N: 7, SEN S/N: 7)","damp"\n'


def lines(form, rows=LOG):
    return "".join(
        form.format(n=n + 1, **row) + "\n" for n, row in enumerate(rows.to_dict("records"))
    )


def restarted(head, form, between=""):
    return head + lines(form, LOG[:90]) + between + head + lines(form, LOG[90:])


LOGGERS = {
    "Campbell": restarted(TOA5, '"{time}",{y},{damp}'),
    "HOBO": HOBO + lines("{n},{time:%m/%d/%y %I:%M:%S %p},{y},{damp}"),
    "InfluxDB": restarted(
        INFLUX, ",,0,2024-01-01T00:00:00Z,{time:%Y-%m-%dT%H:%M:%SZ},{y},{damp}", "\n"
    ),
    "Grafana": 'sep=,\n"Time","y","damp"\n' + lines("{time},{y} °C,{damp}°"),
    "Arduino": restarted("Initializing SD card...\ntime,y,damp\n", "{time},{y},{damp}"),
    "serial monitor": "10:00:00.001 -> time,y,damp\n"
    + lines("10:00:01.{n:03} -> {time},{y},{damp}"),
    "comments": restarted(
        "# site: roof; mast 2; north\n" * 40 + "time,y,damp\n", "{time},{y},{damp}"
    ),
    "R": '"time","y","damp"\n' + lines('"{n}","{time}",{y},{damp}'),
    "pandas": LOG.set_index("time").rename_axis(None).to_csv(),
    "units": "time,y,damp\n,[°C],[%]\n" + lines("{time},{y},{damp}") + "End of log\n",
    "dashes for units": "time,y,damp\n,-,-\n" + lines("{time},{y},{damp}"),
}


@pytest.mark.parametrize("logger", LOGGERS)
def test_a_loggers_file_reads_as_the_clean_one(read, logger):
    text, ignore = LOGGERS[logger], ("result", "table") if logger == "InfluxDB" else ()
    assert_same_samples(read(text, ignore=ignore, **FORECAST), read(LOG, **FORECAST))
    unnamed = {"target": (), "task": "reconstruction"}
    found = every_row(read(text, **unnamed))[:, -2:]
    np.testing.assert_array_equal(found, every_row(read(LOG, **unnamed))[:, -2:])


@pytest.mark.parametrize(
    ("form", "target"),
    [
        ("{time},{y},{damp}", "column2"),
        (" {y}  {damp}  ", "column1"),
        ("roof;{y};{damp}", "column2"),
        ("y:{y},damp:{damp}", "y"),
    ],
)
def test_a_file_without_a_header_keeps_its_first_row(read, form, target):
    source = read("Starting\n" + lines(form), target=(target,), horizons=(1,))
    assert source.x_train[0, -2:].tolist() == pytest.approx([LOG.y[0], LOG.damp[0]])


def test_a_history_of_home_assistant(read):
    table = devices("entity_id", ["sensor.attic", "sensor.hall"]).astype({"y": object})
    table.loc[[10, 11], "y"] = "unavailable", "unknown"
    source = read(table[["entity_id", "y", "time"]], **FORECAST)
    assert np.bincount(source.groups["entity_id"]).tolist() == [74, 76]
    assert has_note(source, "'unavailable' counts as no reading in 1 cell of y")


@pytest.mark.parametrize(
    ("name", "time", "series", "features"),
    [
        ("logs/air-quality.csv", ["Date", "Time"], 1, 17),
        ("logs/household.txt", ["Date", "Time"], 1, 7),
        ("logs/mast.dat", ["TIMESTAMP"], 1, 17),
        ("logs/occupancy-train.txt", ["date"], 1, 8),
        ("logs/turbofan.txt", ["column2"], 10, 24),
        ("pumps/valve1-0.csv", ["datetime"], 1, 10),
        ("watch/subject1.csv", ["seconds"], 14, 13),
    ],
)
def test_real_logs_are_read_as_they_are(name, time, series, features):
    source = tables.read(shared_data(name), DataOptions(task="reconstruction", window=6))
    assert (source.columns["time"], source.x_train.shape[2]) == (time, features)
    assert len(set(source.groups["sequence"])) == series
    assert np.nanmin(source.x_train.rows) > -100
