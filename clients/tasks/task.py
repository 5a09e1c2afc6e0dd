"""The interface of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from thinwire_link.common.errors import InputError

if TYPE_CHECKING:
    from clients.data.scaling import Scaling
    from clients.data.source import Source
    from clients.data.windows import Samples

Tensor = Any
Rows = Iterator[dict[str, Any]]


@dataclass(frozen=True)
class Task(ABC):
    """What is learnt from a data set. Its fields are what it has measured of the training data.

    Methods that take tensors import TensorFlow when they are called. The others use NumPy.
    """

    name: ClassVar[str]
    metric: ClassVar[str]
    """The column of `rounds.csv` by which runs are compared, and by which patience runs out."""
    node_metric: ClassVar[str]
    """What a node reports of its own and of the shared samples, besides the loss."""
    lower_is_better: ClassVar[bool] = False
    has_classes: ClassVar[bool] = False
    """Whether a target is one class: an integer, where other tasks have a row of numbers."""
    default_model: ClassVar[str] = ""
    """What `model=auto` stands for, if the task decides that and not the samples."""
    refused_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that mean nothing for this task."""

    outputs: list[str]
    """The name of each of the model's outputs."""

    @classmethod
    @abstractmethod
    def encoded(cls, source: "Source") -> tuple[list[NDArray], list[str]]:
        """Return the checked targets of the training part and of any test part, and `outputs`."""

    @classmethod
    @abstractmethod
    def fitted(cls, outputs: list[str], x: "Samples", y: NDArray) -> Self:
        """Return the task for these training samples and encoded targets."""

    def looking_ahead(self, source: "Source", x: "Samples", y: NDArray) -> "Task":
        """Return the task for a table whose targets lie a `horizon` ahead of their samples."""
        return self

    def encoded_alike(self, source: "Source") -> list[NDArray]:
        """Do as `encoded` for a device's own data, which must have this task's outputs."""
        targets, outputs = self.encoded(source)
        if len(outputs) != len(self.outputs):
            raise InputError(
                f"it has {len(outputs)} targets, but the federation {len(self.outputs)}"
            )
        return targets

    def check_targets(self, y: NDArray) -> None:  # noqa: B027
        """Raise `ValueError` if finite targets from another machine cannot be this task's."""

    def description(self) -> dict[str, Any]:
        """Return the task as JSON values."""
        return {"name": self.name, **asdict(self)}

    def data_notes(self, y_train: NDArray, y_test: NDArray) -> list[str]:
        """Return what the user should know of the targets."""
        return []

    @property
    def strata_names(self) -> list[str]:
        """The kinds of sample that partitions, hold-outs and `shards.csv` tell apart."""
        return ["all"]

    def strata(self, y: NDArray) -> NDArray:
        """Return each sample's place in `strata_names`."""
        return np.zeros(len(y), np.int32)

    def units(self, sample_shape: tuple[int, ...]) -> int:
        """Return how many values a network must give for a sample."""
        return len(self.outputs)

    def around(
        self,
        network: Callable[[Tensor], Tensor],
        samples: Tensor,
        scaling: "Scaling",
        activation: str,
        raw: bool,
    ) -> Tensor:
        """Return the model's output for raw samples. The last arguments are `with_output`'s."""
        outputs = network(scaling.applied(samples))
        return self.with_output(outputs, activation, tuple(samples.shape[1:]), raw)

    def beyond_limit(self, x: NDArray, scaling: "Scaling") -> NDArray[np.bool_]:
        """Mark the values of samples that the model does not take as they are."""
        return scaling.exceeded(x)

    @abstractmethod
    def with_output(self, x: Tensor, activation: str, shape: tuple[int, ...], raw: bool) -> Tensor:
        """Return the model's output, given the network's, or raise `InputError`.

        `activation` is the one that the network ends in, and `shape` that of a sample. With `raw`,
        the network was trained on targets in the user's units.
        """

    @abstractmethod
    def losses(
        self, x: Tensor, y: Tensor, outputs: Tensor, activation: str
    ) -> tuple[Tensor, Tensor]:
        """Return each sample's loss twice: as training minimizes it, and as it is reported."""

    def balanced_weights(self, y: Tensor) -> Tensor:
        """Return the weight of each sample's loss under `class-weights=balanced`."""
        raise NotImplementedError

    @abstractmethod
    def baseline(self, x: NDArray) -> tuple[str, NDArray]:
        """Return the name of the plain method that a model must beat, and its outputs for `x`."""

    def baseline_outputs(self, x: NDArray) -> NDArray:
        """Answer as the plain method does."""
        return self.baseline(x)[1]

    def translated(self, outputs: NDArray, other: "Task") -> NDArray:
        """Return the outputs of a model for an `other` task as this one's. What it lacks is 0."""
        if other.outputs == self.outputs or self.lower_is_better:
            return outputs
        if outputs.shape[1] < len(other.outputs):  # Two classes may have one output.
            outputs = np.hstack([1 - outputs, outputs])
        return np.asarray(outputs @ np.equal.outer(other.outputs, self.outputs))

    @abstractmethod
    def predictions(self, x: NDArray, outputs: NDArray) -> NDArray:
        """Return what the metrics need of the model's outputs, with a row for each sample."""

    @abstractmethod
    def metrics(self, y: NDArray, predictions: NDArray) -> dict[str, float]:
        """Return the scores of at least one sample, by their columns in `rounds.csv`."""

    def node_report(self, y: NDArray, predictions: NDArray, *, full: bool) -> dict[str, Any]:
        """Return what a node sends of its test samples. `full` says that it scores for the run."""
        return self.metrics(y, predictions) if len(y) else {}

    @abstractmethod
    def predicted_columns(self, x: NDArray, outputs: NDArray) -> dict[str, Any]:
        """Return the model's outputs for a user, as the columns of a frame."""

    def test_tables(self, y: NDArray, predictions: NDArray) -> dict[str, Rows]:
        """Return the run folder's tables about the last model's answers on the test set."""
        return {}

    def warnings(self, y: NDArray, predictions: NDArray) -> list[str]:
        """Return what the last model's `metric` may hide."""
        return []


def targets_by_part(source: "Source", task: str) -> dict[str, tuple[NDArray, int]]:
    """Return the targets and the number of samples of each part that a source has."""
    parts = {"training": (source.y_train, source.x_train), "test": (source.y_test, source.x_test)}
    found = {}
    for part, (y, x) in parts.items():
        if x is not None:
            if y is None:
                raise InputError(f"task={task} needs targets, and the {part} samples have none")
            found[part] = y, len(x)
    return found


def target_matrices(source: "Source", task: str) -> tuple[list[NDArray], list[str]]:
    """Return each part's targets as finite float32 with a column for each, and their names."""
    matrices = []
    for part, (y, count) in targets_by_part(source, task).items():
        if y.dtype.kind not in "biuf":
            raise InputError(f"task={task} needs numbers, but the {part} targets are text")
        if len(y) != count:
            raise InputError(f"there are {count} {part} samples, but {len(y)} targets")
        with np.errstate(over="ignore"):
            matrices.append(matrix := np.ascontiguousarray(y, np.float32).reshape(count, -1))
        if not (finite := np.isfinite(matrix).all(axis=1)).all():
            raise InputError(f"{part} target {np.argmin(finite)} is NaN or infinite")
    width = matrices[0].shape[1]
    if matrices[-1].shape[1] != width:
        raise InputError(
            f"training samples have {width} targets, test ones {matrices[-1].shape[1]}"
        )
    names = list(source.target_names or source.class_names or ())
    if len(names) != width:
        names = [f"y{n}" if width > 1 else "y" for n in range(width)]
    return matrices, names
