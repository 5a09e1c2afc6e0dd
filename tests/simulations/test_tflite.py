"""The export to LiteRT, by what its file predicts in the interpreter."""

import shutil
import sys

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from clients.backend import keras, tf
from clients.data.scaling import Scaling
from simulations import tflite
from simulations.export import export
from tests.support import ROOT, classifier, run_app, sensor_log
from thinwire_link.common.errors import InputError

layers = keras.layers


class Doubled(keras.Layer):
    def call(self, x):
        return 2 * x


class Determinant(keras.Layer):
    def call(self, x):
        return tf.linalg.det(tf.reshape(x, (-1, 2, 2)))[:, None]


class Noisy(keras.Layer):
    def call(self, x):
        return x + tf.random.normal(tf.shape(x))


@pytest.fixture
def run(tmp_path):
    """A run folder of the release."""
    shutil.unpack_archive(ROOT / "tests/released/stored/d4fd53f-consensus.zip", tmp_path)
    return tmp_path / "run"


@pytest.fixture
def script(monkeypatch):
    """The user's script has the layers of this file."""
    for layer in (Doubled, Determinant, Noisy):
        monkeypatch.setattr(sys.modules["__main__"], layer.__name__, layer, raising=False)


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)


def put_model(run, shape, *hidden):
    keras.Sequential([keras.Input(shape), *hidden, layers.Dense(2)]).save(run / "model.keras")


def check_export(run, x, atol=1e-5):
    out, x = run / "out", x.astype(np.float32)
    assert export(run, "tflite", out) == [out / "model.tflite", out / "task.json"]
    predict = Interpreter(str(out / "model.tflite")).get_signature_runner()
    expected = np.asarray(keras.saving.load_model(run / "model.keras", {"Doubled": Doubled})(x))
    for count in (len(x), 1, 3):
        y = predict(x=x[:count])["y"]
        np.testing.assert_allclose(y, expected[:count], rtol=1e-5, atol=atol, equal_nan=False)
    return expected


def check_refusal(run, reason):
    with pytest.raises(InputError, match=reason) as refusal:
        export(run, "tflite", run / "out")
    assert "\n" not in str(refusal.value)
    assert "as thinwire wrote them" not in str(refusal.value)
    assert not (run / "out").exists()


def test_a_consensus_run_of_the_release(run, rng):
    check_export(run, rng.integers(17, size=(40, 8, 8)))


def test_a_forecaster_takes_empty_cells_and_answers_in_the_users_units(tmp_path):
    log = sensor_log(0)[["temperature", "pressure"]]
    log.loc[::7, "temperature"] = np.nan
    log.to_csv(tmp_path / "log.csv", index=False)
    settings = {"target": "pressure", "window": 8, "horizon": 1, "local_steps": 1}
    settings |= {"dataset": str(tmp_path / "log.csv"), "model": "tests.own:small(batch_norm=True)"}
    run_app(tmp_path / "run", 1, num_server_rounds=1, **settings)
    forecast = check_export(tmp_path / "run", log.to_numpy().reshape(-1, 8, 2))
    assert np.median(forecast) == pytest.approx(1000, abs=100)


def test_a_recurrent_model_takes_any_batch_size(run, rng):
    put_model(run, (5, 3), layers.SimpleRNN(4))
    check_export(run, rng.normal(size=(7, 5, 3)))


def test_tokens_mixed_precision_and_a_layer_of_the_users_script(run, script, rng):
    mixed = layers.Dense(4, dtype="mixed_float16")
    put_model(run, (5,), layers.Embedding(10, 4), mixed, Doubled(), layers.Flatten())
    check_export(run, rng.integers(10, size=(7, 5)), atol=1e-3)


def test_an_operation_that_litert_lacks_is_named_without_the_converters_output(run, script, capfd):
    put_model(run, (4,), Determinant())
    capfd.readouterr()
    check_refusal(run, "plain LiteRT lacks: MatrixDeterminant$")
    assert capfd.readouterr() == ("", "")


def test_a_file_that_differs_only_for_empty_cells_is_refused(run, monkeypatch):
    def model(fill):
        scaling = Scaling([0.1, 1.0], [-100.0, 0.0], fill=[fill, 0.0], limit=10)
        return classifier("tests.own:small", (2,), 3, scaling=scaling, is_table=True)

    right, wrong, x = model(1000.0), model(1001.0), np.array([[990.0, 1.0]])
    assert np.array_equal(right(x), wrong(x))
    right.save(run / "model.keras")
    content = tflite._convert(wrong, one_by_one=False)
    monkeypatch.setattr(tflite, "_convert", lambda *_, **__: content)
    check_refusal(run, "predictions differ from Keras' by up to")


def test_a_model_that_cannot_be_compared_is_refused(run, script):
    put_model(run, (4,), Noisy())
    check_refusal(run, "predictions are random")
    put_model(run, (4,), layers.Rescaling(1e30, 1e30), layers.Rescaling(1e30))
    check_refusal(run, "predictions are not finite")


def test_a_model_that_cannot_be_loaded_safely_is_refused(run):
    put_model(run, (4,), Doubled())
    check_refusal(run, "it needs your own Doubled")
    put_model(run, (4,), layers.Lambda(lambda x: 2 * x))
    check_refusal(run, "Lambda layer")
    (run / "model.keras").write_bytes(b"cut")
    check_refusal(run, "not a whole .keras file")
    (run / "model.keras").unlink()
    check_refusal(run, "has no model.keras")
