"""How raw samples are scaled. The model does it, in its first layers."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

ScalingName = Literal["auto", "pixels", "standard", "none"]
_BLOCK_VALUES = 1 << 22


@dataclass(frozen=True)
class Scaling:
    """x·scale + offset, after setting negatives to 0 if `rectify`. Lists are per feature."""

    scale: float | list[float] = 1.0
    offset: float | list[float] = 0.0
    rectify: bool = False


def default_scaling(x: NDArray) -> Scaling:
    """Bring 8-bit images to a range of 1 around their mean, and standardize all else."""
    if x.dtype == np.uint8 and x.ndim > 2 and x.max() > 127:
        return Scaling(1 / 255, -float(x.mean()) / 255)
    return standardizing(x)


def standardizing(x: NDArray) -> Scaling:
    """Give mean 0 and variance 1: to each feature of flat samples, and to images as a whole."""
    axis = 0 if x.ndim == 2 else None
    mean = x.mean(axis, np.float64)
    blocks = np.array_split(x, 1 + x.size // _BLOCK_VALUES)
    squares = sum(np.square(block - mean).sum(axis) for block in blocks)
    deviation = np.sqrt(squares * mean.size / x.size)
    scale = 1 / np.where(deviation > 0, deviation, 1)
    return Scaling(scale.tolist(), (-mean * scale).tolist())


def chosen_scaling(name: ScalingName, x: NDArray, default: Scaling) -> Scaling:
    """Return the scaling that the setting `input-scaling` names."""
    if name == "standard":
        return standardizing(x)
    return {"auto": default, "pixels": Scaling(1 / 255), "none": Scaling()}[name]
