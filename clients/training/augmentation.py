"""Data augmentation for images: random flips, brightness, hue and contrast."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from clients.models.choice import channels_first, network_shape


@dataclass(frozen=True)
class Changes:
    """The random changes of a batch, with one value for each image."""

    flip_left_right: NDArray
    flip_up_down: NDArray
    brightness: NDArray
    """A shift, as a share of the full scale."""
    hue: NDArray
    """A rotation, in turns."""
    contrast: NDArray

    @classmethod
    def draw(cls, count: int, rng: np.random.Generator) -> "Changes":
        """Draw flips at a rate of ½, brightness in ±0.2, hue in ±0.1 and contrast in 0.5 to 2."""
        return cls(
            rng.random(count) < 0.5,
            rng.random(count) < 0.5,
            rng.uniform(-0.2, 0.2, count).astype(np.float32),
            rng.uniform(-0.1, 0.1, count).astype(np.float32),
            rng.uniform(0.5, 2.0, count).astype(np.float32),
        )


def augment(samples: NDArray, changes: Changes, scale: Sequence[float]) -> NDArray:
    """Apply the changes, clipping to `scale` (black, white). Hue needs three channels."""
    low, span = scale[0], (scale[1] - scale[0]) or 1.0
    planar = channels_first(samples.shape[1:])
    images = np.moveaxis(samples, 1, -1) if planar else samples
    images = images.reshape(len(samples), *network_shape(samples.shape[1:]))
    images = (images.astype(np.float32) - low) / span
    images[changes.flip_left_right] = images[changes.flip_left_right, :, ::-1]
    images[changes.flip_up_down] = images[changes.flip_up_down, ::-1]
    images = np.clip(images + changes.brightness[:, None, None, None], 0, 1)
    if images.shape[-1] == 3:
        images = _with_hue_turned(images, changes.hue[:, None, None, None])
    mean = images.mean(axis=(1, 2), keepdims=True)
    images = np.clip(mean + (images - mean) * changes.contrast[:, None, None, None], 0, 1)
    images = images * span + low
    return np.asarray(np.moveaxis(images, -1, 1) if planar else images.reshape(samples.shape))


def _with_hue_turned(images: NDArray, turns: NDArray) -> NDArray:
    """Rotate the hue of RGB images, and keep their saturation and value.

    >>> _with_hue_turned(np.array([1.0, 0.5, 0.5]), np.array(1 / 3)).tolist()
    [0.5, 1.0, 0.5]
    """
    value = images.max(axis=-1, keepdims=True)
    chroma = value - images.min(axis=-1, keepdims=True)
    largest = images.argmax(axis=-1, keepdims=True)
    after, before = (np.take_along_axis(images, (largest + n) % 3, -1) for n in (1, 2))
    sixths = 2 * largest + (after - before) / np.where(chroma > 0, chroma, 1) + 6 * turns
    places = (sixths + np.array([5, 3, 1])) % 6
    return np.asarray(value - chroma * np.clip(np.minimum(places, 4 - places), 0, 1), np.float32)
