import pytest

from fl_app.run_folder import LOG, RunFolder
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
    folder = RunFolder(tmp_path)
    folder.append("shards", [{"name": name} for name in ("=1+1", "@x", "-1", 'a,"b"\nc', "Größe")])
    names = [row["name"] for row in folder.rows("shards")]
    assert names == ["'=1+1", "'@x", "-1", 'a,"b"\nc', "Größe"]


def test_a_half_written_row_is_not_read(tmp_path):
    (tmp_path / "rounds.csv").write_text("round,loss\n0,1\n1,")
    assert RunFolder(tmp_path).rows("rounds") == [{"round": "0", "loss": "1"}]


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="from a later thinwire"):
        RunFolder(tmp_path).info()
