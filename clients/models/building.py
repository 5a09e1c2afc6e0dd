"""Builds a run's model: a network, wrapped so that it takes raw samples and answers its task."""

import math
import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from clients.backend import keras, tf
from clients.data.scaling import Scaling
from clients.data.windows import Samples
from clients.models import choice, inspection
from clients.models.architectures import ARCHITECTURES, Shape
from clients.tasks import Task
from clients.training.evaluation import Evaluator
from thinwire_link.common import notation
from thinwire_link.common.errors import InputError, describe, one_line
from thinwire_link.common.randomness import derive_seed
from thinwire_link.common.records import Weights

_FLOAT = {"dtype": "float32"}
_OTHER_AXIS_ORDERS: dict[int, list[Shape]] = {2: [(2, 1)], 3: [(2, 3, 1), (3, 1, 2)]}


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """All that a run's model is built from. Every process builds the same one.

    Args:
        name: A built-in model or `module:function`, or the name of what `load` returns.
        load: Returns the network of a saved model, or of one that was given from Python.
        scales_itself: Whether a model that scales its own input is spared `scaling`.
        raw_targets: Whether the network already answers in the targets' units.
        is_table: Whether a sample is a row or a window of a table, and so never an image.
        format_1: Keep the rules of the first release, for a run that it began.
    """

    name: str
    sample_shape: Shape
    task: Task
    scaling: Scaling = field(default_factory=Scaling)
    seed: int = 0
    load: Callable[[Shape, int], Any] | None = None
    scales_itself: bool = True
    raw_targets: bool = False
    is_table: bool = False
    format_1: bool = False


def build_model(spec: ModelSpec) -> keras.Model:
    """Build a model. Weights that the network does not bring depend on the seed alone."""
    try:
        # Keras seeds its initializers from Python's global generator, which Flower's heartbeat
        # thread draws from too. Two builds that agree were not disturbed.
        network, offered = _network(spec)
        for _ in range(2):
            earlier, (network, offered) = network, _network(spec)
            if all(map(np.array_equal, earlier.get_weights(), network.get_weights())):
                break
        return _wrapped(network, offered, spec)
    except Exception as error:
        raise InputError(f"model: {spec.name}: {_cause(error)}") from error


def check_usable(model: keras.Model, spec: ModelSpec) -> None:
    """Take a gradient of a user's model and save it, so that neither can fail after training."""
    if spec.name in ARCHITECTURES:
        return
    weights, step = model.get_weights(), "train"
    try:
        with tf.GradientTape() as tape:
            outputs = model(np.zeros((2, *spec.sample_shape), np.float32), training=True)
        if all(part is None for part in tape.gradient(outputs, model.trainable_variables)):
            raise InputError("its output has no gradient")
        with tempfile.TemporaryDirectory() as folder:
            step = "save"
            model.save(Path(folder, "model.keras"))
    except Exception as error:
        raise InputError(f"model: {spec.name}: Keras cannot {step} it: {_cause(error)}") from error
    finally:
        model.set_weights(weights)  # Batch norm has moved its statistics.


def _cause(error: Exception) -> str:
    text = describe(error).replace("\x1b[1m", "").replace("\x1b[0m", "")
    return one_line(text.partition("Arguments received by")[0])


@contextmanager
def _isolated(seed: int) -> Iterator[None]:
    """Seed Keras, and afterwards undo whatever a model's function has set for the whole process."""
    python_state, numpy_state, config = random.getstate(), np.random.get_state(), keras.config
    policy, floatx, layout = config.dtype_policy(), config.floatx(), config.image_data_format()
    keras.utils.set_random_seed(derive_seed(seed, "model") % 2**32)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        config.set_dtype_policy(policy)
        config.set_floatx(floatx)
        config.set_image_data_format(layout)


def _network(spec: ModelSpec) -> tuple[keras.Model, Shape]:
    """Return the built network, and the shape in which it takes a sample.

    An array with two axes is first offered as an image of one channel, and then as a sequence.
    """
    shape = spec.sample_shape
    as_it_is = spec.is_table or choice.is_saved(spec.name) or spec.name in choice.FOR_SEQUENCES
    first = (
        shape if as_it_is and spec.name not in choice.FOR_IMAGES else choice.network_shape(shape)
    )
    try:
        return _network_for(spec, first)
    except Exception as error:
        if len(shape) != 2 or choice.is_saved(spec.name):
            raise
        try:
            return _network_for(spec, shape if first != shape else choice.network_shape(shape))
        except Exception:
            raise error from None


def _network_for(spec: ModelSpec, offered: Shape) -> tuple[keras.Model, Shape]:
    units = spec.task.units(spec.sample_shape)
    with _isolated(spec.seed):
        if spec.load:
            network = spec.load(offered, units)
        else:
            function, options = notation.parse_call(spec.name)
            network = notation.lookup(function, ARCHITECTURES)(offered, units, **options)
        if not isinstance(network, keras.Model):
            raise InputError(f"it returned {type(network).__name__}, not a keras.Model")
        if spec.name in ARCHITECTURES and not spec.task.has_classes:
            network.layers[-1].activation = keras.activations.linear
        taken = _declared_shape(network, offered)
        _applied(network, keras.Input(taken, **_FLOAT))  # This builds a subclassed model.
    return network, taken


def _declared_shape(network: keras.Model, offered: Shape) -> Shape:
    """A network may declare another shape for the same values, such as one without channels."""
    inputs = getattr(network, "inputs", None) or []
    if len(inputs) > 1:
        raise InputError(
            f"it has {len(inputs)} inputs, but a sample is one array; "
            "give it one input, and split that inside the model"
        )
    declared: tuple[Any, ...] = tuple(inputs[0].shape[1:]) if inputs else (None,)
    if None not in declared and math.prod(declared) != math.prod(offered):
        raise InputError(f"it takes samples of shape {declared}, but they have {offered}")
    if None in declared and offered[-1] == 1 and len(declared) == len(offered) - 1 > 1:
        return offered[:-1]
    return offered if None in declared else declared


def _applied(network: keras.Model, x: Any) -> Any:
    """Return the network's one output, though it may take a list or a dict and return one."""
    structure = (
        getattr(network, "input", None) if not isinstance(network, keras.Sequential) else None
    )
    given = keras.tree.pack_sequence_as(structure, [x]) if keras.tree.is_nested(structure) else x
    if len(outputs := keras.tree.flatten(network(given))) != 1:
        raise InputError(
            f"it has {len(outputs)} outputs; give it one, with a value for each target"
        )
    return outputs[0]


def _wrapped(network: keras.Model, taken: Shape, spec: ModelSpec) -> keras.Model:
    shape, scaling, activation = spec.sample_shape, spec.scaling, "softmax"
    if spec.name not in ARCHITECTURES or not spec.task.has_classes:
        bare = keras.Model(given := keras.Input(taken, **_FLOAT), _applied(network, given))
        activation = inspection.last_activation(bare)
        if not spec.format_1:
            inspection.check_trainable(network)
            if spec.scales_itself and inspection.takes_raw_values(bare):
                scaling = scaling.unscaled()
        elif activation != "softmax":
            activation = "linear"
    inputs = keras.Input(shape, **_FLOAT)
    x = _scaled(inputs, scaling)
    if order := _axis_order(network, taken, spec):
        x = keras.layers.Permute(order, **_FLOAT)(x)
    if taken != tuple(x.shape[1:]):
        x = keras.layers.Reshape(taken, **_FLOAT)(x)
    outputs = _applied(network, x)
    if order and outputs.shape[1:] == taken:  # An autoencoder's image goes back as it came.
        outputs = keras.layers.Permute((np.argsort(order) + 1).tolist(), **_FLOAT)(outputs)
    if not network.trainable_weights:
        raise InputError("it has no trainable weights")
    raw = spec.raw_targets or activation == "rescaling"
    return keras.Model(inputs, spec.task.with_output(outputs, activation, shape, raw))


def _scaled(x: Any, scaling: Scaling) -> Any:
    """Keras' own layers and operations do this, so that the saved model loads in safe mode."""
    ops, layers = keras.ops, keras.layers
    if scaling.rectify:
        x = layers.ReLU(**_FLOAT)(x)
    if scaling.fill is not None:
        empty = layers.Rescaling(scaling.fill, **_FLOAT)(ops.cast(ops.isnan(x), "float32"))
        x = ops.add(ops.nan_to_num(x), empty)
    x = layers.Rescaling(scaling.scale, scaling.offset, **_FLOAT)(x)
    return ops.clip(x, -scaling.limit, scaling.limit) if scaling.limit else x


def _axis_order(network: keras.Model, taken: Shape, spec: ModelSpec) -> tuple[int, ...] | None:
    """Return how to move a sample's axes to where the network expects them, if they must move."""
    shape, layers = spec.sample_shape, list(inspection.all_layers(network))
    first = any(getattr(layer, "data_format", "") == "channels_first" for layer in layers)
    moves = any(isinstance(layer, keras.layers.Permute) for layer in layers)
    if first and len(taken) == 3 and not (moves or choice.channels_first(taken) or spec.format_1):
        raise InputError(
            f"its layers have data_format=channels_first, but it takes images as {taken}; "
            "use channels_last"
        )
    # A function was offered channels last, and gets them so unless it has declared otherwise.
    offered_last = spec.format_1 or not (taken == shape or choice.is_saved(spec.name))
    if choice.channels_first(shape) and offered_last:
        return (2, 3, 1)
    orders = _OTHER_AXIS_ORDERS.get(len(shape), [])
    fitting = (order for order in orders if tuple(shape[axis - 1] for axis in order) == taken)
    return None if taken == shape or spec.format_1 else next(fitting, None)


def better_fitting(specs: list[ModelSpec], x: Samples, y: np.ndarray) -> ModelSpec:
    """Return the way to wrap a model object under which its own weights have the lowest loss.

    So a trained model keeps taking and giving raw values, and a new one gets them scaled.
    """
    some = np.unique(np.linspace(0, len(y) - 1, 256).astype(int))
    losses = [
        Evaluator(build_model(spec), spec.task).score(x, some, y[some]).loss for spec in specs
    ]
    return specs[int(np.argmin(np.nan_to_num(losses, nan=np.inf)))]


def get_weights(model: keras.Model) -> Weights:
    """Return the model's arrays, named by position: Keras' own names differ between builds."""
    return {str(place): np.asarray(array) for place, array in enumerate(model.get_weights())}


def outline(model: keras.Model) -> list[str]:
    """Return what tells one architecture from another, without what varies between builds."""

    def kinds(layer: keras.Layer) -> list[str]:
        if inner := getattr(layer, "layers", None):
            return [kind for part in inner for kind in kinds(part)]
        activation = getattr(getattr(layer, "activation", None), "__name__", "")
        sizes = [getattr(layer, name, None) for name in ("rate", "strides", "trainable")]
        return [f"{type(layer).__name__} {activation} {sizes}"]

    return [*kinds(model), *(f"{a.dtype}{a.shape}" for a in get_weights(model).values())]


def non_trainable(model: keras.Model) -> frozenset[str]:
    """Return the names of batch-norm statistics, frozen layers and the like."""
    trainable = {id(weight) for weight in model.trainable_weights}
    return frozenset(
        str(n) for n, weight in enumerate(model.weights) if id(weight) not in trainable
    )


def statistics(model: keras.Model) -> tuple[tuple[str, str], ...]:
    """Return the names of each trained batch-norm layer's running mean and variance."""
    names = {id(weight): str(n) for n, weight in enumerate(model.weights)}
    return tuple(
        (names[id(n.moving_mean)], names[id(n.moving_variance)])
        for n in inspection.batch_norms(model)
    )


def frozen(model: keras.Model) -> frozenset[str]:
    """Return the names of the weights of frozen layers, which training leaves as they are."""

    def within(layer: keras.Layer) -> set[int]:
        if not layer.trainable:
            return {id(weight) for weight in layer.weights}
        return {found for part in getattr(layer, "layers", []) for found in within(part)}

    found = within(model)
    names = (str(n) for n, weight in enumerate(model.weights) if id(weight) in found)
    return non_trainable(model).intersection(names)
