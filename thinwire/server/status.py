"""`thinwire status`: which devices are online, and what they have used."""

import contextlib
import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from rich.filesize import decimal

from fl_app import atomic
from fl_app.federation.folders import STATE, ServerSettings, server_folder
from fl_app.grids.hub_client import HubClient
from thinwire.server.member import Activity
from thinwire_link.common.errors import FederationError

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
        rows.append(
            {
                "node": shard,
                "online": shard in online,
                "last_seen": seen.isoformat(timespec="seconds") if seen else None,
                "round": own.round,
                "bytes_this_month": own.bytes,
                "note": own.note,
            }
        )
    return rows, is_up


def show(path: Path, *, as_json: bool) -> str:
    """Return the devices as a table, or as a JSON list."""
    rows, is_up = devices(path)
    if as_json:
        return json.dumps(rows, indent=2)
    line = "{:>4}  {:<6}  {:<19}  {:>6}  {:>10}  {}".format
    lines = [line("node", "online", "last seen (UTC)", "round", "this month", "")]
    for row in rows:
        seen = (row["last_seen"] or "never")[:19].replace("T", " ")
        used, number = decimal(row["bytes_this_month"]), row["round"] or ""
        lines.append(
            line(row["node"], "yes" if row["online"] else "no", seen, number, used, row["note"])
        )
    lines += [] if is_up else ["The server is not running."]
    return "\n".join(map(str.rstrip, lines))
