"""Users' Keras models: a run reaches the model that Keras' own `fit` reaches, or is refused."""

import sys

import numpy as np
import pytest

from clients import data
from clients.backend import keras
from clients.models import saved
from tests.support import run_app, saved_model, table
from thinwire_link.common.errors import ThinwireError

L, RNG = keras.layers, np.random.default_rng(0)
PIXELS = RNG.integers(256, size=(24, 6, 6, 3), dtype=np.uint8)
TOKENS = RNG.integers(300, size=(24, 5))
SEQUENCES = RNG.normal(3, 2, size=(24, 8, 2)).astype(np.float32)
THREE, TWO = np.arange(24) % 3, np.arange(24) % 2
PROBABILITIES = "sparse_categorical_crossentropy"
LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def stack(shape, *layers):
    return keras.Sequential([keras.Input(shape), *layers])


def head(shape, units, *first, **last):
    return stack(shape, *first, L.Flatten(), L.Dense(units, **last))


def functional(shape, units, pack):
    inputs = keras.Input(shape, name="x")
    return keras.Model(pack(inputs), pack(L.Dense(units, name="y")(L.Flatten()(inputs))))


def frozen_base(shape, units):
    base = keras.Sequential([L.Conv2D(4, 3), L.BatchNormalization()])
    base.trainable = False
    return head(shape, units, base)


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, units, **options):
        super().__init__(**options)
        self.units, self.flat, self.dense = units, L.Flatten(), L.Dense(units)

    def call(self, x):
        return keras.ops.softmax(self.dense(self.flat(x / 255)))

    def get_config(self):
        return {**super().get_config(), "units": self.units}


def one_against_the_rest(y, outputs):
    return 3 * keras.losses.binary_crossentropy(keras.ops.one_hot(y, 3), outputs)


def centred(x):
    return (x - x.mean()) / (255 if x.dtype == np.uint8 else x.std())


def raw(x):
    return x


# The model, its samples and labels, its author's loss, and what its author would feed it.
MODELS = {
    "rescaling": (lambda s, n: head(s, n, L.Rescaling(1 / 255)), PIXELS, THREE, LOGITS, raw),
    "token_ids": (lambda s, n: head(s, n, L.Embedding(300, 4)), TOKENS, THREE, LOGITS, raw),
    "subclassed": (lambda s, n: Subclassed(n), PIXELS, THREE, PROBABILITIES, raw),
    "sigmoids": (
        lambda s, n: head(s, n, activation="sigmoid"), PIXELS, THREE, one_against_the_rest, centred,
    ),
    "one_sigmoid": (
        lambda s, n: head(s, 1, activation="sigmoid"), PIXELS, TWO, "binary_crossentropy", centred,
    ),
    "lists": (lambda s, n: functional(s, n, lambda t: [t]), PIXELS, THREE, LOGITS, centred),
    "frozen_base": (frozen_base, PIXELS, THREE, LOGITS, centred),
    "penalty": (lambda s, n: head(s, n, kernel_regularizer="l2"), PIXELS, THREE, LOGITS, centred),
    "lstm": (lambda s, n: stack(s, L.LSTM(3), L.Dense(n)), SEQUENCES, THREE, LOGITS, centred),
    "saved_file": (lambda s, n: head(s, n), SEQUENCES, THREE, LOGITS, raw),
}  # fmt: skip


def seeded(shape, units, name):
    keras.utils.set_random_seed(0)
    return (MODELS[name][0] if name in MODELS else REFUSED[name][0])(shape, units)


def run(folder, x, y, model, **settings):
    np.savez(folder / "data.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    settings = {"dataset": str(folder / "data.npz"), "learning_rate": 0.1, **settings}
    run_app(folder / "run", settings.pop("nodes", 1), model=model, **settings)
    return saved_model(folder / "run")


def function(name):
    return f"tests.clients.test_any_model:seeded(name={name})"


@pytest.mark.parametrize("name", MODELS)
def test_a_run_reaches_what_fit_reaches(name, tmp_path):
    """With one node and one batch, two rounds are two epochs of `fit`."""
    _, x, y, loss, fed = MODELS[name]
    theirs, setting = seeded(x.shape[1:], y.max() + 1, name), function(name)
    before = theirs(inputs := fed(x).astype("f4") if name != "lists" else [fed(x).astype("f4")])
    if name == "saved_file":
        theirs.save(setting := str(tmp_path / "first.keras"))
    ours = run(tmp_path, x, y, setting, batch_size=len(x))
    theirs.compile(keras.optimizers.SGD(0.1), loss, run_eagerly=True)
    theirs.fit(inputs, y, batch_size=len(x), epochs=2, verbose=0)
    before, after = (keras.tree.flatten(outputs)[0] for outputs in (before, theirs(inputs)))
    if loss is LOGITS:
        before, after = keras.ops.softmax(before), keras.ops.softmax(after)
    assert np.abs(after - before).max() > 1e-3
    np.testing.assert_allclose(ours(x.astype("f4")), after, atol=2e-5)


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return {}


class Unsavable(keras.Model):
    def __init__(self, units):
        super().__init__()
        self.flat, self.dense = L.Flatten(), L.Dense(units())

    def call(self, x):
        return self.dense(self.flat(x))


def two_inputs(shape, units):
    inputs = [keras.Input(shape), keras.Input(shape)]
    return keras.Model(inputs, L.Dense(units)(L.Flatten()(L.Add()(inputs))))


def mixed_and_broken(shape, units):
    keras.config.set_dtype_policy("mixed_float16")
    raise RuntimeError("after it has set mixed precision")


REFUSED = {
    "two_inputs": (two_inputs, "it has 2 inputs"),
    "channels_first": (
        lambda s, n: head(s, n, L.Conv2D(2, 3, data_format="channels_first")), "use channels_last",
    ),
    "own_step": (lambda s, n: OwnStep([L.Flatten(), L.Dense(n)]), "its own train_step"),
    "bfloat16": (
        lambda s, n: head(s, n, dtype="bfloat16", name="narrow"), "layer narrow .* type bfloat16",
    ),
    "mixed": (mixed_and_broken, "after it has set mixed precision"),
}  # fmt: skip


@pytest.mark.parametrize("name", REFUSED)
def test_any_other_model_is_refused_before_training(name, tmp_path):
    with pytest.raises(ThinwireError, match=REFUSED[name][1]):
        run(tmp_path, PIXELS, THREE, function(name), strategy="consensus", nodes=2)
    assert not list(tmp_path.glob("run/*.keras"))
    assert keras.config.dtype_policy().name == "float32"


def test_a_saved_model_that_would_run_code_is_refused(tmp_path):
    head((5,), 3, L.Lambda(lambda x: x / 300)).save(tmp_path / "code.keras")
    with pytest.raises(ThinwireError, match=r"code\.keras: .*Lambda"):
        run(tmp_path, TOKENS, THREE, str(tmp_path / "code.keras"))


def loaded(shape, units, path):
    return keras.saving.load_model(path)


def test_a_run_that_starts_from_another_runs_model_starts_at_its_score(tmp_path):
    run_app(first := tmp_path / "first", 1, model="tests.own:small", num_server_rounds=1)
    through_a_function = f"tests.clients.test_any_model:loaded(path='{first}/model.keras')"
    for place, model in enumerate((str(first), through_a_function)):
        run_app(out := tmp_path / str(place), 1, model=model, num_server_rounds=1, local_steps=1)
        assert table(out, "rounds").loss[0] == pytest.approx(table(first, "rounds").loss[1])


def constrained(shape, units):
    return head(shape, units, kernel_constraint=keras.constraints.NonNeg())


def test_a_constraint_holds_in_the_saved_and_scored_model_under_compression(tmp_path):
    digits, model = data.load("digits"), "tests.clients.test_any_model:constrained"
    run_app(tmp_path, 2, model=model, uplink="budget(ratio=10)", downlink="budget(ratio=10)")
    trained = saved_model(tmp_path)
    assert trained.get_weights()[0].min() == 0
    right = np.argmax(trained(digits.x_test), axis=1) == digits.y_test
    assert table(tmp_path, "rounds").accuracy.iloc[-1] == pytest.approx(right.mean())


def test_a_saved_model_reaches_a_machine_that_lacks_its_file(tmp_path, monkeypatch):
    (model := head((5,), 3)).save(file := tmp_path / "first.keras")
    saved.add_to_bundle(file, tmp_path)
    file.unlink()
    monkeypatch.syspath_prepend(tmp_path)
    arrived = saved.load(file, remote=True)
    del sys.modules["thinwire_first_model"]
    assert np.array_equal(arrived(TOKENS), model(TOKENS))
