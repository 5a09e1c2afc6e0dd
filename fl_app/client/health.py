"""Looks at the newest rows of a device's log, with the columns of each model in use."""

from pathlib import Path

import numpy as np
import pandas as pd

from clients.data.source import History
from clients.data.tables import live
from clients.data.tables.schema import Schema
from clients.data.tables.table import Table
from fl_app import migration
from fl_app.federation.device_report import MOST_DRIFTED, Health
from fl_app.federation.folders import DeviceFolder
from fl_app.shelf import TASK, Shelf, Version
from strategies.text_file import read_json
from thinwire_link.common.errors import InputError

UNREADABLE = "its data cannot be read; thinwire device --check says why"
"""The error itself may quote a cell."""
_LOOKED_AT = History(rows=10_000)
_RECENT_ROWS = 200
_DRIFT_DEVIATIONS = 2
_ROUNDING = 1e-6


def measure(device: DeviceFolder) -> Health:
    """Count the damaged rows and cells, and find the readings that have drifted."""
    rows = cells = 0
    drifted: list[str] = []
    for shelf in Shelf.all_of(device.folder) if device.own_data else ():
        if not (used := shelf.in_use()):
            continue
        columns = migration.description(read_json(shelf.folder(used.number) / TASK))["columns"]
        if not columns:
            continue
        schema = Schema.restored(columns)
        try:
            tables = live.read(Path(device.own_data), schema, _LOOKED_AT)
            drifted += _drifted(tables, schema, used)
        except (InputError, OSError):
            return Health(trouble=UNREADABLE)
        rows = max(rows, sum(table.left_out for table in tables))
        cells = max(cells, sum(sum(table.emptied.values()) for table in tables))
    names = [name[:60] for name in dict.fromkeys(drifted)]
    return Health(rows_left_out=rows, bad_cells=cells, drifted=names[:MOST_DRIFTED])


def _drifted(tables: list[Table], schema: Schema, used: Version) -> list[str]:
    """Return the columns whose recent median lies far from their mean in the training rows."""
    recent = schema.feature_rows(tables)[-_RECENT_ROWS:]
    kinds = schema.description()["feature_kinds"]
    names = schema.description()["feature_columns"]
    if not used.means:
        return []
    distances = np.abs(pd.DataFrame(recent).median().to_numpy() - used.means)
    limits = _DRIFT_DEVIATIONS * np.array(used.deviations) + _ROUNDING * np.abs(used.means)
    return [names[n] for n in np.flatnonzero(distances > limits) if kinds[n] == "number"]
