"""The regression whose targets are later values of some of its own features."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from clients.tasks.regression import Regression, huber
from clients.tasks.task import Tensor

if TYPE_CHECKING:
    from clients.data.scaling import Scaling
    from clients.data.windows import Samples

_MEASURED_VALUES = 1 << 22
_CALMEST = 0.1
"""Added to a window's unrest, so that a forecast can leave a window that is quite flat."""
_LEVEL_LIMIT = 3.0
_LEAST_LEVEL_WEIGHT = 0.2
_BEND = 0.1
"""Above this many units, training minimizes the absolute error, by which forecasts are scored."""


@dataclass(frozen=True)
class Forecast(Regression):
    """A forecast: the last value of the target, plus a change that the network predicts.

    The network sees each feature's distance from its last value, so that totals, trends and
    shifted levels look like what it was trained on. Those distances and the predicted change are
    measured against the window's *unrest*: how much the targets move in it, compared with a usual
    window. In the last row, whose distances are all 0, the network gets the features' levels.
    """

    default_model: ClassVar[str] = "forecaster"

    pasts: list[int] = field(default_factory=list)
    """For each target, the feature that holds its own past."""
    changes: list[float] = field(default_factory=list)
    """For each target, the mean error of the last value."""
    lags: list[int] = field(default_factory=list)
    """For each target, the row that the baseline repeats, counted back from the window's last."""
    spreads: list[float] = field(default_factory=list)
    """For each feature, its usual distance from its last value within a window."""

    @classmethod
    def of(
        cls, regression: Regression, forecast: list[tuple[int, int]], x: "Samples", y: NDArray
    ) -> Self:
        """Measure a table's training samples. `forecast` is as in `Source`."""
        count = min(len(x), max(_MEASURED_VALUES // x[:1].size, 64))
        some = np.sort(np.random.default_rng(0).choice(len(x), count, replace=False))
        windows = _as_windows(x[some]).astype(np.float64)
        pasts = [feature for feature, _ in forecast]
        latest = _latest(windows, 0)
        distances = np.nan_to_num(np.abs(windows - latest[:, None]))
        spreads = _usual(np.tensordot(distances, _recency(windows.shape[1]), (1, 0)))
        own = windows[:, :, pasts]
        errors = [_usual(np.abs(_latest(own, lag) - y[some])) for lag in range(own.shape[1])]
        # A period must win clearly, or noise would pick one of many lags.
        lags = np.where(np.min(errors, axis=0) < 0.9 * errors[0], np.argmin(errors, axis=0), 0)
        changes = np.where(errors[0] > 0, errors[0], regression.deviation)
        return cls(
            **asdict(regression),
            pasts=pasts,
            changes=changes.tolist(),
            lags=lags.tolist(),
            spreads=spreads.tolist(),
        )

    def baseline(self, x: NDArray) -> tuple[str, NDArray]:
        """Return the last value, or that of a period ago if it was the better in training."""
        own = _as_windows(x)[:, :, self.pasts]
        values = np.column_stack([_latest(own[..., n], lag) for n, lag in enumerate(self.lags)])
        name = "last period" if any(self.lags) else "last value"
        return name, np.where(np.isnan(values), self.mean, values)

    def around(
        self,
        network: Callable[[Tensor], Tensor],
        samples: Tensor,
        scaling: "Scaling",
        activation: str,
        raw: bool,
    ) -> Tensor:
        """Add the network's output to the last value, unless the network gives the value itself."""
        from clients.backend import keras

        if raw or activation != "linear":
            return super().around(network, samples, scaling, activation, raw)
        ops = keras.ops
        last, distances = _centred(samples, scaling.fill)
        unrest = self._unrest(distances)
        if scaling.limit:
            seen = self._seen(last, distances, unrest, scaling)
            seen = seen if len(samples.shape) == 3 else seen[:, 0]
        else:
            seen = scaling.applied(samples)
        change = self.with_output(network(seen), activation, (), raw=True)
        change = ops.multiply(_times(change, self.changes), unrest)
        return ops.add(ops.take(last, self.pasts, axis=1), change)

    def _seen(self, last: Tensor, distances: Tensor, unrest: Tensor, scaling: "Scaling") -> Tensor:
        """Return the window as the network gets it."""
        from clients.backend import keras

        ops = keras.ops
        scale = np.array(scaling.scale)
        levels = _times(last, scale / _LEVEL_LIMIT, np.array(scaling.offset) / _LEVEL_LIMIT)
        # The level of a feature that moves little within a window, as a total does, says little
        # about the next rows, and new rows take it beyond all that training has seen.
        weights = np.clip(self.spreads * scale, _LEAST_LEVEL_WEIGHT, 1)
        levels = ops.expand_dims(_times(ops.tanh(levels), _LEVEL_LIMIT * weights), 1)
        if distances.shape[1] == 1:
            return levels
        earlier = distances[:, :-1]
        unrest = ops.expand_dims(unrest, 1)
        limit = ops.multiply(ops.maximum(unrest, 1.0), float(scaling.limit or 0))
        tame = ops.where(ops.less_equal(ops.abs(_times(earlier, scale)), limit), earlier, 0.0)
        relative = ops.divide(_times(tame, _inverse(self.spreads)), unrest)
        return ops.concatenate([relative, levels], axis=1)

    def _unrest(self, distances: Tensor) -> Tensor:
        """Return a column with each window's unrest, which is about 1 for a usual one."""
        from clients.backend import keras

        ops = keras.ops
        spreads = np.array(self.spreads)[self.pasts]
        weights = np.outer(_recency(distances.shape[1]), _inverse(spreads)) / len(spreads)
        own = ops.abs(ops.take(distances, self.pasts, axis=2))
        moved = ops.sum(ops.multiply(own, weights.astype(np.float32)), axis=(1, 2))
        # A target that never moved within a training window counts as usual.
        floor = _CALMEST + float(np.mean(spreads == 0))
        return ops.expand_dims(ops.divide(ops.add(moved, floor), 1 + _CALMEST), 1)

    def error_unit(self, x: Tensor) -> Tensor:
        """Return the change to be expected of each window, so that calm ones count as well."""
        _, distances = _centred(x, None)
        return self._unrest(distances) * np.array(self.changes, np.float32)

    def _cost(self, size: Tensor) -> Tensor:
        return huber(size, _BEND) / (2 * _BEND)

    def beyond_limit(self, x: NDArray, scaling: "Scaling") -> NDArray[np.bool_]:
        """Mark the features, other than the targets, that jump by more than the limit."""
        windows = _as_windows(x)
        jumps = np.abs(windows - _latest(windows, 0)[:, None])
        marked = jumps * np.array(scaling.scale) > (scaling.limit or np.inf)
        marked[..., self.pasts] = False
        return np.asarray(marked)


def _as_windows(x: NDArray) -> NDArray:
    return x if x.ndim == 3 else x[:, None]


def _latest(windows: NDArray, lag: int) -> NDArray:
    """Return the last value that is not empty, `lag` rows or more before each window's end."""
    earlier = windows[:, : windows.shape[1] - lag]
    back = np.isnan(earlier[:, ::-1]).argmin(axis=1, keepdims=True)
    return np.take_along_axis(earlier[:, ::-1], back, axis=1)[:, 0]


def _recency(rows: int) -> NDArray:
    """Return weights for the rows of a window. They sum to 1, and fall as 1, ½, ⅓ with age."""
    weights = 1 / np.arange(rows, 0, -1)
    return np.asarray(weights / weights.sum())


def _usual(sizes: NDArray) -> NDArray:
    """Return each column's mean, without NaN."""
    return np.asarray(np.nansum(sizes, axis=0) / np.maximum((~np.isnan(sizes)).sum(axis=0), 1))


def _inverse(values: NDArray | list[float]) -> NDArray:
    return np.asarray(1 / np.where(np.array(values) > 0, values, np.inf))


def _times(x: Tensor, factors: NDArray | list[float], offsets: NDArray | float = 0.0) -> Tensor:
    from clients.backend import keras

    scale = np.asarray(factors).tolist()
    return keras.layers.Rescaling(scale, np.asarray(offsets).tolist(), dtype="float32")(x)


def _centred(samples: Tensor, fill: list[float] | None) -> tuple[Tensor, Tensor]:
    """Return each feature's last value that is not empty, and each value's distance from that.

    An empty cell has the distance 0. A feature without any value has the last value `fill`.
    """
    from clients.backend import keras

    ops = keras.ops
    windows = samples if len(samples.shape) == 3 else ops.expand_dims(samples, 1)
    empty = ops.isnan(windows)
    numbers = np.arange(1, windows.shape[1] + 1, dtype=np.float32)[:, None]
    ranks = ops.where(empty, 0.0, numbers)
    filled = ops.where(empty, np.array(fill or 0, np.float32), windows)
    is_last = ops.equal(ranks, ops.max(ranks, axis=1, keepdims=True))
    last = ops.max(ops.where(is_last, filled, float(np.finfo(np.float32).min)), axis=1)
    distances = ops.where(empty, 0.0, ops.subtract(filled, ops.expand_dims(last, 1)))
    return last, distances
