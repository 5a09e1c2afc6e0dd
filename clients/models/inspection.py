"""Finds out what a user's Keras model does at its two ends, by running it on made-up samples."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clients.backend import keras
from thinwire_link.common.errors import InputError

Shape = tuple[int, ...]
_layers = keras.layers
_TAKE_RAW_VALUES = (
    *(_layers.Rescaling, _layers.Normalization, _layers.Embedding, _layers.CategoryEncoding),
    *(_layers.Discretization, _layers.Hashing, _layers.IntegerLookup),
)
_KEEP_RANGE = (_layers.Reshape, _layers.Flatten, _layers.Permute, _layers.Dropout, _layers.Identity)


def all_layers(layer: keras.Layer) -> Iterator[keras.Layer]:
    """Yield a layer, and all that are within it."""
    yield layer
    for inner in getattr(layer, "layers", ()):
        yield from all_layers(inner)


def _trace(model: keras.Model, x: NDArray) -> tuple[list[tuple[keras.Layer, Any]], NDArray]:
    """Return the innermost layers in the order in which they run, their inputs, and the output."""
    calls: list[tuple[keras.Layer, Any]] = []
    leaves = {id(n): n for n in all_layers(model) if n is not model and not hasattr(n, "layers")}

    def recording(layer: keras.Layer, call: Any) -> Any:
        def record(*arguments: Any, **options: Any) -> Any:
            calls.append((layer, next(iter([*arguments, *options.values()]))))
            return call(*arguments, **options)

        return record

    own_calls = {key: vars(layer).get("call") for key, layer in leaves.items()}
    for layer in leaves.values():
        vars(layer)["call"] = recording(layer, layer.call)
    try:
        return calls, np.asarray(keras.ops.cast(model(x), "float32"))
    finally:
        for key, layer in leaves.items():
            del vars(layer)["call"]
            vars(layer).update({"call": own_calls[key]} if own_calls[key] else {})


def _probe(model: keras.Model, count: int = 4) -> NDArray:
    """Values below 1 are token 0 to an embedding, so every model can take them."""
    return np.random.default_rng(0).random((count, *model.input_shape[1:]), np.float32)


def takes_raw_values(model: keras.Model) -> bool:
    """Whether a model scales or looks up its input before its first layer with weights."""
    for value in (1, 2):
        for layer, given in _trace(model, np.full_like(_probe(model, 1), value))[0]:
            if isinstance(layer, _TAKE_RAW_VALUES):
                return True
            if layer.weights:  # Arithmetic in a `Lambda` or in `call` shows only in the values.
                first = np.asarray(keras.ops.cast(keras.tree.flatten(given)[0], "float32"))
                if not np.isclose(first.max(), value, rtol=0.01):
                    return True
                break
    return False


def masks_padding(model: keras.Model) -> bool:
    """Whether a model finds padding by its value, which scaling would change."""
    if any(isinstance(layer, _layers.Masking) for layer in all_layers(model)):
        return True
    graphs = (getattr(layer, "operations", ()) for layer in all_layers(model))
    return any(type(step).__name__ == "NotEqual" for graph in graphs for step in graph)


def last_activation(model: keras.Model) -> str:
    """Return the name of the activation that a model ends in, or `rescaling` for such a layer."""
    calls, outputs = _trace(model, _probe(model))
    last = next((layer for layer, _ in reversed(calls) if not isinstance(layer, _KEEP_RANGE)), None)
    if isinstance(last, _layers.Rescaling | _layers.Normalization):
        return "rescaling"
    name = getattr(getattr(last, "activation", None), "__name__", type(last).__name__.lower())
    if name in ("softmax", "sigmoid", "tanh", "relu", "softplus", "exponential"):
        return name
    # An activation in `call` is no layer. It shows in the outputs.
    flat = outputs.reshape(len(outputs), -1)
    if flat.min() >= 0 and flat.shape[1] > 1 and np.allclose(flat.sum(axis=1), 1, atol=1e-2):
        return "softmax"
    made = keras.ops.cast(last(calls[-1][1]), "float32") if last is calls[-1][0] else outputs
    squashed = np.asarray(keras.ops.sigmoid(made)).ravel()
    return (
        "sigmoid"
        if squashed.size == flat.size and np.allclose(squashed, flat.ravel())
        else "linear"
    )


def check_trainable(network: keras.Model) -> None:
    """Refuse what thinwire's training loop and its links would not do as Keras' `fit` does."""
    for method in ("train_step", "compute_loss"):
        if getattr(type(network), method) is not getattr(keras.Model, method):
            raise InputError(
                f"it has its own {method}, which thinwire's training loop would not call; "
                "remove it, and put extra terms of the loss into add_loss"
            )
    for layer in all_layers(network):
        odd = {
            weight.dtype
            for weight in layer.weights
            if "float8" in weight.dtype or weight.dtype == "bfloat16"
        }
        if odd and not hasattr(layer, "layers"):
            raise InputError(
                f"its layer {layer.name} has weights of type {min(odd)}, which NumPy cannot send; "
                "use dtype='mixed_bfloat16', which keeps them in float32"
            )


def batch_norms(model: keras.Model) -> list[keras.layers.BatchNormalization]:
    """Return the batch-norm layers whose statistics training moves."""
    layers, kind = model._flatten_layers(), keras.layers.BatchNormalization
    return [
        layer for layer in layers if isinstance(layer, kind) and layer.trainable and layer.built
    ]
