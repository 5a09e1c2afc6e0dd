"""Splits a data set into a shard for each node. Every process derives the same split."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from clients.data import Dataset
from clients.data.dataset import has_targets, stratified
from clients.data.windows import Windows
from clients.shards import index_files, partitions
from thinwire_link.common.errors import InputError
from thinwire_link.common.randomness import generator

_NO_INDICES = np.zeros(0, np.int64)


@dataclass(frozen=True)
class Shard:
    """One node's part of the data."""

    train: NDArray
    """Indices into the training samples, the shared ones included."""
    labels: NDArray
    """Their classes, or strata, as this node sees them. On a noisy node they are wrong."""
    evaluation: NDArray
    """Indices into the test samples."""
    noisy: bool = False
    labelled: NDArray | None = None
    """On a noisy node: the samples whose targets it has in place of those of its own."""

    def targets(self, data: Dataset, positions: NDArray | slice = slice(None)) -> NDArray:
        """Return the targets of the samples at some positions of `train`."""
        samples = self.train if self.labelled is None else self.labelled
        return np.asarray(data.y_train[samples[positions]])

    def digest(self, data: Dataset) -> str:
        """Return a hash by which two machines confirm that they mean the same samples."""
        told = [self.train] if data.is_private else [self.train, self.labels, self.evaluation]
        parts = [part.astype("<i8").tobytes() for part in told]
        return hashlib.sha256(data.digest.encode() + b"".join(parts)).hexdigest()[:16]


@dataclass(frozen=True)
class Plan:
    """A data set's split: the nodes' shards, and the samples that belong to no single node."""

    shards: list[Shard]
    shared: NDArray
    """Training samples that every node has."""
    shared_evaluation: NDArray
    """Test samples with the label counts of `shared`."""
    validation: NDArray
    """Training samples that no node has."""

    def label_counts(self, classes: int) -> NDArray:
        """Return the number of training samples by node and class."""
        return np.array([np.bincount(shard.labels, minlength=classes) for shard in self.shards])


@dataclass(frozen=True, kw_only=True)
class Sharding:
    """The settings that decide how a data set is split among nodes.

    Args:
        partition: A key of `partitions.PARTITIONS` with its options, or `module:function`.
        folder: A folder of index files, which takes the place of `partition`.
        shared_files: Index files of training samples that every node gets.
        shared_per_class: The number of random samples of each class that every node gets.
        validation_fraction: The share of the training samples that no node gets.
    """

    partition: str = "iid"
    folder: Path | None = None
    shared_files: Sequence[Path] = ()
    shared_per_class: int = 0
    validation_fraction: float = 0.0
    seed: int = 0

    def plan(self, data: Dataset, nodes: int, noisy: Collection[int] = ()) -> Plan:
        """Split `data` among `nodes` nodes. The `noisy` ones get random samples and labels."""
        own, given = self.own_indices(data, nodes)
        has_target = has_targets(data.y_train)
        data = data.by_strata()
        validation, held = self._validation(data)
        shared = self.shared_indices(data)
        shared = shared[~held[shared]]
        shards = []
        for node, (index, evaluation) in enumerate(zip(own, given, strict=True)):
            if node in noisy or (index == index_files.NOISY).any():
                rng = generator(self.seed, "noisy", shard=node)
                train, labelled = rng.choice(np.flatnonzero(~held), (2, len(index) + len(shared)))
                shards.append(Shard(train, data.y_train[labelled], evaluation, True, labelled))
            else:
                train = np.concatenate([index[~held[index]], np.setdiff1d(shared, index)])
                shards.append(Shard(train, data.y_train[train], evaluation))
        if not any(len(shard.train) for shard in shards):
            raise InputError("shards: every shard is empty")
        counts = np.bincount(data.y_train[shared], minlength=data.num_classes)
        alike = _draw(data.y_test, counts, generator(self.seed, "shared-evaluation"))
        return Plan(shards, shared, alike, np.flatnonzero(validation & has_target))

    def _validation(self, data: Dataset) -> tuple[NDArray, NDArray]:
        """Mark the validation samples, and all that no node may train on because of them.

        Of sequences they are the last samples, and the windows that overlap those go unused.
        """
        fraction, x = self.validation_fraction, data.x_train
        if "sequence" not in data.groups or data.columns is None or not fraction:
            strata = np.zeros_like(data.y_train) if data.is_private else data.y_train
            marked = stratified(strata, fraction, generator(self.seed, "validation"))
            return marked, marked
        marked, held = np.zeros((2, len(x)), bool)
        starts = x.starts if isinstance(x, Windows) else np.arange(len(x))
        span = x.length + x.horizon if isinstance(x, Windows) else 1
        for members in partitions.members_of(data.groups["sequence"]):
            count = round(fraction * len(members))
            overlaps = starts[members] + span > starts[members[-count]]
            if count and not overlaps.all():
                marked[members[-count:]] = True
                held[members] = overlaps
        return marked, held

    def own_indices(self, data: Dataset, nodes: int) -> tuple[list[NDArray], list[NDArray]]:
        """Return each node's own training indices, and its test indices."""
        data = data.by_strata()
        if self.folder is None:
            own = partitions.split(self.partition, data, nodes, self.seed)
            by_file = isinstance(partitions.parse(self.partition), partitions.Files)
            if by_file and data.test_files is not None:
                return own, [np.flatnonzero(data.test_files == node) for node in range(nodes)]
            return own, self._split_test(data, own)
        folders = index_files.node_folders(self.folder)
        if len(folders) != nodes:
            raise InputError(
                f"shards: {self.folder} has {len(folders)} node folders, but the run has "
                f"{nodes} nodes (--nodes, or num-supernodes for flwr run)"
            )
        own = [
            index_files.read_index(folder / index_files.INDEX, len(data.y_train), allow_noisy=True)
            for folder in folders
        ]
        evaluation = self._split_test(data, own)
        for node, folder in enumerate(folders):
            if (path := folder / index_files.EVALUATION_INDEX).exists():
                evaluation[node] = index_files.read_index(path, len(data.y_test))
        return own, evaluation

    def shared_indices(self, data: Dataset) -> NDArray:
        """Return the distinct indices that are added to every node."""
        counts = np.bincount(data.y_train, minlength=data.num_classes)
        if self.shared_per_class > (fewest := counts[counts > 0].min()):
            raise InputError(f"shared-per-class: the smallest class has only {fewest} samples")
        wanted = np.full(data.num_classes, self.shared_per_class)
        parts = [_draw(data.y_train, wanted, generator(self.seed, "shared"))]
        paths = list(self.shared_files)
        if self.folder and (self.folder / index_files.SHARED_INDEX).exists():
            paths.append(self.folder / index_files.SHARED_INDEX)
        parts += [index_files.read_index(path, len(data.y_train)) for path in paths]
        return np.unique(np.concatenate(parts))

    def _split_test(self, data: Dataset, own: list[NDArray]) -> list[NDArray]:
        """Split each class of the test set in the proportions of the nodes' training samples."""
        even = np.full(data.num_classes, 1 / data.num_classes)
        counts = np.array(
            [
                even * len(index)
                if (index == index_files.NOISY).any()
                else np.bincount(data.y_train[index], minlength=data.num_classes)
                for index in own
            ]
        )
        rng = generator(self.seed, "evaluation")
        owner = np.full(len(data.y_test), -1)
        for label, shares in enumerate(counts.T):
            members = rng.permutation(np.flatnonzero(data.y_test == label))
            if shares.any() and len(members):
                owner[members] = partitions.allocate(len(members), shares, rng)
        return [np.flatnonzero(owner == node) for node in range(len(own))]


def _draw(labels: NDArray, counts: NDArray, rng: np.random.Generator) -> NDArray:
    """Draw up to `counts[c]` indices of each class c, without replacement."""
    parts = [
        rng.permutation(np.flatnonzero(labels == label))[:count]
        for label, count in enumerate(counts)
        if count
    ]
    return np.sort(np.concatenate([_NO_INDICES, *parts]))


def rebalanced(labels: NDArray, classes: int, rng: np.random.Generator) -> NDArray:
    """Return positions that keep as many of each class as the smallest has.

    If a class is missing, all are kept.

    >>> rebalanced(np.array([0, 1, 1]), 3, np.random.default_rng(0))
    array([0, 1, 2])
    """
    fewest = np.bincount(labels, minlength=classes).min()
    return _draw(labels, np.full(classes, fewest), rng) if fewest else np.arange(len(labels))


def remarks(plan: Plan, classes: int, batch_size: int, rebalance: bool) -> list[str]:
    """Return warnings about shards that are empty, tiny, noisy or cannot be rebalanced."""
    counts = plan.label_counts(classes)
    sizes, fewest = counts.sum(axis=1), counts.min(axis=1)
    used = np.where(rebalance & (fewest > 0), fewest * classes, sizes)
    findings = {
        "empty shards, which never train": sizes == 0,
        f"shards with less than one batch of {batch_size}": (used > 0) & (used < batch_size),
        "noisy shards, which train on wrong labels": [shard.noisy for shard in plan.shards],
        "shards that lack a class, and so are not rebalanced": rebalance
        & (sizes > 0)
        & (fewest == 0),
    }
    return [
        f"{finding}: {listed(np.flatnonzero(marked))}"
        for finding, marked in findings.items()
        if np.any(marked)
    ]


def listed(nodes: Sequence[int] | NDArray, most: int = 12) -> str:
    """Return node numbers as text, such as `1, 2 and 5 more`."""
    more = f" and {len(nodes) - most} more" if len(nodes) > most else ""
    return ", ".join(map(str, nodes[:most])) + more
