"""The built-in networks. Each takes `(input_shape, num_classes)`, and ends in a dense layer.

That layer has a softmax, which is taken off for other tasks than classification.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from clients.backend import keras

layers = keras.layers
Shape = tuple[int, ...]
Architecture = Callable[[Shape, int], keras.Model]


def _sequential(shape: Shape, classes: int, *hidden: keras.Layer, **init: Any) -> keras.Model:
    output = layers.Dense(classes, activation="softmax", **init)
    return keras.Sequential([keras.Input(shape), *hidden, output])


def _truncated_normal() -> dict[str, Any]:
    """Kernels from N(0, 0.1²) truncated at ±0.2, and biases of 0.1."""
    return {
        "kernel_initializer": keras.initializers.TruncatedNormal(stddev=0.1),
        "bias_initializer": keras.initializers.Constant(0.1),
    }


def _perceptron(*widths: int) -> Architecture:
    def build(shape: Shape, classes: int) -> keras.Model:
        hidden = [layers.Dense(width, activation="relu", **_truncated_normal()) for width in widths]
        return _sequential(shape, classes, layers.Flatten(), *hidden, **_truncated_normal())

    return build


def _conv(filters: int, size: int = 3, **options: Any) -> keras.Layer:
    return layers.Conv2D(filters, size, activation="relu", **options)


def lenet(shape: Shape, classes: int) -> keras.Model:
    """Two padded 5×5 convolutions with pooling, and a dense layer of 512."""
    return _sequential(
        shape,
        classes,
        _conv(32, 5, padding="same", **_truncated_normal()),
        layers.MaxPool2D(padding="same"),
        _conv(64, 5, padding="same", **_truncated_normal()),
        layers.MaxPool2D(padding="same"),
        layers.Flatten(),
        layers.Dense(512, activation="relu", **_truncated_normal()),
        **_truncated_normal(),
    )


def cnn_small(shape: Shape, classes: int) -> keras.Model:
    """Two unpadded 3×3 convolutions with pooling, and a dense layer of 64."""
    return _sequential(
        shape,
        classes,
        _conv(32),
        layers.MaxPool2D(),
        _conv(64),
        layers.MaxPool2D(),
        layers.Flatten(),
        layers.Dense(64, activation="relu"),
    )


def cifar_cnn(shape: Shape, classes: int) -> keras.Model:
    """Two pairs of convolutions with dropout, and two dense layers with batch norm."""
    hidden = []
    for filters in (32, 64):
        hidden += [_conv(filters, padding="same"), _conv(filters)]
        hidden += [layers.MaxPool2D(), layers.Dropout(0.25)]
    hidden.append(layers.Flatten())
    for width in (512, 100):
        hidden += [layers.Dense(width), layers.BatchNormalization()]
        hidden += [layers.ReLU(), layers.Dropout(0.5)]
    return _sequential(shape, classes, *hidden)


def radar_cnn(shape: Shape, classes: int) -> keras.Model:
    """Three unpadded convolutions with strides 4, 2 and 1, and a dense layer of 512."""
    return _sequential(
        shape,
        classes,
        _conv(32, 8, strides=4),
        _conv(64, 4, strides=2),
        _conv(64),
        layers.Flatten(),
        layers.Dense(512, activation="relu"),
    )


def resnet(shape: Shape, classes: int) -> keras.Model:
    """A stem of two convolutions, eight residual blocks of 64 filters, and a pooled head."""
    inputs = keras.Input(shape)
    x = layers.MaxPool2D(3)(_conv(64)(_conv(32)(inputs)))
    for _ in range(8):
        inner = layers.BatchNormalization()(_conv(64, padding="same")(x))
        inner = layers.BatchNormalization()(layers.Conv2D(64, 3, padding="same")(inner))
        x = layers.ReLU()(layers.Add()([inner, x]))
    x = layers.GlobalAveragePooling2D()(_conv(64)(x))
    x = layers.Dropout(0.5)(layers.Dense(256, activation="relu")(x))
    return keras.Model(inputs, layers.Dense(classes, activation="softmax")(x))


def table_mlp(shape: Shape, classes: int) -> keras.Model:
    """Dense layers of 128 and 64, for the rows of a table."""
    hidden = [layers.Dense(width, activation="relu") for width in (128, 64)]
    return _sequential(shape, classes, layers.Flatten(), *hidden)


def sequence_cnn(shape: Shape, classes: int) -> keras.Model:
    """Two causal convolutions over time with pooling between them, and a dense layer of 256.

    The dense layer sees their normalized mean and maximum over the window, which tell what happens
    in it, and their last step with the last row itself, from which a forecast starts.
    """
    inputs, pool = keras.Input(shape), min(max(shape[0] // 8, 1), 4)
    x = layers.Conv1D(64, 5, padding="causal", activation="relu")(inputs)
    x = layers.MaxPool1D(pool)(layers.Cropping1D((shape[0] % pool, 0))(x))
    x = layers.Conv1D(128, 5, padding="causal", activation="relu")(x)
    last = [layers.Flatten()(layers.Cropping1D((t.shape[1] - 1, 0))(t)) for t in (x, inputs)]
    pooled = [layers.GlobalAveragePooling1D()(x), layers.GlobalMaxPooling1D()(x)]
    pooled = [layers.LayerNormalization(center=False, scale=False)(t) for t in pooled]
    x = layers.Dense(256, activation="relu")(layers.Concatenate()([*pooled, *last]))
    return keras.Model(inputs, layers.Dense(classes, activation="softmax")(x))


def forecaster(shape: Shape, classes: int) -> keras.Model:
    """Four learnt summaries of each feature's past, with the last row, go into a dense layer of 32.

    All features share the summaries. They start as means over ever longer and older stretches.
    """
    inputs = keras.Input(shape)
    x = inputs
    if len(shape) == 2 and shape[0] > 1:
        rows = shape[0] - 1
        ages = np.unique(np.geomspace(1, rows + 1, 5).round().astype(int)) - 1
        means = np.zeros((rows, len(ages) - 1), np.float32)
        for place, (young, old) in enumerate(pairwise(ages)):
            means[rows - old : rows - young, place] = 1 / (old - young)
        summaries = layers.Dense(means.shape[1], use_bias=False)
        past = summaries(layers.Permute((2, 1))(layers.Cropping1D((0, 1))(inputs)))
        summaries.set_weights([means])
        last = layers.Cropping1D((rows, 0))(inputs)
        x = layers.Concatenate()([layers.Flatten()(past), layers.Flatten()(last)])
    x = layers.Dense(32, activation="relu")(layers.Flatten()(x))
    return keras.Model(inputs, layers.Dense(classes, activation="softmax")(x))


def autoencoder(shape: Shape, values: int) -> keras.Model:
    """Dense layers of 128 around a code of a quarter of the sample's values, and at most 32."""
    code = layers.Dense(min(max(values // 4, 1), 32))
    encoder, decoder = (layers.Dense(128, activation="relu") for _ in range(2))
    return _sequential(shape, values, layers.Flatten(), encoder, code, decoder)


ARCHITECTURES: dict[str, Architecture] = {
    "mlp": _perceptron(300, 100),
    "mlp-wide": _perceptron(1000, 300, 100),
    "lenet": lenet,
    "cnn-small": cnn_small,
    "cifar-cnn": cifar_cnn,
    "radar-cnn": radar_cnn,
    "resnet": resnet,
    "table-mlp": table_mlp,
    "sequence-cnn": sequence_cnn,
    "forecaster": forecaster,
    "autoencoder": autoencoder,
}
