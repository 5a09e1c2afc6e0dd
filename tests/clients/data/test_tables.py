import json

import numpy as np
import pandas as pd
import pytest

from clients import data
from clients.data import DataOptions, tables
from clients.data.sources import locate
from clients.data.tables import files, schema
from clients.data.windows import Windows
from fl_app import migration
from tests.clients.data.logs import every_row
from thinwire_link.common.errors import InputError

CLEAN = """when,power,room,on,y
2024-01-13 06:00,1234.5,NA,true,a
2024-01-14 18:00,,hall,false,None
2024-02-01 00:00,-0.25,hall,true,a
"""


def counting(rows, first=0, **columns):
    numbers = np.arange(first, first + rows)
    return pd.DataFrame({"x": numbers, "y": numbers + 0.5, **columns})


def test_each_kind_of_column(read):
    source = read(CLEAN, time="none")
    cycles = [f"when:{wave}({cycle})" for cycle in ("day", "week") for wave in ("sin", "cos")]
    assert source.columns["features"] == [*cycles, "power", "room=hall", "room=NA", "on"]
    np.testing.assert_allclose(source.x_train[:, :2], [[1, 0], [-1, 0], [0, 1]], atol=1e-6)
    expected = [[1234.5, 0, 1, 1], [np.nan, 1, 0, 0], [-0.25, 1, 0, 1]]
    np.testing.assert_array_equal(source.x_train[:, 4:], expected)
    assert (source.y_train.tolist(), source.x_test) == (["a", "None", "a"], None)
    assert source.columns["feature_columns"] == ["when"] * 4 + ["power", "room", "room", "on"]
    assert source.columns["feature_kinds"][3:] == ["date", "number", "category", "category", "bool"]
    assert json.loads(json.dumps(source.columns)) == source.columns


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffsep=;\r\nMeter 7, hall\r\n\r\n When ;POWER;room;on;Y;\r\n"
        "13.01.2024 06:00;1.234,5;NA;TRUE;a;\r\n;;;;;\r\n14.01.2024 18:00;#N/A;hall;FALSE;None;\r\n"
        "01.02.2024;−0,25; hall ;TRUE;a;\r\n",
        ',when,power,room,on,y\n0,1/13/24 6:00 AM,"$1,234.50",NA,True,a\n'
        "1,1/14/24 6:00 PM,?,hall,False,None\n2,2/1/24 12:00 AM,(0.25),hall,True,a",
        "when\tpower\troom\ton\ty\n2024-01-13T08:00:00+02:00\t1 234,5\tNA\ttrue\ta\n"
        "14 Jan 2024 18:00 UTC\t-\thall\tfalse\tNone\n2024-02-01T00:00Z\t-25%\thall\ttrue\ta\n",
    ],
)
def test_a_spreadsheets_file_reads_as_the_clean_one(read, text):
    clean, saved = read(CLEAN), read(text)
    np.testing.assert_array_equal(every_row(saved), every_row(clean))
    assert [*saved.y_train, *saved.y_test] == ["a", "None", "a"]


def test_parquet_and_frames_read_as_the_text_does(read, tmp_path):
    clean = read(CLEAN)
    frame = pd.read_csv(tmp_path / "log9.csv", keep_default_na=False, na_values="")
    frame["when"] = pd.to_datetime(frame["when"], utc=True).dt.tz_convert("Asia/Tokyo")
    frame.set_index("when").to_parquet(tmp_path / "log.parquet")
    source = locate(str(tmp_path / "log.parquet"), DataOptions(target=("y",)))[0]()
    np.testing.assert_array_equal(every_row(source), every_row(clean))
    with pytest.warns(UserWarning, match="the training data's are taken to be in UTC"):
        np.testing.assert_array_equal(tables.samples(frame, clean.columns).x, every_row(clean))
    in_utc = frame.assign(when=frame.when.dt.tz_convert("UTC"))
    np.testing.assert_array_equal(tables.samples(in_utc, source.columns).x, every_row(clean))
    with pytest.raises(InputError, match="'when': its times are without a zone"):
        tables.samples(frame.assign(when=frame.when.dt.tz_localize(None)), source.columns)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("x,y\n1,1\n\n2,2\noops,3", {}, r"log9.csv, column 'x', row 5: 'oops' is not a number"),
        ("x,y\n1,1\ninf,2", {"missing": "none"}, "row 3: 'inf' is infinite"),
        ("x;y\n1.234;0,5\n2;1", {}, "row 2: '1.234' may have decimals or thousands"),
        ("x;y\n1,5;1\n2,5;1\n2.5;1", {}, "row 4: '2.5' has another decimal mark"),
        ("x,y\n01/02/2024,1\n03/02/2024,2", {}, "row 2: '01/02/2024' may have the day or the"),
        ("x,y\n2024-01-01,1\n2024-02-30,2", {}, "row 3: '2024-02-30' is not a date"),
        ("x,y\n1,2\n1,5,2", {}, "line 3, column 3: '2' lies in a column without a name"),
        ('x,y\n1,"a\n2,b\n3,c"\n4,d', {}, "line 2, column 2: .* has a stray quote"),
        ('x,y\n1,a\n2,"b\n3,c', {}, "row 3 has a stray quote, which is never closed"),
        ("t,x,y\n2024-01-01,20,55,1\n2024-01-02,21,56,0", {}, "line 2, column 4: '1' lies in a"),
        ("x,y\n1 kW,1\n2,1\n3,1\n4,1\n800 W,2", {}, "row 2: '1 kW' is not a number"),
        ("x,y\na,1\nb,2\nTotal,3", {}, "row 4: 'Total' begins a row that is a total"),
        ("x,z,y\na,1,1\nb,1,2\nExported by Ann,,", {}, "row 4: 'Exported by Ann' begins a row"),
        ("x,x,y\n1,2,3", {}, "several columns named 'x'"),
        ("x,y\n", {}, "has no rows"),
        ("", {}, "has no rows"),
        ("1.5,7,3\n2,4,1", {}, "has no column 'y'; it has column1, column2, column3"),
        ("x,y\n" + "".join(f"id{n},1\n" for n in range(30)), {}, "30 different texts.*ignore"),
        (CLEAN, {"target": ()}, "target: name the column.* has when, power, room, on, y"),
        (CLEAN, {"ignore": ("powr",)}, "ignore: .* no column 'powr'; did you mean 'power'"),
        (CLEAN, {"features": ("y",)}, "features: 'y' is the target"),
        (CLEAN, {"task": "regression"}, "column 'y', row 2: 'a' is not a number"),
        (CLEAN, {"window": 2}, "needs 2 rows, but the longest test part has 1"),
        (CLEAN, {"horizons": (1, 2)}, "horizon: 'y' holds text"),
        (CLEAN, {"time": "room"}, "time: 'room' holds neither dates nor numbers"),
        (CLEAN, {"time": "wehn"}, "time: .* no column 'wehn'; did you mean 'when'"),
        (CLEAN, {"window": 2**31 - 1}, "window: a sample needs 2147483647 rows"),
    ],
)
def test_errors_name_the_place(read, text, options, message):
    with pytest.raises(InputError, match=message):
        read(text, **options)


def test_windows_cross_neither_sequences_nor_files_nor_the_split(read):
    first, second = counting(20, Set=[7] * 10 + [3] * 10), counting(10, 20, Set=3)
    options = {"window": 2, "stride": 2, "horizons": (1,), "sequence": "set", "test_fraction": 0.3}
    source = read(first, second[["Set", "y", "x"]], features=("x", "y"), **options)
    starts = [0, 2, 4, 10, 12, 14, 20, 22, 24]
    assert source.x_train[:].tolist() == [[[n, n + 0.5], [n + 1, n + 1.5]] for n in starts]
    assert source.y_train.tolist() == [n + 2.5 for n in starts]
    assert source.x_test[:][:, 0, 0].tolist() == [7, 17, 27]
    assert (source.y_test.tolist(), source.test_files.tolist()) == ([9.5, 19.5, 29.5], [0, 0, 1])
    groups = {key: values[::3].tolist() for key, values in source.groups.items()}
    assert groups == {"file": [0, 0, 1], "sequence": [0, 1, 2], "set": [1, 0, 0]}
    assert (len(source.x_train.rows), source.x_train.horizon) == (18, 1)


def test_targets_and_the_order_of_features(read):
    table = counting(4, z=[1, None, 3, 4], w=9)
    source = read(table, target=("z", "y"), features=("w", "x"))
    assert source.x_train.tolist() == [[9, 0], [9, 2], [9, 3]]
    assert source.y_train.tolist() == [[1, 0.5], [3, 2.5], [4, 3.5]]
    assert "1 training samples are left out" in source.notes[-1]
    alone = read(table, task="reconstruction")
    assert (alone.y_train, alone.columns["features"]) == (None, ["x", "z", "w"])


def test_a_file_that_lacks_a_column_or_samples_is_named(read):
    with pytest.raises(InputError, match=r"log10\.csv has no column 'x'"):
        read(counting(5), "y,z\n1,2")
    with pytest.raises(InputError, match=r"no training sample comes from log10\.csv"):
        read(counting(20), counting(2), window=3, files_apart=True)


def test_gaps_are_noted_and_the_end_of_summer_time_is_no_error(read):
    times = ["01:30", "02:00", "02:30", "02:00", "02:30", "03:00", "05:00", "05:30"]
    source = read(counting(8, t=[f"2024-10-27 {time}" for time in times]), window=2)
    assert any("1 gaps, of up to 2:00:00" in note for note in source.notes)
    assert source.y_train.tolist() == [1.5, 2.5, 3.5, 4.5, 5.5]


def test_a_test_dataset_has_the_training_categories(tmp_path):
    (tmp_path / "a.csv").write_text("c,y\np,0.5\nq,1.5\nq,2.5")
    (tmp_path / "b.tsv").write_text("y\tc\n3.5\tq\n4.5\tnew")
    options = DataOptions(target=("y",), test_dataset=str(tmp_path / "b.tsv"))
    dataset = data.load(str(tmp_path / "a.csv"), options)
    assert (len(dataset.x_train), dataset.x_test.tolist()) == (3, [[0, 1], [0, 0]])
    assert any("b.tsv, column 'c'" in note and "'new'" in note for note in dataset.notes)
    assert len(locate(str(tmp_path / "a.csv"), options)[1]) == 2


def test_a_devices_table_takes_the_federations_columns(read, tmp_path):
    columns = read(counting(10, c=list("pq" * 5)), window=2).columns
    counting(10, c="q").assign(x=None)[["c", "y", "x"]].to_csv(tmp_path / "own.csv")
    own = tables.read_like(str(tmp_path / "own.csv"), columns)
    np.testing.assert_array_equal(own.x_test[:], [[[np.nan, 0, 1]] * 2])
    assert (len(own.x_train), own.columns) == (7, columns)
    with pytest.raises(InputError, match="description of the columns is damaged"):
        tables.read_like(str(tmp_path / "own.csv"), columns | {"stride": 0})


def test_samples_of_a_new_table_reach_its_last_row(read):
    options = {"window": 2, "stride": 3, "horizons": (2,), "sequence": "s", "features": ("x",)}
    columns = read(counting(30, s=1), **options).columns
    new = pd.DataFrame({"x": [1, 2, 3, 4, 5], "s": list("aaabb")}, index=[9, 8, 7, 6, 5])
    found = tables.samples(new, columns)
    x, last = found.x, found.rows
    assert (x[:][..., 0].tolist(), last.tolist()) == ([[1, 2], [2, 3], [4, 5]], [1, 2, 4])
    assert tables.samples(new[["x"]], columns).rows.tolist() == [1, 2, 3, 4]


def test_too_many_values_are_refused(read, monkeypatch):
    monkeypatch.setattr(schema, "MOST_CELLS", 10)
    with pytest.raises(InputError, match="3 rows of 8 features are more than 10 values"):
        read(CLEAN)


def test_huge_windows_are_refused_before_they_are_copied():
    windows = Windows(np.zeros((200_000, 1), np.float32), np.arange(100_000), length=100_000)
    assert windows[:2].shape == (2, 100_000, 1)
    with pytest.raises(InputError, match="window: 100,000 samples of 100,000 rows are"):
        windows[:]


def test_likely_mistakes_are_noted(read):
    source = read(counting(24, c=["café", "cafe\u0301", "Café."] * 8))
    assert source.columns["features"] == ["c=café", "c=Café."]
    assert source.notes[0].endswith("are no features, unless features names them: x")
    assert "log9.csv, column 'c', row 4: 'Café.' and 'café' count as different" in source.notes[2]


def test_a_header_as_numpy_saves_it(read):
    source = read("# x y\n1 2\n 3   4\n")
    assert (source.x_train.tolist(), source.y_train.tolist()) == ([[1], [3]], [2, 4])


def test_several_horizons_are_ordered_by_target(read):
    table = counting(15, z=np.arange(15) * 10.0)
    source = read(table, target=("z", "y"), horizons=(1, 2), features=("x", "y"))
    assert source.target_names == ["z+1", "z+2", "y+1", "y+2"]
    assert source.forecast == [(-1, 1), (-1, 2), (1, 1), (1, 2)]
    assert source.y_train[3].tolist() == [40, 50, 4.5, 5.5]
    assert (len(source.y_train), source.y_test.tolist()) == (10, [[130, 140, 13.5, 14.5]])
    assert read(table).forecast is None


@pytest.mark.parametrize("name", ["logs/test.csv", "logs/../logs/test.csv"])
def test_a_test_file_among_the_training_files_is_not_trained_on(tmp_path, name):
    (folder := tmp_path / "logs").mkdir()
    counting(5).to_csv(folder / "train.csv")
    counting(3, 5).to_csv(folder / "test.csv")
    options = DataOptions(target=("y",), test_dataset=str(tmp_path / name))
    source = tables.read(folder, options)
    assert (source.x_train.max(), source.x_test.ravel().tolist()) == (4, [5, 6, 7])
    assert tables.read(folder, options, source.columns).x_train.max() == 4
    with pytest.raises(InputError, match="test-dataset: it has all the files of dataset"):
        tables.read(folder / "test.csv", options)


def test_periods_intervals_and_mixed_columns_of_a_frame(tmp_path):
    months = pd.period_range("2020-01", periods=40, freq="M")
    frame = pd.DataFrame({"y": np.arange(40) / 3}, index=months[::-1])
    frame["size"] = pd.cut([5, 15] * 20, [0, 10, 20])
    frame["band"] = pd.IntervalIndex.from_breaks([0, 1]).repeat(40)
    frame["mixed"] = pd.Series([1.5, "unavailable"] * 20, frame.index, object)
    files.storable_frame(frame).to_parquet(path := tmp_path / "frame.parquet")
    source = tables.read(path, DataOptions(target=("y",)))
    names = ["size=(0, 10]", "size=(10, 20]", "band=(0, 1]", "mixed"]
    assert (source.columns["time"], source.columns["features"][-4:]) == (["index"], names)
    assert source.y_test.tolist() == [n / 3 for n in range(7, -1, -1)]
    np.testing.assert_array_equal(source.x_test[-2:, -4:], [[0, 1, 1, np.nan], [1, 0, 1, 1.5]])
    with pytest.warns(UserWarning, match="'unavailable' counts as no reading"):
        np.testing.assert_array_equal(tables.samples(frame, source.columns).x, every_row(source))


STORED = {
    "inputs": [{"name": name, "kind": "number"} for name in ("x", "y")],
    "targets": [{"name": "y", "kind": "number"}],
    **{"window": 2, "stride": 3, "horizon": 1, "sequence": "s", "test_fraction": 0.5},
}


def test_columns_that_a_release_stored_give_the_samples_that_they_gave(tmp_path):
    table = counting(24, s=["b"] * 12 + ["a"] * 6 + ["b"] * 6)
    table.loc[3, "x"] = -999
    table.to_csv(path := tmp_path / "log.csv")
    source = tables.read(path, DataOptions(), migration.columns(STORED))
    assert source.x_train[:][:, 0, 0].tolist() == [0, -999, 12, 18]
    assert source.y_test.tolist() == [8.5, 11.5, 17.5, 23.5]
    assert migration.columns(source.columns) == source.columns
    falling = table.assign(t=pd.date_range("2024-01-01", periods=24)[::-1])
    with pytest.raises(InputError, match=r"column 't', row 2: '2024-01-23.*' is earlier"):
        tables.samples(falling, migration.columns(STORED))
    days = table.assign(x=pd.period_range("1970-01-03", periods=24))
    assert tables.samples(days, migration.columns(STORED)).x[0][:, 0].tolist() == [2, 3]
