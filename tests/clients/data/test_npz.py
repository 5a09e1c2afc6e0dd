import numpy as np
import pytest

from clients import data
from tests.support import shared_data
from thinwire_link.common.errors import InputError

X, Y = np.arange(120.0).reshape(20, 2, 3), np.arange(20) % 2
CLEAN = {"x_train": X, "y_train": Y, "x_test": X[:4], "y_test": Y[:4]}


@pytest.fixture
def load(tmp_path):
    def saved(**arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return data.load(str(tmp_path / "data.npz"))

    return saved


@pytest.mark.parametrize(
    "arrays",
    [
        {"X_train": X, "Y_train": Y, "X_test": X[:4], "y_test": Y[:4]},
        {"train_images": X, "train_labels": Y, "test_images": X[:4], "test_labels": Y[:4]},
        CLEAN | {"x_train": np.asfortranarray(X).astype(">f4"), "x_test": X[:4, ..., None]},
        CLEAN | {"x_train": X.astype(np.int64), "notes_train": np.array([{}], object)},
    ],
)
def test_other_ways_to_save_the_same_data(load, arrays):
    assert load(**arrays).digest == load(**CLEAN).digest


def test_without_a_test_part_a_fifth_of_each_class_is_held_out(load):
    dataset = load(x=X, y=Y, speaker=np.array(list("ab" * 10)))
    assert np.bincount(dataset.y_test).tolist() == [2, 2]
    assert sorted([*dataset.x_train[:, 0, 0], *dataset.x_test[:, 0, 0]]) == X[:, 0, 0].tolist()
    assert np.array_equal(dataset.groups["speaker"], dataset.y_train)
    assert "4 samples are held out" in dataset.notes[0]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": X}, "it holds a, but needs x_train"),
        ({"x_train": X, "y_train": Y, "x_test": X}, "but needs"),
        (CLEAN | {"y_train": Y.astype(object)}, "y_train holds Python objects"),
        (CLEAN | {"x_test": X[:4, :1]}, r"shape \(2, 3\), test samples \(1, 3\)"),
        (CLEAN | {"x_train": np.where(X == 13, np.nan, X)}, "training sample 2 holds NaN"),
        (CLEAN | {"x_train": X * 1j}, "not real numbers"),
        (CLEAN | {"x_test": X[:0], "y_test": Y[:0]}, "no test samples"),
    ],
)
def test_errors_name_the_file_and_the_cause(load, arrays, message):
    with pytest.raises(InputError, match=f"dataset: .*data.npz: .*{message}"):
        load(**arrays)


def test_a_cut_file_is_refused(load, tmp_path):
    load(**CLEAN)
    path = tmp_path / "data.npz"
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match="not a whole"):
        data.load(str(path))


def test_real_raddar():
    radar = data.load(str(shared_data("raddar.npz")))
    assert (radar.x_train.shape, radar.num_classes) == ((14083, 11, 61), 3)
    assert len(radar.groups["recording"]) == 14083
    assert 1 / radar.scaling.scale == pytest.approx(9.6, abs=0.1)
    assert -radar.scaling.offset / radar.scaling.scale == pytest.approx(-112, abs=0.1)
