"""Any number of run folders, finished or still going, as tidy frames."""

import io
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from clients.natural import natural_key
from fl_app.config import KEYS, Config
from fl_app.config.types import shown
from fl_app.run_folder import INFO, TABLES, RunFolder
from thinwire_link.common.errors import InputError, one_line

_INCIDENTAL = (
    *("seed", "label", "output-dir", "base-dir", "resume", "series", "checkpoint-share"),
    *("ray-address", "round-timeout", "join-timeout"),
)
"""Runs that differ in these alone are repeats of one variant."""
_TEXT = ("status", "reason", "name")
_LINKS = ["bytes_up", "bytes_down", "bytes_peer"]


@dataclass(frozen=True)
class Runs:
    """Each table has a run's rows with its `run`, its `variant` and its settings beside them.

    `runs` has a row for each run. Settings are spelt with underscores. In the other tables,
    `run_status` and `num_nodes` are the run's, and `status` and `node` the row's.
    """

    runs: pd.DataFrame
    infos: dict[str, dict[str, Any]]
    """Each run's `run.json`."""
    _read: Callable[[Path, str, int], pd.DataFrame] = field(default_factory=lambda: cache(_table))

    def __repr__(self) -> str:
        counts = ", ".join(f"{n} {status}" for status, n in Counter(self.runs.run_status).items())
        return f"<Runs: {counts}, in {self.runs.variant.nunique()} variants>"

    @property
    def variants(self) -> list[str]:
        """The variants' names, in the order in which their runs began."""
        return list(self.runs.variant.unique())

    @property
    def left_out(self) -> pd.DataFrame:
        """The runs that have not finished, which no mean includes."""
        columns = ["run", "variant", "run_status", "last_round", "error"]
        return self.runs.loc[self.runs.run_status != "finished", columns].reset_index(drop=True)

    def only(self, **values: Any) -> "Runs":
        """Return the runs that have these values, as in `only(strategy="consensus", seed=0)`."""
        kept = self.runs
        for key, value in values.items():
            if key not in kept:
                raise InputError(f"{key}: runs have no such column")
            kept = kept[kept[key] == value]
        if kept.empty:
            raise InputError(f"no run has {values}")
        return Runs(
            kept.reset_index(drop=True), {run: self.infos[run] for run in kept.run}, self._read
        )

    def bare(self, table: str) -> pd.DataFrame:
        """Return a table with `run` and `variant`, but without the settings."""
        parts = [
            self._read(Path(run.folder), table, run.last_round).assign(
                run=run.run, variant=run.variant
            )
            for run in self.runs.itertuples()
        ]
        found = pd.concat([part for part in parts if len(part)] or parts[:1], ignore_index=True)
        if "name" in found:  # The file's names may be marked for spreadsheets.
            names = (
                self.infos[run]["data"]["classes"][c]
                for run, c in zip(found.run, found["class"], strict=True)
            )
            found["name"] = list(names)
        if table == "rounds":
            found["bytes"] = found[_LINKS].sum(axis=1)
            for column in ("bytes", "simulated_seconds", "joules"):
                found[f"total_{column}"] = found.groupby("run")[column].cumsum()
        return found

    def _with_settings(self, table: str) -> pd.DataFrame:
        settings = self.runs.drop(columns=["variant", "folder", "error", "last_round"])
        repeated = dict.fromkeys(
            settings.select_dtypes(["object", "string"]).columns[1:], "category"
        )
        return self.bare(table).merge(settings.astype(repeated), on="run")

    @cached_property
    def rounds(self) -> pd.DataFrame:
        """`rounds.csv`, with `bytes` on all links and the running `total_` of the costs."""
        return self._with_settings("rounds")

    @cached_property
    def nodes(self) -> pd.DataFrame:
        """`nodes.csv`."""
        return self._with_settings("nodes")

    @cached_property
    def classes(self) -> pd.DataFrame:
        """`classes.csv`."""
        return self._with_settings("classes")

    @cached_property
    def shards(self) -> pd.DataFrame:
        """`shards.csv`."""
        return self._with_settings("shards")


def load(*paths: str | os.PathLike[str]) -> Runs:
    """Load run folders, and all that lie within the other folders given."""
    found: dict[Path, Path] = {}
    for path in (Path(path).expanduser() for path in paths):
        if not (folders := list(_within(path.parent if path.name == INFO else path))):
            raise InputError(f"{path} holds no run" if path.exists() else f"{path}: no such folder")
        found |= {folder.resolve(): folder for folder in folders}
    if not found:
        raise InputError("give at least one folder")
    infos = {folder: RunFolder(folder).info() for folder in found}
    order = sorted(infos, key=lambda f: (infos[f].get("started", "~"), natural_key(str(f))))
    repeated = Counter(folder.name for folder in order)
    names = {f: f.name if repeated[f.name] == 1 else str(found[f]) for f in order}
    runs = pd.DataFrame([_row(names[folder], folder, infos[folder]) for folder in order])
    runs.insert(1, "variant", _variants(runs))
    return Runs(runs, {names[folder]: infos[folder] for folder in order})


def _within(path: Path) -> Iterator[Path]:
    if (path / INFO).is_file():
        yield path
    elif path.is_dir():
        for child in path.iterdir():
            if not (child.name.startswith(".") or child.is_symlink()) or (child / INFO).is_file():
                yield from _within(child)


def _row(name: str, folder: Path, info: dict[str, Any]) -> dict[str, Any]:
    settings = Config().as_run_config() | info.get("config", {})
    return {
        "run": name,
        "run_status": info.get("status", "running"),
        "last_round": len(RunFolder(folder).rows("rounds")) - 1,
        "error": info.get("error", ""),
        "num_nodes": info.get("nodes"),
        "parameters": info.get("parameters"),
        "data_hash": info.get("data", {}).get("hash", ""),
        **{_column(key): settings[key] for key in KEYS},
        "folder": str(folder),
    }


def _column(key: str) -> str:
    return key.replace("-", "_")


def _variants(runs: pd.DataFrame) -> list[str]:
    """Name each run by its label, and by the settings that set it apart within that label.

    A run that never began has `auto` where others have what it came to, and joins its label.
    """
    keys = [_column(key) for key in KEYS if key not in _INCIDENTAL]
    settings = runs[keys].map(shown).assign(nodes=runs.num_nodes.astype("Int64").astype(str))
    settings["data"], names = runs.data_hash.str[:8], runs.label.copy()
    for label, group in settings[runs.data_hash != ""].groupby(runs.label):
        apart = [key for key in group if group[key].nunique() > 1]
        if "dataset" in apart:  # One file may have several paths.
            apart.remove("data" if "data" in apart else "dataset")
        for index, row in group.iterrows():
            words = [f"{key.replace('_', '-')}={row[key]}" for key in apart]
            names[index] = ", ".join(filter(None, [str(label), *words]))
    return [
        one_line(name or str(strategy), 300)
        for name, strategy in zip(names, runs.strategy, strict=True)
    ]


def _table(folder: Path, table: str, last_round: int) -> pd.DataFrame:
    """Read the rows of complete rounds. Columns that an older run lacks are empty."""
    path, columns = folder / f"{table}.csv", TABLES[table]
    data = path.read_bytes() if path.exists() else b""
    whole = data[: data.rfind(b"\n") + 1] or ",".join(columns).encode()
    try:
        options = {"keep_default_na": False, "na_values": [""]}
        found = pd.read_csv(io.BytesIO(whole), dtype=dict.fromkeys(_TEXT, str), **options)
        if columns[0] not in found:
            raise ValueError(f"it has no column {columns[0]}")
        found = found.reindex(columns=columns)
        numbers = [column for column in columns if column not in _TEXT]
        found = found.assign(**{column: pd.to_numeric(found[column]) for column in numbers})
    except ValueError as error:
        raise InputError(f"{path} is not as the run wrote it: {one_line(str(error))}") from None
    return found[found["round"] <= last_round] if "round" in found else found
