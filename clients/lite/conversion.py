"""Turns a Keras model and its loss into a `Program`, and checks that against TensorFlow."""

import io
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import h5py
import numpy as np
from numpy.typing import NDArray

from clients import silence
from clients.backend import keras, tf
from clients.keras_learner import KerasLearner
from clients.learner import Learner
from clients.lite import gradients, philox
from clients.lite.learner import LiteLearner
from clients.lite.program import KERAS_FILES, KERAS_WEIGHTS, Array, Draw, Header, Noise, Program
from clients.models import inspection
from clients.models.building import build_model
from clients.training.evaluation import Evaluator
from clients.training.loop import signature
from thinwire_link.common.errors import InputError, describe, one_line

Tensor = Any
_TOLERANCE = 2e-3
"""How far a result may be from TensorFlow's, as a share of the norm of all results of its kind."""


def converted(learner: KerasLearner, recipe: str, x: NDArray, y: NDArray) -> Program:
    """Return a model's program, or raise `InputError` with the layer that LiteRT cannot train.

    `x` and `y` are some samples and their targets, on which the program is checked.
    """
    try:
        for layer in _leaves(learner.model):
            _check_layer(layer)
        with silence():
            program = _program(learner, recipe)
        check(program, learner, x, y)
    except Exception as error:
        raise InputError(
            f"LiteRT cannot train the model: {_cause(error, learner.model)}"
        ) from error
    return program


def _leaves(model: keras.Model) -> list[keras.Layer]:
    return [layer for layer in inspection.all_layers(model) if not hasattr(layer, "layers")]


def _named(layer: keras.Layer) -> str:
    return f"its layer {layer.name} ({type(layer).__name__})"


def _check_layer(layer: keras.Layer) -> None:
    if any(weight.constraint for weight in layer.weights):
        raise InputError(f"{_named(layer)} has a constraint")
    if getattr(layer, "rank", 0) > 2:
        raise InputError(f"{_named(layer)} has three dimensions")
    if hasattr(layer, "rank") and getattr(layer, "groups", 1) > 1:
        raise InputError(f"{_named(layer)} has groups")


class _LackingOperation(Exception):
    """LiteRT has no operation of this type. The arguments are the type, and its place."""


def _cause(error: Exception, model: keras.Model) -> str:
    """Return an error as one line, with the layer that is at fault."""
    if isinstance(error, InputError):
        return str(error)
    if not isinstance(error, _LackingOperation):
        return one_line(re.sub(r"\x1b\[\d+m", "", describe(error)), 200)
    kind, place = error.args
    layers = (
        layer for layer in _leaves(model) if re.search(rf"/{re.escape(layer.name)}(_\d+)*/", place)
    )
    return f"{next(map(_named, layers), 'it')} needs the operation {kind}"


def _program(learner: KerasLearner, recipe: str) -> Program:
    model = learner.model
    size = learner.train_config.batch_size
    arrays = [tf.TensorSpec(weight.shape, weight.dtype) for weight in model.weights]
    x, y = (
        tf.TensorSpec((size, *each.shape[1:]), each.dtype)
        for each in signature(model, learner.task)
    )
    batch = [*arrays, x, y, tf.TensorSpec((size,), tf.float32)]
    step = _Step(learner)
    others = tf.TensorSpec((size, *model.output_shape[1:]), tf.float32)
    replaced = {"convolution": gradients.convolution, "gelu": gradients.gelu}
    with _unrolled(model), mock.patch.dict(vars(tf.nn), replaced):
        tf.function(step, autograph=False).get_concrete_function(*batch)  # It finds the noises.
        parts = {"step": _graph(step, [*batch, *step.noise_types])}
        parts["answer"] = _graph(partial(_answer, learner.evaluator), [*arrays, x, y, others])
    first = list(learner.initial.values())
    files, offsets = _keras_file(learner)
    described = [
        Array(shape=array.shape, dtype=array.dtype.name, draw=draw, offset=offset)  # type: ignore[arg-type]
        for array, draw, offset in zip(first, _draws(learner), offsets, strict=True)
    ]
    pairs = zip(described, first, strict=True)
    parts["first"] = b"".join(
        (a.seeded() ^ np.frombuffer(w.tobytes(), "u1")).tobytes() for a, w in pairs
    )
    layout = learner.layout
    norms = zip(layout.statistics, inspection.batch_norms(model), strict=True)
    header = Header(
        recipe=recipe,
        arrays=described,
        exact=sorted(map(int, layout.exact)),
        frozen=sorted(map(int, layout.frozen)),
        statistics=[(int(mean), int(variance), norm.momentum) for (mean, variance), norm in norms],
        generators=len(learner.trainer.random_states),
        noises=step.noises,
        has_own_loss=learner.has_own_loss,
        outline=learner.outline,
    )
    return Program.of(header, parts | files)


def _graph(function: Callable[..., list[Tensor]], types: Sequence[tf.TensorSpec]) -> bytes:
    """Return a function as a LiteRT graph. This is the only use of `tf.lite` for training."""
    from ai_edge_litert.tools import flatbuffer_utils

    traced = tf.function(function, autograph=False).get_concrete_function(*types)
    try:
        content = tf.lite.TFLiteConverter.from_concrete_functions([traced]).convert()
    except Exception as error:
        lacking = re.findall(r"'tf\.(\w+)' op is neither", str(error))
        for operation in traced.graph.get_operations():
            if operation.type in lacking:
                raise _LackingOperation(operation.type, operation.name) from None
        raise
    graph = flatbuffer_utils.convert_bytearray_to_object(bytearray(content))
    flatbuffer_utils.strip_strings(graph)
    return bytes(flatbuffer_utils.convert_object_to_bytearray(graph))


@contextmanager
def _unrolled(model: keras.Model) -> Iterator[None]:
    """Have recurrent layers trace no loop."""
    with ExitStack() as stack:
        for layer in model._flatten_layers():
            if isinstance(layer, keras.layers.RNN):
                stack.enter_context(mock.patch.dict(vars(layer), unroll=True))
        yield


def _answer(evaluator: Evaluator, *inputs: Tensor) -> list[Tensor]:
    *arrays, x, y, others = inputs
    with keras.StatelessScope(list(zip(evaluator.model.weights, arrays, strict=True))):
        outputs = evaluator.model(x, training=False)
    losses = [evaluator.sample_losses(x, y, each) for each in (outputs, others)]
    return [tf.cast(outputs, tf.float32), *losses[0], *losses[1]]


class _Step:
    """The function of the graph `step`. Its first trace finds the noise that the model draws."""

    __name__ = "step"

    def __init__(self, learner: KerasLearner) -> None:
        self._learner = learner
        self._trainer = learner.trainer
        self.noises: list[Noise] = []
        self.noise_types: list[tf.TensorSpec] = []

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        model = self._learner.model
        layout = self._learner.layout
        arrays = inputs[: len(model.weights)]
        x, y, is_real, *noises = inputs[len(arrays) :]
        with (
            tf.compat.v1.get_default_graph().gradient_override_map(gradients.OVERRIDES),
            keras.StatelessScope(list(zip(model.weights, arrays, strict=True)), True) as scope,
            self._taking(noises),
            _without_copies(is_real),
        ):
            losses, reported = self._trainer.losses(x, y)
            penalties = [tf.cast(tf.reduce_sum(each), tf.float32) for each in model.losses]
            each = tf.reduce_mean(tf.reshape(losses, (is_real.shape[0], -1)), axis=1)
            loss = sum(penalties, tf.reduce_sum(each * is_real) / tf.reduce_sum(is_real))
        trained = [array for n, array in enumerate(arrays) if str(n) not in layout.exact]
        found = iter(tf.gradients(loss, trained, unconnected_gradients="zero"))
        outputs = [
            tf.convert_to_tensor(
                scope.get_current_value(weight) if str(n) in layout.exact else next(found)
            )
            for n, weight in enumerate(model.weights)
            if str(n) not in layout.frozen
        ]
        return [tf.reduce_sum(reported * is_real), *outputs]

    @contextmanager
    def _taking(self, noises: list[Tensor]) -> Iterator[None]:
        """Put inputs in the place of the model's random numbers."""
        states = [id(state) for state in self._trainer.random_states]
        generators = []
        self.noises = []
        self.noise_types = []

        def next_seed(generator: Any, ordered: bool = True) -> Tensor:
            generators.append(states.index(id(generator.state)))
            return tf.zeros(2, tf.int32)

        def noise(distribution: Any, shape: Any, **_: Any) -> Tensor:
            sizes = tf.zeros(shape).shape
            self.noises.append(Noise(distribution=distribution, generator=generators[-1]))
            self.noise_types.append(tf.TensorSpec(sizes, tf.float32))
            return noises.pop(0) if noises else tf.zeros(sizes)

        def dropout(x: Tensor, rate: float, noise_shape: Any, seed: Tensor) -> Tensor:
            kept = noise("uniform", x.shape if noise_shape is None else noise_shape) >= rate
            return x * tf.cast(kept, x.dtype) / (1 - rate)

        def normal(shape: Any, mean: Any, stddev: Any, **_: Any) -> Tensor:
            return noise("normal", shape) * stddev + mean

        def uniform(shape: Any, minval: Any = 0.0, maxval: Any = 1.0, **_: Any) -> Tensor:
            return noise("uniform", shape) * (maxval - minval) + minval

        with (
            mock.patch.object(keras.random.SeedGenerator, "next", next_seed),
            mock.patch.object(tf.nn.experimental, "stateless_dropout", dropout),
            mock.patch.multiple(tf.random, stateless_normal=normal, stateless_uniform=uniform),
        ):
            yield


def _without_copies(is_real: Tensor) -> Any:
    """Have batch norm take its statistics only over the samples that are real."""

    def moments(layer: Any, values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        weights = tf.reshape(is_real, [-1] + [1] * (len(values.shape) - 1))
        if mask is not None:
            weights *= tf.cast(mask, tf.float32)[..., None]
        axes = layer._reduction_axes
        weights /= (
            tf.reduce_sum(weights)
            * np.prod([values.shape[n] for n in axes])
            / np.prod(weights.shape)
        )
        mean = tf.reduce_sum(values * weights, axes, keepdims=True)
        variance = tf.reduce_sum(tf.square(values - tf.stop_gradient(mean)) * weights, axes)
        return tf.reshape(mean, variance.shape), variance

    return mock.patch.object(keras.layers.BatchNormalization, "_moments", moments)


def _draws(learner: KerasLearner) -> list[Draw | None]:
    """Build the model again, and return the seeded draw that each array of it is, if any."""
    by_values: dict[bytes, Draw] = {}

    def recording(distribution: Any, draw: Callable[..., Tensor], **given: Any) -> Tensor:
        values = draw(**given)
        if tf.executing_eagerly() and values.dtype == tf.float32:
            shift = np.float32(given.get("mean", given.get("minval", 0)))
            scale = (
                given["stddev"] if "stddev" in given else np.float32(given.get("maxval", 1)) - shift
            )
            seed = tuple(np.asarray(given["seed"]).tolist())
            by_values[values.numpy().tobytes()[:64]] = Draw(
                distribution=distribution, seed=seed, scale=float(scale), shift=float(shift)
            )
        return values

    names = {f"stateless_{name}": name for name in philox.DISTRIBUTIONS}
    recorders = {
        key: partial(recording, name, getattr(tf.random, key)) for key, name in names.items()
    }
    with mock.patch.multiple(tf.random, **recorders):  # type: ignore[call-overload]
        build_model(learner.spec)
    return [by_values.get(array.tobytes()[:64]) for array in learner.initial.values()]


def _keras_file(learner: KerasLearner) -> tuple[dict[str, bytes], list[int]]:
    """Return the parts of a `.keras` file without its weights, and where each array belongs."""
    numbered = [np.full_like(array, n) for n, array in enumerate(learner.initial.values())]
    with tempfile.TemporaryDirectory() as folder:
        learner.save(numbered, Path(folder, "model.keras"))
        with zipfile.ZipFile(Path(folder, "model.keras")) as archive:
            files = {name: archive.read(name) for name in KERAS_FILES}
            stored = archive.read(KERAS_WEIGHTS)
    offsets = {}

    def note(_: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            offsets[int(np.ravel(item)[0])] = item.id.get_offset()

    with h5py.File(io.BytesIO(stored)) as file:
        file.visititems(note)
    gaps = bytearray(stored)
    for place in sorted(offsets, key=offsets.__getitem__, reverse=True):
        del gaps[offsets[place] : offsets[place] + numbered[place].nbytes]
    return files | {"gaps": bytes(gaps)}, [offsets[place] for place in range(len(numbered))]


def check(program: Program, learner: KerasLearner, x: NDArray, y: NDArray) -> None:
    """Raise `InputError` unless a program gives TensorFlow's gradients and answers.

    The weights are shaken first, as a fresh layer may be all 0, and so hide those before it.
    """
    lite = LiteLearner(program, learner.task, learner.train_config)
    if not all(map(np.array_equal, lite.initial.values(), learner.initial.values())):
        raise InputError("its first weights differ from Keras'")
    rng = np.random.default_rng(0)
    weights = [
        array
        if name in learner.layout.exact
        else array + rng.normal(0, 0.01, array.shape).astype("f4")
        for name, array in learner.initial.items()
    ]
    short = slice(max(learner.train_config.batch_size - 1, 1))
    ours, theirs = (
        _results(each, weights, x[short].astype(np.float32), y[short]) for each in (lite, learner)
    )
    names = [weight.path for weight in learner.model.trainable_weights]
    for kind, (found, wanted) in zip(
        ("gradient", "answers"), zip(ours, theirs, strict=True), strict=True
    ):
        errors = [np.linalg.norm(a - b) for a, b in zip(found, wanted, strict=True)]
        if not np.linalg.norm(errors) <= _TOLERANCE * np.linalg.norm(
            list(map(np.linalg.norm, wanted))
        ):
            place = f" of {names[int(np.argmax(errors))]}" if kind == "gradient" else ""
            raise InputError(f"its {kind}{place} would differ from TensorFlow's")


def _results(learner: Learner, weights: list[NDArray], x: NDArray, y: NDArray) -> list[Any]:
    gradient = learner.gradient(weights, x, y, np.random.default_rng(0))
    outputs, total, losses = learner.answering(weights)(x, y)
    return [gradient, [outputs, np.array(total / len(x)), losses]]
