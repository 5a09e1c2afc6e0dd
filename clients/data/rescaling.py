"""Widens a federation's scale for devices whose own readings lie far outside its example's.

A *range* is the four rows of `scaling.moments`, with a column for each feature and then, in a
regression, for each target.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from clients.data.dataset import Dataset
from clients.data.scaling import from_moments, moments
from clients.data.windows import values_of
from clients.tasks.forecast import Forecast
from clients.tasks.regression import Reconstruction, Regression

_FAR_DEVIATIONS = 8


def has_fixed_scale(data: Dataset) -> bool:
    """Whether the model's scale for these samples is that of an example. A forecast's moves."""
    is_pixels = data.x_test.dtype == np.uint8
    return not (is_pixels or data.scaling.rectify or isinstance(data.task, Forecast))


def assumed_range(data: Dataset) -> NDArray:
    """Return the range that the model's scale was made for."""
    width = data.sample_shape[-1]
    scale = np.broadcast_to(np.array(data.scaling.scale, float), width)
    deviation = 1 / np.where(scale > 0, scale, np.inf)
    mean = np.where(scale > 0, -deviation * data.scaling.offset, data.scaling.fill or 0)
    features = np.array([mean, deviation, mean - 2 * deviation, mean + 2 * deviation])
    if type(task := data.task) is not Regression:
        return features
    return np.hstack([features, [task.mean, task.deviation, task.low, task.high]])


def range_if_far(data: Dataset) -> NDArray | None:
    """Return the range of the training samples, if they lie far outside the assumed one."""
    own = moments(values_of(data.x_train))
    if type(data.task) is Regression:
        own = np.hstack([own, moments(data.y_train)])
    mean, deviation, _, _ = assumed = assumed_range(data)
    own = np.where(own.any(axis=0), own, assumed)  # A column may be all empty.
    distance = np.hypot(own[0] - mean, own[1])
    # What is constant in the example has no scale yet. It needs one only if it varies here.
    far = np.where(deviation > 0, distance > _FAR_DEVIATIONS * deviation, own[1] > 0)
    return own if far.any() else None


def pooled(ranges: Sequence[NDArray]) -> NDArray:
    """Return the range of an equal mixture.

    >>> pooled([np.array([[0.0], [3], [-5], [5]]), np.array([[8.0], [3], [1], [15]])]).ravel()
    array([ 4.,  5., -5., 15.])
    """
    means, deviations, lows, highs = np.swapaxes(ranges, 0, 1)
    deviation = np.sqrt(np.square(deviations).mean(axis=0) + means.var(axis=0))
    return np.array([means.mean(axis=0), deviation, lows.min(axis=0), highs.max(axis=0)])


def rescaled(data: Dataset, wider: NDArray) -> Dataset:
    """Return the data set with the scale of another range."""
    features, targets = np.hsplit(wider, [data.sample_shape[-1]])
    scaling = from_moments(features[0], features[1])
    fill = None if data.scaling.fill is None else features[0].tolist()
    task = data.task
    if isinstance(task, Regression):
        mean, deviation, low, high = (
            features if type(task) is Reconstruction else targets
        ).tolist()
        deviation = [value or 1.0 for value in deviation]
        task = replace(task, mean=mean, deviation=deviation, low=low, high=high)
    return replace(data, task=task, scaling=replace(scaling, fill=fill))
