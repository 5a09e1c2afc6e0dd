"""Batch-norm statistics that are taken afresh on the shared model."""

import numpy as np
import pytest

from clients import data
from clients.backend import keras
from clients.keras_learner import layout_of
from clients.models.inspection import batch_norms
from tests.support import run_app, saved_model, table


def normalized(shape, classes):
    layers = [keras.layers.Flatten(), keras.layers.Dense(200), keras.layers.BatchNormalization()]
    return keras.Sequential([keras.Input(shape), *layers, keras.layers.Dense(classes, "softmax")])


def test_the_pairs_are_those_of_trained_layers():
    model = normalized((4,), 2)
    assert layout_of(model).statistics == (("4", "5"),)
    model.layers[2].trainable = False
    assert layout_of(model).statistics == ()


def test_a_budget_below_the_statistics_size_trains_and_they_describe_the_shared_model(tmp_path):
    codec = "budget(bytes=900)"  # The statistics alone have 1,600 bytes.
    settings = {"model": f"{__name__}:normalized", "optimizer": "adam", "num_server_rounds": 8}
    run_app(tmp_path, 2, uplink=codec, downlink=codec, node_evaluation="none", **settings)
    rounds = table(tmp_path, "rounds")
    assert rounds.accuracy.iloc[-1] > 0.85
    assert rounds.bytes_up.max() <= 2 * 900
    model = saved_model(tmp_path)
    [layer] = batch_norms(model)
    kept, x = layer.moving_variance.numpy(), data.load("digits").x_train
    layer.momentum = 0.0
    model(x, training=True)
    # Training's own running variance, with its momentum of 0.99, would lag far more.
    assert np.median(kept / layer.moving_variance.numpy()) == pytest.approx(1, abs=0.25)
