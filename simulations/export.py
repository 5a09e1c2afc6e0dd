"""`thinwire export`: a run's results for existing plotting scripts, and its model for LiteRT."""

import logging
import math
from collections.abc import Callable, Iterator
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.io import savemat

from fl_app.federation.folders import DeviceSettings
from fl_app.run_folder import RunFolder
from fl_app.shelf import MODEL, Shelf
from simulations import tflite
from simulations.analysis.metrics import has_classes, task_of
from strategies import STRATEGIES
from strategies.scheduling.schedules import active_count
from thinwire_link.common import notation
from thinwire_link.common.errors import InputError

Files = Iterator[tuple[str, bytes]]
NO_SAMPLES = 200
"""What the evaluation files have for a class that a node has no samples of."""
_BY_CLASS = "node_EVAL_before_training.txt"
_log = logging.getLogger(__name__)


def _table(folder: RunFolder, name: str) -> pd.DataFrame:
    """Return a table's complete rounds, with numbers where a column has them."""
    rows, last = folder.rows(name), len(folder.rows("rounds")) - 1
    table = pd.DataFrame(rows, columns=list(rows[0]) if rows else ["round", "node"])
    numeric = table.columns.difference(["status", "reason", "name"])
    table[numeric] = table[numeric].apply(pd.to_numeric)
    return table[table["round"].between(1, last)] if "round" in table else table


def _matlab(folder: RunFolder) -> Files:
    info = folder.info()
    config, devices = info["config"], info["nodes"]
    strategy = STRATEGIES[config["strategy"]]
    sizes = _table(folder, "shards").groupby("node").examples.sum()
    samples = sizes.sum() if strategy.pools_samples else round(sizes.mean())
    active = info.get("active_nodes", active_count(config["fraction-train"], devices))
    steps = config["local-steps"] * (active if strategy.pools_samples else 1)
    values = {
        "federated": strategy.own_models,
        "parameter_server": strategy.aggregates,
        "devices": devices,
        "batches": steps or config["local-epochs"] * math.ceil(samples / config["batch-size"]),
        "batch_size": config["batch-size"],
        "samples": samples,
        "noniid": int(_partition(config) not in ("iid", "blocks")),
        "data_distribution": int(_partition(config) != "blocks"),
    }
    rounds = _table(folder, "rounds")
    histories = dict.fromkeys(range(devices), rounds.loss.dropna())
    name = "CL_samples_{samples}_devices_{devices}"
    if strategy.pools_samples:
        histories = {0: histories[0]}
    else:
        values["active_devices"] = active
        name = "FA_device_{node}_samples_{samples}_devices_{devices}_active_{active_devices}"
    if values["federated"]:
        values["neighbors"] = round(info["mean_neighbors"])
        name = "C" + name + "_neighbors_{neighbors}"
        nodes = _table(folder, "nodes")
        histories = {node: nodes.loss[nodes.node == node].dropna() for node in range(devices)}
    name += "_batches_{batches}_size{batch_size}_noniid{noniid}_run{run}"
    name += "_distribution{data_distribution}.mat"
    typed = {k: v if isinstance(v, bool) else np.int32(v) for k, v in values.items()}
    for node, history in histories.items():
        file, losses = BytesIO(), history.to_numpy(np.float32)[None]
        savemat(file, {"epoch_loss_history": losses, **typed})
        yield name.format(node=node, run=config["seed"], **values), file.getvalue()


def _partition(config: dict[str, Any]) -> str:
    return "shards" if config["shards"] else notation.parse_call(config["partition"])[0].lower()


def _evaluation_text(folder: RunFolder) -> Files:
    nodes, classes = _table(folder, "nodes"), _table(folder, "classes")
    info, prefixes = folder.info(), {"self": "self_", "shared": "shared_"}
    task, by_round = task_of(info), nodes.set_index(["node", "round"])
    if not has_classes(info):
        prefixes["test"] = ""
    tables = {
        f"{kind}_EVAL.txt": by_round[[f"{prefix}loss", prefix + task.node_metric]].dropna(how="all")
        for kind, prefix in prefixes.items()
    }
    if len(tables.get("test_EVAL.txt", ())):
        _log.warning(
            "%s does not apply: task=%s has no accuracy by class. test_EVAL.txt has loss and %s.",
            *(_BY_CLASS, task.name, task.node_metric),
        )
    if len(classes):
        each = classes.drop_duplicates(["node", "round", "class"], keep="last")
        by_class = each.pivot(index=["node", "round"], columns="class", values="accuracy")
        tables[_BY_CLASS] = by_class.fillna(NO_SAMPLES)
    for name, table in tables.items():
        for node, rows in table.groupby("node"):
            np.savetxt(file := BytesIO(), rows.to_numpy(float), fmt="%.9g")
            yield f"model{node + 1}/{name}", file.getvalue()


FORMATS: dict[str, Callable[[RunFolder], Files]] = {
    "mat": _matlab,
    "eval-text": _evaluation_text,
    "tflite": tflite.files,
}


def _source(path: Path, file_format: str, name: str | None) -> RunFolder:
    """Return a run that has made a round, or the files of the model that a device uses."""
    if (path / DeviceSettings.FILE).is_file() and file_format == "tflite":
        shelf = Shelf.named(path, name)
        if not (files := shelf.folder_in_use()):
            raise InputError(f"{path} has no model {shelf.name!r}; {shelf.other_names()}")
        if not (files / MODEL).exists():
            raise InputError(f"{path} answers with the baseline, as no model has beaten that yet")
        return RunFolder(files)
    folder = RunFolder(path)
    if not path.is_dir() or not folder.info():
        raise InputError(f"{path} is no run folder: it has no run.json")
    if len(folder.rows("rounds")) < 2:
        raise InputError(f"{path} has no finished round yet")
    return folder


def export(run: Path, file_format: str, out: Path, name: str | None = None) -> list[Path]:
    """Write a run's files into `out`, and return them. None that is there is overwritten."""
    folder = _source(run, file_format, name)
    try:
        files = {out / file: data for file, data in FORMATS[file_format](folder)}
    except InputError:
        raise
    except (KeyError, AttributeError, ValueError, TypeError) as error:
        raise InputError(f"{run}: its files are not as thinwire wrote them ({error!r})") from None
    if not files:
        raise InputError(f"{run} has no evaluations by its nodes; see the setting node-evaluation")
    if taken := next((path for path in files if path.exists()), None):
        raise InputError(f"{taken} exists, and nothing is overwritten")
    for path, data in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return list(files)
