"""Loads run folders, finished or still going, as pandas frames."""

import os
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from clients.natural import natural_key
from fl_app.config import INCIDENTAL, KEYS, Config
from fl_app.config.types import shown
from fl_app.run_folder import INFO, RunFolder
from fl_app.run_folder.tables import TABLES, TEXT_COLUMNS, Columns, read_columns
from thinwire_link.common.errors import InputError, one_line

_LINKS = ["bytes_up", "bytes_down", "bytes_peer"]


@dataclass(frozen=True, eq=False)
class Runs:
    """The tables of several runs, as `load` returns them.

    A variant is a group of runs with the same settings, apart from seeds and paths. `runs` has a
    row for each run. `rounds`, `nodes`, `classes` and `shards` have the rows of all runs, each with
    its `run`, its `variant` and its settings, spelt with underscores. There, `run_status` and
    `num_nodes` are the run's, and `status` and `node` the row's.
    """

    runs: pd.DataFrame
    infos: dict[str, dict[str, Any]]
    """Each run's `run.json`."""
    _frames: dict[tuple[str, str], pd.DataFrame] = field(default_factory=dict)
    """The tables that have been read, by run and name."""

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

    @cached_property
    def finished(self) -> pd.DataFrame:
        """The rows of `runs` that means are taken over.

        Runs of one variant and seed with the same results are no independent samples, so only the
        first of them is here.
        """
        runs = self.runs[self.runs.run_status == "finished"]
        figures = (self._frames[run, "rounds"][["accuracy", "loss", *_LINKS]] for run in runs.run)
        keys = runs[["variant", "seed"]].assign(figures=[f.to_csv() for f in figures])
        return runs[~keys.duplicated()]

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
            kept.reset_index(drop=True), {run: self.infos[run] for run in kept.run}, self._frames
        )

    def bare(self, table: str) -> pd.DataFrame:
        """Return a table with `run` and `variant`, but without the settings."""
        parts = []
        for run in self.runs.itertuples():
            if (key := (run.run, table)) not in self._frames:
                frame = _frame(Path(run.folder), table, self.infos[run.run])
                unfinished = frame["round"] > run.last_round if "round" in frame else []
                self._frames[key] = frame.drop(frame.index[unfinished])
            parts.append(self._frames[key])
        found = pd.concat([part for part in parts if len(part)] or parts[:1], ignore_index=True)
        for column in ("run", "variant"):
            found[column] = self.runs[column].repeat(list(map(len, parts))).reset_index(drop=True)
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
        """`nodes.csv`: a row for each node and round."""
        return self._with_settings("nodes")

    @cached_property
    def classes(self) -> pd.DataFrame:
        """`classes.csv`: each node's accuracy by class and round."""
        return self._with_settings("classes")

    @cached_property
    def shards(self) -> pd.DataFrame:
        """`shards.csv`: each node's training samples by class."""
        return self._with_settings("shards")


def load(*paths: str | os.PathLike[str]) -> Runs:
    """Load the runs in these folders and in their subfolders.

    A run and copies of its folder are one run. Of those, a finished one is taken if there is any,
    and then the one with the most rounds.
    """
    found: dict[Path, Path] = {}
    for path in (Path(path).expanduser() for path in paths):
        if not (folders := list(_within(path.parent if path.name == INFO else path))):
            raise InputError(f"{path} holds no run" if path.exists() else f"{path}: no such folder")
        found |= {folder.resolve(): folder for folder in folders}
    if not found:
        raise InputError("give at least one folder")
    infos = {folder: RunFolder(folder).info() for folder in found}
    order = sorted(infos, key=lambda f: (infos[f].get("started", "~"), natural_key(str(f))))
    rounds = {folder: _rounds(folder, infos[folder]) for folder in order}
    originals: dict[Hashable, Path] = {}
    for f in sorted(order, key=lambda f: (infos[f].get("status") != "finished", -len(rounds[f]))):
        originals.setdefault(_identity(infos[f], rounds[f]) if infos[f] else f, f)
    order = sorted(originals.values(), key=order.index)
    repeated = Counter(folder.name for folder in order)
    names = {f: f.name if repeated[f.name] == 1 else str(found[f]) for f in order}
    runs = pd.DataFrame([_row(names[f], f, infos[f], len(rounds[f]) - 1) for f in order])
    runs.insert(1, "variant", _variants(runs))
    frames = {(names[folder], "rounds"): rounds[folder] for folder in order}
    return Runs(runs, {names[folder]: infos[folder] for folder in order}, frames)


def _rounds(folder: Path, info: dict[str, Any]) -> pd.DataFrame:
    if info and "status" not in info:
        raise InputError(f"{folder / INFO} is damaged, or not a run's: it has no status")
    rounds, damaged = _frame(folder, "rounds", info), folder / "rounds.csv"
    if info.get("status") == "finished" and rounds.empty:
        raise InputError(f"{damaged} has no rounds, though the run is finished")
    lacking = [column for column in _LINKS if rounds[column].isna().any()]
    if rounds.accuracy.any() and rounds.accuracy[rounds.loss.notna()].isna().any():
        lacking.append("accuracy")
    if lacking:
        raise InputError(f"{damaged} is not as the run wrote it: it lacks values of {lacking[0]}")
    return rounds


def _identity(info: dict[str, Any], rounds: pd.DataFrame) -> Hashable:
    """Return what copies of a folder share, even after one of them was resumed.

    Two real runs do not both start in the same second and take the same microseconds for round 0.
    """
    if "started" in info and rounds.seconds[:1].notna().any():
        return info["started"], info.get("config", {}).get("seed"), rounds.seconds.iloc[0]
    return repr(info), rounds.to_csv()


def _within(path: Path) -> Iterator[Path]:
    if (path / INFO).is_file():
        yield path
    elif path.is_dir():
        for child in path.iterdir():
            if not (child.name.startswith(".") or child.is_symlink()) or (child / INFO).is_file():
                yield from _within(child)


def _row(name: str, folder: Path, info: dict[str, Any], last_round: int) -> dict[str, Any]:
    settings = Config().as_run_config() | info.get("config", {})
    return {
        "run": name,
        "run_status": info.get("status", "running"),
        "last_round": last_round,
        "error": info.get("error", ""),
        "num_nodes": info.get("nodes"),
        "parameters": info.get("parameters"),
        "data_hash": info.get("data", {}).get("hash", ""),
        **{_column(key): settings[key] for key in KEYS},
        "label": str(settings["label"]),
        "folder": str(folder),
    }


def _column(key: str) -> str:
    return key.replace("-", "_")


def _variants(runs: pd.DataFrame) -> list[str]:
    """Name each run by its label, and by the settings that set it apart within that label.

    A run that never began still has `auto` for resolved settings, so it gets only its label.
    """
    keys = [_column(key) for key in KEYS if key not in INCIDENTAL]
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


def _frame(folder: Path, table: str, info: dict[str, Any]) -> pd.DataFrame:
    """Read a table. Columns that an older run lacks are empty."""
    columns = read_columns(folder, table, info) or {name: [] for name in TABLES[table]}
    typed = {name: _typed(columns, name) for name in TABLES[table] if name in columns}
    frame = pd.DataFrame(typed).reindex(columns=TABLES[table])
    if "name" in frame:  # The file's names may be marked for spreadsheets, or changed by one.
        names = dict(enumerate(info.get("data", {}).get("classes", ())))
        frame["name"] = frame["class"].map(names).fillna(frame["name"])
    return frame


def _typed(columns: Columns, name: str) -> pd.Series:
    if name in TEXT_COLUMNS:
        return pd.Series([cell or None for cell in columns[name]], dtype=object).infer_objects()
    try:
        return pd.Series(np.array(columns[name], np.int64))
    except (ValueError, OverflowError):
        return pd.Series([float(cell or "nan") for cell in columns[name]])
