import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from clients.backend import keras
from clients.data.scaling import Scaling
from clients.keras_learner import layout_of
from clients.models import choice
from clients.models.architectures import ARCHITECTURES
from tests.support import classifier
from thinwire_link.common.errors import InputError


def get_weights(model):
    return {str(place): array for place, array in enumerate(model.get_weights())}


def build(name, shape=(4,), classes=3, scaling=None, seed=0):
    return classifier(name, shape, classes, scaling=scaling or Scaling(), seed=seed)


@pytest.mark.parametrize(
    ("name", "shape", "classes", "trainable", "total"),
    [
        ("mlp", (28, 28, 1), 10, 266_610, 266_610),
        ("mlp-wide", (28, 28, 1), 10, 1_116_410, 1_116_410),
        ("lenet", (28, 28, 1), 10, 1_663_370, 1_663_370),
        ("cifar-cnn", (32, 32, 3), 10, 1_299_262, 1_300_486),
        ("resnet", (32, 32, 3), 10, 668_426, 670_474),
        ("radar-cnn", (256, 63, 1), 6, 3_745_446, 3_745_446),
        ("cnn-small", (32, 32, 3), 10, 167_562, 167_562),
    ],
)
def test_sizes_are_the_published_ones(name, shape, classes, trainable, total):
    model = ARCHITECTURES[name](shape, classes)
    assert sum(np.prod(weight.shape) for weight in model.trainable_weights) == trainable
    assert model.count_params() == total


@pytest.mark.parametrize("name", ["cnn-small", "cifar-cnn", "radar-cnn", "resnet"])
def test_the_smallest_side_is_the_true_one(name):
    side = choice.SMALLEST_SIDE[name]
    assert ARCHITECTURES[name]((side, side, 1), 2)(np.zeros((1, side, side, 1))).shape == (1, 2)
    with pytest.raises(Exception, match=r"(?i)negative|dimension|shape|size"):
        ARCHITECTURES[name]((side - 1, side - 1, 1), 2)(np.zeros((1, side - 1, side - 1, 1)))
    with pytest.raises(InputError, match=f"model: {name} needs images of at least {side}×"):
        choice.choose(name, (side - 1, 99))


def test_auto_fits_the_samples():
    assert set(choice.SMALLEST_SIDE) == set(ARCHITECTURES)
    shapes = [(30,), (8, 8), (11, 61), (3, 32, 32), (256, 63), (4, 4, 4, 4)]
    expected = ["mlp", "mlp", "cnn-small", "cnn-small", "radar-cnn", "mlp"]
    assert [choice.choose("auto", shape) for shape in shapes] == expected


def test_the_seed_alone_decides_the_weights_and_global_generators_are_left_alone():
    state = random.getstate()
    first, again, other = (get_weights(build("mlp", seed=seed))["0"] for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert 0.19 < np.abs(first).max() <= 0.2
    assert random.getstate() == state


def test_another_threads_draw_does_not_change_the_weights(monkeypatch):
    expected, calls, mlp = get_weights(build("mlp"))["0"], [], ARCHITECTURES["mlp"]

    def disturbed(shape, classes):
        calls.append(random.random() if not calls else None)
        return mlp(shape, classes)

    monkeypatch.setitem(ARCHITECTURES, "mlp", disturbed)
    with ThreadPoolExecutor() as pool:
        assert np.array_equal(get_weights(pool.submit(build, "mlp").result())["0"], expected)
    assert len(calls) == 3


def test_a_users_logits_become_probabilities_of_scaled_input():
    model = build("tests.own:small", (2,), 2, Scaling([0.5, 1.0], [0.0, 1.0], rectify=True))
    model.set_weights([np.eye(2), np.zeros(2)])
    odds = np.exp([3.0, 1.0])
    np.testing.assert_allclose(model(np.float32([[6, -9]]))[0], odds / odds.sum(), rtol=1e-6)


@pytest.mark.parametrize("shape", [(12, 10), (3, 12, 10)])
def test_the_model_takes_samples_as_the_file_has_them(shape):
    assert build("cnn-small", shape)(np.zeros((2, *shape))).shape == (2, 3)


def test_batch_norm_statistics_are_the_non_trainable_weights():
    assert layout_of(build("tests.own:small(batch_norm=true)")).exact == {"4", "5"}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda shape, classes: 1 / 0, "ZeroDivisionError"),
        (lambda shape, classes: None, "returned NoneType"),
        (lambda shape, classes: keras.Sequential([keras.layers.Dense(1)]), "one for each class: 3"),
    ],
)
def test_an_unusable_model_is_named(monkeypatch, function, message):
    monkeypatch.setitem(ARCHITECTURES, "mlp", function)
    with pytest.raises(InputError, match=f"model: mlp: .*{message}"):
        build("mlp")


def test_no_process_claims_a_whole_gpu():
    """Memory growth is on before anything, Flower included, can have imported TensorFlow."""
    script = """
import os, sys
for app in ("fl_app.server_app", "fl_app.client_app"):
    assert app not in sys.modules
    __import__(app)
    print(os.environ.pop("TF_FORCE_GPU_ALLOW_GROWTH"), "tensorflow" in sys.modules)
"""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TF_")}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split() == ["true", "False"] * 2
