"""Both learners give the same results, for each layer, task and optimizer."""

from dataclasses import replace

import numpy as np
import pytest

from clients.backend import keras, tf
from clients.keras_learner import KerasLearner
from clients.learner import Batches
from clients.lite import philox
from clients.lite.conversion import converted
from clients.lite.learner import LiteLearner
from clients.models.building import ModelSpec
from clients.tasks.classification import Classification
from clients.training import optimizers
from clients.training.config import TrainConfig
from thinwire_link.common.errors import InputError

L = keras.layers
TASK = Classification(["a", "b", "c"], shares=[0.2, 0.3, 0.5])
CONFIG = TrainConfig(batch_size=4)
LAYERS = {
    "dense": (
        (5,),
        lambda: [
            *(L.Dense(6, name) for name in ("elu", "selu", "gelu", "silu", "softsign", "relu6")),
            L.Dense(6, "tanh", kernel_regularizer="l2", kernel_initializer="he_normal"),
            L.LayerNormalization(),
            L.LeakyReLU(),
            L.Dropout(0.3),
            L.GaussianNoise(0.1),
            L.Dense(6, "sigmoid", trainable=False),
        ],
    ),
    "images": (
        (9, 8, 2),
        lambda: [
            L.Conv2D(4, 3, strides=2, padding="same", use_bias=False),
            L.BatchNormalization(momentum=0.9),
            L.ReLU(),
            L.MaxPooling2D(3, 1, "same"),
            L.DepthwiseConv2D(2, depth_multiplier=2),
            L.GroupNormalization(2),
            L.SpatialDropout2D(0.2),
            L.SeparableConv2D(3, 2, padding="same", dilation_rate=2),
            L.AveragePooling2D(2, padding="same"),
            L.Conv2DTranspose(2, 3, strides=2, padding="same"),
            L.GlobalMaxPooling2D(),
        ],
    ),
    "sequences": (
        (10,),
        lambda: [
            L.Embedding(7, 3),
            L.Conv1D(4, 3, padding="causal", dilation_rate=2, activation="relu"),
            L.MaxPooling1D(),
            L.GlobalAveragePooling1D(),
        ],
    ),
    "recurrent": (
        (2, 2),
        lambda: [L.LSTM(3, return_sequences=True), L.GRU(3, return_sequences=True), L.SimpleRNN(3)],
    ),
}


def keras_learner(shape, layers, config=CONFIG):
    def network(*_):
        return keras.Sequential([keras.Input(shape), *layers(), L.Dense(3, "softmax")])

    spec = ModelSpec(name="own", sample_shape=shape, task=TASK, load=network)
    return KerasLearner(spec, config)


def samples(shape, are_ids=False):
    rng = np.random.default_rng(1)
    x = rng.integers(7, size=(11, *shape)) if are_ids else rng.normal(size=(11, *shape))
    return x.astype(np.float32), rng.integers(3, size=11, dtype=np.int32)


def batches_of(x, y, rate):
    """The last of three batches is short."""
    positions = np.split(np.arange(11), [4, 8])
    return Batches(lambda rows: (x[rows], y[rows]), positions, np.full(3, rate, np.float32))


def assert_close(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_trains_scores_and_saves_alike(name, tmp_path):
    shape, layers = LAYERS[name]
    x, y = samples(shape, are_ids=name == "sequences")
    theirs = keras_learner(shape, layers)
    ours = LiteLearner(converted(theirs, "", x, y), TASK, CONFIG)
    first = list(ours.initial.values())
    assert ours.layout == theirs.layout

    found, wanted = (
        each.train(first, None, batches_of(x, y, 0.1), np.random.default_rng(2))
        for each in (ours, theirs)
    )
    assert_close([*found.weights, found.loss], [*wanted.weights, wanted.loss])
    assert not np.allclose(found.weights[0], first[0], atol=1e-5)
    if ours.layout.statistics:
        measured = (
            each.with_statistics(first, [x[:4], x[4:7]], np.random.default_rng(2))
            for each in (ours, theirs)
        )
        assert_close(*measured)
    scores = [each.score(found.weights, x, np.arange(11), y) for each in (ours, theirs)]
    assert_close(*([score.loss, score.predictions] for score in scores))
    ours.save(found.weights, tmp_path / "model.keras")
    saved = keras.saving.load_model(tmp_path / "model.keras")
    assert all(map(np.array_equal, saved.get_weights(), found.weights))


@pytest.fixture(scope="module")
def weighted():
    """A small model with class weights, its program, and samples."""
    x, y = samples((5,))
    learner = keras_learner((5,), list, replace(CONFIG, class_weights=True))
    return learner, converted(learner, "", x, y), x, y


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        ("sgd(momentum=0.9, nesterov=true, weight_decay=0.1)", {"proximal_mu": 2}),
        ("adam", {"clip_norm": 0.1}),
        ("adamw", {}),
        ("rmsprop(momentum=0.5)", {}),
        ("adagrad", {"clip_norm": 0.1, "clip_mode": "global"}),
    ],
)
def test_each_optimizer_steps_alike_and_goes_on_from_its_state(weighted, optimizer, options):
    learner, program, x, y = weighted
    config = replace(learner.train_config, optimizer=optimizers.parse(optimizer), **options)

    def two_rounds(each):
        rng = np.random.default_rng(0)
        first = each.train(list(each.initial.values()), None, batches_of(x, y, 0.05), rng)
        return each.train(first.weights, first.optimizer_state, batches_of(x, y, 0.02), rng).weights

    ours = two_rounds(LiteLearner(program, TASK, config))
    assert_close(ours, two_rounds(KerasLearner(learner.spec, config)))


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (
            lambda: L.Dense(2, kernel_constraint="non_neg", name="odd"),
            r"odd \(Dense\) has a constraint",
        ),
        (lambda: L.Resizing(4, 4, name="odd"), r"odd \(Resizing\) needs the operation Resize"),
        (lambda: L.Conv2D(2, 2, groups=2, name="odd"), r"odd \(Conv2D\) has groups"),
    ],
)
def test_a_layer_without_a_graph_is_named(layer, cause):
    learner = keras_learner((3, 3, 2), lambda: [L.Dense(2), layer(), L.Flatten()])
    with pytest.raises(InputError, match=f"LiteRT cannot train the model: its layer {cause}"):
        converted(learner, "", *samples((3, 3, 2)))


@pytest.mark.parametrize("distribution", philox.DISTRIBUTIONS)
def test_seeded_numbers_are_tensorflows(distribution):
    wanted = getattr(tf.random, f"stateless_{distribution}")((40_001,), seed=(12345, 2))
    found = philox.draw(distribution, (12345, 2), 40_001)
    np.testing.assert_allclose(found, wanted, rtol=0 if distribution == "uniform" else 3e-7)
