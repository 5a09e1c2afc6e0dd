"""Gradients in LiteRT's built-in operations, where TensorFlow's own use others.

All shapes are fixed, and images have their channels last. Arithmetic and slices without a step are
preferred, since LiteRT's fast kernels (XNNPACK) have no comparisons and no other slices.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from clients.backend import tf

Tensor = Any
OVERRIDES: dict[str, str] = {}
"""For `gradient_override_map`: the name under which each operation's gradient is registered."""
_SELU_SCALE = 1.0507009873554805
_SELU_ALPHA = 1.6732632423543772
_ERFC = [1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0]
_LOWEST = float(np.finfo(np.float32).min)


def _of(operation: str) -> Callable[[Callable], Callable]:
    OVERRIDES[operation] = f"Lite{operation}"
    register: Callable[[Callable], Callable] = tf.RegisterGradient(OVERRIDES[operation])
    return register


def _is_positive(values: Tensor) -> Tensor:
    """Return 1 or 0 for values that are not negative."""
    return tf.minimum(values * 1e30, 1.0)


@_of("Relu")
def _relu(op: Any, grad: Tensor) -> Tensor:
    return grad if getattr(grad, "is_rectified", False) else grad * _is_positive(op.outputs[0])


_SLOPES: dict[str, Callable[[Any, Tensor, Tensor], Tensor]] = {
    "Relu6": lambda op, x, y: _is_positive(y) * _is_positive(6 - y),
    "LeakyRelu": lambda op, x, y: tf.where(x > 0, 1.0, op.get_attr("alpha")),
    "Elu": lambda op, x, y: tf.minimum(y, 0) + 1,
    "Selu": lambda op, x, y: tf.where(y < 0, y + _SELU_SCALE * _SELU_ALPHA, _SELU_SCALE),
    "Softsign": lambda op, x, y: tf.square(1 - tf.abs(y)),
}
"""The slope of each activation, from its input `x` and its output `y`."""
for _name, _slope in _SLOPES.items():
    _of(_name)(lambda op, grad, slope=_slope: grad * slope(op, op.inputs[0], op.outputs[0]))


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    """Do as `tf.nn.gelu`. LiteRT lacks erf, so this takes Abramowitz and Stegun's 7.1.26."""
    if approximate:
        return x / 2 * (1 + tf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    distance = tf.abs(x) / math.sqrt(2)
    tail = tf.math.polyval(_ERFC, 1 / (1 + 0.3275911 * distance)) * tf.exp(-distance * distance)
    return x / 2 + tf.abs(x) / 2 * (1 - tail)


@_of("BiasAdd")
def _bias_add(op: Any, grad: Tensor) -> list[Tensor]:
    rows = tf.reshape(grad, (-1, grad.shape[-1]))
    return [grad, tf.reduce_sum(rows, axis=0)]


def _spread(
    values: Tensor, shape: Sequence[int], starts: Sequence[int], steps: Sequence[int]
) -> Tensor:
    """Return zeros of a `shape`, with the values at these starts and steps along each axis."""
    for axis, step in enumerate(steps):
        if step > 1:
            sizes = list(values.shape)
            rows = tf.reshape(values, (math.prod(sizes[: axis + 1]), 1, -1))
            sizes[axis] *= step
            values = tf.reshape(tf.pad(rows, [(0, 0), (0, step - 1), (0, 0)]), sizes)
    values = tf.slice(
        values, [0] * len(shape), np.minimum(values.shape, np.subtract(shape, starts))
    )
    after = np.subtract(shape, starts) - values.shape
    return tf.pad(values, np.column_stack([starts, after]))


@_of("StridedSlice")
def _strided_slice(op: Any, grad: Tensor) -> list[Tensor | None]:
    """Find what the slice takes along each axis, by applying it to the values' places."""
    shape = tuple(op.inputs[0].shape)
    masks = {
        f"{n}_mask": op.get_attr(f"{n}_mask")
        for n in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    }
    bounds = [tf.get_static_value(each) for each in op.inputs[1:]]
    with tf.init_scope():
        taken = tf.strided_slice(
            np.arange(math.prod(shape)).reshape(shape), *bounds, **masks
        ).numpy()
    places = [np.unique(each) for each in np.unravel_index(taken, shape)]
    steps = [int(np.diff(each)[0]) if len(each) > 1 else 1 for each in places]
    block = tf.reshape(grad, list(map(len, places)))
    return [_spread(block, shape, [int(each[0]) for each in places], steps), None, None, None]


class _Windows:
    """The windows of a convolution or a pooling, over its padded images."""

    def __init__(
        self,
        sides: Sequence[int],
        size: Sequence[int],
        strides: Sequence[int],
        padding: str,
        dilations: Sequence[int] = (1, 1),
    ) -> None:
        self._sides = np.array(sides)
        self._strides = np.array(strides)
        self.offsets = [
            np.multiply(each, dilations) for each in itertools.product(*map(range, size))
        ]
        starts = self._sides - (0 if padding == "SAME" else self.offsets[-1])
        self._counts = -(-starts // self._strides)
        lacking = np.maximum(
            (self._counts - 1) * self._strides + self.offsets[-1] + 1 - self._sides, 0
        )
        self._padding = [(0, 0), *((n // 2, n - n // 2) for n in lacking.tolist()), (0, 0)]

    @classmethod
    def of(cls, op: Any, size: Sequence[int], dilations: Sequence[int] = (1, 1)) -> "_Windows":
        """Return those of an operation."""
        strides = op.get_attr("strides")[1:3]
        return cls(
            op.inputs[0].shape[1:3], size, strides, op.get_attr("padding").decode(), dilations
        )

    def taps(self, images: Tensor, fill: float = 0.0) -> Iterator[Tensor]:
        """Yield, for each place in a window, the value that every window has there."""
        count, *_, channels = images.shape
        tall, wide = self._strides.tolist()
        blocks = self._counts + self.offsets[-1] // self._strides
        before = [before for before, _ in self._padding]
        shape = np.array([count, *(blocks * self._strides), channels])
        after = np.maximum(shape - before - images.shape, 0)
        padded = tf.slice(
            tf.pad(images, np.column_stack([before, after]), constant_values=fill), [0] * 4, shape
        )
        grid = tf.reshape(padded, (count, blocks[0], tall, blocks[1], wide * channels))
        for row, column in self.offsets:
            start = [0, row // tall, row % tall, column // wide, column % wide * channels]
            tap = tf.slice(grid, start, [count, self._counts[0], 1, self._counts[1], channels])
            yield tf.reshape(tap, (count, *self._counts, channels))

    def gathered(self, parts: Sequence[Tensor]) -> Tensor:
        """Return the images' gradient, given that of each of the `taps`."""
        count, rows, columns, channels = parts[0].shape
        padded = self._sides + np.sum(self._padding[1:3], axis=1)
        shape = [count, *padded.tolist(), channels]
        tall, wide = self._strides.tolist()
        if np.array_equal(self.offsets[-1] + 1, self._strides) and len(parts) == tall * wide:
            # The windows are tiles, so the parts need only be interleaved.
            lines = [tf.concat(parts[n : n + wide], axis=3) for n in range(0, len(parts), wide)]
            lines = [tf.reshape(line, (count * rows, -1)) for line in lines]
            tiled = tf.reshape(
                tf.concat(lines, axis=1), (count, rows * tall, columns * wide, channels)
            )
            total = _spread(tiled, shape, [0] * 4, [1] * 4)
        else:
            pairs = zip(parts, self.offsets, strict=True)
            total = sum(
                _spread(part, shape, [0, *first, 0], [1, tall, wide, 1]) for part, first in pairs
            )
        return tf.slice(
            total, [before for before, _ in self._padding], [count, *self._sides.tolist(), channels]
        )


@_of("MaxPool")
def _max_pool(op: Any, grad: Tensor) -> Tensor:
    """Give each window's gradient to the first of its largest values."""
    windows = _Windows.of(op, op.get_attr("ksize")[1:3])
    [largest] = op.outputs
    follows_relu = op.inputs[0].op.type == "Relu"
    if follows_relu:  # Its gradient is cheaper on the pooled values.
        grad *= _is_positive(largest)
    parts = []
    for tap in list(windows.taps(op.inputs[0], _LOWEST))[:-1]:
        rest = grad * _is_positive(largest - tap)
        parts.append(grad - rest)
        grad = rest
    result = windows.gathered([*parts, grad])
    result.is_rectified = follows_relu
    return result


@_of("AvgPool")
def _average_pool(op: Any, grad: Tensor) -> Tensor:
    windows = _Windows.of(op, op.get_attr("ksize")[1:3])
    inside = sum(windows.taps(tf.ones((1, *op.inputs[0].shape[1:3], 1))))
    return windows.gathered([grad / inside] * len(windows.offsets))


def convolution(
    images: Tensor, kernel: Tensor, strides: Any, padding: str, data_format: str, dilations: Any
) -> Tensor:
    """Do as `tf.nn.convolution`, by products of matrices in which each window is a row."""
    if len(images.shape) == 3:
        pairs = [(1, *np.ravel(each)) for each in (strides, dilations)]
        return convolution(images[:, None], kernel[None], pairs[0], padding, "", pairs[1])[:, 0]
    windows = _Windows(
        images.shape[1:3],
        kernel.shape[:2],
        np.broadcast_to(strides, 2).tolist(),
        padding,
        np.broadcast_to(dilations, 2).tolist(),
    )

    def with_gradient(images: Tensor, kernel: Tensor) -> tuple[Tensor, Callable]:
        patches = tf.concat(list(windows.taps(images)), axis=3)
        rows = tf.reshape(patches, (-1, patches.shape[-1]))
        matrix = tf.reshape(kernel, (patches.shape[-1], -1))

        def gradient(grad: Tensor) -> list[Tensor]:
            grad = tf.reshape(grad, (rows.shape[0], -1))
            taps = tf.split(matrix, len(windows.offsets))
            parts = [tf.matmul(grad, tap, transpose_b=True) for tap in taps]
            of_images = windows.gathered(
                [tf.reshape(part, (*patches.shape[:3], -1)) for part in parts]
            )
            return [of_images, tf.reshape(tf.matmul(rows, grad, transpose_a=True), kernel.shape)]

        return tf.reshape(rows @ matrix, (*patches.shape[:3], -1)), gradient

    return tf.custom_gradient(with_gradient)(images, tf.convert_to_tensor(kernel))


def _as_in(op: Any, images: Tensor, kernel: Tensor) -> Tensor:
    """Return the convolution that has an operation's strides, padding and dilations."""
    strides, dilations = (op.get_attr(name)[1:3] for name in ("strides", "dilations"))
    return convolution(images, kernel, strides, op.get_attr("padding").decode(), "", dilations)


@_of("Conv2D")
def _convolution(op: Any, grad: Tensor) -> list[Tensor]:
    """Serve what calls the operation itself, as a separable convolution does."""
    inputs = [tf.stop_gradient(each) for each in op.inputs]
    return list(tf.gradients(_as_in(op, *inputs), inputs, grad))


@_of("Conv2DBackpropInput")
def _transposed_convolution(op: Any, grad: Tensor) -> list[Tensor | None]:
    _, kernel, images = op.inputs
    kernel = tf.stop_gradient(kernel)
    of_images = _as_in(op, tf.stop_gradient(grad), kernel)
    return [None, *tf.gradients(of_images, kernel, images), of_images]


@_of("DepthwiseConv2dNative")
def _depthwise_convolution(op: Any, grad: Tensor) -> list[Tensor]:
    images, kernel = op.inputs
    windows = _Windows.of(op, kernel.shape[:2], op.get_attr("dilations")[1:3])
    rows = tf.reshape(grad, (-1, *kernel.shape[2:]))
    taps = (tf.reshape(tap, (-1, kernel.shape[2], 1)) for tap in windows.taps(images))
    of_kernel = tf.stack([tf.reduce_sum(tap * rows, axis=0) for tap in taps])
    factors = tf.unstack(tf.reshape(kernel, (-1, *kernel.shape[2:])))
    parts = [
        tf.reshape(tf.reduce_sum(rows * each, axis=2), (*grad.shape[:3], -1)) for each in factors
    ]
    return [windows.gathered(parts), tf.reshape(of_kernel, kernel.shape)]
