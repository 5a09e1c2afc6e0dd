"""`thinwire status`: which devices are online, what they have sent, and how their models do."""

import contextlib
import json
from datetime import UTC, datetime
from itertools import zip_longest
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from rich.filesize import decimal

from fl_app import atomic
from fl_app.federation.folders import STATE, ServerSettings, server_folder
from fl_app.grids.hub_client import HubClient
from thinwire.server.member import Activity
from thinwire_link.common.errors import FederationError, one_line

_FILE = "devices.json"
_ACTIVITY = TypeAdapter(dict[int, Activity])


def read_activity(folder: Path) -> dict[int, Activity]:
    """Return what the server last saved. It is only a report, so a damaged file counts as none."""
    try:
        return _ACTIVITY.validate_json((folder / STATE / _FILE).read_bytes())
    except (OSError, ValueError):
        return {}


def write_activity(folder: Path, activity: dict[int, Activity]) -> None:
    """Save the devices' activity."""
    with atomic.replacing(folder / STATE / _FILE) as draft:
        draft.write_bytes(_ACTIVITY.dump_json(activity))


def devices(path: Path) -> tuple[list[dict[str, Any]], bool]:
    """Return a row for each device that has not been removed, and whether the server is up."""
    settings = ServerSettings.read(folder := server_folder(path))
    activity, online, is_up = read_activity(folder), [], False
    with contextlib.suppress(FederationError), contextlib.closing(HubClient(folder)) as hub:
        found, online = hub.call("status")
        activity, is_up = _ACTIVITY.validate_python(found), True
    rows = []
    for shard in sorted(set(range(settings.nodes)) - set(settings.shut_out(folder))):
        (own := activity.get(shard, Activity())).add(0)
        seen = own.last_seen and datetime.fromtimestamp(own.last_seen, UTC)
        health = own.report.health
        rows.append(
            {
                "node": shard,
                "online": shard in online,
                "last_seen": seen.isoformat(timespec="seconds") if seen else None,
                "round": own.round,
                "bytes_this_month": own.bytes,
                "note": own.note or health.trouble,
                "version": own.version or None,
                "models": own.report.model_dump()["models"],
                "rows_left_out": health.rows_left_out,
                "bad_cells": health.bad_cells,
                "drifted": health.drifted,
            }
        )
    return rows, is_up


def show(path: Path, *, as_json: bool) -> str:
    """Return the devices as a table, or as a JSON list."""
    rows, is_up = devices(path)
    if as_json:
        return json.dumps(rows, indent=2)
    header = ["node", "online", "last seen (UTC)", "round", "this month", "thinwire", "models", ""]
    table = as_table(header, [line for row in rows for line in _lines(row)])
    return table if is_up else f"{table}\nThe server is not running."


def _lines(row: dict[str, Any]) -> list[list[Any]]:
    """Return a device's cells: a line for each of its models and remarks."""
    seen = (row["last_seen"] or "never")[:19].replace("T", " ")
    first = [row["node"], "yes" if row["online"] else "no", seen, row["round"] or ""]
    first += [decimal(row["bytes_this_month"]), row["version"] or ""]
    models = [_model(name, use) for name, use in row["models"].items()]
    remarks = {
        row["note"]: row["note"],
        f"rows left out: {row['rows_left_out']}": row["rows_left_out"],
        f"cells with no reading: {row['bad_cells']}": row["bad_cells"],
        f"drifted: {', '.join(row['drifted'])}": row["drifted"],
    }
    pairs = zip_longest(models or [""], (text for text in remarks if remarks[text]), fillvalue="")
    return [[*([""] * len(first) if n else first), *pair] for n, pair in enumerate(pairs)]


def _model(name: str, use: dict[str, Any]) -> str:
    which = {"shared": f"{use['version']}", "personal": f"{use['version']} (personal)"}
    parts = [f"{name} {which.get(use['uses'], '(baseline)')}", shown_score(use)]
    return ": ".join(filter(None, parts))


def shown_score(row: dict[str, Any]) -> str:
    """Return a row's `metric` and `score` as text."""
    return "" if row["score"] is None else f"{row['metric']} {row['score']:.4g}"


def as_table(header: list[str], rows: list[list[Any]]) -> str:
    """Return cells in aligned columns. They may hold text from a device."""
    lines = [[one_line(str(cell)) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
