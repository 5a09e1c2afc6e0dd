"""Builds a run's model: a network, wrapped so that it takes raw samples and gives probabilities."""

import math
import random
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from clients.backend import keras
from clients.data.scaling import Scaling
from clients.models.architectures import ARCHITECTURES, Shape
from clients.models.choice import (
    PYTHON_PREFIX,
    channels_first,
    choose,
    is_saved,
    model_file,
    network_shape,
)
from clients.models.from_python import PythonModel
from thinwire_link.common import notation
from thinwire_link.common.errors import InputError, describe, one_line
from thinwire_link.common.randomness import derive_seed
from thinwire_link.common.records import Weights


def build_model(
    name: str,
    sample_shape: Shape,
    classes: int,
    scaling: Scaling,
    seed: int,
    launcher_dir: str = "",
) -> keras.Model:
    """Build the model that `name` stands for. New weights depend on `seed` alone.

    A model that was given from Python is read from `launcher_dir`.
    """
    name = choose(name, sample_shape)
    build = partial(_seeded_build, name, sample_shape, classes, scaling, seed, launcher_dir)
    try:
        # Keras seeds its initializers from Python's global generator, which Flower's heartbeat
        # thread draws from too. Two builds that agree were not disturbed.
        model = build()
        for _ in range(2):
            earlier, model = model, build()
            if all(map(np.array_equal, earlier.get_weights(), model.get_weights())):
                break
    except Exception as error:
        raise InputError(f"model: {name}: {one_line(describe(error))}") from error
    return model


def _seeded_build(
    name: str, shape: Shape, classes: int, scaling: Scaling, seed: int, launcher_dir: str
) -> keras.Model:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    keras.utils.set_random_seed(derive_seed(seed, "model") % 2**32)
    try:
        offered = shape if is_saved(name) else network_shape(shape)
        if name.startswith(PYTHON_PREFIX):
            network = PythonModel.read(launcher_dir).build(offered, classes)
        elif notation.is_path(name):
            network = keras.saving.load_model(model_file(Path(name)), compile=False, safe_mode=True)
        else:
            function, options = notation.parse_call(name)
            network = notation.lookup(function, ARCHITECTURES)(offered, classes, **options)
        if not isinstance(network, keras.Model):
            raise InputError(f"it returned {type(network).__name__}, not a keras.Model")
        return _wrapped(network, shape, offered, classes, scaling)
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _wrapped(
    network: keras.Model, shape: Shape, offered: Shape, classes: int, scaling: Scaling
) -> keras.Model:
    x = inputs = keras.Input(shape)
    if scaling.rectify:
        x = keras.layers.ReLU()(x)
    x = keras.layers.Rescaling(scaling.scale, scaling.offset)(x)
    wanted = _input_shape(network, offered)
    if channels_first(shape) and (offered != shape or wanted == network_shape(shape)):
        x = keras.layers.Permute((2, 3, 1))(x)
    if wanted != tuple(x.shape[1:]):
        x = keras.layers.Reshape(wanted)(x)
    model = keras.Model(inputs, network(x))
    if model.output_shape != (None, classes):
        raise InputError(
            f"its output has shape {model.output_shape}, but needs one for each class: {classes}"
        )
    if not model.trainable_weights:
        raise InputError("it has no trainable weights")
    probe = np.random.default_rng(0).random((4, *shape), np.float32)
    scores = np.asarray(model(probe), np.float32)
    if scores.min() >= 0 and np.allclose(scores.sum(axis=1), 1, atol=1e-2):
        return model
    return keras.Model(inputs, keras.layers.Activation("softmax")(model.output))


def _input_shape(network: keras.Model, offered: Shape) -> Shape:
    """A network may declare another shape for the same values, such as one without channels."""
    declared: tuple[Any, ...] = tuple(getattr(network, "input_shape", (None, None))[1:])
    if all(isinstance(size, int) for size in declared) and math.prod(declared) == math.prod(
        offered
    ):
        return declared
    return offered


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


def frozen(model: keras.Model) -> frozenset[str]:
    """Return the names of the weights of frozen layers, which training leaves as they are."""

    def within(layer: keras.Layer) -> set[int]:
        if not layer.trainable:
            return {id(weight) for weight in layer.weights}
        return set().union(*map(within, getattr(layer, "layers", [])))

    found = within(model)
    names = (str(n) for n, weight in enumerate(model.weights) if id(weight) in found)
    return non_trainable(model).intersection(names)
