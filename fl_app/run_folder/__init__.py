"""The files of a run: how a folder is claimed, written and read."""

import csv
import itertools
import json
import math
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from fl_app.config import absolute
from fl_app.run_folder import atomic
from thinwire_link.common.errors import InputError

FORMAT = 1
INFO = "run.json"
MODEL = "model.keras"
NODE_MODELS = "models"
LOG = "flwr.log"
CHECKPOINT = "checkpoint"
STOP = "STOP"
"""A file of this name asks the run to stop."""
BY_REQUEST, BY_FLOWER = "request", "flower"
"""Who interrupted a run: that file, or Flower, on `flwr stop` and when it crashes."""

# fmt: off
TABLES = {
    "rounds": (
        "round", "accuracy", "loss", "bytes_up", "bytes_down", "bytes_peer", "message_bytes",
        "eval_bytes", "seconds", "simulated_seconds", "joules", "disagreement",
        "validation_accuracy", "validation_loss", "nodes_trained", "bytes_uncompressed",
        "ideal_raw_bits", "ideal_entropy_bits", "distortion", "carbon_kg", "worst_accuracy",
    ),
    "nodes": (
        "round", "node", "status", "examples", "accuracy", "loss", "self_accuracy", "self_loss",
        "shared_accuracy", "shared_loss", "train_loss", "staleness", "bytes_up", "bytes_down",
        "resent", "load_seconds", "train_seconds", "eval_seconds", "coding_seconds", "reason",
        "ideal_raw_bits", "ideal_entropy_bits", "distortion", "final_validation_loss", "bytes_peer",
        "lost_state",
    ),
    "classes": ("round", "node", "class", "examples", "accuracy", "name"),
    "shards": ("node", "class", "examples", "name"),
    "links": ("sender", "receiver", "share"),
}
# fmt: on
_ENDING = ("ended", "error", "stopped_by", "target", "waiting", "awaited")
_FILES = {
    INFO,
    MODEL,
    f"{NODE_MODELS}/node0.keras",
    LOG,
    STOP,
    *(f"{table}.csv" for table in TABLES),
}


@dataclass(frozen=True)
class RunFolder:
    """A folder that belongs to one run."""

    path: Path

    @classmethod
    def claim(cls, output_dir: str, base_dir: str, *, by: str = INFO) -> "RunFolder":
        """Take `output_dir`, or without one a new folder under `runs/`, by creating the file `by`.

        The launcher claims with `LOG`, and its ServerApp then with `INFO`.
        """
        path = absolute(output_dir or "runs", base_dir)
        try:
            path.mkdir(parents=True, exist_ok=True)
            if not output_dir:
                path = _new_subfolder(path)
            if any((path / name).exists() for name in _FILES - {LOG}):
                raise FileExistsError
            (path / by).touch(exist_ok=False)
        except FileExistsError:
            kind = "holds another run" if path.is_dir() else "is a file"
            raise InputError(f"output-dir: {path} {kind}, and nothing is overwritten") from None
        except OSError as error:
            raise InputError(f"output-dir: {path}: {error.strerror}") from None
        return cls(path)

    def replacing(self, name: str) -> AbstractContextManager[Path]:
        """Give a path to write to, which then becomes `name` in one step."""
        return atomic.replacing(self.path / name)

    def update_info(self, **changes: Any) -> None:
        """Change keys of `run.json`."""
        self._write_info({**self.info(), **changes})

    def reopen(self, **changes: Any) -> None:
        """Mark the run as under way, and forget how it may have ended before."""
        kept = {key: value for key, value in self.info().items() if key not in _ENDING}
        self._write_info(kept | {"status": "running"} | changes)

    def _write_info(self, values: Mapping[str, Any]) -> None:
        info = {"format": FORMAT, **values}
        with self.replacing(INFO) as draft:
            draft.write_text(json.dumps(info, indent=2, default=str) + "\n", encoding="utf-8")

    def info(self) -> dict[str, Any]:
        """Return `run.json`, which is empty until the run starts."""
        path = self.path / INFO
        try:
            info: dict[str, Any] = json.loads(
                (path.read_bytes() if path.exists() else b"") or b"{}"
            )
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}") from None
        if info.get("format", FORMAT) > FORMAT:
            raise InputError(f"{path} has format {info['format']}, from a later thinwire")
        return info

    def append(self, table: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """Add rows to a table. A value that is absent, None or NaN is an empty cell."""
        with (self.path / f"{table}.csv").open("a", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, TABLES[table], lineterminator="\n")
            if not file.tell():
                writer.writeheader()
            writer.writerows({key: cell(value) for key, value in row.items()} for row in rows)

    def rows(self, table: str) -> list[dict[str, str]]:
        """Return the rows of a table that are complete so far."""
        path = self.path / f"{table}.csv"
        data = path.read_bytes() if path.exists() else b""
        return list(csv.DictReader(data[: data.rfind(b"\n") + 1].decode().splitlines(True)))


def _new_subfolder(parent: Path) -> Path:
    stamp = datetime.now().strftime("%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        path = parent / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return path


def cell(value: Any) -> Any:
    """Return a value as a CSV file should have it."""
    if isinstance(value, float) and math.isnan(value):
        return None
    # A spreadsheet would run such text as a formula. Whole numbers, as in the label −1, are safe.
    if isinstance(value, str) and value.lstrip()[:1] in tuple("=+-@") and not value[1:].isdigit():
        return "'" + value
    return value
