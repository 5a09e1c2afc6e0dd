"""`thinwire models` and `thinwire rollback`: the versions of a federation's models."""

import json
import time
from pathlib import Path
from typing import Any

from fl_app.federation.folders import ServerSettings, server_folder
from fl_app.federation.trail import Entry, Trail
from fl_app.run_folder import RunFolder
from fl_app.shelf import DEFAULT_NAME
from thinwire.server import status
from thinwire_link.common.errors import InputError, one_line

_ANSWER_SECONDS = 5


def versions(path: Path) -> list[dict[str, Any]]:
    """Return a row for each finished version of each model."""
    devices = status.devices(path)[0]
    return [
        {
            "name": trail.name,
            "version": entry.number,
            "made": entry.made,
            "from": entry.base or None,
            "metric": entry.metric,
            "score": entry.score,
            "status": _state(trail, entry),
            "devices": _users(devices, trail.name, entry.number),
            "run": entry.run,
        }
        for trail in Trail.all_of(server_folder(path))
        for entry in trail.finished
    ]


def _state(trail: Trail, entry: Entry) -> str:
    if entry.status == "withdrawn":
        return "rolled back"
    if not entry.is_useful:
        return "rejected"
    return "latest" if entry is trail.latest else "earlier"


def _users(devices: list[dict[str, Any]], name: str, number: int) -> list[int]:
    using = ((row["node"], row["models"].get(name)) for row in devices)
    return [n for n, use in using if use and use["version"] == number and use["uses"] != "baseline"]


def show(path: Path, *, as_json: bool) -> str:
    """Return the versions as a table, or as a JSON list."""
    rows = versions(path)
    if as_json:
        return json.dumps(rows, indent=2)
    if not rows:
        return "No run has finished on this federation yet."
    header = ["name", "version", "made (UTC)", "from", "on the example", "status", "used by", "run"]
    cells = [
        [
            *(row["name"], row["version"], row["made"][:16].replace("T", " "), row["from"] or ""),
            status.shown_score(row),
            row["status"],
            one_line(",".join(map(str, row["devices"])), 40),
            one_line(row["run"]),
        ]
        for row in rows
    ]
    return status.as_table(header, cells)


def rollback(path: Path, name: str | None, to: str | None) -> str:
    """Withdraw a model's versions after the one named, or else its latest, and say so."""
    folder = server_folder(path)
    ServerSettings.read(folder)
    made = {} if to is None or to.isdecimal() else _version_of_run(Path(to).expanduser())
    name = _known_name(folder, name or made.get("name"))
    with Trail.changing(folder, name) as trail:
        target = _before_latest(trail) if to is None else _named(trail, to, made)
        for entry in trail.finished:
            if entry.number >= target:
                entry.status = "released" if entry.number == target else "withdrawn"
    deadline = time.monotonic() + _ANSWER_SECONDS
    while True:
        devices = status.devices(path)[0]
        later = [row for row in devices if row["models"].get(name, {}).get("version", 0) > target]
        if not any(row["online"] for row in later) or time.monotonic() > deadline:
            break
        time.sleep(0.1)
    goal = f"version {target}" if target else "what the devices had before its first version"
    lines = [f"{name} is rolled back to {goal}."]
    for row in later:
        cause = (
            "keeps no earlier one, or has not answered"
            if row["online"]
            else "will switch when it connects"
        )
        lines.append(
            f"Device {row['node']} uses version {row['models'][name]['version']}, and {cause}."
        )
    return "\n".join(lines)


def _version_of_run(run: Path) -> dict[str, Any]:
    found: dict[str, Any] = RunFolder(run).info().get("version", {}) if run.is_dir() else {}
    if not found:
        raise InputError(f"--to: {run} is no finished run of a federation, and no version's number")
    return found


def _known_name(folder: Path, name: str | None) -> str:
    names = [trail.name for trail in Trail.all_of(folder) if trail.finished]
    chosen = (name or (names[0] if len(names) == 1 else DEFAULT_NAME)).lower()
    if chosen not in names:
        raise InputError(
            f"--name: should be one of the federation's models: {', '.join(names) or 'it has none'}"
        )
    return chosen


def _before_latest(trail: Trail) -> int:
    """Return the useful version before the latest, or 0 for a model that has no version."""
    useful = [e.number for e in trail.versions if e.status == "released" and e.is_useful]
    if len(useful) > 1:
        return useful[-2]
    if useful and trail.has_older_models:
        return 0
    raise InputError(f"{trail.name} has no earlier version to go back to")


def _named(trail: Trail, to: str, made: dict[str, Any]) -> int:
    for entry in trail.finished:
        if (entry.number, entry.key) == (made.get("number"), made.get("key")) or to == str(
            entry.number
        ):
            return entry.number
    raise InputError(f"--to: {to} is no version of {trail.name}; thinwire models lists them")
