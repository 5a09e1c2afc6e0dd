"""The part of a data set that one machine of a federation holds."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clients.data import Dataset
from clients.data.dataset import has_targets
from clients.data.windows import concatenated, subset
from clients.shards import Plan, Shard
from thinwire_link.common.errors import InputError, describe

TASK, SAMPLES = "task.json", "samples.npz"
_NONE = np.zeros(0, np.int64)


@dataclass(frozen=True)
class LocalData:
    """One machine's samples, stored as `samples.npz` and `task.json`.

    The training samples of `data` are the machine's own, followed by `validation` shared ones.
    `evaluation` and `shared_evaluation` are indices into its test samples, as in a `Plan`.
    """

    data: Dataset
    validation: int
    evaluation: NDArray
    shared_evaluation: NDArray
    whole_test_set: bool

    @classmethod
    def cut(
        cls, data: Dataset, plan: Plan, shard: int | None, *, validation: bool, whole_test_set: bool
    ) -> "LocalData":
        """Return the samples of a shard, in its order. With None, there are none to train on."""
        own = Shard(_NONE, _NONE, _NONE) if shard is None else plan.shards[shard]
        held = plan.validation if validation else _NONE
        alike = _NONE if shard is None else plan.shared_evaluation
        tested = (
            np.arange(len(data.y_test)) if whole_test_set else np.union1d(own.evaluation, alike)
        )
        part = replace(
            data,
            x_train=subset(data.x_train, np.concatenate([own.train, held])),
            y_train=np.concatenate([own.targets(data), data.y_train[held]]),
            x_test=subset(data.x_test, tested),
            y_test=data.y_test[tested],
        )
        places = [np.searchsorted(tested, indices) for indices in (own.evaluation, alike)]
        return cls(part, len(held), places[0], places[1], whole_test_set)

    @classmethod
    def of_own(cls, data: Dataset) -> "LocalData":
        """Return a device's own data, without any samples of the federation."""
        return cls(data, 0, np.arange(len(data.y_test)), _NONE, whole_test_set=False)

    @property
    def own(self) -> int:
        """The number of samples to train on."""
        return len(self.data.y_train) - self.validation

    def with_own(self, own_data: Dataset) -> "LocalData":
        """Return a copy with a device's own data in place of its shard."""
        data = self.data
        held = np.arange(self.own, len(data.y_train))
        tested = data if self.whole_test_set else own_data
        joined = replace(
            data,
            x_train=concatenated([own_data.x_train, subset(data.x_train, held)]),
            y_train=np.concatenate([own_data.y_train, data.y_train[self.own :]]),
            x_test=tested.x_test,
            y_test=tested.y_test,
            notes=own_data.notes,
            trained_until=own_data.trained_until,
        )
        evaluation = np.arange(len(tested.y_test))
        return replace(self, data=joined, evaluation=evaluation, shared_evaluation=_NONE)

    def plan(self, shard: int | None, nodes: int, *, is_private: bool = False) -> Plan:
        """Return the split as this machine sees it: all other shards are empty.

        Only in a private run does a shard keep the samples that have no target.
        """
        shards = [Shard(_NONE, _NONE, _NONE)] * nodes
        if shard is not None:
            y = self.data.y_train[: self.own]
            train = np.flatnonzero(has_targets(y) | is_private)
            shards[shard] = Shard(train, self.data.task.strata(y[train]), self.evaluation)
        held = np.arange(self.own, len(self.data.y_train))
        return Plan(shards, _NONE, self.shared_evaluation, held)

    def write(self, folder: Path) -> None:
        """Write the samples, and beside them what all machines must agree on."""
        task = self.data.description()
        task |= {"validation": self.validation, "whole_test_set": self.whole_test_set}
        (folder / TASK).write_text(json.dumps(task, indent=2) + "\n", encoding="utf-8")
        indices = {"evaluation": self.evaluation, "shared_evaluation": self.shared_evaluation}
        np.savez(folder / SAMPLES, allow_pickle=False, **self.data.arrays(), **indices)

    @classmethod
    def read(cls, folder: Path, upgraded: Callable[[dict[str, Any]], Any]) -> "LocalData":
        """Read the files that `write` made. `upgraded` brings an older `task.json` up to date."""
        try:
            task = upgraded(json.loads((folder / TASK).read_bytes()))
            with np.load(folder / SAMPLES, allow_pickle=False) as file:
                arrays = dict(file)
            data = Dataset.restored(arrays, task)
            indices = arrays["evaluation"], arrays["shared_evaluation"]
            return cls(data, task["validation"], *indices, task["whole_test_set"])
        except Exception as error:
            problem = f"{TASK} or {SAMPLES} is missing or damaged; copy the folder again"
            raise InputError(f"{folder}: {problem} ({describe(error)})") from error
