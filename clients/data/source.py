"""What a reader of data is told, and what it returns."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clients.data.scaling import Scaling
from clients.data.windows import Samples
from thinwire_link.common.errors import InputError

TEST_FRACTION = 0.2
_HOURS = {"h": 1, "d": 24, "w": 7 * 24, "y": 365 * 24}


def held_out_by_place(count: int, fraction: float) -> NDArray[np.bool_]:
    """Mark a random `fraction` of so many samples, without looking at any of them."""
    held = np.random.default_rng(0).permutation(count) < round(fraction * count)
    if held.all() or not held.any():
        raise InputError(f"test-fraction: {count} samples are too few to hold out a test set")
    return held


@dataclass(frozen=True)
class History:
    """The newest part of a log: so many `rows`, or so many `seconds`. Without either, all of it."""

    rows: int = 0
    seconds: float = 0

    @classmethod
    def parse(cls, text: str) -> "History":
        """Read the setting `history`.

        >>> History.parse("5000").rows, History.parse("2d").seconds, History.parse("all").is_bounded
        (5000, 172800.0, False)
        """
        match = re.fullmatch(r"(\d{1,9})|(\d{1,6}(?:\.\d+)?) ?([hdwy])", text.strip().lower())
        if match and match[1] and int(match[1]):
            return cls(rows=int(match[1]))
        if match and match[2] and float(match[2]):
            return cls(seconds=float(match[2]) * 3600 * _HOURS[match[3]])
        if text.strip().lower() != "all":
            raise InputError(
                f"should be all, a number of rows, or a time such as 90d, not {text!r}"
            )
        return cls()

    @property
    def is_bounded(self) -> bool:
        """Whether it may leave out older rows."""
        return bool(self.rows or self.seconds)


WHOLE_LOG = History()


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """The settings that decide how a data set is read. Each is the setting of the same name."""

    task: str = "auto"
    target: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    window: int = 1
    stride: int = 1
    horizons: tuple[int, ...] = ()
    """The numbers in the setting `horizon`, in rising order. Without a horizon there are none."""
    sequence: str = ""
    time: str = ""
    missing: str = "auto"
    test_dataset: str = ""
    test_fraction: float = TEST_FRACTION
    description: str = ""
    """No setting: the `Dataset.description`, as JSON, that a resumed run was begun with."""
    files_apart: bool = False
    """The partition deals out whole files, so each is a device even if it goes on from another."""
    is_private: bool = False
    """As in `Dataset`."""

    @property
    def has_windows(self) -> bool:
        """Whether a sample spans several rows."""
        return self.window > 1 or bool(self.horizons)

    @property
    def missing_entries(self) -> list[str]:
        """The entries of the list `missing`."""
        return [] if self.missing == "none" else self.missing.split(",")


@dataclass(frozen=True)
class Source:
    """Samples and targets as a file has them. Without a test part, `prepare` holds one out.

    Targets are numbers or text, with a row for each sample. Samples alone have none.
    """

    x_train: Samples
    y_train: NDArray | None = None
    x_test: Samples | None = None
    y_test: NDArray | None = None
    class_names: Sequence[str] | None = None
    groups: Mapping[str, NDArray] = field(default_factory=dict)
    """For keys such as `recording`, `file` or `sequence`, a value for each training sample."""
    scaling: Scaling | None = None
    notes: Sequence[str] = ()
    target_names: Sequence[str] = ()
    test_files: NDArray | None = None
    """For each test sample, its value of the group `file`, if it was held out of those files."""
    columns: Mapping[str, Any] | None = None
    """Of a table: how its columns became features, as JSON values. Its samples may hold NaN."""
    forecast: list[tuple[int, int]] | None = None
    """Of a forecast: for each column of targets, the feature that is its past, and its horizon.

    The feature is -1 where the target is no feature, or is a category.
    """
    feature_names: Sequence[str] = ()
    """Of arrays that were a DataFrame: its columns."""
    input_shapes: Mapping[str, Sequence[int]] | None = None
    """Of several inputs, as `clients.data.several_inputs` joins them: the shape of each."""
    trained_until: float | None = None
    """Of a log with dates: the time of its newest training row."""
