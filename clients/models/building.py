"""Builds a run's model: a network, wrapped so that it takes raw samples and answers its task."""

import math
import random
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from clients.backend import keras, tf
from clients.data import several_inputs
from clients.data.dataset import DETECTED
from clients.data.scaling import Scaling
from clients.data.windows import Samples
from clients.models import choice, inspection, opaque
from clients.models.architectures import ARCHITECTURES, Shape
from clients.models.from_python import custom_objects_of
from clients.tasks import Task
from clients.tasks.forecast import Forecast
from clients.training import losses
from clients.training.evaluation import Evaluator
from thinwire_link.common import notation
from thinwire_link.common.errors import InputError, describe, one_line
from thinwire_link.common.randomness import derive_seed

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
        input_shapes: The shape of each input, if a sample is several arrays.
        loss: The setting `loss`.
        detected: What is looked for in a user's network; see `Dataset.detected`.
    """

    name: str
    sample_shape: Shape
    task: Task
    scaling: Scaling = field(default_factory=Scaling)
    seed: int = 0
    load: Callable[[Any, int], Any] | None = None
    scales_itself: bool = True
    raw_targets: bool = False
    is_table: bool = False
    input_shapes: several_inputs.Shapes | None = None
    loss: str = "auto"
    detected: Collection[str] = DETECTED


def build_model(spec: ModelSpec) -> keras.Model:
    """Build a model. Weights that the network does not bring depend on the seed alone.

    Its attribute `loss` is the `losses.Loss` that takes the place of the task's, or None.
    """
    try:
        # Keras seeds its initializers from Python's global generator, which Flower's heartbeat
        # thread draws from too. Two builds that agree were not disturbed.
        network, offered = _network(spec)
        for _ in range(2 if threading.active_count() > 1 else 0):
            earlier, (network, offered) = network, _network(spec)
            if all(map(np.array_equal, earlier.get_weights(), network.get_weights())):
                break
        model, activation = _wrapped(network, offered, spec)
    except Exception as error:
        raise InputError(f"model: {spec.name}: {_cause(error)}") from error
    compiled = network.loss if "loss" in spec.detected else None
    gives_logits = activation == "linear" and not spec.task.lower_is_better
    model.loss = losses.chosen(spec.loss, spec.task, compiled, gives_logits=gives_logits)
    return model


def for_user(model: keras.Model, input_shapes: several_inputs.Shapes | None) -> keras.Model:
    """Return the model that is saved: with several inputs, it takes them as the user gave them."""
    if not input_shapes:
        return model
    inputs = {name: keras.Input(shape or (1,), **_FLOAT) for name, shape in input_shapes.items()}
    rows = [keras.layers.Flatten(**_FLOAT)(part) for part in inputs.values()]
    joined = keras.layers.Concatenate(**_FLOAT)(rows)
    return keras.Model(several_inputs.as_given(inputs), model(joined))


def check_usable(model: keras.Model, spec: ModelSpec) -> None:
    """Take a gradient of a user's model and save it, so that neither can fail after training."""
    if model.loss:
        _check_loss(model, spec)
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


def _check_loss(model: keras.Model, spec: ModelSpec) -> None:
    x = np.zeros((2, *spec.sample_shape), np.float32)
    rows = np.zeros((2, len(spec.task.outputs)), np.float32)
    y = np.zeros(2, np.int32) if spec.task.has_classes else rows
    try:
        Evaluator(model, spec.task).score(x, np.arange(2), y)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"loss: it fails on the model's outputs: {_cause(error)}") from error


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
    is_built_in = spec.name in ARCHITECTURES
    shapes = None if is_built_in else spec.input_shapes
    told = several_inputs.as_given({k: tuple(v) for k, v in shapes.items()}) if shapes else offered
    arguments = (told, spec.task.units(spec.sample_shape))
    with _isolated(spec.seed):
        if spec.load:
            network = spec.load(*arguments)
        else:
            function, options = notation.parse_call(spec.name)
            network = notation.lookup(function, ARCHITECTURES)(*arguments, **options)
        if not isinstance(network, keras.Model):
            raise InputError(f"it returned {type(network).__name__}, not a keras.Model")
        if is_built_in:
            _adapt_last_layer(network.layers[-1], spec.task)
        elif "scaling" in spec.detected:
            inspection.check_trainable(network)
        taken = offered if shapes else _declared_shape(network, offered)
        given = keras.Input(taken, **_FLOAT)
        inputs = several_inputs.parted(given, shapes) if shapes else given
        _applied(network, inputs)  # This builds a subclassed model.
    loss = network.loss
    if network.compiled:  # The saved model should need neither this optimizer nor this loss.
        network.compiled = False
        network.optimizer = None
    with _isolated(spec.seed):
        if not (is_built_in or opaque.can_be_rebuilt(network, custom_objects_of(network))):
            network = opaque.Opaque(network, arguments)
    if shapes:
        network = keras.Model(given, _applied(network, inputs))
    network.loss = loss
    return network, taken


def _adapt_last_layer(layer: keras.Layer, task: Task) -> None:
    """Take a built-in network's softmax off, and let a forecast start at the last value."""
    if not task.has_classes:
        layer.activation = keras.activations.linear
    if isinstance(task, Forecast):
        layer.set_weights([np.zeros_like(weight) for weight in layer.get_weights()])


def _declared_shape(network: keras.Model, offered: Shape) -> Shape:
    """A network may declare another shape for the same values, such as one without channels."""
    inputs = getattr(network, "inputs", None) or []
    if len(inputs) > 1:
        raise InputError(
            f"it has {len(inputs)} inputs, but a sample is one array; "
            "give one for each, as in dataset=([windows, values], y)"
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
    if keras.tree.is_nested(structure) and not keras.tree.is_nested(x):
        x = keras.tree.pack_sequence_as(structure, [x])
    if len(outputs := keras.tree.flatten(network(x))) != 1:
        raise InputError(
            f"it has {len(outputs)} outputs; give it one, with a value for each target"
        )
    return outputs[0]


def _wrapped(network: keras.Model, taken: Shape, spec: ModelSpec) -> tuple[keras.Model, str]:
    """Return the model, and the activation that its network ends in."""
    scaling = spec.scaling
    activation = "softmax"
    if spec.name not in ARCHITECTURES or not spec.task.has_classes:
        given = keras.Input(taken, **_FLOAT)
        bare = keras.Model(given, _applied(network, given))
        activation = inspection.last_activation(bare)
        if "activation" not in spec.detected and activation != "softmax":
            activation = "linear"
        if spec.scales_itself and spec.name not in ARCHITECTURES and _needs_raw_values(bare, spec):
            scaling = scaling.unscaled()
    if not network.trainable_weights:
        raise InputError("it has no trainable weights")
    order = _axis_order(network, taken, spec)

    def fitted(x: Any) -> Any:
        if order:
            x = keras.layers.Permute(order, **_FLOAT)(x)
        if taken != tuple(x.shape[1:]):
            x = keras.layers.Reshape(taken, **_FLOAT)(x)
        outputs = _applied(network, x)
        if order and outputs.shape[1:] == taken:  # An autoencoder's image goes back as it came.
            outputs = keras.layers.Permute((np.argsort(order) + 1).tolist(), **_FLOAT)(outputs)
        return outputs

    inputs = keras.Input(spec.sample_shape, **_FLOAT)
    raw = spec.raw_targets or activation == "rescaling"
    outputs = spec.task.around(fitted, inputs, scaling, activation, raw)
    return keras.Model(inputs, outputs), activation


def _needs_raw_values(network: keras.Model, spec: ModelSpec) -> bool:
    """Of several inputs, some may be ids or padding, so all come as `fit` would give them."""
    if spec.input_shapes or ("masking" in spec.detected and inspection.masks_padding(network)):
        return True
    return "scaling" in spec.detected and inspection.takes_raw_values(network)


def _axis_order(network: keras.Model, taken: Shape, spec: ModelSpec) -> tuple[int, ...] | None:
    """Return how to move a sample's axes to where the network expects them, if they must move."""
    shape, layers = spec.sample_shape, list(inspection.all_layers(network))
    first = any(getattr(layer, "data_format", "") == "channels_first" for layer in layers)
    moves = any(isinstance(layer, keras.layers.Permute) for layer in layers)
    matched = "axes" in spec.detected
    if matched and first and len(taken) == 3 and not (moves or choice.channels_first(taken)):
        raise InputError(
            f"its layers have data_format=channels_first, but it takes images as {taken}; "
            "use channels_last"
        )
    # A function was offered channels last, and gets them so unless it has declared otherwise.
    offered_last = not matched or not (taken == shape or choice.is_saved(spec.name))
    if choice.channels_first(shape) and offered_last:
        return (2, 3, 1)
    orders = _OTHER_AXIS_ORDERS.get(len(shape), [])
    fitting = (order for order in orders if tuple(shape[axis - 1] for axis in order) == taken)
    return None if taken == shape or not matched else next(fitting, None)


def better_fitting(specs: list[ModelSpec], x: Samples, y: np.ndarray) -> ModelSpec:
    """Return the way to wrap a model object under which its own weights have the lowest loss.

    So a trained model keeps taking and giving raw values, and a new one gets them scaled.
    """
    some = np.unique(np.linspace(0, len(y) - 1, 256).astype(int))
    found = [Evaluator(build_model(spec), spec.task).score(x, some, y[some]).loss for spec in specs]
    return specs[int(np.argmin(np.nan_to_num(found, nan=np.inf)))]
