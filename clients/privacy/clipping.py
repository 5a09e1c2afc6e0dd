"""The sum of a batch's gradients, each clipped on its own. There are two ways to the same sum."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from clients.backend import keras, tf
from clients.privacy import separation
from clients.training.losses import KerasLoss

Losses = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
"""Returns the loss of each sample, given the samples and their targets."""
_layers = keras.layers
_LINEAR = (_layers.Dense, _layers.Conv1D, _layers.Conv2D)


def clipped_sum(
    model: keras.Model, losses: Losses, x: tf.Tensor, y: tf.Tensor, clip: float
) -> list[tf.Tensor]:
    """Return Σᵢ gᵢ·min(1, clip/‖gᵢ‖) for each trainable weight. A NaN or infinite gᵢ counts 0."""
    if layers := linear_layers(model):
        sums = by_layer(layers, losses, x, y, clip)
        return [sums[id(weight)] for weight in model.trainable_variables]
    return by_sample(model, losses, x, y, clip)


def _factors(squared_norms: tf.Tensor, clip: float) -> tf.Tensor:
    factors = clip / tf.maximum(tf.sqrt(squared_norms), clip)
    return tf.where(tf.math.is_finite(squared_norms), factors, 0.0)


def by_sample(
    model: keras.Model, losses: Losses, x: tf.Tensor, y: tf.Tensor, clip: float
) -> list[tf.Tensor]:
    """Run each sample through the model alone. This is right for any model, and slow."""
    weights = model.trainable_variables

    def add(index: tf.Tensor, sums: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(losses(x[index][None], y[index][None]))
            loss += sum(tf.cast(tf.reduce_sum(penalty), tf.float32) for penalty in model.losses)
        parts = [
            tf.zeros(weight.shape) if g is None else tf.cast(tf.convert_to_tensor(g), tf.float32)
            for g, weight in zip(tape.gradient(loss, weights), weights, strict=True)
        ]
        factor = _factors(2 * tf.add_n([tf.nn.l2_loss(part) for part in parts]), clip)
        return index + 1, [
            tf.ensure_shape(total + tf.math.multiply_no_nan(part, factor), total.shape)
            for total, part in zip(sums, parts, strict=True)
        ]

    start = (0, [tf.zeros(weight.shape) for weight in weights])
    return list(
        tf.while_loop(lambda i, _: i < tf.shape(x)[0], add, start, parallel_iterations=1)[1]
    )


def linear_layers(model: keras.Model) -> list[keras.Layer]:
    """Return the layers with trainable weights if `by_layer` fits the model, and otherwise none.

    It fits a graph that is known to keep samples apart, in which each trainable weight is used
    once, by a plain dense layer or convolution. The loss must be thinwire's own, with no penalty.
    """
    nodes = list(separation.nodes_of(model))
    if not nodes or not all(map(separation.keeps_samples_apart, nodes)):
        return []
    trained = [node.operation for node in nodes if getattr(node.operation, "trainable_weights", ())]
    weights = [id(weight) for layer in trained for weight in layer.trainable_weights]
    used_once = sorted(weights) == sorted(map(id, model.trainable_weights))
    penalized = any(weight.regularizer for weight in model.weights) or any(
        layer.activity_regularizer for layer in model._flatten_layers()
    )
    is_own_loss = penalized or isinstance(model.loss, KerasLoss)
    return trained if used_once and all(map(_is_plain, trained)) and not is_own_loss else []


def _is_plain(layer: keras.Layer) -> bool:
    return (
        type(layer) in _LINEAR
        and layer.dtype_policy.name == "float32"
        and not layer.lora_enabled
        and len(layer.trainable_weights) == 1 + layer.use_bias
        and getattr(layer, "groups", 1) == 1
        and getattr(layer, "data_format", "channels_last") == "channels_last"
    )


def by_layer(
    layers: list[keras.Layer], losses: Losses, x: tf.Tensor, y: tf.Tensor, clip: float
) -> dict[int, tf.Tensor]:
    """Take one backward pass for the whole batch, and return the sums by the weights' ids.

    A sample's gradient of a kernel is aᵀg, for the layer's input a and the gradient g of its
    output. Where these are vectors its norm is ‖a‖·‖g‖, so it is never formed (Goodfellow, 2015).
    """
    with tf.GradientTape() as tape, _recording(layers) as (inputs, outputs):
        loss = tf.reduce_sum(losses(x, y))
    zero = tf.UnconnectedGradients.ZERO
    gradients = tape.gradient(loss, [outputs[id(n)] for n in layers], unconnected_gradients=zero)
    factored: dict[int, tuple[tf.Tensor, tf.Tensor]] = {}
    formed: dict[int, tf.Tensor] = {}
    count = tf.shape(x)[0]
    for layer, g in zip(layers, gradients, strict=True):
        a = _patches(layer, inputs[id(layer)])
        if g.shape.rank == 2:
            factored[id(layer.kernel)] = a, g
        else:
            rows, columns = math.prod(layer.kernel.shape[:-1]), layer.kernel.shape[-1]
            a, g = tf.reshape(a, (count, -1, rows)), tf.reshape(g, (count, -1, columns))
            each = tf.matmul(a, g, transpose_a=True)
            formed[id(layer.kernel)], g = tf.reshape(each, (count, -1)), tf.reduce_sum(g, axis=1)
        if layer.use_bias:
            formed[id(layer.bias)] = g
    # In float32, a factor's square could vanish though the product does not.
    wide = [[_squares(tf.cast(part, tf.float64)) for part in pair] for pair in factored.values()]
    squares = [tf.cast(a * g, tf.float32) for a, g in wide]
    factors = _factors(tf.add_n([*squares, *map(_squares, formed.values())]), clip)[:, None]
    scaled = tf.math.multiply_no_nan
    sums = {key: tf.reduce_sum(scaled(each, factors), axis=0) for key, each in formed.items()}
    for key, (a, g) in factored.items():
        sums[key] = tf.matmul(scaled(a, tf.sign(factors)), scaled(g, factors), transpose_a=True)
    return {id(w): tf.reshape(sums[id(w)], w.shape) for n in layers for w in n.trainable_weights}


def _squares(rows: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.square(rows), axis=1)


def _patches(layer: keras.Layer, inputs: tf.Tensor) -> tf.Tensor:
    """Return what a layer's kernel is multiplied with at each position."""
    if isinstance(layer, _layers.Dense):
        return inputs
    sizes, strides, rates = layer.kernel_size, layer.strides, layer.dilation_rate
    if layer.padding == "causal":
        inputs = tf.pad(inputs, [(0, 0), (rates[0] * (sizes[0] - 1), 0), (0, 0)])
    if len(sizes) == 1:
        inputs, sizes, strides, rates = inputs[:, None], (1, *sizes), (1, *strides), (1, *rates)
    padding = "SAME" if layer.padding == "same" else "VALID"
    return tf.image.extract_patches(inputs, *([1, *n, 1] for n in (sizes, strides, rates)), padding)


@contextmanager
def _recording(layers: list[keras.Layer]) -> Iterator[tuple[dict[int, Any], dict[int, Any]]]:
    """Within the block, keep each layer's input, and its output before the activation."""
    inputs: dict[int, Any] = {}
    outputs: dict[int, Any] = {}

    def keeping(kept: dict[int, Any], layer: keras.Layer, function: Any) -> Any:
        def keep(value: Any, **_: Any) -> Any:
            kept[id(layer)] = value
            return function(value)

        return keep

    before = [{key: vars(layer).get(key) for key in ("call", "activation")} for layer in layers]
    for layer in layers:
        vars(layer)["call"] = keeping(inputs, layer, layer.call)
        vars(layer)["activation"] = keeping(outputs, layer, layer.activation)
    try:
        yield inputs, outputs
    finally:
        for layer, own in zip(layers, before, strict=True):
            del vars(layer)["call"]
            vars(layer).update({key: value for key, value in own.items() if value})
