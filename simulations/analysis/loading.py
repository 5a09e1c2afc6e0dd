"""Loads run folders, finished or still going, as pandas frames."""

import os
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from clients.data.source import DataOptions
from clients.natural import natural_key
from clients.tasks import TASKS
from fl_app.config import KEYS, Config
from fl_app.config.definitions import LINKS
from fl_app.federation.trail import Trail
from fl_app.run_folder import INFO, RunFolder, cell
from fl_app.run_folder.tables import TABLES, TEXT_COLUMNS, Columns, read_columns
from simulations.analysis.metrics import METRICS, task_of
from simulations.analysis.naming import named
from thinwire_link.common.errors import InputError

_BYTES = ["bytes_up", "bytes_down", "bytes_peer"]


@dataclass(frozen=True, eq=False)
class Runs:
    """The tables of several runs, as `load` returns them.

    A group is the runs with the same data and task, whose scores compare. A variant is the runs of
    a group with the same settings, apart from seeds and paths. `runs` has a row for each run.
    `rounds`, `nodes` and the other tables have the rows of all runs, each with its `run`, its
    `variant`, its `group` and its settings, spelt with underscores. There, `run_status` and
    `num_nodes` are the run's, and `status` and `node` the row's. `task` is never `auto`.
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

    @cached_property
    def groups(self) -> dict[str, "Runs"]:
        """The runs of each data set and task, with variants named by what differs among them."""
        return {
            str(name): self._of(own.assign(variant=own.name_in_group))
            for name, own in self.runs.groupby("group", sort=False)
        }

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
        runs = runs.assign(figures="")
        for index in runs.index[runs.duplicated(["variant", "seed"], keep=False)]:
            rounds = self._frames[runs.run[index], "rounds"]
            runs.loc[index, "figures"] = rounds[[*METRICS, "loss", *_BYTES]].to_csv()
        return runs.drop_duplicates(["variant", "seed", "figures"]).drop(columns="figures")

    def only(self, **values: Any) -> "Runs":
        """Return the runs that have these values, as in `only(strategy="consensus", seed=0)`."""
        kept = self.runs
        for key, value in values.items():
            if key not in kept:
                raise InputError(f"{key}: runs have no such column")
            kept = kept[kept[key] == value]
        if kept.empty:
            raise InputError(f"no run has {values}")
        return self._of(kept)

    def _of(self, kept: pd.DataFrame) -> "Runs":
        return Runs(
            kept.reset_index(drop=True), {run: self.infos[run] for run in kept.run}, self._frames
        )

    def bare(self, table: str) -> pd.DataFrame:
        """Return a table with `run` and `variant`, but without the settings."""
        if table == "rounds":
            return self._rounds.copy()
        return self._joined(table)

    @cached_property
    def _rounds(self) -> pd.DataFrame:
        rounds = self._joined("rounds")
        rounds["any_epsilon"] = rounds.epsilon.fillna(rounds.simulated_epsilon)
        rounds["bytes"] = rounds[_BYTES].sum(axis=1)
        for column in ("bytes", "simulated_seconds", "joules"):
            rounds[f"total_{column}"] = rounds.groupby("run")[column].cumsum()
        return rounds

    def _joined(self, table: str) -> pd.DataFrame:
        parts = []
        for run in self.runs[["run", "folder", "last_round"]].itertuples():
            if (key := (run.run, table)) not in self._frames:
                frame = _frame(Path(run.folder), table, self.infos[run.run])
                complete = frame["round"] <= run.last_round if "round" in frame else slice(None)
                self._frames[key] = frame[complete]
            parts.append(self._frames[key])
        found = pd.concat([part for part in parts if len(part)] or parts[:1], ignore_index=True)
        for column in ("run", "variant"):
            found[column] = self.runs[column].repeat(list(map(len, parts))).reset_index(drop=True)
        return found

    def _with_settings(self, table: str) -> pd.DataFrame:
        settings = self.runs.drop(
            columns=["variant", "name_in_group", "folder", "error", "last_round"]
        )
        repeated = dict.fromkeys(
            settings.select_dtypes(["object", "string"]).columns[1:], "category"
        )
        return self.bare(table).merge(
            settings.astype(repeated), on="run", suffixes=("", "_setting")
        )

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
        """`shards.csv`: each node's training samples by class, or by stratum."""
        return self._with_settings("shards")

    @cached_property
    def confusion(self) -> pd.DataFrame:
        """`confusion.csv`: the last model's test samples by true and predicted class."""
        return self._with_settings("confusion")

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """`predictions.csv`: a regression's last prediction for each test sample and target."""
        return self._with_settings("predictions")

    @cached_property
    def errors(self) -> pd.DataFrame:
        """`errors.csv`: the last autoencoder's error on each test sample."""
        return self._with_settings("errors")

    @cached_property
    def devices(self) -> pd.DataFrame:
        """`devices.csv`: each node's scores on its own held-out samples, and what it uses."""
        return self._with_settings("devices")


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
    frames = {(names[folder], "rounds"): rounds[folder] for folder in order}
    runs = named(runs.assign(data_hash=_hashes_without_privacy(runs)))
    return Runs(runs, {names[folder]: infos[folder] for folder in order}, frames)


def _hashes_without_privacy(runs: pd.DataFrame) -> pd.Series:
    """Give a private run the hash of the plain runs that read the same file in the same way.

    Its own hash is of its test samples alone, and would put it in another group.
    """
    keys = ["dataset", *(option.name for option in fields(DataOptions) if option.name in runs)]
    hashes = runs.data_hash.copy()
    begun = runs[runs.data_hash != ""]
    for _, alike in begun.groupby([begun[key].map(str) for key in keys]):
        is_plain = alike.privacy == "none"
        if alike.data_hash[is_plain].nunique() == alike.data_hash[~is_plain].nunique() == 1:
            hashes[alike.index] = alike.data_hash[is_plain].iloc[0]
    return hashes


def _rounds(folder: Path, info: dict[str, Any]) -> pd.DataFrame:
    if info and "status" not in info:
        raise InputError(f"{folder / INFO} is damaged, or not a run's: it has no status")
    if (task := info.get("data", {}).get("task")) not in (None, *TASKS):
        raise InputError(f"{folder / INFO} has the task {task[:30]!r}, which this thinwire lacks")
    rounds, damaged = _frame(folder, "rounds", info), folder / "rounds.csv"
    if info.get("status") == "finished" and rounds.empty:
        raise InputError(f"{damaged} has no rounds, though the run is finished")
    lacking = [column for column in _BYTES if rounds[column].isna().any()]
    scores = rounds[task_of(info).metric]
    if scores.any() and scores[rounds.loss.notna()].isna().any():
        lacking.append(scores.name)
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
        for trail in Trail.all_of(path):  # A server's folder stands for its versions' runs.
            yield from (Path(e.run) for e in trail.finished if Path(e.run, INFO).is_file())
        for child in path.iterdir():
            if not (child.name.startswith(".") or child.is_symlink()) or (child / INFO).is_file():
                yield from _within(child)


def _row(name: str, folder: Path, info: dict[str, Any], last_round: int) -> dict[str, Any]:
    settings = Config().as_run_config() | info.get("config", {})
    settings |= {key: settings[key] or settings["compression"] for key in LINKS}
    return {
        "run": name,
        "run_status": info.get("status", "running"),
        "last_round": last_round,
        "error": info.get("error", ""),
        "num_nodes": info.get("nodes"),
        "parameters": info.get("parameters"),
        "data_hash": "-".join(filter(None, map(info.get("data", {}).get, ("scored_on", "hash")))),
        **{key.replace("-", "_"): settings[key] for key in KEYS},
        "task": task_of(info).name,
        "label": str(settings["label"]),
        "folder": str(folder),
    }


def _frame(folder: Path, table: str, info: dict[str, Any]) -> pd.DataFrame:
    """Read a table. Columns that an older run lacks are empty."""
    data = info.get("data", {})
    columns = read_columns(folder, table, info) or {name: [] for name in TABLES[table]}
    # The file's names may be marked for spreadsheets, or changed by one.
    names = dict(enumerate(data.get("classes", ())))
    if "class" in columns and "name" in TABLES[table]:
        written = columns.get("name") or [""] * len(columns["class"])
        pairs = zip(columns["class"], written, strict=True)
        columns["name"] = [names.get(int(number), name) for number, name in pairs]
    else:
        unmarked = {cell(name).lstrip(): name for name in data.get("outputs", ())}
        for column in {"name", "true", "predicted"} & set(columns):
            columns[column] = [unmarked.get(name, name) for name in columns[column]]
    typed = {name: _typed(columns, name) for name in TABLES[table] if name in columns}
    if "epsilon" in typed and info.get("privacy", {}).get("simulated"):
        typed.setdefault("simulated_epsilon", typed["epsilon"])
    return pd.DataFrame(typed).reindex(columns=TABLES[table])


def _typed(columns: Columns, name: str) -> pd.Series | NDArray:
    if name in TEXT_COLUMNS:
        return pd.Series([text or None for text in columns[name]], dtype=object).infer_objects()
    try:
        return np.array(columns[name], np.int64)
    except (ValueError, OverflowError):
        return np.array([float(text or "nan") for text in columns[name]])
