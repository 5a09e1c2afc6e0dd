"""Chooses the scaling of raw samples, which the model applies in its first layers."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

ScalingName = Literal["auto", "pixels", "standard", "channels", "none"]
_BLOCK_VALUES = 1 << 22
_WIDEST_SPAN = 10
_SENSOR_SPAN = 20
_LIMIT = 2 * _SENSOR_SPAN
_TRIMMED = 0.005
_MOST_WILD = 2
_WILD_FACTOR = 4
MOST_CHANNELS = 32
_OTHER_UNIT = 10


@dataclass(frozen=True)
class Scaling:
    """x·scale + offset. Lists have a value for each feature, which is the last axis.

    Before that, `rectify` sets negatives to 0, and `fill` takes the place of NaN. Afterwards,
    values are held within ±`limit`, if there is one.
    """

    scale: float | list[float] = 1.0
    offset: float | list[float] = 0.0
    rectify: bool = False
    fill: list[float] | None = None
    limit: float | None = None

    def unscaled(self) -> "Scaling":
        """Return the scaling that leaves values as they are, and still fills empty cells."""
        return Scaling(fill=self.fill)

    def filled(self, x: NDArray) -> NDArray:
        """Return samples without NaN, which a model takes just as it takes `x`."""
        return x if self.fill is None else np.where(np.isnan(x), np.array(self.fill, x.dtype), x)

    def exceeded(self, x: NDArray) -> NDArray[np.bool_]:
        """Mark the values that lie beyond the limit."""
        return np.asarray(np.abs(x * np.array(self.scale) + self.offset) > (self.limit or np.inf))

    def applied(self, x: Any) -> Any:
        """Return a Keras tensor scaled by Keras' own layers, which load in safe mode."""
        from clients.backend import keras

        ops = keras.ops
        rescaling = partial(keras.layers.Rescaling, dtype="float32")
        if self.rectify:
            x = keras.layers.ReLU(dtype="float32")(x)
        if self.fill is not None:
            empty = rescaling(self.fill)(ops.cast(ops.isnan(x), "float32"))
            x = ops.add(ops.nan_to_num(x), empty)
        x = rescaling(self.scale, self.offset)(x)
        return ops.clip(x, -self.limit, self.limit) if self.limit else x


def is_pixels(x: NDArray) -> bool:
    """Whether the values are bytes that use their range, and not small counts or flags."""
    return bool(x.dtype == np.uint8 and x.max() > 127)


def full_scale(x: NDArray) -> tuple[float, float]:
    """Return the values of black and white: those of a byte, or else the data's extremes."""
    return (0.0, 255.0) if is_pixels(x) else (float(np.nanmin(x)), float(np.nanmax(x)))


def default_scaling(x: NDArray, *, channels: bool = True) -> Scaling:
    """Bring 8-bit pixels to a range of 1 around their mean, and standardize all else.

    With `channels`, sensor channels that seem to have different units are scaled one by one.
    """
    if is_pixels(x):
        return Scaling(1 / 255, -float(x.mean()) / 255)
    if channels and x.ndim > 2 and 1 < x.shape[-1] <= min(MOST_CHANNELS, x.shape[-2] / 2):
        mean, deviation, _, _ = moments(x)
        spreads = deviation[deviation > 0]
        if spreads.size and max(spreads.max(), np.ptp(mean)) > _OTHER_UNIT * spreads.min():
            return by_channel(x)
    return standardizing(x)


def standardizing(x: NDArray) -> Scaling:
    """Give mean 0 and variance 1: to each feature of flat samples, and to images as a whole.

    A feature that is nearly always the same, such as a corner pixel, would become huge when it is
    not. So no feature spans more than 10, and a constant one becomes 0.
    """
    axis = 0 if x.ndim == 2 else None
    mean = x.mean(axis, np.float64)
    blocks = np.array_split(x, 1 + x.size // _BLOCK_VALUES)
    squares = sum(np.square(block - mean).sum(axis) for block in blocks)
    deviation = np.sqrt(squares * mean.size / x.size)
    if axis is not None:
        deviation = np.maximum(deviation, (x.max(axis).astype(float) - x.min(axis)) / _WIDEST_SPAN)
    scale = 1 / np.where(deviation > 0, deviation, np.inf)
    return Scaling(scale.tolist(), (-mean * scale).tolist())


def moments(x: NDArray) -> NDArray:
    """Return four rows: each feature's mean, deviation, lowest value and highest value.

    Empty cells do not count, and neither do one or two wild values. The deviation is at least a
    twentieth of the range, so that a rare spike does not become a huge input.

    >>> moments(np.array([[1.0], [2], [np.nan], [3], [1e9]])).ravel().round(2)
    array([2.  , 0.82, 1.  , 3.  ])
    """
    found = np.zeros((4, x.shape[-1]))
    for feature in range(x.shape[-1]):
        values = x[..., feature].astype(np.float64).ravel()
        values = values[~np.isnan(values)]
        if values.size:
            values = _without_wild(values)
            deviation = max(values.std(), np.ptp(values) / _SENSOR_SPAN)
            found[:, feature] = values.mean(), deviation, values.min(), values.max()
    return found


def _without_wild(values: NDArray) -> NDArray:
    """Leave out at most two different values, if they lie far beyond all others."""
    low = np.quantile(values, _TRIMMED, method="higher")
    high = np.quantile(values, 1 - _TRIMMED, method="lower")
    if low >= high:
        return values
    distances = np.abs(values - (low + high) / 2)
    outside = np.unique(distances[distances > high - low])
    usual = outside[-1 - _MOST_WILD] if len(outside) > _MOST_WILD else high - low
    return np.asarray(values[distances <= _WILD_FACTOR * usual])


def from_moments(mean: NDArray, deviation: NDArray) -> Scaling:
    """Standardize each feature. The limit is at least twice the range that it was seen to have."""
    scale = 1 / np.where(deviation > 0, deviation, np.inf)
    return Scaling(scale.tolist(), (-mean * scale).tolist(), limit=_LIMIT)


def by_channel(x: NDArray) -> Scaling:
    """Standardize each feature by its `moments`."""
    mean, deviation, _, _ = moments(x)
    return from_moments(mean, deviation)


def by_column(rows: NDArray) -> Scaling:
    """Scale a table's features as `by_channel` does. An empty cell counts as its column's mean."""
    mean, deviation, _, _ = moments(rows)
    return replace(from_moments(mean, deviation), fill=mean.tolist())


def chosen_scaling(name: ScalingName, x: NDArray, default: Scaling) -> Scaling:
    """Return the scaling that the setting `input-scaling` names."""
    if name in ("pixels", "none"):
        return replace(default.unscaled(), scale=1 / 255 if name == "pixels" else 1.0)
    if name == "auto" or default.fill is not None:
        return default
    return standardizing(x) if name == "standard" else by_channel(x)
