"""Alarms of a reconstruction: what is normal for a node's sensors, and how far a sample is from it.

Each of the `MEASURES` is a number for each sample and sensor. From a node's normal samples it gets
a centre, and a reach within which nearly all of them stay. A sample's `error` is its largest
distance from a centre, in reaches, so an error above 1 is an alarm.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from clients.data.scaling import MOST_CHANNELS
from clients.data.windows import Samples, Windows, subset
from thinwire_link.common.errors import InputError, describe

FORMAT = 1
MEASURES = ("value", "recent mean", "window mean", "model error", "repeats", "empty cells")
"""The last two count rows in a row: they find a stuck sensor and a silent one."""
_RECENT_ROWS = 10
_FALSE_ALARMS = 1e-5
"""The chance, for each measure, that a normal sample with Gaussian noise leaves its reach."""
_OUTLIERS = 1e-4
"""The share of the normal samples that may lie outside a reach, whatever their distribution."""
_FEWEST_REPEATS = 5
_LARGEST_ERROR = 1e6
_BATCH_VALUES = 1 << 18
Model = Callable[[NDArray], NDArray]


@dataclass(frozen=True)
class Sensors:
    """The features of a sample that are watched. They are its last axis.

    Attributes:
        names: The column of each, or its number.
        kinds: `number`, `bool`, `category` or `date`. Only the model watches a `value` of an image
            or of a long vector, and none watches a date.
        deviations: Of each over all nodes; the model's errors are measured in them.
    """

    names: list[str]
    kinds: list[str]
    deviations: list[float]

    @classmethod
    def of(cls, description: Mapping[str, Any], shape: tuple[int, ...]) -> Self:
        """Return those of a data set with this `Dataset.description` and sample shape."""
        deviations = description["task"]["deviation"]
        if columns := description["columns"]:
            return cls(columns["feature_columns"], columns["feature_kinds"], deviations)
        is_sequence = len(shape) == 2 and shape[0] >= 2 * shape[1]
        are_sensors = shape[-1] <= MOST_CHANNELS and (len(shape) == 1 or is_sequence)
        names = description["feature_names"] or [str(n) for n in range(shape[-1])]
        return cls(names, ["number" if are_sensors else "value"] * shape[-1], deviations)

    def measured(self, x: Samples, series: NDArray, model: Model, levels: NDArray) -> list[NDArray]:
        """Return each of the `MEASURES`. `levels` is what the means are taken around."""
        errors = self._model_errors(x, model)
        if self.kinds[0] == "value":
            return [errors]
        x = _as_windows(x)
        ends = x.starts + x.length - 1
        begins = np.zeros(len(x.rows), bool)
        begins[x.starts[np.diff(series, prepend=series[0] - 1) != 0]] = True
        empty = np.isnan(x.rows)
        repeated = np.zeros_like(empty)
        repeated[1:] = (x.rows[1:] == x.rows[:-1]) & ~begins[1:, None]
        sums = np.cumsum(np.nan_to_num(np.insert(x.rows - levels, 0, 0, axis=0)), axis=0)
        first = np.maximum.accumulate(np.where(begins, np.arange(len(begins)), 0))[ends]
        means = [
            (sums[ends + 1] - sums[np.maximum(ends + 1 - rows, first)]) / rows
            for rows in (1, _RECENT_ROWS, x.length)
        ]
        runs = [_run_lengths(marked, ends, first) for marked in (repeated, empty)]
        return [*means, errors, *runs]

    def _model_errors(self, x: Samples, model: Model) -> NDArray:
        """Return the root of each feature's mean squared error. An empty cell has none."""
        size = max(_BATCH_VALUES // math.prod(x.shape[1:]), 1)
        parts = []
        for first in range(0, len(x), size):
            batch = x[first : first + size].astype(np.float32)
            errors = np.where(np.isnan(batch), 0, model(batch) - batch) / self.deviations
            parts.append(np.square(errors).reshape(len(batch), -1, x.shape[-1]).mean(axis=1))
        return np.asarray(np.sqrt(np.concatenate(parts)))


@dataclass(frozen=True)
class Normal:
    """What is normal for one node. `centres` and `reaches` have a row for each of the `MEASURES`.

    A reach of None watches nothing. Of images and long vectors there is only one number: for the
    model's error over the whole sample.
    """

    levels: list[float]
    deviations: list[float]
    centres: list[list[float]]
    reaches: list[list[float | None]]

    @classmethod
    def of(cls, sensors: Sensors, x: Samples, series: NDArray, model: Model) -> Self:
        """Measure normal samples, which are in the order of time within each of their `series`."""
        rows = _as_windows(x).rows
        known = np.maximum((~np.isnan(rows)).sum(axis=0), 1)
        levels = np.nansum(rows, axis=0, dtype=np.float64) / known
        found = sensors.measured(x, series, model, levels)
        if len(found) == 1:
            whole = _pooled(found[0])
            reach = _reach(whole - whole.mean(), np.array([len(whole)]))
            return cls([], [], [[float(whole.mean())]], [reach.tolist()])
        value, recent, window, errors, repeats, empties = found
        independent = _independent(value)
        reaches = np.array(
            [
                _reach(value, independent),
                _reach(recent, independent),
                _reach(window, np.minimum(independent, _independent(window))),
                _reach(errors - errors.mean(axis=0), np.minimum(independent, _independent(errors))),
                2 * repeats.max(axis=0) + _FEWEST_REPEATS,
                2 * empties.max(axis=0) + 0.5,
            ]
        )
        kinds = np.array(sensors.kinds)
        # A setting that was changed once or twice is no sensor that could stick.
        reaches[4, (kinds != "number") | (10 * repeats.max(axis=0) > len(rows))] = np.inf
        reaches[:, kinds == "date"] = np.inf
        centres = np.zeros_like(reaches)
        centres[3] = errors.mean(axis=0)
        watched = [[r if math.isfinite(r) else None for r in row] for row in reaches.tolist()]
        return cls(levels.tolist(), value.std(axis=0).tolist(), centres.tolist(), watched)

    def judged(self, sensors: Sensors, x: Samples, series: NDArray, model: Model) -> dict[str, Any]:
        """Return each sample's `error`, `alarm` and `cause`."""
        found = sensors.measured(x, series, model, np.array(self.levels))
        reaches = np.nan_to_num(np.array(self.reaches, float), nan=np.inf, posinf=np.inf)
        if len(found) == 1:
            errors = _pooled(found[0])[:, 0] / (self.centres[0][0] + reaches[0, 0])
            causes = found[0].argmax(axis=1)
        else:
            # The model's error counts from 0, so that it ranks the normal samples too.
            limits = np.array(self.centres) + reaches
            ratios = [np.abs(values) / limit for values, limit in zip(found, limits, strict=True)]
            readings = np.isin(sensors.kinds, ("number", "bool"))
            silent = (found[5][:, readings] > 0).all(axis=1) & (readings.sum() > 1)
            ratios[5][silent] = np.maximum(ratios[5][silent], 2 * readings)
            errors = np.nan_to_num(np.max(ratios, axis=(0, 2)), nan=np.inf)
            # One sensor's fault raises the model's error for all, so its own measures go first.
            own = np.max(ratios[:3] + ratios[4:], axis=0)
            # Of sensors that no longer agree, the one that lies further out is the likelier.
            blame = np.where(own.max(axis=1, keepdims=True) > 1, own, ratios[3] * (own + 0.01))
            causes = blame.argmax(axis=1)
        errors = np.minimum(errors, _LARGEST_ERROR)
        return {"error": errors, "alarm": errors > 1, "cause": np.array(sensors.names)[causes]}

    def distance(self, rows: NDArray, sensors: Sensors) -> float:
        """Return how unlike this node's some rows are: a low quantile of −log likelihood.

        The most usual rows decide, so that a log that is largely anomalous finds its node too.
        """
        if not self.levels:
            return 0.0
        spread = np.array(self.deviations) + np.array(sensors.deviations) / 1000
        terms = np.log1p(np.square((rows - self.levels) / spread)) + np.log(spread)
        return float(np.quantile(np.nansum(terms, axis=1), 0.1))


@dataclass(frozen=True)
class Alarms:
    """The `Normal` of each node, as the file `alarms.json` has them.

    Attributes:
        places: For each node, its place in `normals`, or None if that is known only on its device.
    """

    sensors: Sensors
    normals: list[Normal]
    places: list[int | None]

    @property
    def longest_run(self) -> int:
        """How many rows before a window can decide whether it is an alarm."""
        reaches = (reach for normal in self.normals for row in normal.reaches[4:] for reach in row)
        return _RECENT_ROWS + math.ceil(max(filter(None, reaches), default=0))

    def normal_of(self, node: int) -> Normal:
        """Return what is normal for a node."""
        if not 0 <= node < len(self.places):
            raise InputError(f"node: should be from 0 to {len(self.places) - 1}, not {node}")
        if (place := self.places[node]) is None:
            raise InputError(
                f"node: the run does not know what is normal for node {node}, which has no "
                "samples or keeps that in its own folder; leave node out"
            )
        return self.normals[place]

    def judged(
        self, x: Samples, series: NDArray, model: Model, node: int | None = None
    ) -> dict[str, Any]:
        """Judge samples as those of `node`. Without one, each series takes its most alike node."""
        if node is not None or len(self.normals) == 1:
            normal = self.normals[0] if node is None else self.normal_of(node)
            return normal.judged(self.sensors, x, series, model)
        parts = []
        for members in np.split(np.arange(len(x)), np.flatnonzero(np.diff(series)) + 1):
            own = subset(x, members)
            rows = _as_windows(own).rows
            normal = min(self.normals, key=lambda normal: normal.distance(rows, self.sensors))
            parts.append(normal.judged(self.sensors, own, series[members], model))
        return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}

    def write(self, path: Path) -> None:
        """Write the file."""
        path.write_text(json.dumps({"format": FORMAT, **asdict(self)}), encoding="utf-8")

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the file."""
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] > FORMAT:
                raise InputError(f"{path} has format {stored['format']}, from a later thinwire")
            normals = [Normal(**normal) for normal in stored["normals"]]
            return cls(Sensors(**stored["sensors"]), normals, stored["places"])
        except (KeyError, TypeError, json.JSONDecodeError) as error:
            raise InputError(f"{path} is damaged: {describe(error)}") from None


def _as_windows(x: Samples) -> Windows:
    if isinstance(x, Windows):
        return x
    steps = math.prod(x.shape[1:-1])
    return Windows(x.reshape(-1, x.shape[-1]), steps * np.arange(len(x)), steps)


def _pooled(errors: NDArray) -> NDArray:
    return np.asarray(np.sqrt(np.square(errors).mean(axis=1, keepdims=True)))


def _run_lengths(marked: NDArray, ends: NDArray, first: NDArray) -> NDArray:
    """Return how many rows in a row are marked, up to each of `ends` and from its `first` on."""
    rows = np.arange(len(marked), dtype=np.int32)[:, None]
    unmarked = np.maximum.accumulate(np.where(marked, -1, rows), axis=0)
    return np.asarray(ends[:, None] - np.maximum(unmarked[ends], first[:, None] - 1))


def _independent(values: NDArray) -> NDArray:
    """Return how many independent values each column is worth, given its autocorrelation."""
    count = len(values)
    spectrum = np.fft.rfft(values - values.mean(axis=0), 2 * count, axis=0)
    products = np.fft.irfft(np.abs(spectrum) ** 2, axis=0)[:count]
    correlations = products[1:] / np.where(products[0] > 0, products[0], np.inf)
    leading = np.minimum.accumulate(correlations > 0, axis=0)
    return np.asarray(count / (1 + 2 * (correlations * leading).sum(axis=0)))


def _reach(distances: NDArray, independent: NDArray) -> NDArray:
    """Return Student's prediction interval for each column, or what was seen if that is wider.

    A sensor that drifts gives few independent values, and so gets a wide reach. One that was
    constant gets next to none.
    """
    chance = _FALSE_ALARMS / 2 / distances.shape[1]
    factor = -stdtrit(np.maximum(independent - 1, 1), chance) * np.sqrt(1 + 1 / independent)
    seen = np.quantile(np.abs(distances), 1 - _OUTLIERS, axis=0, method="higher")
    return np.asarray(np.maximum(factor * distances.std(axis=0), 1.05 * seen) + 1e-30)
