import numpy as np
import pytest

from clients import data
from clients.data import DataOptions
from clients.data.sources import locate
from thinwire_link.common.errors import InputError

X, Y = np.arange(40.0).reshape(20, 2), np.arange(20) % 2


@pytest.fixture
def npz(tmp_path):
    def save(name, **arrays):
        np.savez(tmp_path / name, **arrays)
        return str(tmp_path / f"{name}.npz")

    return save


@pytest.mark.parametrize(
    "test",
    [
        {"x": X[:3], "y": [0, 0, 1], "class_names": ["dog", "cat"]},
        {"x_test": X[:3], "y_test": ["dog", "dog", "cat"]},
        {"x": X[:3], "y": [1, 1, 0]},
    ],
)
def test_classes_of_a_test_dataset_are_matched_by_name(npz, test):
    train = npz("train", x=X, y=Y, class_names=["cat", "dog"])
    options = DataOptions(test_dataset=npz("test", **test))
    dataset = data.load(train, options)
    assert (dataset.class_names, dataset.y_test.tolist()) == (["cat", "dog"], [1, 1, 0])
    assert dataset.y_train.tolist() == Y.tolist()
    assert [path.name for path in locate(train, options)[1]] == ["train.npz", "test.npz"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test_fraction": 0.5}, "test-fraction: the data has a test part"),
        ({"test_dataset": "digits"}, "test-dataset: the data has a test part"),
        ({"test_dataset": "absent.npz"}, "test-dataset: absent.npz: no such file"),
        ({"window": 3}, "window: only a CSV or Parquet table"),
        ({"target": ("y",)}, "target: only a CSV or Parquet table"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(npz, options, message):
    with pytest.raises(InputError, match=message):
        data.load(npz("both", x_train=X, y_train=Y, x_test=X, y_test=Y), DataOptions(**options))


@pytest.mark.parametrize(("arrays", "tests"), [({"x": X}, 4), ({"x_train": X, "x_test": X[:3]}, 3)])
def test_samples_without_targets(npz, arrays, tests):
    path = npz("alone", **arrays)
    assert len(data.load(path, DataOptions(task="reconstruction")).x_test) == tests
    with pytest.raises(InputError, match="it has no targets"):
        data.load(path)


def test_test_files_among_the_training_files_are_refused(tmp_path):
    for name in ("a/1.csv", "b/1.csv", "test/a/1.csv", "test/b/1.csv"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("1,2\n3,4\n")
    with pytest.raises(InputError, match="test-dataset: its files would be trained on"):
        locate(str(tmp_path), DataOptions(test_dataset=str(tmp_path / "test")))


def test_recordings_are_held_out_by_the_fraction_or_not_at_all(tmp_path):
    for part, classes in (("train", "ab"), ("test", "bc")):
        for name, recording in [(name, n) for name in classes for n in "1234"]:
            (folder := tmp_path / part / name / recording).mkdir(parents=True)
            (folder / "0.csv").write_text("5,7\n2,9")
    train, test = str(tmp_path / "train"), str(tmp_path / "test")
    assert len(data.load(train, DataOptions(test_fraction=0.5)).x_test) == 4
    dataset = data.load(train, DataOptions(test_dataset=test))
    assert (len(dataset.x_train), dataset.y_test.tolist()) == (8, [1] * 4 + [2] * 4)
