import json

import pytest

from fl_app.run_folder import LOG, RunFolder
from tests.simulations.folders import made_up
from thinwire_link.common.errors import InputError


def test_a_folder_is_claimed_once(tmp_path):
    launcher = RunFolder.claim("out", str(tmp_path), by=LOG)
    with pytest.raises(InputError, match="holds another run"):
        RunFolder.claim("out", str(tmp_path), by=LOG)
    assert RunFolder.claim("out", str(tmp_path)) == launcher
    with pytest.raises(InputError, match="holds another run"):
        RunFolder.claim("out", str(tmp_path))


def test_no_file_of_the_users_is_overwritten(tmp_path):
    (tmp_path / "model.keras").write_text("mine")
    for target in (tmp_path, tmp_path / "model.keras"):
        with pytest.raises(InputError, match="nothing is overwritten"):
            RunFolder.claim(str(target), "")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_runs_in_the_same_second_get_their_own_folders(tmp_path):
    paths = {RunFolder.claim("", str(tmp_path)).path for _ in range(3)}
    assert [path.parent for path in paths] == [tmp_path / "runs"] * 3


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    folder, given = RunFolder(tmp_path), ("=1+1", "@x", "-1", 'a,"b"\nc', "Größe")
    folder.append("shards", [{"node": 0, "class": n, "name": name} for n, name in enumerate(given)])
    names = [row["name"] for row in folder.rows("shards")]
    assert names == ["'=1+1", "'@x", "-1", 'a,"b"\nc', "Größe"]


def test_a_half_written_row_is_not_read(tmp_path):
    (tmp_path / "rounds.csv").write_text("round,loss\n0,1\n1,")
    assert RunFolder(tmp_path).rows("rounds") == [{"round": "0", "loss": "1"}]


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="from a later thinwire"):
        RunFolder(tmp_path).info()


@pytest.mark.parametrize(
    "text",
    [
        "[]",
        "{}",
        '{"status": "fini',
        pytest.param("[" * 100_000, id="nested"),
        '{"format": "1"}',
        '{"status": []}',
        '{"config": []}',
        '{"config": {"label": {}}}',
        '{"nodes": "3"}',
        '{"data": {"classes": 3}}',
        '{"target": {}}',
        '{"status": "finished", "config": {"evaluate-last": "x"}}',
    ],
)
def test_a_damaged_description_is_named_in_one_line(tmp_path, text):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(InputError, match=r"\A.*run\.json is (damaged|nested).*\Z"):
        RunFolder(tmp_path).info()


def test_a_failed_run_keeps_the_settings_that_were_refused(tmp_path):
    info = {"status": "failed", "error": "\udce9", "config": {"evaluate-last": "x", "seed": True}}
    (tmp_path / "run.json").write_text(json.dumps(info))
    assert RunFolder(tmp_path).info() == info


@pytest.fixture
def finished(tmp_path):
    folder = RunFolder(made_up(tmp_path / "run", [0.125, 0.5, 0.75], num_server_rounds=2))
    folder.update_info(stopped_by="rounds")
    return folder


def rewrite(folder, table, change):
    path = folder.path / f"{table}.csv"
    changed = change(path.read_text())
    path.write_bytes(changed if isinstance(changed, bytes) else changed.encode())


def reversed_rows(text):
    header, *rows = text.splitlines(keepends=True)
    return "".join([header, *rows[::-1]])


def with_semicolons(text):
    return text.replace(",", ";").replace(".", ",")


def without_line(number):
    return lambda text: text.replace(text.splitlines(keepends=True)[number], "")


@pytest.mark.parametrize("table", ["rounds", "nodes", "classes", "shards"])
@pytest.mark.parametrize(
    "change",
    [
        reversed_rows,
        lambda text: text.replace(",", ";"),
        str.rstrip,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
    ],
)
def test_a_table_that_was_saved_again_has_the_same_rows(finished, table, change):
    before = finished.rows(table)
    rewrite(finished, table, change)
    after = finished.rows(table)
    assert sorted(map(str, after)) == sorted(map(str, before))
    assert [row.get("round") for row in after] == [row.get("round") for row in before]


@pytest.mark.parametrize("table", ["rounds", "nodes", "classes", "shards"])
@pytest.mark.parametrize(
    "change",
    [
        without_line(-1),
        without_line(2),
        without_line(0),
        lambda text: text[:-5],
        lambda text: "",
        lambda text: "My run\n" + text,
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
    ],
)
def test_a_damaged_table_of_a_finished_run_is_named(finished, table, change):
    rewrite(finished, table, change)
    with pytest.raises(InputError, match=rf"\A.*{table}\.csv is not .*\Z"):
        finished.rows(table)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text + text.splitlines(keepends=True)[-1], "has round 2 twice"),
        (lambda text: text.replace("0.125", "125"), "'125', which is not from 0 to 1"),
        (lambda text: text.replace("0.125", "12.5%"), "which is not a number"),
        (lambda text: text.replace("2000", "1.2E+11"), "plain digits"),
        (lambda text: text.replace(",", ";").replace("2000", "2.000"), "plain digits"),
        (with_semicolons, "'0,125', which is not a number"),
        (lambda text: text.replace("loss", "accuracy", 1), "has a column twice"),
    ],
)
def test_figures_that_a_spreadsheet_changed_are_refused(finished, change, message):
    rewrite(finished, "rounds", change)
    with pytest.raises(InputError, match=message):
        finished.rows("rounds")


def test_a_cut_inside_the_last_number_is_noticed(tmp_path):
    (tmp_path / "run.json").write_text('{"status": "finished"}')
    (tmp_path / "nodes.csv").write_text("round,node,accuracy\n1,0,0.9\n1,1,0.75\n")
    (tmp_path / "rounds.csv").write_text("round,worst_accuracy\n0,0.1\n1,0.75")
    assert RunFolder(tmp_path).rows("rounds")[-1] == {"round": "1", "worst_accuracy": "0.75"}
    for rest in ("0.7", ""):
        (tmp_path / "rounds.csv").write_text(f"round,worst_accuracy\n0,0.1\n1,{rest}")
        with pytest.raises(InputError, match="its last line has no end"):
            RunFolder(tmp_path).rows("rounds")


def test_a_live_table_is_read_wherever_its_writer_has_got_to(tmp_path):
    folder = RunFolder(tmp_path)
    folder.append("nodes", [{"round": 1, "node": n, "reason": 'zu groß;\n"x"'} for n in range(2)])
    rows, whole = folder.rows("nodes"), (tmp_path / "nodes.csv").read_bytes()
    for size in range(len(whole)):
        (tmp_path / "nodes.csv").write_bytes(whole[:size])
        assert folder.rows("nodes") in ([], rows[:1])
