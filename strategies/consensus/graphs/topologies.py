"""The built-in topologies. An edge from j to i means that i hears j: it gets j's model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, ClassVar

import networkx as nx
import numpy as np
from pydantic import Field
from pydantic.dataclasses import dataclass

from strategies.consensus.graphs.graph_file import GraphFile
from thinwire_link.common import notation
from thinwire_link.common.errors import InputError

Topology = Callable[[int, int, np.random.Generator], Any]
"""Called with the round (from 1), the number of nodes and a generator. Returns a graph or edges."""
_Count = Annotated[int, Field(ge=1, strict=True)]


class Static(ABC):
    """A graph that is built once for a run."""

    period: ClassVar[int] = 1

    @abstractmethod
    def build(self, nodes: int, rng: np.random.Generator) -> nx.Graph:
        """Return the graph."""

    def __call__(self, server_round: int, nodes: int, rng: np.random.Generator) -> nx.Graph:
        return self.build(nodes, rng)


@dataclass(frozen=True)
class Isolated(Static):
    """No links at all."""

    def build(self, nodes: int, rng: np.random.Generator) -> nx.Graph:
        return nx.empty_graph(nodes)


@dataclass(frozen=True)
class Ring(Static):
    """Each node hears the one before it and the one after it."""

    def build(self, nodes: int, rng: np.random.Generator) -> nx.Graph:
        return nx.cycle_graph(nodes)


@dataclass(frozen=True)
class DirectedRing(Static):
    """Each node hears the one before it."""

    def build(self, nodes: int, rng: np.random.Generator) -> nx.Graph:
        return nx.cycle_graph(nodes, create_using=nx.DiGraph)


@dataclass(frozen=True)
class Line(Static):
    """A ring without the link between its last node and its first."""

    def build(self, nodes: int, rng: np.random.Generator) -> nx.Graph:
        return nx.path_graph(nodes)


@dataclass(frozen=True)
class Complete(Static):
    """Each node hears all others."""

    def build(self, nodes: int, rng: np.random.Generator) -> nx.Graph:
        return nx.complete_graph(nodes)


@dataclass(frozen=True)
class Star(Static):
    """Node 0 is linked with all others."""

    def build(self, nodes: int, rng: np.random.Generator) -> nx.Graph:
        return nx.star_graph(range(nodes))


@dataclass(frozen=True)
class Grid(Static):
    """Rows of `columns` nodes, by default as many as make it square. The last may be short."""

    columns: _Count | None = None

    def build(self, nodes: int, rng: np.random.Generator) -> nx.Graph:
        columns = min(self.columns or math.ceil(math.sqrt(nodes)), nodes)
        grid = nx.grid_2d_graph(math.ceil(nodes / columns), columns)
        return nx.convert_node_labels_to_integers(grid, ordering="sorted").subgraph(range(nodes))


@dataclass(frozen=True)
class Regular(Static):
    """A random graph in which every node has `degree` links."""

    degree: _Count = 3

    def build(self, nodes: int, rng: np.random.Generator) -> nx.Graph:
        if self.degree >= nodes or self.degree * nodes % 2:
            raise InputError(f"{nodes} nodes cannot have {self.degree} links each")
        return nx.random_regular_graph(self.degree, nodes, seed=int(rng.integers(2**32)))


@dataclass(frozen=True)
class Geometric(Static):
    """Nodes at random places in a square of side 1, linked where they are within `radius`."""

    radius: Annotated[float, Field(gt=0)] = 0.5

    def build(self, nodes: int, rng: np.random.Generator) -> nx.Graph:
        places = dict(enumerate(rng.random((nodes, 2)).tolist()))
        return nx.random_geometric_graph(nodes, self.radius, pos=places)


@dataclass(frozen=True)
class Random:
    """In each round, each active node hears so many others. With `mutual`, they hear it too."""

    neighbors: _Count = 2
    mutual: bool = False
    among_active: ClassVar[bool] = True

    def __call__(self, server_round: int, nodes: int, rng: np.random.Generator) -> nx.Graph:
        graph = nx.empty_graph(nodes, create_using=nx.Graph if self.mutual else nx.DiGraph)
        for node in range(nodes):
            others = rng.choice(nodes - 1, min(self.neighbors, nodes - 1), replace=False)
            graph.add_edges_from((int(other + (other >= node)), node) for other in others)
        return graph


TOPOLOGIES: dict[str, Callable[..., Topology]] = {
    "ring": Ring,
    "directed-ring": DirectedRing,
    "line": Line,
    "complete": Complete,
    "star": Star,
    "grid": Grid,
    "regular": Regular,
    "geometric": Geometric,
    "random": Random,
}


def parse(text: str, base_dir: Path = Path()) -> Topology:
    """Return the topology that `text` names, or the one in the file at that path."""
    if notation.is_path(text):
        return GraphFile.read(base_dir / Path(text).expanduser())
    topology: Topology = notation.build_function(text, TOPOLOGIES, arguments=3)
    return topology
