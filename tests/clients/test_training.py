import numpy as np
import pytest

from clients.backend import keras
from clients.tasks.classification import Classification
from clients.training import loop as training
from clients.training import optimizers
from clients.training.config import TrainConfig
from clients.training.loop import Trainer

# At zero weights both classes have probability ½, so the gradients of the one sample are
# [[-1.5, 1.5], [-2, 2]] for the kernel (norm √12.5) and [-0.5, 0.5] for the bias (norm √0.5).
X, Y = np.float32([[3, 4]]), np.int32([0])
KERNEL, BIAS = np.array([[1.5, -1.5], [2, -2]]), np.array([0.5, -0.5])
ZEROS = [np.zeros((2, 2), np.float32), np.zeros(2, np.float32)]


def trainer_of(dense=None, **options):
    dense = keras.layers.Dense(2, activation="softmax", **(dense or {}))
    task = Classification(["rare", "common"], shares=[0.1, 0.9])
    return Trainer(keras.Sequential([keras.Input((2,)), dense]), task, TrainConfig(**options))


def train(trainer, rates, weights=ZEROS, state=None):
    trainer.start(weights, state, np.random.default_rng(0))
    batches = [np.array([0])] * len(rates)
    loss = trainer.train(lambda rows: (X[rows], Y[rows]), batches, np.float32(rates))
    return trainer.model.get_weights(), loss


@pytest.mark.parametrize(
    ("options", "kernel", "bias"),
    [
        ({}, KERNEL, BIAS),
        ({"class_weights": True}, 5 * KERNEL, 5 * BIAS),  # 1 / (2 classes · a share of 0.1)
        ({"clip_norm": 1}, KERNEL / 12.5**0.5, BIAS),
        ({"clip_norm": 1, "clip_mode": "global"}, KERNEL / 13**0.5, BIAS / 13**0.5),
        ({"optimizer": optimizers.parse("adam")}, np.sign(KERNEL), np.sign(BIAS)),
    ],
)
def test_one_step_by_hand(options, kernel, bias):
    weights, loss = train(trainer_of(**options), [0.1])
    np.testing.assert_allclose(weights[0], 0.1 * kernel, rtol=1e-4)
    np.testing.assert_allclose(weights[1], 0.1 * bias, rtol=1e-4)
    assert loss == pytest.approx(np.log(2))


def test_each_step_has_its_own_rate_however_the_steps_are_chunked(monkeypatch):
    monkeypatch.setattr(training, "_CHUNK_VALUES", 4)
    weights, _ = train(trainer_of(batch_size=1), [0, 0, 0, 0.1, 0])
    np.testing.assert_allclose(weights[0], 0.1 * KERNEL, rtol=1e-6)


def test_fedprox_pulls_towards_the_rounds_first_weights():
    """The first step starts at w₀. The second adds −rate·μ·(w₁ − w₀) to the plain step."""
    start = [ZEROS[0], np.float32([1, 1])]
    plain, _ = train(trainer_of(), [0.1, 0.2], start)
    trainer = trainer_of(proximal_mu=3)
    train(trainer, [1])  # An earlier node leaves no trace.
    pulled, _ = train(trainer, [0.1, 0.2], start)
    for found, expected, first_step in zip(pulled, plain, (KERNEL, BIAS), strict=True):
        np.testing.assert_allclose(found, expected - 0.2 * 3 * 0.1 * first_step, rtol=1e-5)


def test_a_models_own_penalties_count():
    trainer = trainer_of({"bias_regularizer": keras.regularizers.L2(0.5)})
    weights, _ = train(trainer, [0.1], [ZEROS[0], np.float32([1, 1])])
    np.testing.assert_allclose(weights[1], 0.9 + 0.1 * BIAS, rtol=1e-6)


@pytest.mark.parametrize("text", ["sgd(momentum=0.9)", "adam", "adamw", "rmsprop", "adagrad"])
def test_optimizer_state_is_fresh_unless_it_is_handed_back(text):
    trainer = trainer_of(optimizer=optimizers.parse(text))
    both, _ = train(trainer, [0.05, 0.05])
    first, _ = train(trainer, [0.05])
    kept, _ = train(trainer, [0.05], first, trainer.optimizer_state())
    fresh, _ = train(trainer, [0.05], first)
    assert np.array_equal(kept[0], both[0])
    assert not np.array_equal(fresh[0], both[0])
