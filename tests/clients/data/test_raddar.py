import numpy as np
import pytest

from clients import data
from thinwire_link.common.errors import InputError


@pytest.fixture
def root(tmp_path):
    """Five recordings a class, of three frames that hold 100 × class + recording."""
    for label, name in enumerate(["Cars", "Drones", "People"]):
        for recording in range(5):
            folder = tmp_path / "archive" / name / f"13-{recording}"
            folder.mkdir(parents=True)
            for frame in range(3):
                values = np.full((11, 61), 100 * label + recording)
                np.savetxt(folder / f"{frame:03}.csv", values, "%d", delimiter=",")
    return tmp_path / "archive"


def test_whole_recordings_are_held_out(root):
    radar = data.load(str(root))
    train, test = radar.x_train[:, 0, 0], radar.x_test[:, 0, 0]
    assert (radar.x_train.shape, radar.class_names) == ((36, 11, 61), ["Cars", "Drones", "People"])
    assert np.array_equal(train // 100, radar.y_train)
    assert radar.y_test.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert not set(train) & set(test)
    assert np.array_equal(np.unique(train, return_inverse=True)[1], radar.groups["recording"])


def test_litter_and_an_outer_folder_change_nothing(root):
    clean = data.load(str(root)).digest
    (root / "Cars" / "13-0" / "._000.csv").write_bytes(b"\x00\x05")
    (root / "Cars" / "Thumbs.db").write_bytes(b"\x00")
    (root / "__MACOSX" / "Cars").mkdir(parents=True)
    assert data.load(str(root.parent)).digest == clean


def test_an_odd_frame_is_named(root):
    (root / "Cars" / "13-0" / "000.csv").write_text("1,2\n")
    with pytest.raises(InputError, match=r"000.csv has shape \(1, 2\), but most files have"):
        data.load(str(root))
