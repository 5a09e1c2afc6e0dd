"""Partitions of the training samples among nodes. Each sample goes to exactly one node."""

import heapq
from collections.abc import Callable
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from pydantic.dataclasses import dataclass

from clients.data import Dataset
from thinwire_link.common import notation
from thinwire_link.common.errors import InputError, describe
from thinwire_link.common.randomness import generator

Partition = Callable[[Dataset, int, np.random.Generator], list[NDArray]]
"""Called with the data, the number of nodes and a generator; returns each node's indices.

In the data that it gets, `y_train` has each sample's class, or for other tasks its stratum.
"""

# Past these, draws no longer differ from their limits, and only risk overflow.
_ALPHA_RANGE = (1e-9, 1e12)


@dataclass(frozen=True)
class Iid:
    """`iid`: a shuffle, cut into parts whose sizes differ by at most 1.

    It would put a row on many nodes, so private windows are dealt as by `blocks`.
    """

    def __call__(self, data: Dataset, nodes: int, rng: np.random.Generator) -> list[NDArray]:
        if data.is_private and data.spacing > 1:
            return Blocks()(data, nodes, rng)
        return np.array_split(rng.permutation(len(data.y_train)), nodes)


@dataclass(frozen=True)
class Blocks:
    """`blocks`: consecutive runs, in the order of the file. No private row is in two of them."""

    def __call__(self, data: Dataset, nodes: int, rng: np.random.Generator) -> list[NDArray]:
        first, *others = np.array_split(np.arange(len(data.y_train)), nodes)
        overlap = data.spacing - 1 if data.is_private else 0
        return [first, *(part[overlap:] for part in others)]


@dataclass(frozen=True, kw_only=True)
class Dirichlet:
    """`dirichlet(alpha=…)`: each class is split in shares drawn from Dirichlet(alpha).

    There is one draw and no retry. Nodes below `min_size` are then filled from the largest.
    """

    alpha: Annotated[float, Field(gt=0, strict=True)] = 0.5
    min_size: Annotated[int, Field(ge=0, strict=True)] = 0

    def __call__(self, data: Dataset, nodes: int, rng: np.random.Generator) -> list[NDArray]:
        total = len(data.y_train)
        if nodes * self.min_size > total:
            raise InputError(f"{nodes} nodes cannot each get {self.min_size} of {total} samples")
        owner = np.zeros(total, np.int64)
        for members in _members(data.y_train, rng):
            shares = rng.dirichlet(np.full(nodes, np.clip(self.alpha, *_ALPHA_RANGE)))
            owner[members] = allocate(len(members), shares, rng)
        parts = [rng.permutation(part).tolist() for part in _by_owner(owner, nodes)]
        donors = [(-len(part), node) for node, part in enumerate(parts)]
        heapq.heapify(donors)
        for part in parts:
            while len(part) < self.min_size:
                size, donor = donors[0]
                part.append(parts[donor].pop())
                heapq.heapreplace(donors, (size + 1, donor))
        return [np.array(part, np.int64) for part in parts]


@dataclass(frozen=True, kw_only=True)
class Classes:
    """`classes(per_node=c)`: node i gets c consecutive classes from class i, wrapping around.

    With fewer nodes than classes, the starting classes are spread evenly. A class is split evenly
    among the nodes that hold it.
    """

    per_node: Annotated[int, Field(ge=1, strict=True)] = 2

    def __call__(self, data: Dataset, nodes: int, rng: np.random.Generator) -> list[NDArray]:
        classes = _members(data.y_train, rng)
        count = len(classes)
        if self.per_node > count:
            raise InputError(f"per_node is {self.per_node}, but there are {count} classes")
        if nodes * self.per_node < count:
            raise InputError(f"{nodes} nodes with {self.per_node} each cannot hold {count} classes")
        first = np.arange(nodes) * max(count, nodes) // nodes
        owner = np.zeros(len(data.y_train), np.int64)
        for place, members in enumerate(classes):
            holders = np.flatnonzero((place - first) % count < self.per_node)
            if len(members) < len(holders):
                name = data.class_names[data.y_train[members[0]]]
                raise InputError(
                    f"class {name} has {len(members)} samples for {len(holders)} nodes"
                )
            owner[members] = np.resize(holders, len(members))
        return _by_owner(owner, nodes)


@dataclass(frozen=True, kw_only=True)
class Groups:
    """`groups(key=…)`: whole groups, in random order, each to the node that has least so far."""

    key: str = "recording"

    def __call__(self, data: Dataset, nodes: int, rng: np.random.Generator) -> list[NDArray]:
        if (group := data.groups.get(self.key.lower().removesuffix("_train"))) is None:
            raise InputError(
                f"the data has no groups called {self.key!r} (an array {self.key}_train with a "
                f"number or word for each sample); it has {', '.join(data.groups) or 'none'}"
            )
        sizes = np.bincount(group)
        if nodes > len(sizes):
            raise InputError(f"{len(sizes)} groups are too few for {nodes} nodes")
        owner = np.zeros(len(sizes), np.int64)
        loads = [(0, node) for node in range(nodes)]
        for chosen in rng.permutation(len(sizes)):
            load, owner[chosen] = loads[0]
            heapq.heapreplace(loads, (load + sizes[chosen], loads[0][1]))
        return _by_owner(owner[group], nodes)


@dataclass(frozen=True)
class Files:
    """`files`: a node for each file of the data set, in natural order."""

    @staticmethod
    def count(data: Dataset) -> int:
        """Return the number of files, and so of nodes."""
        if "file" not in data.groups:
            raise InputError("the data set is no folder with a file for each device")
        return int(data.groups["file"].max()) + 1

    def __call__(self, data: Dataset, nodes: int, rng: np.random.Generator) -> list[NDArray]:
        if (files := self.count(data)) != nodes:
            raise InputError(f"the data set has {files} files, but the run has {nodes} nodes")
        return members_of(data.groups["file"])


PARTITIONS: dict[str, Callable[..., Partition]] = {
    "iid": Iid,
    "files": Files,
    "blocks": Blocks,
    "dirichlet": Dirichlet,
    "classes": Classes,
    "groups": Groups,
}


def parse(text: str) -> Partition:
    """Return the partition that `text` names."""
    partition: Partition = notation.build(text, PARTITIONS)
    return partition


def split(text: str, data: Dataset, nodes: int, seed: int) -> list[NDArray]:
    """Return each node's training indices, in rising order."""
    total = len(data.y_train)
    try:
        if nodes > total:
            raise InputError(f"{total} training samples are too few for {nodes} nodes")
        drawn = parse(text)(data, nodes, generator(seed, "partition"))
        parts = [np.sort(np.asarray(part, np.int64)) for part in drawn]
        if len(parts) != nodes or any(((part < 0) | (part >= total)).any() for part in parts):
            raise InputError(f"it must return {nodes} arrays of indices from 0 to {total - 1}")
    except Exception as error:
        raise InputError(f"partition: {text}: {describe(error)}") from error
    return parts


def allocate(count: int, shares: NDArray, rng: np.random.Generator) -> NDArray:
    """Return the node that gets each of `count` samples, in proportion to the nodes' `shares`.

    >>> allocate(4, np.array([3, 1]), np.random.default_rng(0)).tolist()
    [0, 0, 0, 1]
    """
    ends = np.cumsum(shares)
    # A random offset rounds without favouring any node.
    places = (np.arange(count) + rng.random()) / count * ends[-1]
    return np.asarray(np.searchsorted(ends[:-1], places, side="right"))


def members_of(groups: NDArray) -> list[NDArray]:
    """Return the indices of each group, in their order."""
    return _by_owner(groups, groups.max() + 1)


def _members(labels: NDArray, rng: np.random.Generator) -> list[NDArray]:
    """Return the shuffled indices of each class that has any."""
    return [rng.permutation(part) for part in members_of(labels) if len(part)]


def _by_owner(owner: NDArray, owners: int) -> list[NDArray]:
    ends = np.cumsum(np.bincount(owner, minlength=owners))
    return np.split(np.argsort(owner, kind="stable"), ends[:-1])
