"""Sorts runs into groups by their data, and names the groups and the variants within them."""

from dataclasses import fields
from pathlib import PurePath

import pandas as pd

from clients.data.source import DataOptions
from fl_app.config import INCIDENTAL, KEYS
from fl_app.config.definitions import LINKS
from fl_app.config.types import shown
from thinwire_link.common.errors import one_line

_SETTINGS = [key.replace("-", "_") for key in KEYS if key not in INCIDENTAL]
_OF_DATA = [key for key in _SETTINGS if key in {"task", *(f.name for f in fields(DataOptions))}]
_PATHS = ("dataset", "test_dataset")
"""One file may have several paths, and the data's hash tells what is in it."""


def named(runs: pd.DataFrame) -> pd.DataFrame:
    """Return the runs with the columns `variant`, `group` and `name_in_group`.

    With several groups, `variant` begins with the group, so that no two groups share a variant.
    """
    firsts = _first_of_group(runs[["data_hash", "task", "dataset", "label"]])
    groups = firsts.map(_group_names(runs.loc[firsts.unique()]))
    runs = runs.assign(task=firsts.map(runs.task), group=groups)
    names = pd.concat([_variant_names(own) for _, own in runs.groupby("group")])
    runs.insert(1, "variant", groups + ": " + names if groups.nunique() > 1 else names)
    return runs.assign(name_in_group=names)


def _first_of_group(runs: pd.DataFrame) -> pd.Series:
    """Return, for each run, the index of the first run with its data and task.

    A run that never read its data joins the only group, or else a run with the same `dataset`.
    """
    firsts = runs.index.to_series().groupby([runs.data_hash, runs.task]).transform("first")
    begun = runs[runs.data_hash != ""]
    for run in runs[runs.data_hash == ""].itertuples():
        alike = begun if firsts[begun.index].nunique() == 1 else begun[begun.dataset == run.dataset]
        if len(alike):
            firsts[run.Index] = firsts[(alike.label == run.label).idxmax()]
        else:
            firsts[run.Index] = ((runs.dataset == run.dataset) & (runs.data_hash == "")).idxmax()
    return firsts


def _group_names(firsts: pd.DataFrame) -> pd.Series:
    """Name each group by its data set, and where needed by how that was read or by its hash."""
    names = firsts.dataset.map(lambda path: PurePath(str(path)).name or str(path))
    for _, same in firsts.groupby(names.copy()):
        names[same.index] = _set_apart(names[same.index], _as_text(same[_OF_DATA]))
    names = names.map(lambda name: one_line(name, 120))
    return names.mask(names.duplicated(keep=False), names + ", data=" + firsts.data_hash.str[:8])


def _variant_names(runs: pd.DataFrame) -> pd.Series:
    """Name each run by its label, and by the settings that set it apart within that label.

    A run that never began still has `auto` for resolved settings, so it gets only its label.
    """
    settings = _as_text(runs[[key for key in _SETTINGS if key not in _PATHS]])
    settings["nodes"], names = runs.num_nodes.astype("Int64").astype(str), runs.label.copy()
    for _, same in settings[runs.data_hash != ""].groupby(runs.label):
        is_one_codec = (same.uplink.eq(same.compression) & same.downlink.eq(same.compression)).all()
        repeated = list(LINKS) if is_one_codec else ["compression"]
        names[same.index] = _set_apart(names[same.index], same.drop(columns=repeated))
    return names.mask(names == "", runs.strategy.map(str)).map(lambda name: one_line(name, 300))


def _as_text(settings: pd.DataFrame) -> pd.DataFrame:
    """Return each value as a user writes it. `DataFrame.map` is slow for so many columns."""
    texts = [list(map(shown, row)) for row in settings.to_numpy(object)]
    return pd.DataFrame(texts, settings.index, settings.columns, dtype=object)


def _set_apart(names: pd.Series, settings: pd.DataFrame) -> list[str]:
    """Return the names, each followed by its values of the settings that differ."""
    apart = {
        key.replace("_", "-"): values
        for key, values in zip(settings, settings.to_numpy().T, strict=True)
        if len(set(map(str, values))) > 1
    }
    return [
        ", ".join(filter(None, [name, *(f"{key}={values[n]}" for key, values in apart.items())]))
        for n, name in enumerate(names)
    ]
