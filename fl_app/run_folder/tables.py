"""The CSV tables of a run, and their reader. It also takes what a spreadsheet has saved again."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from strategies.text_file import decode, find_separator, read_bytes
from thinwire_link.common.errors import InputError

Columns = dict[str, list[str]]
# fmt: off
TABLES = {
    "rounds": (
        "round", "accuracy", "loss", "bytes_up", "bytes_down", "bytes_peer", "message_bytes",
        "eval_bytes", "seconds", "simulated_seconds", "joules", "disagreement",
        "validation_accuracy", "validation_loss", "nodes_trained", "bytes_uncompressed",
        "ideal_raw_bits", "ideal_entropy_bits", "distortion", "carbon_kg", "worst_accuracy",
        "link_bytes", "macro_f1", "mae", "rmse", "validation_macro_f1", "validation_mae",
        "epsilon", "worst_mae",
    ),
    "nodes": (
        "round", "node", "status", "examples", "accuracy", "loss", "self_accuracy", "self_loss",
        "shared_accuracy", "shared_loss", "train_loss", "staleness", "bytes_up", "bytes_down",
        "resent", "load_seconds", "train_seconds", "eval_seconds", "coding_seconds", "reason",
        "ideal_raw_bits", "ideal_entropy_bits", "distortion", "final_validation_loss", "bytes_peer",
        "lost_state", "macro_f1", "mae", "rmse", "self_mae", "shared_mae", "epsilon",
        "noise_multiplier",
    ),
    "classes": ("round", "node", "class", "examples", "accuracy", "name"),
    "shards": ("node", "class", "examples", "name"),
    "links": ("sender", "receiver", "share"),
    "confusion": ("true", "predicted", "examples"),
    "predictions": ("sample", "name", "truth", "prediction"),
    "errors": ("sample", "error"),
}
# fmt: on
OF_THE_LAST_MODEL = ("confusion", "predictions", "errors")
"""These are written whole when a run ends. The other tables grow."""
TEXT_COLUMNS = ("status", "reason", "name", "true", "predicted")
_KEYS = ("round", "node", "class", "sender", "receiver", "sample")
_ROUNDED_COUNT = re.compile(r"\d{1,3}\.\d{3}|.*E.*")
"""A count with a thousands separator, or as a spreadsheet shortens it: 1.2E+11."""


def read_columns(folder: Path, table: str, info: Mapping[str, Any]) -> Columns:
    """Return a table's cells by column, in the order of the rounds and with decimal points.

    `info` is the run's `run.json`. A finished run's table must be complete. Any other may end in a
    half-written row, which is left out.
    """
    path, finished = folder / f"{table}.csv", info.get("status") == "finished"
    if not path.exists() and table != "rounds":
        return {}
    data = read_bytes(path) if path.exists() else b""
    ended = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
    text = decode(data if finished else data[:ended], path)
    try:
        columns = _parse(text, table, finished) if text else {}
        last = next(reversed(columns), "")
        if finished and ended < len(data) and last.startswith("worst_") and any(columns[last]):
            _check_last_cell(columns, last, read_columns(folder, "nodes", info))
        if "round" in columns:
            rounds = list(map(int, columns["round"]))
            order = sorted(range(len(rounds)), key=rounds.__getitem__)
            columns = {name: [cells[n] for n in order] for name, cells in columns.items()}
        if table == "rounds":
            _check_rounds(columns.get("round", []), _last_round(info) if finished else -1)
        elif finished:
            _check_complete(folder, table, columns, info)
    except (ValueError, csv.Error) as error:
        if isinstance(error, InputError):  # It names another table.
            raise
        raise InputError(f"{path} is not as the run wrote it: {error}") from None
    return columns


def _parse(text: str, table: str, finished: bool) -> Columns:
    """Read from the header on. Lines above it, such as a title or `sep=;`, are passed over."""
    first = TABLES[table][0]
    header = re.search(rf'(?im)(?:^|(?<=\r))(?:.*[;,\t])?[" ]*{first}[" ]*(?:[;,\t].*|\r?$)', text)
    if not header:
        raise ValueError(f"it has no header with the column {first}")
    separator, rest = find_separator([header[0]]), io.StringIO(text[header.start() :], newline="")
    cells = csv.reader(rest, delimiter=separator, skipinitialspace=True)
    names, *rows = (row for row in cells if "".join(row).strip())
    names = ["_".join(name.lower().split()) for name in names]
    if not finished and rows and len(rows[-1]) < len(names):
        rows.pop()
    for number, row in enumerate(rows, 1):
        if len(row) < len(names) or any(row[len(names) :]):
            raise ValueError(f"row {number} has {len(row)} cells, and the header {len(names)}")
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ValueError(f"it has the column {twice[0][:30]!r} twice")
    columns = {name: [row[place] for row in rows] for place, name in enumerate(names) if name}
    numeric = [name for name in TABLES[table] if name in columns and name not in TEXT_COLUMNS]
    comma = not any("." in "".join(columns[name]) for name in numeric)
    for name in numeric:
        clean = {cell: _number(cell, name, comma) for cell in dict.fromkeys(columns[name])}
        columns[name] = [clean[cell] for cell in columns[name]]
    return columns


def _number(cell: str, column: str, decimal_comma: bool) -> str:
    """Return a cell with a decimal point, or refuse what its column cannot have held."""
    text = cell.strip().replace(",", ".") if decimal_comma else cell.strip()
    try:
        value = float(text or "nan")
    except ValueError:
        raise ValueError(f"{column} has {cell[:30]!r}, which is not a number") from None
    if column in _KEYS:
        if not (value.is_integer() and 0 <= value < 2**63):
            raise ValueError(f"{column} has {cell[:30]!r}, which is not a whole number from 0")
        return str(int(value))
    if ("bytes" in column or column == "examples") and _ROUNDED_COUNT.fullmatch(text):
        raise ValueError(f"{column} has {cell[:30]!r}; save counts as plain digits")
    if column.endswith("accuracy") and text and not 0 <= value <= 1:
        raise ValueError(f"{column} has {cell[:30]!r}, which is not from 0 to 1")
    return text


def _last_round(info: Mapping[str, Any]) -> int:
    """Return the last round that a finished run is known to have made."""
    known = [info.get("model_round"), (info.get("target") or {}).get("rounds")]
    if info.get("stopped_by") == "rounds":
        known.append(info.get("config", {}).get("num-server-rounds"))
    return max((number for number in known if number is not None), default=-1)


def _check_rounds(rounds: list[str], last: int) -> None:
    for expected, found in enumerate(map(int, rounds)):
        if found != expected:
            fault = f"has round {found} twice" if found < expected else f"lacks round {expected}"
            raise ValueError(f"it {fault}")
    if len(rounds) <= last:
        raise ValueError(f"it lacks round {len(rounds)}, though the run finished after {last}")


def _check_last_cell(rounds: Columns, column: str, nodes: Columns) -> None:
    """Without a line end, the worst node's score may have lost digits. `nodes.csv` tells."""
    pairs = zip(nodes.get("round", ()), nodes.get(column.removeprefix("worst_"), ()), strict=False)
    scores = [float(score) for number, score in pairs if score and number == rounds["round"][-1]]
    if not any(math.isclose(float(rounds[column][-1] or -1), score) for score in scores or [-1]):
        raise ValueError(f"its last line has no end, and its {column} is not in nodes.csv")


def _check_complete(folder: Path, table: str, columns: Columns, info: Mapping[str, Any]) -> None:
    """Refuse a table with fewer rows than `run.json` and the other tables call for."""
    nodes, classes = info.get("nodes") or 0, len(info.get("data", {}).get("classes", ()))
    if table == "nodes":
        keys, needed = ["round", "node"], nodes * _last_round(info)
    elif table == "classes":
        scored = read_columns(folder, "nodes", info)
        rows = zip(*(scored.get(key, ()) for key in ("round", "node", "accuracy")), strict=False)
        keys = ["round", "node", "class"]
        needed = classes * len({(number, node) for number, node, score in rows if score})
    else:
        keys, needed = ["node", "class"], nodes * classes * (table == "shards")
    if (found := len(set(zip(*(columns.get(key, ()) for key in keys), strict=False)))) < needed:
        raise ValueError(f"it has {found} of the {needed} rows of the finished run")
