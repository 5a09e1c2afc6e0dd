"""The tasks whose targets are classes: one for each sample, or any number."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from clients.tasks.labels import number_labels, numbered_like
from clients.tasks.task import Rows, Task, Tensor, target_matrices, targets_by_part
from thinwire_link.common.errors import InputError

if TYPE_CHECKING:
    from clients.data.source import Source
    from clients.data.windows import Samples

_POOR_RECALL = 0.1


def macro_f1(found: NDArray, true: NDArray, predicted: NDArray) -> float:
    """Return the mean of 2·TP / (true + predicted) over the classes that occur in either.

    >>> macro_f1(np.array([8, 0, 0]), np.array([8, 2, 0]), np.array([10, 0, 0])).__round__(3)
    0.444
    """
    occurs = (true + predicted) > 0
    return float(np.mean(2 * found[occurs] / (true + predicted)[occurs])) if occurs.any() else 1.0


def last_rows(x: "Samples") -> NDArray:
    """Return the last row of each sample of a table."""
    if isinstance(x, np.ndarray):
        return x[:, -1] if x.ndim == 3 else x
    return np.asarray(x.rows[x.starts + x.length - 1])


def _rarely_found(names: list[str], found: NDArray, true: NDArray) -> list[str]:
    poor = np.flatnonzero(found < _POOR_RECALL * true)
    if not len(poor):
        return []
    listed = ", ".join(f"{found[n]} of {true[n]} {names[n][:30]!r}" for n in poor[:5])
    more = f", and as few of {len(poor) - 5} more classes" * (len(poor) > 5)
    return [f"the model finds {listed}{more}; for a rare class, try class-weights=balanced"]


@dataclass(frozen=True)
class Classification(Task):
    """Each sample has one class. The model gives probabilities, and the loss is cross-entropy.

    A network that ends in a sigmoid keeps it, and is trained by binary cross-entropy, each class
    against the rest. For two classes it may have one output: the probability of the second.
    """

    name, metric, node_metric = "classification", "accuracy", "accuracy"
    has_classes = True

    shares: list[float] = field(default_factory=list)
    """Each class's share of the training samples."""
    present: list[list[float]] = field(default_factory=list)
    """If the class lies ahead: for each one, the feature and the value that show it in a row."""

    @classmethod
    def encoded(cls, source: "Source") -> tuple[list[NDArray], list[str]]:
        """Number the classes from 0."""
        columns = source.target_names if len(source.target_names) > 1 else None
        return number_labels(targets_by_part(source, cls.name), source.class_names or columns)

    def encoded_alike(self, source: "Source") -> list[NDArray]:
        """Match classes by name, since a device may have only some of them."""
        return numbered_like(targets_by_part(source, self.name), source.class_names, self.outputs)

    @classmethod
    def fitted(cls, outputs: list[str], x: "Samples", y: NDArray) -> Self:
        """Count the classes."""
        return cls(outputs, (np.bincount(y, minlength=len(outputs)) / len(y)).tolist())

    def looking_ahead(self, source: "Source", x: "Samples", y: NDArray) -> Self:
        """Find the class in a sample's last row, if that is right more often than the commonest."""
        assert source.columns is not None
        features = source.columns["features"]
        [target] = source.target_names
        if target in features:
            values = ({"False": 0, "True": 1}.get(name, name) for name in self.outputs)
            present = [[features.index(target), float(value)] for value in values]
        elif all(f"{target}={name}" in features for name in self.outputs):
            present = [[features.index(f"{target}={name}"), 1] for name in self.outputs]
        else:
            return self
        task = replace(self, present=present)
        _, outputs = task.baseline(last_rows(x))
        return task if np.mean(outputs.argmax(axis=1) == y) > max(self.shares) else self

    def baseline(self, x: NDArray) -> tuple[str, NDArray]:
        """Return the classes' shares, so that the commonest wins; or else the last class."""
        shares = np.tile(self.shares or np.ones(len(self.outputs)), (len(x), 1))
        if not self.present:
            return "commonest class", shares
        features, values = np.array(self.present).T
        outputs = shares + 10 * (last_rows(x)[:, features.astype(int)] == values)
        return "last class", outputs / outputs.sum(axis=1, keepdims=True)

    def check_targets(self, y: NDArray) -> None:
        """Refuse a label that names no class."""
        if not 0 <= y.min() <= y.max() < len(self.outputs):
            raise ValueError("labels that the data set does not have")

    def data_notes(self, y_train: NDArray, y_test: NDArray) -> list[str]:
        """Name the classes that can never be learnt."""
        unseen = [self.outputs[label] for label in np.setdiff1d(y_test, y_train)]
        return [f"test classes without training samples: {', '.join(unseen[:10])}"] * bool(unseen)

    @property
    def strata_names(self) -> list[str]:
        """The classes."""
        return self.outputs

    def strata(self, y: NDArray) -> NDArray:
        """Return the labels. A private sample without one counts as of the first class."""
        return np.asarray(np.maximum(y, 0))

    def with_output(self, x: Tensor, activation: str, shape: tuple[int, ...], raw: bool) -> Tensor:
        """Put a softmax on logits, or a sigmoid on the one logit of two classes."""
        from clients.backend import keras

        binary = len(self.outputs) == 2 and x.shape[1:] == (1,) and activation != "softmax"
        if x.shape[1:] != (len(self.outputs),) and not binary:
            raise InputError(
                f"its output has shape {x.shape}, but needs one for each class: {len(self.outputs)}"
            )
        if activation in ("softmax", "sigmoid"):
            return x
        return keras.layers.Activation("sigmoid" if binary else "softmax", dtype="float32")(x)

    def losses(
        self, x: Tensor, y: Tensor, outputs: Tensor, activation: str
    ) -> tuple[Tensor, Tensor]:
        """Return the cross-entropy."""
        from clients.backend import keras, tf

        if activation != "sigmoid":
            losses = keras.losses.sparse_categorical_crossentropy(y, outputs)
        else:
            wanted = tf.one_hot(y, len(self.outputs), dtype=outputs.dtype)[:, -outputs.shape[1] :]
            losses = tf.reduce_sum(keras.ops.binary_crossentropy(wanted, outputs), axis=1)
        return (tf.cast(losses, tf.float32),) * 2

    def balanced_weights(self, y: Tensor) -> Tensor:
        """Give every class the same total weight, and the samples a mean weight of 1."""
        from clients.backend import tf

        shares = np.array(self.shares, np.float32)
        return tf.gather(
            1 / (np.count_nonzero(shares) * np.where(shares > 0, shares, 1)).astype("f4"), y
        )

    def predictions(self, x: NDArray, outputs: NDArray) -> NDArray:
        """Return the most probable class, or −1 where the outputs are NaN."""
        best = outputs.argmax(axis=1) if outputs.shape[1] > 1 else outputs[:, 0] > 0.5
        return np.where(np.isfinite(outputs).all(axis=1), best, -1)

    def _counts(self, y: NDArray, predictions: NDArray) -> list[NDArray]:
        """Return the samples of each class that were found, that exist, and that were predicted."""
        parts = y[y == predictions], y, predictions[predictions >= 0]
        return [np.bincount(part.astype(int), minlength=len(self.outputs)) for part in parts]

    def metrics(self, y: NDArray, predictions: NDArray) -> dict[str, float]:
        """Return the accuracy and the macro-averaged F1."""
        counts = self._counts(y, predictions)
        return {"accuracy": int(counts[0].sum()) / len(y), "macro_f1": macro_f1(*counts)}

    def node_report(self, y: NDArray, predictions: NDArray, *, full: bool) -> dict[str, Any]:
        """Return `examples-C` and `correct-C` for each class C, from which the accuracy follows."""
        found, true, _ = counts = self._counts(y, predictions)
        report: dict[str, Any] = {"macro_f1": macro_f1(*counts)} if full else {}
        for label in range(len(self.outputs)):
            report |= {f"examples-{label}": int(true[label]), f"correct-{label}": int(found[label])}
        return report

    def predicted_columns(self, x: NDArray, outputs: NDArray) -> dict[str, Any]:
        """Return each sample's `class`, and the model's `probability` for it."""
        best = self.predictions(x, outputs)
        every = outputs if outputs.shape[1] > 1 else np.column_stack([1 - outputs, outputs])
        return {
            "class": np.array(self.outputs)[best],
            "probability": every[np.arange(len(x)), best],
        }

    def test_tables(self, y: NDArray, predictions: NDArray) -> dict[str, Rows]:
        """Return the confusion matrix. Beyond 100 classes, pairs without examples are left out."""
        size, names = len(self.outputs), self.outputs
        pairs = y[predictions >= 0].astype(np.int64) * size + predictions[predictions >= 0]
        counts = dict.fromkeys(range(size * size if size <= 100 else 0), 0)
        counts |= dict(
            zip(*(part.tolist() for part in np.unique(pairs, return_counts=True)), strict=True)
        )
        return {
            "confusion": (
                {"true": names[pair // size], "predicted": names[pair % size], "examples": count}
                for pair, count in counts.items()
            )
        }

    def warnings(self, y: NDArray, predictions: NDArray) -> list[str]:
        """Name the classes of which the model finds less than a tenth."""
        return _rarely_found(self.outputs, *self._counts(y, predictions)[:2])


@dataclass(frozen=True)
class Multilabel(Task):
    """Each sample has any number of labels. The model gives each one's probability.

    The loss is the mean binary cross-entropy. `accuracy` is the share of samples whose labels are
    all right, at a threshold of 0.5.
    """

    name, metric, node_metric = "multilabel", "macro_f1", "accuracy"
    refused_settings = ("rebalance",)

    shares: list[float] = field(default_factory=list)
    """The share of the training samples that have each label."""

    @classmethod
    def encoded(cls, source: "Source") -> tuple[list[NDArray], list[str]]:
        """Check that each target is 0 or 1."""
        matrices, names = target_matrices(source, cls.name)
        for matrix in matrices:
            if not (binary := np.isin(matrix, (0, 1)).all(axis=0)).all():
                raise InputError(f"task=multilabel needs 0 or 1, unlike {names[np.argmin(binary)]}")
        return matrices, names

    @classmethod
    def fitted(cls, outputs: list[str], x: "Samples", y: NDArray) -> Self:
        """Count the labels."""
        return cls(outputs, y.mean(axis=0, dtype=np.float64).tolist())

    @property
    def strata_names(self) -> list[str]:
        """A sample's stratum is its rarest label."""
        return [*self.outputs, "no label"]

    def strata(self, y: NDArray) -> NDArray:
        """Return each sample's rarest label."""
        rarest = np.where(y > 0, self.shares, np.inf).argmin(axis=1)
        return np.where(y.any(axis=1), rarest, len(self.outputs)).astype(np.int32)

    def with_output(self, x: Tensor, activation: str, shape: tuple[int, ...], raw: bool) -> Tensor:
        """Put a sigmoid on logits."""
        from clients.backend import keras

        if x.shape[1:] != (len(self.outputs),):
            raise InputError(
                f"its output has shape {x.shape}, but needs one for each label: {len(self.outputs)}"
            )
        if activation == "softmax":
            raise InputError(
                "it ends in a softmax, which allows one label only; end it in a sigmoid"
            )
        return (
            x if activation == "sigmoid" else keras.layers.Activation("sigmoid", dtype="float32")(x)
        )

    def losses(
        self, x: Tensor, y: Tensor, outputs: Tensor, activation: str
    ) -> tuple[Tensor, Tensor]:
        """Return the binary cross-entropy: for training, that of each label."""
        from clients.backend import keras, tf

        each = tf.cast(
            keras.ops.binary_crossentropy(tf.cast(y, outputs.dtype), outputs), tf.float32
        )
        return each, tf.reduce_mean(each, axis=1)

    def balanced_weights(self, y: Tensor) -> Tensor:
        """Give the samples with a label and those without it the same total weight."""
        shares = np.array([share if 0 < share < 1 else 0.5 for share in self.shares], np.float32)
        return y / (2 * shares) + (1 - y) / (2 * (1 - shares))

    def baseline(self, x: NDArray) -> tuple[str, NDArray]:
        """Return each label's share, so that those are named that most samples have."""
        return "commonest labels", np.tile(self.shares, (len(x), 1))

    def predictions(self, x: NDArray, outputs: NDArray) -> NDArray:
        """Return whether each label is more probable than not."""
        return outputs > 0.5

    def metrics(self, y: NDArray, predictions: NDArray) -> dict[str, float]:
        """Return the accuracy and the macro-averaged F1."""
        counts = (part.sum(axis=0, dtype=int) for part in (predictions & (y > 0), y, predictions))
        exact = float((predictions == y).all(axis=1).mean())
        return {"accuracy": exact, "macro_f1": macro_f1(*counts)}

    def predicted_columns(self, x: NDArray, outputs: NDArray) -> dict[str, Any]:
        """Return each label's probability."""
        return dict(zip(self.outputs, outputs.T, strict=True))

    def warnings(self, y: NDArray, predictions: NDArray) -> list[str]:
        """Name the labels of which the model finds less than a tenth."""
        return _rarely_found(self.outputs, (predictions & (y > 0)).sum(0), y.sum(0, dtype=int))
