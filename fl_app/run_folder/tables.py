"""The CSV tables of a run, and their reader, which refuses one that is not as it was written."""

import csv
import io
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from strategies.text_file import opened
from thinwire_link.common.errors import InputError, one_line

Columns = dict[str, list[str]]
# fmt: off
TABLES = {
    "rounds": (
        "round", "accuracy", "loss", "bytes_up", "bytes_down", "bytes_peer", "message_bytes",
        "eval_bytes", "seconds", "simulated_seconds", "joules", "disagreement",
        "validation_accuracy", "validation_loss", "nodes_trained", "bytes_uncompressed",
        "ideal_raw_bits", "ideal_entropy_bits", "distortion", "carbon_kg", "worst_accuracy",
        "link_bytes", "macro_f1", "mae", "rmse", "validation_macro_f1", "validation_mae",
        "epsilon", "simulated_epsilon", "budget_bytes", "needed_bytes", "worst_mae",
    ),
    "nodes": (
        "round", "node", "status", "examples", "accuracy", "loss", "self_accuracy", "self_loss",
        "shared_accuracy", "shared_loss", "train_loss", "staleness", "bytes_up", "bytes_down",
        "resent", "load_seconds", "train_seconds", "eval_seconds", "coding_seconds", "reason",
        "ideal_raw_bits", "ideal_entropy_bits", "distortion", "final_validation_loss", "bytes_peer",
        "lost_state", "macro_f1", "mae", "rmse", "self_mae", "shared_mae", "epsilon",
        "noise_multiplier", "simulated_epsilon",
    ),
    "classes": ("round", "node", "class", "examples", "accuracy", "name"),
    "shards": ("node", "class", "examples", "name"),
    "links": ("sender", "receiver", "share"),
    "confusion": ("true", "predicted", "examples"),
    "predictions": ("sample", "name", "truth", "prediction"),
    "errors": ("sample", "error"),
    "devices": ("node", "samples", "baseline", "previous", "shared", "personal", "uses"),
}
# fmt: on
OF_THE_LAST_MODEL = ("confusion", "predictions", "errors", "devices")
"""These are written whole when a run ends. The other tables grow."""
TEXT_COLUMNS = ("status", "reason", "name", "true", "predicted", "uses")
_KEYS = ("round", "node", "class", "sender", "receiver", "sample")
_ROUNDED_COUNT = re.compile(r"\d{1,3}\.\d{3}|.*E.*")
"""A count with a thousands separator, or as a spreadsheet shortens it: 1.2E+11."""


def read_columns(folder: Path, table: str, info: Mapping[str, Any]) -> Columns:
    """Return a table's cells by column, in the order of the rounds.

    `info` is the run's `run.json`. A finished run's table must be complete. Any other may end in a
    half-written row, which is left out.
    """
    path, finished = folder / f"{table}.csv", info.get("status") == "finished"
    if not path.exists() and table != "rounds":
        return {}
    text = ""
    if path.exists():
        # A writer may be halfway through a character.
        with opened(path, errors="strict" if finished else "replace") as file:
            text = file.read()
    try:
        whole_lines = text[: text.rfind("\n") + 1]
        columns = _parse(text if finished else whole_lines, table, finished)
        last = next(reversed(columns), "")
        if finished and text != whole_lines and last.startswith("worst_") and any(columns[last]):
            _check_last_cell(columns, last, read_columns(folder, "nodes", info))
        if table == "rounds":
            _check_rounds(columns.get("round", []), _last_round(info) if finished else -1)
        elif finished:
            _check_complete(folder, table, columns, info)
    except InputError:  # It names another table.
        raise
    except (ValueError, csv.Error) as error:
        raise InputError(f"{path} is not as the run wrote it: {one_line(str(error))}") from None
    return columns


def _parse(text: str, table: str, finished: bool) -> Columns:
    import pandas as pd

    if not finished and text.count('"') % 2:  # A writer is within a cell of several lines.
        text += '"'
    if not text:
        return {}
    # Only this engine tells a row that is cut short from one that ends in empty cells.
    options = {"engine": "python", "sep": None, "dtype": object, "keep_default_na": False}
    frame = pd.read_csv(io.StringIO(text), **options)
    frame = frame.rename(columns=lambda name: "_".join(name.lower().split()))
    if TABLES[table][0] not in frame or not isinstance(frame.index, pd.RangeIndex):
        raise ValueError("its first line is not its header")
    if not frame.columns.str.split(".").str[0].is_unique:  # pandas numbers a repeated name.
        raise ValueError("it has a column twice")
    short = frame.isna().any(axis=1)
    if short.iloc[: None if finished else -1].any():
        raise ValueError(f"row {short.argmax() + 1} has fewer cells than the header")
    frame = frame[~short & (frame != "").any(axis=1)]
    for name in TABLES[table]:
        if name in frame and name not in TEXT_COLUMNS:
            if name in _KEYS:
                frame[name] = frame[name].str.removesuffix(".0")
            for cell in frame[name].unique():
                _check_number(cell, name)
    if "round" in frame:
        frame = frame.sort_values("round", key=pd.to_numeric, kind="stable")
    return {name: cells.tolist() for name, cells in frame.items()}


def _check_number(cell: str, column: str) -> None:
    """Refuse what a column cannot have held."""
    try:
        value = float(cell or "nan")
    except ValueError:
        raise ValueError(f"{column} has {cell[:30]!r}, which is not a number") from None
    if column in _KEYS and not (cell.isdecimal() and value < 2**63):
        raise ValueError(f"{column} has {cell[:30]!r}, which is not a whole number from 0")
    if ("bytes" in column or column == "examples") and _ROUNDED_COUNT.fullmatch(cell):
        raise ValueError(f"{column} has {cell[:30]!r}; save counts as plain digits")
    if column.endswith("accuracy") and cell and not 0 <= value <= 1:
        raise ValueError(f"{column} has {cell[:30]!r}, which is not from 0 to 1")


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
