import pytest

from clients.data.raddar import read_matrix
from thinwire_link.common.errors import InputError


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "frame.csv").write_bytes(text.encode(encoding))
    return read_matrix(tmp_path / "frame.csv").tolist()


@pytest.mark.parametrize(
    "text",
    [
        "-1.5,2\n3,40\n",
        "\ufeff-1.5,2\r\n3,40",
        "-1,5;2\n3;40\n",
        "-1.5\t2\n3\t40\n",
        " -1.5e+00  2\n 3 4E1\n",
        '\n"-1.5", 2,\n,,\n3,40 ,\n\n',
        ",−1.5,2\n,3,40\n",
        "sep=;\n-1,5;2\n3;40\n",
        "sep=|\n-1.5|2\n3|40\n",
        "Frame 7; drone,\n,\n-1.5,2\n3,40\n",
        "Frame 7, a drone\n-1,5;2\n3;40\n",
        "Frame of a drone\n-1.5 2\n3 40\n",
    ],
)
def test_as_people_save_it(tmp_path, text):
    assert read(tmp_path, text) == [[-1.5, 2], [3, 40]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n", "line 1, column 1: 'a' is not a number"),
        ("1,2\n\n3\n", "line 3, column 2: '' is not a number"),
        ("NaN,\n1,2\n", "line 1, column 1: 'NaN'"),
        ("1,2\n3,1e39\n", "line 2, column 2: '1e39'"),
        ("1,nan\n", "column 2: 'nan'"),
        ("0,1,2,3,4\n9,9,9,9,9\n", "first row of .* only counts"),
        ("\n", "is empty"),
    ],
)
def test_what_is_no_matrix_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_another_encoding_is_named(tmp_path):
    with pytest.raises(InputError, match="not UTF-8"):
        read(tmp_path, "1,2", "utf-16")
