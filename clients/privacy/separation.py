"""The layers and operations that are known to keep the samples of a batch apart.

Only a graph of those gets a whole batch at once. Any other model gets each sample alone.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from clients.backend import keras

_SPATIAL = (
    *("Conv", "MaxPooling", "AveragePooling", "GlobalMaxPooling", "GlobalAveragePooling"),
    *("Cropping", "ZeroPadding", "UpSampling", "SpatialDropout"),
)
_LAYERS = {
    *(f"{kind}{axes}D" for kind in _SPATIAL for axes in (1, 2)),
    *("InputLayer", "Identity", "Dense", "Embedding", "DepthwiseConv2D", "SeparableConv2D"),
    *("Activation", "ReLU", "LeakyReLU", "ELU", "Softmax", "Dropout", "GaussianNoise"),
    *("Flatten", "Reshape", "Permute", "Concatenate", "Add", "Subtract", "Multiply", "Average"),
    *("Rescaling", "Normalization", "LayerNormalization", "GroupNormalization"),
    *("Resizing", "CenterCrop", "RandomFlip", "RandomRotation", "RandomTranslation", "RandomZoom"),
    "BatchNormalization",  # One that trains is refused.
}
_ELEMENTWISE = {
    *("Add", "Subtract", "Multiply", "Divide", "TrueDivide", "Maximum", "Abs", "Absolute", "Tanh"),
    *("Cast", "Clip", "Isnan", "NanToNum", "Where", "Equal", "LessEqual"),
}
_ALONG_AXES = {"Max", "Sum", "Mean", "Take", "ExpandDims", "Concatenate"}


def nodes_of(model: Any) -> Iterator[Any]:
    """Yield each application of an innermost layer or operation. A subclass has no such graph."""
    graph = _graph(model)
    for nodes in graph._nodes_by_depth.values() if graph else ():
        for node in nodes:
            yield from nodes_of(node.operation) if _graph(node.operation) else [node]


def _graph(operation: Any) -> Any:
    if type(operation) is keras.Sequential:
        return operation._functional
    return operation if _is_built_in(operation) and hasattr(operation, "_nodes_by_depth") else None


def _is_built_in(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("keras.")


def keeps_samples_apart(node: Any) -> bool:
    """Whether each row of a node's output depends only on the same row of its inputs."""
    operation = node.operation
    name = type(operation).__name__
    shapes = [tensor.shape for tensor in (*node.input_tensors, *node.output_tensors)]
    if not (_is_built_in(operation) and all(map(_is_batch, shapes))):
        return False
    ranks = {len(shape) for shape in shapes}
    axis = getattr(operation, "axis", None)
    if axis is not None and any(n % max(ranks) == 0 for n in np.atleast_1d(axis)):
        return False
    if isinstance(operation, keras.Layer):
        activation = getattr(operation, "activation", None) or keras.activations.linear
        constants = (getattr(operation, key, 0) for key in ("scale", "offset"))
        is_flat = all(np.ndim(constant) < min(ranks) for constant in constants)
        return name in _LAYERS and min(ranks) > 1 and is_flat and _is_activation(activation)
    if name == "GetItem":
        key = node.arguments.args[-1]
        return isinstance(key, tuple) and key[0] == slice(None) and len(node.input_tensors) == 1
    if name in _ALONG_AXES:
        return axis is not None and (name == "Concatenate" or len(node.input_tensors) == 1)
    arguments = (*node.arguments.args, *node.arguments.kwargs.values())
    constants = (value for value in arguments if not isinstance(value, keras.KerasTensor))
    is_flat = all(np.ndim(constant) < min(ranks) for constant in constants)
    return name in _ELEMENTWISE and len(ranks) == 1 and is_flat


def _is_batch(shape: tuple[int | None, ...]) -> bool:
    return shape[:1] == (None,) and None not in shape[1:]


def _is_activation(function: Any) -> bool:
    return getattr(keras.activations, getattr(function, "__name__", ""), None) is function
