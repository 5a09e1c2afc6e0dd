"""The files under a run's `checkpoint/`: how the run started, and its state after one round."""

import codecs
import csv
import fcntl
import io
import json
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from fl_app import atomic, migration
from fl_app.checkpoints import state_file
from fl_app.run_folder import CHECKPOINT, TABLES, RunFolder
from fl_app.run_folder.tables import OF_THE_LAST_MODEL
from thinwire_link.common import notation
from thinwire_link.common.errors import InputError, one_line

SERVER = "server"
"""The part that every checkpoint has. In simulation, each node has a part too."""
FIRST_MODEL = "first-model.keras"
"""The model object that a run was given from Python."""


class _File(BaseModel, strict=True):
    format: int


class _Start(_File):
    """`start.json`."""

    config: dict[str, str | bool | int | float] = Field(min_length=1)
    nodes: PositiveInt | None = None
    key: str | None = Field(default=None, pattern="^([0-9a-f]{2})+$")
    inputs: dict[str, str] = {}


class _Manifest(_File):
    """`manifest.json`: the file of each part, and each table's length in bytes."""

    round: NonNegativeInt
    parts: dict[str, str]
    tables: dict[str, NonNegativeInt]


_NAMES: dict[type[_File], str] = {_Start: "start.json", _Manifest: "manifest.json"}


@contextmanager
def locked(path: Path, run: RunFolder, patience: float = 0) -> Iterator[None]:
    """Hold a lock on the folder `path`, or refuse because the run is still going.

    A launcher locks the run folder, and a ServerApp its `checkpoint/`. Locking changes no file,
    and the system ends a lock with its process.
    """
    path.mkdir(exist_ok=True)
    descriptor = os.open(path, os.O_RDONLY)
    deadline = time.monotonic() + patience
    try:
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise InputError(f"the run in {run.path} is still going") from None
                time.sleep(0.05)
        yield
    finally:
        os.close(descriptor)


class Checkpoint:
    """The saved state of a run, in parts, with the length that each of its tables had then.

    A save writes new files, and then replaces the manifest that lists them. So a kill or a full
    disk leaves the last checkpoint whole.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.path = folder.path / CHECKPOINT

    def _read(self, kind: type[_File]) -> dict[str, Any]:
        if not (path := self.path / _NAMES[kind]).exists():
            return {}
        data = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        try:
            if (found := _File.model_validate_json(data).format) > state_file.FORMAT:
                raise InputError(f"{path} has format {found}, from a later thinwire")
            return kind.model_validate_json(data).model_dump(exclude_unset=True)
        except ValidationError as error:
            problem = one_line(notation.complaints(error)[0], 100)
            raise InputError(f"{path} is damaged: {problem}") from None

    def _write(self, kind: type[_File], values: dict[str, Any]) -> None:
        self.path.mkdir(exist_ok=True)
        with atomic.replacing(self.path / _NAMES[kind]) as draft:
            text = json.dumps(values | {"format": state_file.FORMAT}, indent=2)
            draft.write_text(text, encoding="utf-8")

    def start(self) -> dict[str, Any]:
        """Return the run's `config` and, once known, its `nodes`, `key` and hashed `inputs`."""
        start = self._read(_Start)
        return start and start | {"config": migration.settings(start["config"])}

    def update_start(self, **changes: Any) -> None:
        """Change some of what `start` returns."""
        self._write(_Start, self.start() | changes)

    @property
    def round(self) -> int | None:
        """The round that was saved last."""
        return self._read(_Manifest).get("round")

    @property
    def parts(self) -> dict[str, str]:
        """The file of each part."""
        manifest = self._read(_Manifest)
        if manifest and SERVER not in manifest["parts"]:
            raise InputError(f"{self.path / _NAMES[_Manifest]} is damaged: it lists no server")
        return dict(manifest.get("parts", {}))

    def save(self, number: int, changed: Iterable[tuple[str, Any]]) -> None:
        """Save the state after a round. Parts that have not changed stay as they are."""
        parts = self.parts
        try:
            for name, state in changed:
                parts[name] = f"{name}.{number}.zip"
                state_file.write(self.path / parts[name], state)
                atomic.flush(self.path / parts[name])
            tables = [path for path in self._tables() if path.exists()]
            for path in tables:
                atomic.flush(path)
            sizes = {path.name: path.stat().st_size for path in tables}
            self._write(_Manifest, {"round": number, "parts": parts, "tables": sizes})
        finally:
            listed = set(self.parts.values())
            for path in self.path.glob("*.zip"):
                if path.name not in listed:
                    path.unlink()

    def reading(self, file: str) -> AbstractContextManager[Any]:
        """Give the state in one of the `parts`."""
        return state_file.reading(self.path / Path(file).name)

    def saved_tables(self, next_round: int) -> dict[Path, bytes]:
        """Return each table as it was at the save, when it had the rounds before `next_round`."""
        sizes = self._read(_Manifest).get("tables", {})
        present = [path for path in self._tables() if path.exists() or sizes.get(path.name)]
        return {path: _saved_rows(path, sizes.get(path.name, 0), next_round) for path in present}

    def _tables(self) -> list[Path]:
        return [
            self.folder.path / f"{table}.csv" for table in TABLES if table not in OF_THE_LAST_MODEL
        ]


def _saved_rows(path: Path, size: int, next_round: int) -> bytes:
    """Return the first `size` bytes of a table, undoing what a text editor does to line ends."""
    data = path.read_bytes() if path.exists() else b""
    if not size or _is_cut_between_rounds(path.stem, data, size, next_round):
        return data[:size]
    plain = data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").rstrip(b"\n") + b"\n"
    if _is_cut_between_rounds(path.stem, plain, size, next_round):
        return plain[:size]
    change = "is shorter than the run left it" if len(plain) < size else "has been changed"
    raise InputError(f"{path} {change}, so the run cannot be resumed")


def _is_cut_between_rounds(table: str, data: bytes, size: int, next_round: int) -> bool:
    header = data.partition(b"\n")[0]
    first_column = TABLES[table][0]
    if data[size - 1 : size] != b"\n" or b"\r" in header:
        return False
    if not header.startswith(f"{first_column},".encode()):
        return False
    if first_column != "round":
        return size == len(data)
    try:
        _, *rows = csv.reader(io.StringIO(data[:size].decode(), newline=""))
        rounds = [int(row[0]) for row in rows]
    except (ValueError, IndexError, csv.Error):
        return False
    following = re.match(rb"(\d+),", data[size : size + 20])  # A power cut may leave anything here.
    ordered = [*rounds, next_round - 1, int(following[1]) - 1 if following else next_round]
    return ordered == sorted(ordered) and (table != "rounds" or rounds == list(range(next_round)))
