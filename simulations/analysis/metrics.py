"""A run's task, and how its metrics are named and compared."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from clients.tasks import TASKS, Task


@dataclass(frozen=True)
class Metric:
    """A score in `rounds.csv`: a share from 0 to 1, or an error in the units of the targets."""

    name: str
    is_share: bool

    def allows(self, target: float) -> bool:
        """Return whether a run can be asked to reach this value."""
        return 0 < target <= 1 if self.is_share else 0 < target < math.inf

    def describe(self, value: float) -> str:
        """Return a value in words.

        >>> METRICS["accuracy"].describe(0.9), METRICS["mae"].describe(4.2)
        ('a test accuracy of 90%', 'a test MAE of 4.2')
        """
        return f"a test {self.name} of " + (f"{100 * value:g}%" if self.is_share else f"{value:g}")


METRICS = {
    "accuracy": Metric("accuracy", is_share=True),
    "macro_f1": Metric("macro F1", is_share=True),
    "mae": Metric("MAE", is_share=False),
    "rmse": Metric("RMSE", is_share=False),
}


def task_of(info: Mapping[str, Any]) -> type[Task]:
    """Return the task of a `run.json`. A run that never read its data counts as classifying."""
    return TASKS[info.get("data", {}).get("task", "classification")]


def has_classes(info: Mapping[str, Any]) -> bool:
    """Return whether the `classes` of a `run.json` are the model's outputs, and not strata."""
    data = info.get("data", {})
    return bool(data.get("outputs") == data.get("classes"))
