"""Samples that are windows of consecutive rows of a table, without a copy for each window."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire_link.common.errors import InputError

_MOST_VALUES = 500_000_000


@dataclass(frozen=True)
class Windows:
    """Sample i is `rows[starts[i] : starts[i] + length]`. It is indexed as an array of samples is.

    `horizon` is how many rows after a window's last its farthest target lies.

    >>> windows = Windows(np.arange(5.0)[:, None], np.array([0, 2]), length=3)
    >>> windows.shape, windows[np.array([1])].tolist()
    ((2, 3, 1), [[[2.0], [3.0], [4.0]]])
    """

    rows: NDArray
    starts: NDArray
    length: int
    horizon: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        """The samples, the rows of each, and the features."""
        return len(self.starts), self.length, self.rows.shape[1]

    @property
    def dtype(self) -> np.dtype:
        """That of the rows."""
        return self.rows.dtype

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> NDArray:
        starts = self.starts[index]
        if (size := starts.size * self.length * self.rows.shape[1]) > _MOST_VALUES:
            raise InputError(
                f"window: {starts.size:,} samples of {self.length:,} rows are {size:,} values, and "
                f"at most {_MOST_VALUES:,} can be used at once; lower window, or raise stride"
            )
        return np.asarray(self.rows[starts[..., None] + np.arange(self.length)])


Samples = NDArray | Windows


def values_of(x: Samples) -> NDArray:
    """Return each value of the samples once: of windows, the rows."""
    return x.rows if isinstance(x, Windows) else x


def subset(x: Samples, indices: NDArray) -> Samples:
    """Return some samples. Windows keep only the rows that they use."""
    if not isinstance(x, Windows):
        return np.asarray(x[indices])
    starts, edges = x.starts[indices], np.zeros(len(x.rows) + 1, np.int64)
    np.add.at(edges, starts, 1)
    np.add.at(edges, starts + x.length, -1)
    used = np.flatnonzero(np.cumsum(edges)[:-1])
    return replace(x, rows=x.rows[used], starts=np.searchsorted(used, starts))


def concatenated(parts: Sequence[Samples]) -> Samples:
    """Return the samples of several parts, which are all arrays or all windows."""
    if not (windows := [part for part in parts if isinstance(part, Windows)]):
        return np.concatenate([values_of(part) for part in parts])
    offsets = np.cumsum([0, *(len(part.rows) for part in windows)])
    starts = [part.starts + offset for part, offset in zip(windows, offsets, strict=False)]
    rows = np.concatenate([part.rows for part in windows])
    return replace(windows[0], rows=rows, starts=np.concatenate(starts))


def as_arrays(name: str, x: Samples) -> dict[str, NDArray]:
    """Return samples as named arrays, for a file."""
    if not isinstance(x, Windows):
        return {name: x}
    return {
        name: x.rows,
        f"{name}_starts": x.starts,
        f"{name}_span": np.array([x.length, x.horizon]),
    }


def from_arrays(name: str, arrays: Mapping[str, NDArray]) -> Samples:
    """Return the samples that `as_arrays` gave these arrays for."""
    if f"{name}_starts" not in arrays:
        return arrays[name]
    return Windows(arrays[name], arrays[f"{name}_starts"], *arrays[f"{name}_span"].tolist())
