"""Tables of readings, as CSV or Parquet files."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from clients.data.source import Source
from clients.data.windows import Samples


def read_like(dataset: str, columns: Mapping[str, Any]) -> Source:
    """Read a device's own table with a federation's `columns`."""
    raise NotImplementedError


def samples(table: Any, columns: Mapping[str, Any]) -> tuple[Samples, NDArray]:
    """Return the samples of a new table, and the position of each one's last row in it."""
    raise NotImplementedError
