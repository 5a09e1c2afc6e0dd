"""The tasks: which one is evident, and their losses and metrics by hand."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from clients import tasks
from clients.data.dataset import Source, prepare
from clients.data.source import DataOptions
from clients.tasks.classification import Classification, Multilabel
from clients.tasks.regression import Reconstruction, Regression
from thinwire_link.common.errors import InputError

RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 3))


@pytest.mark.parametrize(
    ("y", "name"),
    [
        (np.arange(600) % 3, "classification"),
        (np.arange(600) % 30 + 1.0, "classification"),
        (np.array(["a", "b"] * 300), "classification"),
        (np.eye(3)[np.arange(600) % 3], "classification"),
        (X > 0, "multilabel"),
        (X[:, 0], "regression"),
        (X[:, :2], "regression"),
        (X, "reconstruction"),
    ],
)
def test_auto_takes_the_evident_task_and_says_so(y, name):
    data = prepare(Source(X, y))
    assert data.task.name == name
    assert name == "classification" or data.notes[0].startswith(f"task={name}, since")
    assert tasks.restored(data.task.description()) == data.task


@pytest.mark.parametrize(
    "y",
    [np.rint(200 + 40 * X[:, 0]), np.arange(600) % 3 / 2, RNG.dirichlet([1] * 3, 600), None],
    ids=["whole measurements", "few fractions", "probabilities", "no targets"],
)
def test_auto_stops_where_it_is_in_doubt(y):
    with pytest.raises(InputError, match="set task="):
        prepare(Source(X, y))


def test_a_named_task_is_taken_at_its_word():
    data = prepare(Source(X, np.arange(600) % 3), DataOptions(task="regression"))
    assert (data.y_train.shape, data.y_train.dtype) == ((480, 1), np.float32)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1))
def test_macro_f1_is_that_of_scikit_learn(pairs):
    y, predictions = np.array(pairs).T
    found = Classification(list("abcde")).metrics(y, predictions)["macro_f1"]
    assert found == pytest.approx(f1_score(y, predictions, average="macro"))


def test_a_class_that_is_never_found_shows():
    task, y, always = Classification(["usual", "rare"]), np.array([0] * 9 + [1]), np.zeros(10, int)
    assert task.metrics(y, always) == pytest.approx({"accuracy": 0.9, "macro_f1": 9 / 19})
    assert [row["examples"] for row in task.test_tables(y, always)["confusion"]] == [9, 0, 1, 0]
    assert "finds 0 of 1 'rare'" in task.warnings(y, always)[0]
    assert not task.warnings(y, y)


def test_multilabel_by_hand():
    task, y = Multilabel(["a", "b"], [0.25, 0.5]), np.float32([[1, 1], [0, 1]])
    outputs = np.float32([[0.8, 0.4], [0.1, 0.9]])
    metrics = task.metrics(y, task.predictions(y, outputs))
    assert metrics == pytest.approx({"accuracy": 0.5, "macro_f1": (1 + 2 / 3) / 2})
    _, reported = task.losses(None, y, outputs, "")
    np.testing.assert_allclose(reported, -np.log([0.8 * 0.4, 0.9 * 0.9]) / 2, rtol=1e-5)
    np.testing.assert_allclose(task.balanced_weights(y), [[2, 1], [2 / 3, 1]], rtol=1e-6)


def test_regression_trains_on_scaled_errors_and_reports_in_the_users_units():
    task = Regression(["t"], mean=[100], deviation=[2], low=[90], high=[110])
    y, outputs = np.float32([[100], [100]]), np.float32([[104], [80]])
    minimized, reported = task.losses(None, y, outputs, "")
    assert minimized.numpy().tolist() == [2**2, 5 * (2 * 10 - 5)]  # Linear beyond 5 deviations.
    assert reported.numpy().tolist() == [16, 400]
    assert task.metrics(y, outputs) == pytest.approx({"mae": 12, "rmse": 208**0.5})
    assert task.baseline(np.zeros((2, 1)))[1].tolist() == [[100], [100]]


def test_a_reconstructions_error_is_in_deviations_and_skips_empty_cells():
    task = Reconstruction(["error"], mean=[0, 0], deviation=[1, 10], low=[0, 0], high=[1, 1])
    x, outputs = np.float32([[1, 10], [np.nan, 0]]), np.float32([[2, 40], [7, 20]])
    assert task.predicted_columns(x, outputs)["error"].tolist() == [(1 + 9) / 2, 4]
    assert task.metrics(x, task.predictions(x, outputs))["mae"] == (1 + 30 + 20) / 3


def test_sensor_channels_with_different_units_get_a_scale_each_that_a_wild_value_leaves_alone():
    x = RNG.normal([0, 1000], [0.01, 50], size=(200, 16, 2))
    x[0, 0, 0] = 1e9
    scaling = prepare(Source(x, y := np.arange(200) % 2, x, y)).scaling
    np.testing.assert_allclose(scaling.scale, [100, 1 / 50], rtol=0.05)
