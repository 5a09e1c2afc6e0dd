"""Chooses the scaling of raw samples, which the model applies in its first layers."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

ScalingName = Literal["auto", "pixels", "standard", "none"]
_BLOCK_VALUES = 1 << 22
_WIDEST_SPAN = 10


@dataclass(frozen=True)
class Scaling:
    """x·scale + offset, after setting negatives to 0 if `rectify`. Lists are per feature."""

    scale: float | list[float] = 1.0
    offset: float | list[float] = 0.0
    rectify: bool = False


def is_pixels(x: NDArray) -> bool:
    """Whether the values are bytes that use their range, and not small counts or flags."""
    return bool(x.dtype == np.uint8 and x.max() > 127)


def full_scale(x: NDArray) -> tuple[float, float]:
    """Return the values of black and white: those of a byte, or else the data's extremes."""
    return (0.0, 255.0) if is_pixels(x) else (float(x.min()), float(x.max()))


def default_scaling(x: NDArray) -> Scaling:
    """Bring 8-bit pixels to a range of 1 around their mean, and standardize all else."""
    if is_pixels(x):
        return Scaling(1 / 255, -float(x.mean()) / 255)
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


def chosen_scaling(name: ScalingName, x: NDArray, default: Scaling) -> Scaling:
    """Return the scaling that the setting `input-scaling` names."""
    if name == "standard":
        return standardizing(x)
    return {"auto": default, "pixels": Scaling(1 / 255), "none": Scaling()}[name]
