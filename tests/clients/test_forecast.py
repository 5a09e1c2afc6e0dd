"""A forecast's model and baseline, against values worked out by hand."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clients.data.scaling import by_column, moments
from clients.data.windows import Windows
from clients.models.building import ModelSpec, build_model
from clients.tasks.forecast import Forecast
from clients.tasks.regression import Regression
from clients.training import losses
from clients.training.evaluation import Evaluator
from thinwire_link.common.errors import InputError

NAN = np.nan
RNG = np.random.default_rng(0)
ROWS = np.column_stack([np.cumsum(RNG.normal(size=300)), RNG.normal(size=300)]).astype("f4")


def fitted(rows, window, horizon=1):
    x = Windows(rows, np.arange(len(rows) - window - horizon + 1), window, horizon)
    y = rows[x.starts + window - 1 + horizon, :1]
    return Forecast.of(Regression.fitted(["y"], x, y), [(0, horizon)], x, y), x, y


def forecaster(task, loss="auto"):
    spec = {"sample_shape": (4, 2), "scaling": by_column(ROWS), "is_table": True, "loss": loss}
    return build_model(ModelSpec(name="forecaster", task=task, **spec))


@pytest.fixture(scope="module")
def trained():
    """A model whose weights are all something else than 0."""
    task, x, _ = fitted(ROWS, 4)
    model = forecaster(task)
    model.set_weights([RNG.normal(size=w.shape) / 3 for w in model.get_weights()])
    return task, model, x[:8]


def test_the_first_model_and_the_baseline_are_the_last_value_that_is_not_empty():
    task, _, _ = fitted(ROWS, 4)
    x = np.array(
        [[[1, 0], [2, 0], [3, 0], [4e6, 0]], [[1, 0], [7, NAN], [NAN] * 2, [NAN, 0]]], "f4"
    )
    assert np.asarray(forecaster(task)(x)).ravel().tolist() == [4e6, 7]
    name, outputs = task.baseline(x)
    assert (name, outputs.ravel().tolist()) == ("last value", [4e6, 7])


def test_a_period_is_the_baseline_where_it_is_better():
    task, x, y = fitted(np.float32(np.arange(100) % 5)[:, None], window=6, horizon=2)
    name, outputs = task.baseline(x[:])
    assert (name, task.lags) == ("last period", [3])
    assert np.array_equal(outputs, y)


def test_far_levels_give_the_same_change(trained):
    _, model, x = trained
    near, far = (np.asarray(model(x + np.float32([by, 0]))) - by for by in (1000, 3000))
    np.testing.assert_allclose(near, far, atol=0.01)


def test_a_wild_cell_counts_as_an_empty_one_and_is_marked(trained):
    task, model, x = trained
    wild, empty = x.copy(), x.copy()
    wild[:, 1, 1], empty[:, 1, 1] = 1e9, NAN
    assert np.array_equal(model(wild), model(empty))
    assert task.beyond_limit(wild, by_column(ROWS)).any(axis=(0, 1)).tolist() == [False, True]


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("auto", 5),
        ("mae", 2),
        ("quantile(q=0.9)", (0.9 * 1 + 0.1 * 3) / 2),
        ("huber(delta=2)", (0.5 + 4) / 2),
        ("tests.clients.test_forecast:worst", 3),
    ],
)
def test_the_reported_loss_of_one_output_too_low_by_1_and_one_too_high_by_3(loss, expected):
    task, _, _ = fitted(ROWS, 4)
    x, y = np.zeros((2, 4, 2), "f4"), np.array([[1], [-3]], "f4")
    score = Evaluator(forecaster(task, loss), task).score(x, np.arange(2), y)
    assert score.loss == pytest.approx(expected)


def worst(truth, outputs):
    import keras

    return keras.ops.max(abs(truth - outputs))


def test_an_unknown_loss_is_refused():
    with pytest.raises(InputError, match=r"loss: unknown name 'hubert'.*huber"):
        forecaster(fitted(ROWS, 4)[0], "hubert")
    with pytest.raises(InputError, match="less than 1"):
        losses.check_name("quantile(q=90)")


@given(st.floats(1e3, 1e30), st.integers(0, 299))
def test_one_wild_value_leaves_the_moments_as_they_were(wild, place):
    rows = np.insert(ROWS[:, 1:], place, wild, axis=0)
    np.testing.assert_allclose(moments(rows), moments(ROWS[:, 1:]))


def test_rare_spikes_lie_within_the_limit():
    rows = np.concatenate([RNG.normal(size=5000), [20, 50, 90, 140, 200]])[:, None]
    assert not by_column(rows).exceeded(2 * rows).any()
