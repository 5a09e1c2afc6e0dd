"""The recorder, which writes a run into its folder as the run goes."""

import logging
import math
import platform
from collections.abc import Callable, Iterator, Mapping
from importlib import metadata
from typing import Any

import numpy as np

from fl_app.config import privacy
from fl_app.experiment import Experiment
from fl_app.run_folder import RunFolder
from fl_app.server import rows
from fl_app.server.stopping import Stop
from strategies.registry import NodeInfo
from thinwire_link.common.errors import InputError
from thinwire_link.common.records import NEW
from thinwire_link.common.saving import Saved

_MOST_LINKS = 20_000
_PACKAGES = ("thinwire", "flwr", "ray", "tensorflow", "keras", "numpy")
_log = logging.getLogger("flwr")


class Recorder(Saved):
    """Adds each round to the tables. `on_written` is called whenever they are up to date."""

    SAVED = {"bytes": "_bytes", "round": "_round", "rows": "_rows", "heard": "_heard"}

    def __init__(
        self, folder: RunFolder, experiment: Experiment, on_written: Callable[[], None]
    ) -> None:
        self.folder = folder
        self.experiment = experiment
        self._on_written = on_written
        self._events: Any = None
        self._bytes = self._round = 0
        self._rows: dict[str, list[rows.Row]] = {}
        self._heard: set[int] = set()

    def begin(self, nodes: int, parameters: int) -> None:
        """Describe the run, before its first round."""
        data, plan = self.experiment.data, self.experiment.plan(nodes)
        config, notes = self.experiment.config, self.experiment.notes(nodes)
        self.folder.update_info(
            nodes=nodes,
            parameters=parameters,
            versions=_versions(),
            data={
                "hash": data.digest,
                "sample_shape": data.sample_shape,
                "task": data.task.name,
                "metric": data.task.metric,
                "outputs": data.task.outputs,
                "classes": data.class_names,
                "train": self.experiment.training_samples(nodes),
                "validation": len(plan.validation),
                "test": len(data.y_test),
                **({"scored_on": "own"} if self.experiment.scores_own_samples else {}),
            },
            notes=notes,
            active_nodes=config.active(nodes),
        )
        if config.dp_sgd:
            self.folder.update_info(privacy=privacy.guarantee(config, data, plan))
        if config.own_models:
            survey = self.experiment.network(nodes).survey(config.num_server_rounds)
            self.folder.update_info(mean_neighbors=survey.mean_neighbors)
            if 0 < len(survey.links) <= _MOST_LINKS:
                links = (
                    {"sender": j, "receiver": i, "share": s} for (j, i), s in survey.links.items()
                )
                self.folder.append("links", links)
        for note in notes:
            _log.warning(note)
        self.folder.append("shards", self._shard_rows(nodes))

    def epsilon_column(self, nodes: int) -> str:
        """Return the column for ε. The tables of an earlier release have only one."""
        data = self.experiment.data
        if self.experiment.config.dp_sgd and data.is_private:
            found = privacy.guarantee(self.experiment.config, data, self.experiment.plan(nodes))
            return "simulated_epsilon" if found["simulated"] else "epsilon"
        return "epsilon"

    def _shard_rows(self, nodes: int) -> Iterator[rows.Row]:
        data = self.experiment.data
        counts = self.experiment.plan(nodes).label_counts(data.num_classes)
        for (node, label), count in np.ndenumerate(counts):
            examples = count if self.experiment.knows_labels or data.num_classes == 1 else ""
            yield {
                "node": node,
                "class": label,
                "examples": examples,
                "name": data.class_names[label],
            }

    def update_shards(self, nodes: int, infos: Mapping[int, NodeInfo]) -> None:
        """Write the label counts again, now that a device has joined."""
        before = {(int(r["node"]), int(r["class"])): r for r in self.folder.rows("shards")}
        new = list(self._shard_rows(nodes))
        for row in new:
            if not row["examples"] and row["node"] in infos:  # It was met before a resume.
                row["examples"] = before.get((row["node"], row["class"]), row)["examples"]
        self.folder.replace("shards", new)
        train = sum(info.examples for info in infos.values())
        self.folder.update_info(data=self.folder.info()["data"] | {"train": train})

    def check_shards(self, nodes: int) -> None:
        """Refuse shards whose label counts are not those in the folder's `shards.csv`."""
        for row, before in zip(self._shard_rows(nodes), self.folder.rows("shards"), strict=False):
            if str(row["examples"]) != before["examples"]:
                raise InputError(f"node {row['node']} has other data than the run started with")

    @property
    def last_round(self) -> int:
        """The round that was recorded last."""
        return self._round

    @property
    def next_round(self) -> int:
        """The first round whose rows were not yet written when this recorder was saved."""
        return int(self._rows["rounds"][0]["round"]) if self._rows else 0

    def record(self, current: rows.Round, checkpoint: Callable[[], bool]) -> None:
        """Write a round. Its row in `rounds.csv` comes last, and marks it complete.

        `checkpoint` is called first, and may save this recorder with the rows in it. If it returns
        false, the rows are held back until a later round.
        """
        names, outcomes = self.experiment.data.class_names, current.metrics.outcomes
        lost = {o.shard for o in outcomes if o.metrics.get(NEW) == 1} & self._heard
        self._heard.update(outcome.shard for outcome in outcomes if outcome.examples)
        row = rows.round_row(current)
        new = {
            "classes": list(rows.class_rows(current, names)),
            "nodes": [
                node | {"lost_state": int(node["node"] in lost)}
                for node in rows.node_rows(current, len(names))
            ],
            "rounds": [row],
        }
        if not self.experiment.data.task.has_classes:
            del new["classes"]
        self._rows = {table: self._rows.get(table, []) + more for table, more in new.items()}
        self._bytes += _payload_bytes(row)
        self._round = current.number
        if checkpoint():
            self.write_round()
        for shard in sorted(lost):
            _log.warning("Node %d has lost its state, and starts afresh", shard)
        for outcome in current.metrics.outcomes:
            if outcome.reason:
                _log.warning("Node %d %s: %s", outcome.shard, outcome.status, outcome.reason)

    def write_round(self) -> None:
        """Write the rows that are held back, as those of a restored recorder are."""
        for table, new in self._rows.items():
            self.folder.append(table, new)
        metric = self.experiment.data.task.metric
        for row in self._rows["rounds"]:
            score = f"{metric} {row[metric]:.4f}, " if metric in row else ""
            _log.info("Round %d: %s%d bytes", row["round"], score, _payload_bytes(row))
        if self.experiment.config.tensorboard:
            self._write_events(self._rows["rounds"])
        self._rows = {}
        self._on_written()

    def _write_events(self, new: list[rows.Row]) -> None:
        """A resumed run tells TensorBoard to forget the rounds that it makes again."""
        from tensorboardX import SummaryWriter

        if self._events is None:
            self._events = SummaryWriter(
                self.folder.path / "tensorboard", purge_step=new[0]["round"]
            )
        for row in new:
            for name, value in row.items():
                if name != "round" and value is not None and not math.isnan(value):
                    self._events.add_scalar(name, value, row["round"])

    def close(self) -> None:
        """Write the TensorBoard events that are still in memory."""
        if self._events:
            self._events.close()

    def end(self, stop: Stop, last_round: int) -> None:
        """Say why the run ended, and what a target took. One that was missed has no figures."""
        config, target = self.experiment.config, None
        if config.target_accuracy or config.target_loss:
            reached = stop is Stop.TARGET
            target = {
                "reached": reached,
                "rounds": last_round if reached else None,
                "bytes": self._bytes if reached else None,
            }
        self.folder.update_info(stopped_by=stop, target=target)


def _payload_bytes(row: rows.Row) -> int:
    return int(row["bytes_up"] + row["bytes_down"] + row["bytes_peer"])


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for package in _PACKAGES:
        versions[package] = next((d.version for d in metadata.distributions(name=package)), None)
    return versions
