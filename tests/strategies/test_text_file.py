import pytest

from strategies.scheduling.schedule_file import ScheduleFile
from strategies.sheet import read_sheet
from strategies.text_file import read_json, read_toml
from thinwire_link.common.errors import InputError


def saved(tmp_path, content):
    (path := tmp_path / "file").write_bytes(content.encode() if type(content) is str else content)
    return path


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (read_toml, "a = " + "[" * 5000 + "]" * 5000, "nested more than 32"),
        (read_toml, "a." * 2000 + "a = 1", "nested more than 32"),
        (read_toml, "a = " + "1" * 5000, "Exceeds the limit"),
        (read_toml, b"#" * (2**24 + 1), "too large"),
        (read_toml, bytes(range(256)), "not UTF-8"),
        (read_json, '{"a":' * 5000 + "1" + "}" * 5000, "nested more than 32"),
        (read_json, "[]", "damaged: it holds no keys"),
        (read_json, "", "damaged"),
        (read_json, bytes(range(255, 0, -1)), "not UTF-8"),
        (read_sheet, "1,2".encode("utf-16-le"), "not UTF-8"),
        (read_sheet, "1" * 200_000, "line 1 is not a row"),
    ],
    ids=lambda value: getattr(value, "__name__", None) or ascii(value[:12]),
)
def test_what_cannot_be_read_is_named_in_one_line(tmp_path, read, content, message):
    with pytest.raises(InputError, match=rf"\A{tmp_path}/file.*{message}.*\Z"):
        read(saved(tmp_path, content))


@pytest.mark.parametrize("read", [read_toml, read_json, read_sheet])
def test_a_missing_file_is_named(tmp_path, read):
    with pytest.raises(InputError, match="absent: No such file"):
        read(tmp_path / "absent")


def test_documents_from_windows(tmp_path):
    assert read_toml(saved(tmp_path, "\ufeffa = [1]\r\n")) == {"a": [1]}
    assert read_json(saved(tmp_path, '\ufeff{"a": [1]}\r\n')) == {"a": [1]}


def test_a_table_keeps_its_header_and_the_places_of_its_cells(tmp_path):
    sheet = read_sheet(saved(tmp_path, "sep=;\nTitle\n\n;a;b\n;1,5;x # note\n")).without_titles()
    assert (sheet.lines.tolist(), *sheet.rows()) == ([4, 5], ["a", "b"], ["1,5", "x"])
    assert sheet.numbers()[1, 0] == 1.5
    assert str(sheet.error(sheet.marked("x"), "is bad")).endswith("line 5, column 3: 'x' is bad")


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\n0;1;\n2;3;4\n",
        "Schedule for 5 nodes,,\n,,\n0,1,\n2,3,4\n",
        "Schedule for five nodes\n0 1\n2 3 4\n",
        '"0,1\n2,3,4\n',
    ],
)
def test_a_schedule_is_read_as_the_clean_one(tmp_path, text):
    assert list(ScheduleFile.read(saved(tmp_path, text)).lines.values()) == [[0, 1], [2, 3, 4]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("round nodes\n1 0 2\n2 3 4\n", "line 1 may be a header above round numbers"),
        ("all\n0,1\n", "line 1: 'all' is not a shard"),
        ("0-4\n0,1\n", "line 1: '0-4' is not a shard"),
    ],
)
def test_a_first_line_that_may_be_no_title_is_not_dropped(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        ScheduleFile.read(saved(tmp_path, text))
