import numpy as np
import pytest

from clients import data
from clients.backend import keras
from thinwire_link.common.errors import InputError


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("THINWIRE_CACHE", str(tmp_path))


def test_digits():
    digits = data.load("digits")
    assert (digits.x_train.shape, digits.x_test.shape) == ((1437, 8, 8), (360, 8, 8))
    assert digits.class_names == list("0123456789")


@pytest.mark.parametrize(
    ("name", "module", "shape", "label_shape", "classes", "first"),
    [
        ("CIFAR-10", "cifar10", (32, 32, 3), (-1, 1), 10, "airplane"),
        ("cifar100", "cifar100", (32, 32, 3), (-1, 1), 100, "0"),
        ("mnist", "mnist", (28, 28), (-1,), 10, "0"),
        ("fashion_mnist", "fashion_mnist", (28, 28), (-1,), 10, "t-shirt"),
    ],
)
def test_names_go_through_keras(monkeypatch, name, module, shape, label_shape, classes, first):
    part = np.zeros((classes, *shape), np.uint8), np.arange(classes).reshape(label_shape)
    monkeypatch.setattr(getattr(keras.datasets, module), "load_data", lambda: (part, part))
    dataset = data.load(name)
    assert (dataset.sample_shape, dataset.class_names[0]) == (shape, first)
    assert dataset.y_train.tolist() == list(range(classes))


def test_a_failed_download_says_what_to_do(monkeypatch):
    def offline():
        raise OSError("no route")

    monkeypatch.setattr(keras.datasets.mnist, "load_data", offline)
    with pytest.raises(InputError, match=r"dataset: mnist: .*no route.*\.npz"):
        data.load("mnist")
