"""The run folder, which holds a run's description (`run.json`), its tables and its models."""

import csv
import itertools
import json
import math
import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from fl_app import atomic, migration
from fl_app.config import absolute
from fl_app.run_folder.tables import TABLES as TABLES
from fl_app.run_folder.tables import read_columns
from fl_app.shelf import ALARMS as ALARMS
from fl_app.shelf import MODEL as MODEL
from fl_app.shelf import TASK as TASK
from strategies.text_file import read_json
from thinwire_link.common.errors import InputError, one_line

FORMAT = 3
INFO = "run.json"
NODE_MODELS = "models"
LOG = "flwr.log"
CHECKPOINT = "checkpoint"
STOP = "STOP"
"""A file of this name asks the run to stop."""
BY_REQUEST, BY_FLOWER = "request", "flower"
"""Who interrupted a run: that file, or Flower, on `flwr stop` and when it crashes."""

_ENDING = ("ended", "error", "stopped_by", "target", "warnings", "score", "version")
"""The keys of `run.json` that a resumed run forgets."""
_FILES = {
    INFO,
    MODEL,
    f"{NODE_MODELS}/node0.keras",
    LOG,
    STOP,
    *(f"{table}.csv" for table in TABLES),
}


_Count = Annotated[int, Field(strict=True, ge=0, lt=2**63)]


class _Data(BaseModel):
    hash: str = ""
    classes: list[str] = []
    task: str = "classification"
    metric: str = "accuracy"
    outputs: list[str] = []


class _Target(BaseModel):
    rounds: _Count | None


class _Version(BaseModel):
    name: str
    number: _Count
    key: str


class _Info(BaseModel):
    """The types of those keys of `run.json` that are computed with. Any may be absent."""

    format: _Count = FORMAT
    status: str = ""
    error: str = ""
    started: str = ""
    stopped_by: str | None = None
    config: dict[str, str | float | None] = {}
    nodes: _Count | None = None
    parameters: _Count | None = None
    model_round: _Count | None = None
    data: _Data = _Data()
    target: _Target | None = None
    baseline: dict[str, str | float | None] = {}
    score: dict[str, float | None] = {}
    privacy: dict[str, str] = {}
    notes: list[str] = []
    warnings: list[str] = []
    resumed: list[str] = []
    version: _Version | None = None
    troubles: dict[str, str] = {}
    handover_bytes: _Count | None = None


@dataclass(frozen=True)
class RunFolder:
    """Reads and writes the files of one run."""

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
        """Give a temporary path to write to, which then replaces the file `name` atomically."""
        return atomic.replacing(self.path / name)

    def update_info(self, **changes: Any) -> None:
        """Change keys of `run.json`."""
        self._write_info({**self.info(), **changes})

    def reopen(self, **changes: Any) -> None:
        """Mark the run as under way, and forget how it may have ended before."""
        kept = {key: value for key, value in self.info().items() if key not in _ENDING}
        self._write_info(kept | {"status": "running"} | changes)

    def _write_info(self, values: Mapping[str, Any]) -> None:
        # A run keeps its format once it has described its data, and so begun its tables.
        info = {"format": FORMAT, **values} | ({} if "data" in values else {"format": FORMAT})
        with self.replacing(INFO) as draft:
            draft.write_text(json.dumps(info, indent=2, default=str) + "\n", encoding="utf-8")

    def info(self) -> dict[str, Any]:
        """Return `run.json`, which is empty until the run starts."""
        path = self.path / INFO
        if not (path.exists() and path.stat().st_size):
            return {}
        if not (info := read_json(path)):
            raise InputError(f"{path} is damaged: it has no keys")
        if isinstance(found := info.get("format"), int) and found > FORMAT:
            raise InputError(f"{path} has format {found}, from a later thinwire")
        info = migration.run_info(info)
        try:
            _Info.model_validate(info)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"][:2]))
            raise InputError(one_line(f"{path} is damaged: {key}: {first['msg']}")) from None
        # A run that failed has its settings as they were given, which may be why it failed.
        for key in ("num-server-rounds", "evaluate-last") * (info.get("status") == "finished"):
            if type(value := info.get("config", {}).get(key, 0)) is not int or value < 0:
                raise InputError(f"{path} is damaged: config.{key} is not a whole number")
        return info

    def description(self) -> dict[str, Any] | None:
        """Return the `Dataset.description` of the run, if it has got as far as writing one."""
        if (self.path / TASK).exists():
            return migration.description(read_json(self.path / TASK))
        return migration.description_in(self.info())

    def append(self, table: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """Add rows to a table. A value that is absent, None or NaN is an empty cell.

        A table that an earlier format began keeps its columns.
        """
        self._add_rows(self.path / f"{table}.csv", table, rows)

    def replace(self, table: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """Write a whole table, atomically."""
        with self.replacing(f"{table}.csv") as draft:
            draft.write_bytes(b"")
            self._add_rows(draft, table, rows)

    @staticmethod
    def _add_rows(path: Path, table: str, rows: Iterable[Mapping[str, Any]]) -> None:
        with path.open("a+", newline="", encoding="utf-8") as file:
            file.seek(0)
            columns = next(csv.reader([file.readline()])) or TABLES[table]
            writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
            if not file.seek(0, os.SEEK_END):
                writer.writeheader()
            writer.writerows({key: cell(value) for key, value in row.items()} for row in rows)

    def rows(self, table: str) -> list[dict[str, str]]:
        """Return the rows of a table that are complete so far. See `tables.read_columns`."""
        columns = read_columns(self.path, table, self.info())
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _new_subfolder(parent: Path) -> Path:
    stamp = datetime.now().strftime("%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        with suppress(FileExistsError):
            (path := parent / (stamp if attempt == 1 else f"{stamp}-{attempt}")).mkdir()
            break
    return path


def cell(value: Any) -> Any:
    """Return a value for a CSV file: NaN as an empty cell, and text that is no formula."""
    if isinstance(value, float) and math.isnan(value):
        return None
    # A spreadsheet would run such text as a formula. Whole numbers, as in the label −1, are safe.
    if isinstance(value, str) and value.lstrip()[:1] in tuple("=+-@") and not value[1:].isdigit():
        return "'" + value
    return value
