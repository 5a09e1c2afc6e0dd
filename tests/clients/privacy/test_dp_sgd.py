"""The private step: its clipping, its noise, and the models that it refuses."""

import numpy as np
import pytest

from clients.backend import keras, tf
from clients.data.scaling import by_column
from clients.models.building import ModelSpec, build_model
from clients.privacy import DPSGD, clipping
from clients.privacy.checks import check_private
from clients.privacy.trainer import PrivateTrainer
from clients.tasks.classification import Classification
from clients.tasks.forecast import Forecast
from clients.training.config import TrainConfig
from clients.training.losses import KerasLoss
from tests.support import classifier
from thinwire_link.common.errors import InputError
from thinwire_link.common.keystream import KeyStream

L = keras.layers
SHAPE, CLIP = (6, 6), 0.7
FORECAST = Forecast(list("abc"), *[[1.0] * 3] * 4, [], [0, 1, 2], [1.0] * 3, [0] * 3, [1.0] * 6)


def stack(*hidden):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input(SHAPE), *hidden, L.Flatten(), L.Dense(3, "softmax")])


def frozen(layer):
    layer.trainable = False
    return layer


def twice():
    inputs, dense = keras.Input(SHAPE), L.Dense(6)
    return keras.Model(inputs, L.Dense(3, "softmax")(L.Flatten()(dense(dense(inputs)))))


QUICK = {
    "forecast": lambda: build_model(
        ModelSpec(
            name="forecaster", sample_shape=SHAPE, task=FORECAST, scaling=by_column(np.eye(6))
        )
    ),
    "built-in": lambda: classifier("table-mlp", SHAPE, 3),
    "images": lambda: stack(
        L.Reshape((6, 6, 1)),
        L.Conv2D(3, 3, 2, "same", activation="relu"),
        L.Conv2D(2, 2, dilation_rate=2, use_bias=False),
    ),
    "sequences": lambda: stack(
        L.Conv1D(4, 3, padding="causal", dilation_rate=2),
        frozen(L.BatchNormalization()),
        L.Dense(2),
    ),
}
SLOW = {
    "used twice": twice,
    "layer norm": lambda: stack(L.LayerNormalization()),
    "recurrent": lambda: stack(L.GRU(3)),
    "embedding": lambda: stack(L.Embedding(4, 2)),
    "regularized": lambda: stack(L.Dense(2, kernel_regularizer="l2", activity_regularizer="l1")),
}


def flat(arrays):
    return np.concatenate([tf.convert_to_tensor(array) for array in arrays], axis=None)


@pytest.mark.parametrize("name", [*QUICK, *SLOW])
def test_each_sample_adds_its_own_gradient_within_the_clip(name, rng):
    model = {**QUICK, **SLOW}[name]()
    check_private(model)
    assert bool(clipping.linear_layers(model)) == (name in QUICK)
    x, y = rng.random((4, *SHAPE), np.float32), np.array([0, 1, 2, 1])
    x *= np.array([0.01, 1, 3, 3], np.float32)[:, None, None]

    def losses(x, y):
        outputs = model(x, training=True)
        if name == "forecast":
            return tf.reduce_sum(outputs, axis=1)
        return keras.losses.sparse_categorical_crossentropy(y, outputs)

    def gradient(n):
        with tf.GradientTape() as tape:
            loss = sum([losses(x[n : n + 1], y[n : n + 1]), *model.losses])
        return flat(tape.gradient(loss, model.trainable_variables))

    @tf.function(input_signature=[tf.TensorSpec((None, *SHAPE)), tf.TensorSpec((None,), "int64")])
    def total(x, y):
        return clipping.clipped_sum(model, losses, x, y, CLIP)

    each = list(map(gradient, range(4)))
    assert max(map(np.linalg.norm, each)) > CLIP
    expected = sum(g * min(1, CLIP / np.linalg.norm(g)) for g in each)
    np.testing.assert_allclose(whole := flat(total(x, y)), expected, atol=1e-5)
    for wild in () if name == "embedding" else (1e4, 1e30, np.nan):
        more = flat(total(np.concatenate([x, wild * x[1:2]]), np.append(y, 0)))
        assert np.linalg.norm(more - whole) <= CLIP * (1 + 1e-4)


def around(mix):
    inputs = keras.Input(SHAPE)
    return keras.Model(inputs, L.Dense(3)(L.Flatten()(mix(inputs))))


def with_mixing_loss():
    model = stack()
    model.loss = KerasLoss(lambda truth, outputs: outputs - tf.reduce_mean(outputs, axis=0))
    return model


IMAGE = L.Reshape((6, 6, 1))
MIXING = {
    "mix-up": lambda: around(lambda x: L.MixUp()(IMAGE(x))),
    "cut-mix": lambda: around(lambda x: L.CutMix()(IMAGE(x))),
    "lambda": lambda: stack(L.Lambda(lambda x: x - keras.ops.mean(x, axis=0))),
    "unit norm": lambda: stack(L.UnitNormalization(axis=0)),
    "mean": lambda: around(lambda x: x - keras.ops.mean(x, axis=0, keepdims=True)),
    "reversed": lambda: around(lambda x: x[::-1, :]),
    "broadcast": lambda: around(lambda x: x + keras.ops.sum(x, axis=1)),
    "loss": with_mixing_loss,
}


@pytest.mark.parametrize("name", MIXING)
def test_what_could_mix_samples_gets_each_one_alone(name):
    model, sizes = MIXING[name](), []

    def losses(x, y):
        sizes.append(len(x))
        return model(x, training=True)[:, 0]

    clipping.clipped_sum(model, losses, tf.ones((2, *SHAPE)), tf.zeros(2), CLIP)
    assert sizes == [1, 1]


def test_a_tiny_input_with_a_huge_gradient_is_clipped():
    model = keras.Sequential([keras.Input((1,)), L.Dense(1, use_bias=False)])
    x, losses = tf.constant([[1e-20]]), lambda x, y: 1e19 * model(x)[:, 0]
    assert flat(clipping.clipped_sum(model, losses, x, None, 0.01)) == pytest.approx([0.01])


@pytest.fixture(scope="module")
def step():
    model = stack(L.Flatten(), L.Dense(500))
    config = TrainConfig(learning_rate=1.0, privacy=DPSGD(clip=CLIP))
    trainer = PrivateTrainer(model, Classification(["a", "b", "c"]), config)
    first, x = model.get_weights(), np.random.default_rng(0).random((9, *SHAPE))

    def taken(batches, noise):
        trainer.start(first, None, np.random.default_rng(0))
        trainer.train_privately(
            lambda rows: (x[rows], rows.astype(np.int32) % 3),
            [np.array(batch, np.int64) for batch in batches],
            np.ones(len(batches), np.float32),
            batch_size=5,
            noise=noise,
            stream=KeyStream(bytes(16)),
        )
        return flat(model.get_weights()) - flat(first)

    return taken


def test_the_noise_has_its_stated_spread_also_on_an_empty_batch(step):
    assert step([[]], 2.0).std() == pytest.approx(2.0 * CLIP / 5, rel=0.02)
    assert step([[]] * 4, 2.0).std() == pytest.approx(2 * 2.0 * CLIP / 5, rel=0.02)
    assert not step([[]], 0.0).any()


def test_a_step_divides_by_the_expected_batch_size(step):
    difference = step([[1, 2, 3]], 1.0) - step([[1, 2]], 1.0)
    assert np.linalg.norm(difference) == pytest.approx(CLIP / 5, rel=1e-3)


class Counting(L.Layer):
    def build(self, shape):
        self.seen = self.add_weight((), "zeros", trainable=False, name="seen")

    def call(self, x):
        self.seen.assign_add(keras.ops.sum(keras.ops.relu(x - 100)))  # No probe would reach it.
        return x


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (L.BatchNormalization, "is a batch norm"),
        (Counting, "changes its weight .*seen"),
    ],
)
def test_a_model_that_remembers_samples_is_refused_and_unchanged(layer, cause):
    before = flat((model := stack(L.Dropout(0.5), layer())).get_weights())
    with pytest.raises(InputError, match=cause):
        check_private(model)
    assert np.array_equal(flat(model.get_weights()), before)


def test_a_recurrent_state_that_outlasts_its_sample_is_refused():
    model = keras.Sequential([keras.Input(batch_shape=(1, 3, 2)), L.GRU(2, stateful=True)])
    with pytest.raises(InputError, match="changes its state"):
        check_private(model)
