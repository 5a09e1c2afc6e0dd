"""A device's log, while its logger writes, rotates and damages it."""

import gzip

import numpy as np
import pandas as pd
import pytest

from clients.data import tables
from clients.data.source import DataOptions, History
from clients.data.tables import live, log_files
from clients.data.tables.schema import Schema
from thinwire_link.common.errors import InputError

HOURS = pd.date_range("2024-01-01", periods=400, freq="h")
HEADER = "time,temp,damp\n"
LINES = [f"{hour:%Y-%m-%d %H:%M},{70 + n / 10:.1f},{n % 17}\n" for n, hour in enumerate(HOURS)]
TEMPS = [round(70 + n / 10, 1) for n in range(400)]


@pytest.fixture(scope="module")
def columns(tmp_path_factory):
    path = tmp_path_factory.mktemp("example") / "example.csv"
    path.write_text(HEADER + "".join(LINES))
    return tables.read(path, DataOptions(target=("temp",), window=4, horizons=(1,))).columns


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log.csv"


def read(log, columns, history="all", **options):
    found = live.read(log, Schema.restored(columns), History.parse(history), **options)
    temps = [float(cell or "nan") for table in found for cell in table.cells("temp").to_pylist()]
    return temps, sum(table.left_out for table in found)


@pytest.mark.parametrize(
    "line",
    [
        b"2024-01-09 08:30,7#.4,3\n",
        b"2024-01-09 08:30,7\n",
        b"2024-01-09 08:30,72024-01-09 08:40,71.0,3\n",
        b'2024-01-09 08:30,"71.0,3\n',
        b"2024-01-09 08:30,\xff\xfe,3\n",
        b"2024-01-09 08:30,1e99,3\n",
        b"2024-13-45 08:30,71.0,3\n",
        b"1970-01-01 00:00,71.0,3\n",
        b"2000-01-01 00:00,71.0,3\n",
        b"2099-01-01 00:00,71.0,3\n",
        b"sensor rebooted\n",
    ],
)
def test_a_damaged_row_is_left_out_and_counted(log, columns, line):
    before, after = ("".join(part).encode() for part in (LINES[:200], LINES[200:]))
    log.write_bytes(HEADER.encode() + line + before + line + after + line)
    assert read(log, columns) == (TEMPS, 3)


def test_rows_from_years_before_stay_if_they_come_first(log, columns):
    log.write_text(HEADER + "2020-01-01 00:00,71.0,3\n" + "".join(LINES))
    assert read(log, columns) == ([71.0, *TEMPS], 0)


def test_a_power_cut_and_a_repeated_header_cost_no_row(log, columns):
    log.write_text(HEADER + "".join(LINES[:99]) + "\0" * 500 + HEADER + "".join(LINES[99:]))
    assert read(log, columns) == (TEMPS, 0)


@pytest.mark.parametrize("damaged", [",7#.5,", ",", ',"70.5,'])
def test_a_private_row_keeps_its_place(log, columns, damaged):
    log.write_text(HEADER + "".join(LINES).replace(",70.5,", damaged))
    [table] = live.read(log, Schema.restored(columns), History(), is_private=True)
    temps = Schema.restored(columns).target_rows(table)[0]
    np.testing.assert_array_equal(temps, [*TEMPS[:5], np.nan, *TEMPS[6:]])


def test_a_log_that_is_mostly_damaged_is_refused_by_its_first_cell(log, columns):
    log.write_text(
        HEADER + "".join(line.replace(",7", ",x7").replace(",8", ",x8") for line in LINES[:150])
    )
    with pytest.raises(InputError, match=r"log.csv, column 'temp', row 2: 'x70.0' is not a number"):
        read(log, columns)


def test_a_half_written_line_waits(log, columns):
    log.write_text(HEADER + "".join(LINES[:399]) + LINES[399][:-2])
    assert read(log, columns) == (TEMPS[:399], 0)


@pytest.mark.parametrize(
    ("names", "header", "newest"),
    [
        ((".2.gz", ".1"), HEADER, 300),
        ((".2.gz", ".1"), "", 300),
        (("-20240105.gz", "-20240110"), HEADER, 400),
        ((".10", ".9"), "", None),
    ],
)
def test_rotated_files_are_read_oldest_first(log, columns, names, header, newest):
    oldest = (HEADER + "".join(LINES[:100])).encode()
    archive = log.with_name(log.name + names[0])
    archive.write_bytes(gzip.compress(oldest) if archive.suffix == ".gz" else oldest)
    log.with_name(log.name + names[1]).write_text(header + "".join(LINES[100:newest]))
    if newest:
        log.write_text(header + "".join(LINES[newest:]))
    assert read(log, columns) == read(log.parent, columns) == (TEMPS, 0)
    assert read(log, columns, "350")[0] == TEMPS[50:]


def test_a_new_file_of_a_folder_may_have_only_a_header(log, columns):
    log.write_text(HEADER + "".join(LINES))
    log.with_name("next.csv").write_text(HEADER)
    log.with_name("then.csv").touch()
    assert read(log.parent, columns) == (TEMPS, 0)


def test_a_rotated_file_may_have_its_columns_in_another_order(log, columns):
    swapped = [",".join(line.strip().split(",")[::-1]) + "\n" for line in [HEADER, *LINES[:100]]]
    log.with_name("log.csv.1").write_text("".join(swapped))
    log.write_text(HEADER + "".join(LINES[100:]))
    assert read(log, columns) == (TEMPS, 0)


@pytest.mark.parametrize(("history", "rows"), [("2d", 48), ("7", 7), ("1y", 400)])
@pytest.mark.parametrize("step", [1, -1])
def test_history_is_the_newest_part_whichever_end_that_is(
    log, columns, monkeypatch, history, rows, step
):
    monkeypatch.setattr(live, "_FIRST_BYTES", 1000)
    log.write_text(HEADER + "".join(LINES[::step]))
    assert read(log, columns, history)[0][::step] == TEMPS[-rows:]


def test_only_the_end_of_a_long_log_is_read(log, columns, monkeypatch):
    log.write_text(HEADER + "".join(LINES))
    log.with_name("log.csv.1.gz").write_bytes(b"no archive")
    monkeypatch.setattr(live, "_FIRST_BYTES", 1000)
    monkeypatch.setattr(live, "USUAL_BYTES", sum(map(len, LINES[-100:])))
    assert read(log, columns, "5")[0] == TEMPS[-5:]
    assert read(log, columns)[0] == TEMPS[-100:]
    with pytest.raises(InputError, match=r"log.csv.1.gz is a damaged archive"):
        log_files.read_end(log, ["temp"], 1 << 20)


def test_rows_that_a_version_has_trained_on_are_never_held_out(log, columns):
    log.write_text(HEADER + "".join(LINES))
    first = tables.read_like(str(log), columns, history=History(rows=100))
    assert first.trained_until == HOURS[379].timestamp()
    second = tables.read_like(str(log), columns, trained_until=first.trained_until)
    assert len(tables.read_like(str(log), columns).x_test) == 76
    np.testing.assert_array_equal(second.x_test[:], first.x_test[:])


@pytest.mark.parametrize("text", ["0", "-3", "90 days", "d", "1e3", ""])
def test_a_history_that_is_none_is_refused(text):
    with pytest.raises(InputError, match="a number of rows, or a time such as 90d"):
        History.parse(text)
