"""The files under `checkpoint/`: how a run started, and its state after one round."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fl_app.checkpoints import state_file
from fl_app.run_folder import CHECKPOINT, TABLES, RunFolder, atomic
from thinwire_link.common.errors import InputError

FORMAT = 1
_START, _MANIFEST, _LOCK = "start.json", "manifest.json", "lock"


class Checkpoint:
    """A state in parts, and the length that each table had then.

    A save writes new files, and then replaces the manifest that lists them. So a kill or a full
    disk leaves the last one whole.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.path = folder, folder.path / CHECKPOINT

    def _read(self, name: str) -> dict[str, Any]:
        if not (path := self.path / name).exists():
            return {}
        try:
            found: dict[str, Any] = json.loads(path.read_bytes())
        except ValueError:
            raise InputError(f"{path} is damaged") from None
        if found["format"] > FORMAT:
            raise InputError(f"{path} has format {found['format']}, from a later thinwire")
        return found

    def _write(self, name: str, values: dict[str, Any]) -> None:
        self.path.mkdir(exist_ok=True)
        with atomic.replacing(self.path / name) as draft:
            draft.write_text(json.dumps({"format": FORMAT, **values}, indent=2), encoding="utf-8")

    def start(self) -> dict[str, Any]:
        """Return the run's `config` as given and, once they are known, its `nodes` and `key`."""
        return self._read(_START)

    def update_start(self, **changes: Any) -> None:
        """Change some of those."""
        self._write(_START, self.start() | changes)

    @contextmanager
    def held(self, patience: float = 0) -> Iterator[None]:
        """Be the folder's only writer. The system ends the hold with the process."""
        self.path.mkdir(exist_ok=True)
        try:
            lock = FileLock(self.path / _LOCK, timeout=patience).acquire()
        except Timeout:
            raise InputError(f"the run in {self.folder.path} is still going") from None
        with lock:
            yield

    @property
    def round(self) -> int | None:
        """The round that was saved last."""
        return self._read(_MANIFEST).get("round")

    @property
    def parts(self) -> dict[str, str]:
        """The file of each part."""
        return dict(self._read(_MANIFEST).get("parts", {}))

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
            self._write(_MANIFEST, {"round": number, "parts": parts, "tables": sizes})
        finally:
            listed = set(self.parts.values())
            for path in self.path.glob("*.zip"):
                if path.name not in listed:
                    path.unlink()

    def reading(self, file: str) -> AbstractContextManager[Any]:
        """Give the state in one of the `parts`."""
        return state_file.reading(self.path / Path(file).name)

    def rewind_tables(self) -> None:
        """Cut off the rows that came after the save, which the resumed run writes again."""
        sizes = self._read(_MANIFEST).get("tables", {})
        kept = {path: sizes.get(path.name, 0) for path in self._tables()}
        for path, size in kept.items():
            if size > (path.stat().st_size if path.exists() else 0):
                raise InputError(f"{path} is shorter than the run left it, so it cannot be resumed")
        for path, size in kept.items():
            if path.exists():
                os.truncate(path, size)

    def _tables(self) -> list[Path]:
        return [self.folder.path / f"{table}.csv" for table in TABLES]
