"""The model in a version's folder on a device, as a function from samples to outputs."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from numpy.typing import NDArray

from clients.lite.program import Program
from clients.tasks import Task
from clients.training.config import TrainConfig
from fl_app.federation import replay
from fl_app.shelf import PERSONAL, PROGRAM, SHARED


def weights_in(folder: Path) -> list[NDArray]:
    """Return the weights that the device answers with: its personal ones, if it has such."""
    path = folder / PERSONAL if (folder / PERSONAL).exists() else folder / SHARED
    return list(replay.read_weights(path).values())


def on_litert(folder: Path, task: Task) -> Callable[[NDArray], NDArray]:
    """Return the model of a version that was trained with LiteRT."""
    from clients.lite.learner import LiteLearner

    learner = LiteLearner(Program.read((folder / PROGRAM).read_bytes()), task, TrainConfig())
    return partial(learner.outputs, weights_in(folder))
