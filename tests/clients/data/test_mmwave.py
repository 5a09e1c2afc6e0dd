import h5py
import numpy as np
import pytest
from scipy.io import savemat

from clients import data
from clients.data.scaling import Scaling
from thinwire_link.common.errors import InputError

MAPS = np.arange(6 * 8 * 5.0).reshape(6, 8, 5) - 20
LABELS = np.array([[1.0], [2], [3], [1], [2], [3]])
TRAIN = {"mmwave_data_train": MAPS, "label_train": LABELS}
TEST = {"mmwave_data_test": MAPS[:3] + 1, "label_test": LABELS[:3]}


def save_v73(path, variables):
    """Write HDF5 as MATLAB does: axes reversed, behind a header of 512 bytes."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in variables.items():
            file.create_dataset(name, data=array.T).attrs["MATLAB_class"] = np.bytes_("double")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def check(dataset):
    assert np.array_equal(dataset.x_train, MAPS)
    assert np.array_equal(dataset.x_test, MAPS[:3] + 1)
    assert (dataset.y_train.tolist(), dataset.class_names) == ([0, 1, 2] * 2, ["1", "2", "3"])
    assert dataset.scaling == Scaling(0.001, rectify=True)


@pytest.mark.parametrize("save", [savemat, save_v73])
def test_one_file(tmp_path, save):
    save(tmp_path / "radar.mat", TRAIN | TEST)
    check(data.load(str(tmp_path / "radar.mat")))


def test_a_training_and_a_validation_file(tmp_path):
    savemat(tmp_path / "train.mat", TRAIN | {"mmwave_data_train": np.moveaxis(MAPS, 0, -1)})
    save_v73(tmp_path / "validation.mat", TEST)
    check(data.load(str(tmp_path)))
    alone = data.load(str(tmp_path / "train.mat"), data.DataOptions(test_fraction=0.5))
    assert (len(alone.x_test), "give the folder" in alone.notes[0]) == (3, True)
    with pytest.raises(InputError, match=r"label_train are missing.*give the folder"):
        data.load(str(tmp_path / "validation.mat"))
    options = data.DataOptions(test_dataset=str(tmp_path / "validation.mat"))
    check(data.load(str(tmp_path / "train.mat"), options))


def test_ambiguous_and_broken_files_are_named(tmp_path):
    savemat(tmp_path / "a.mat", TRAIN | TEST)
    savemat(tmp_path / "b.mat", TRAIN)
    with pytest.raises(InputError, match=r"is in b\.mat and in another file"):
        data.load(str(tmp_path))
    (tmp_path / "b.mat").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match=r"b\.mat is no whole MATLAB file"):
        data.load(str(tmp_path))


def test_days_with_a_file_for_each_device(tmp_path):
    for day in ("day0", "day1"):
        for part in ("train_data", "test_data"):
            (tmp_path / day / part).mkdir(parents=True)
        for k in (1, 2, 10):
            variables = {f"mmwave_data_train_{k}": MAPS + k, f"label_train_{k}": LABELS}
            savemat(tmp_path / day / "train_data" / f"mmwave_data_train_{k}.mat", variables)
        savemat(tmp_path / day / "test_data" / "mmwave_data_test.mat", TEST)
    one = data.load(str(tmp_path / "day1"))
    assert np.array_equal(one.x_train, np.concatenate([MAPS + 1, MAPS + 2, MAPS + 10]))
    assert one.groups["file"].tolist() == [0] * 6 + [1] * 6 + [2] * 6
    assert (len(one.x_test), one.scaling) == (3, Scaling(0.001, rectify=True))
    both = data.load(str(tmp_path))
    assert both.groups["device"][::6].tolist() == [0, 1, 2, 0, 1, 2]
    assert (both.groups["day"][::6].tolist(), len(both.x_test)) == ([0, 0, 0, 1, 1, 1], 6)


def test_range_spectra_in_decibels_are_standardized(tmp_path):
    spectra = -100 - MAPS[:, 0]
    train = {"Data_train_2": spectra, "label_train_2": LABELS}
    savemat(tmp_path / "all.mat", train | {"Data_test_2": spectra[:3], "label_test_2": LABELS[:3]})
    dataset = data.load(str(tmp_path / "all.mat"))
    assert np.array_equal(dataset.x_train, spectra)
    assert (len(dataset.x_test), dataset.scaling.rectify) == (3, False)
