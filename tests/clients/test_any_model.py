"""Users' Keras models: a run reaches the model that Keras' own `fit` reaches, or is refused."""

import sys

import numpy as np
import pytest

import thinwire
from clients import data
from clients.backend import keras, tf
from clients.models import saved
from tests.support import run_app, saved_model, table
from thinwire.inputs import Inputs
from thinwire_link.common.errors import ThinwireError

L, RNG = keras.layers, np.random.default_rng(0)
PIXELS = RNG.integers(256, size=(24, 6, 6, 3), dtype=np.uint8)
TOKENS = RNG.integers(300, size=(24, 5))
SEQUENCES = RNG.normal(3, 2, size=(24, 8, 2)).astype(np.float32)
PADDED = SEQUENCES * (np.arange(8) < RNG.integers(2, 8, size=(24, 1)))[..., None]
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


class Unsavable(keras.Model):
    """Keras cannot make a configuration of such arguments."""

    def __init__(self, units):
        super().__init__()
        self.stages = [L.Flatten(), L.Dense(units())]

    def call(self, x):
        return self.stages[1](self.stages[0](x))


def two_inputs(shapes, units):
    window, fixed = (keras.Input(shape) for shape in shapes)
    joined = L.Concatenate()([L.GlobalAveragePooling1D()(window), fixed])
    return keras.Model([window, fixed], L.Dense(units)(joined))


def margin(y, logits):
    return keras.losses.categorical_hinge(y, logits)


def compiled(shape, units):
    model = head(shape, units)
    model.compile("adam", margin)
    return model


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
    "masking": (
        lambda s, n: stack(s, L.Masking(), L.GRU(3), L.Dense(n)), PADDED, THREE, LOGITS, raw,
    ),
    "no_config": (lambda s, n: Unsavable(lambda: n), SEQUENCES, THREE, LOGITS, centred),
    "no_config_object": (lambda s, n: Unsavable(lambda: n), SEQUENCES, THREE, LOGITS, raw),
    "own_loss": (compiled, SEQUENCES, THREE, margin, centred),
    "two_inputs": (two_inputs, [SEQUENCES, SEQUENCES[:, 0]], THREE, LOGITS, raw),
    "batches": (head, SEQUENCES, THREE, LOGITS, centred),
    "saved_file": (lambda s, n: head(s, n), SEQUENCES, THREE, LOGITS, raw),
}  # fmt: skip


def seeded(shape, units, name):
    keras.utils.set_random_seed(0)
    return (MODELS[name][0] if name in MODELS else REFUSED[name][0])(shape, units)


def run(folder, x, y, model, dataset=None, **settings):
    given = {"dataset": dataset or (x, y, x, y), "model": model, "learning_rate": 0.1}
    inputs = Inputs()
    values = inputs.settings(given | settings)
    for python_model in inputs.models.values():
        python_model.write(folder)
    run_app(folder / "run", values.pop("nodes", 1), launcher_dir=str(folder), **values)
    return thinwire.load(folder / "run", model=model).model


def function(name):
    return f"tests.clients.test_any_model:seeded(name={name})"


@pytest.mark.parametrize("name", MODELS)
def test_a_run_reaches_what_fit_reaches(name, tmp_path):
    """With one node and one batch, two rounds are two epochs of `fit`."""
    _, x, y, loss, fed = MODELS[name]
    shape = [part.shape[1:] for part in x] if name == "two_inputs" else x.shape[1:]
    theirs = seeded(shape, y.max() + 1, name)
    inputs = keras.tree.map_structure(np.float32, [fed(x)] if name == "lists" else fed(x))
    before = theirs(inputs)
    setting = theirs if name == "no_config_object" else function(name)
    if name == "saved_file":
        theirs.save(setting := str(tmp_path / "first.keras"))
    batches = tf.data.Dataset.from_tensor_slices((x, y)) if name == "batches" else None
    dataset = batches and (batches.batch(5), batches)
    ours = run(tmp_path, x, y, setting, dataset, batch_size=len(y))
    theirs.compile(keras.optimizers.SGD(0.1), loss, run_eagerly=True)
    targets = np.eye(3)[y] if loss is margin else y
    theirs.fit(inputs, targets, batch_size=len(y), epochs=2, verbose=0)
    before, after = (keras.tree.flatten(outputs)[0] for outputs in (before, theirs(inputs)))
    if loss in (LOGITS, margin):
        before, after = keras.ops.softmax(before), keras.ops.softmax(after)
    assert np.abs(after - before).max() > 1e-3
    np.testing.assert_allclose(ours(keras.tree.map_structure(np.float32, x)), after, atol=2e-5)


def test_a_subclass_without_a_configuration_needs_its_code_to_be_opened(tmp_path):
    """The object has been trained, as it is by someone who tries `fit` first."""
    model = Unsavable(lambda: 3)
    model.compile("adam", LOGITS, metrics=["accuracy"])
    model.fit(SEQUENCES, THREE, verbose=0)
    trained = run(tmp_path, SEQUENCES, THREE, model)
    anew = thinwire.load(tmp_path / "run", model=Unsavable(lambda: 3)).model
    assert np.array_equal(anew(SEQUENCES), trained(SEQUENCES))
    with pytest.raises(ThinwireError, match="function or object as model"):
        thinwire.load(tmp_path / "run").predict(SEQUENCES)


class Halves(keras.utils.PyDataset):
    def __len__(self):
        return 2

    def __getitem__(self, number):
        part = slice(12 * number, 12 * number + 12)
        return {"window": SEQUENCES[part], "token": TOKENS[part, 0]}, THREE[part]


def test_a_py_dataset_with_named_inputs_and_an_endless_one():
    loaded = data.load(Inputs().settings({"dataset": (Halves(), Halves())})["dataset"])
    assert loaded.input_shapes == {"window": [8, 2], "token": []}
    assert np.array_equal(loaded.x_train[:, -1], TOKENS[:, 0])
    with pytest.raises(ThinwireError, match="has no end"):
        Inputs().settings({"dataset": tf.data.Dataset.from_tensors((TOKENS, THREE)).repeat()})


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return {}


def mixed_and_broken(shape, units):
    keras.config.set_dtype_policy("mixed_float16")
    raise RuntimeError("after it has set mixed precision")


REFUSED = {
    "one_of_two_inputs": (lambda s, n: two_inputs([(8, 2), (3,)], n), "it has 2 inputs"),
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
