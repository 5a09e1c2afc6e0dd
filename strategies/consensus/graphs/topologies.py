"""The built-in topologies. An edge from j to i means that i hears j: it gets j's model."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, ClassVar

import networkx as nx
import numpy as np
from pydantic import Field, validate_call
from pydantic.dataclasses import dataclass

from strategies.consensus.graphs.graph_file import GraphFile
from thinwire_link.common import notation
from thinwire_link.common.errors import InputError

Topology = Callable[[int, int, np.random.Generator], Any]
"""Called with the round (from 1), the number of nodes and a generator. Returns a graph or edges."""
_Count = Annotated[int, Field(ge=1, strict=True)]


@dataclass(frozen=True)
class Static:
    """A graph that is built once for a run, from the number of nodes and a generator."""

    build: Callable[[int, np.random.Generator], Any]
    period: ClassVar[int] = 1

    def __call__(self, server_round: int, nodes: int, rng: np.random.Generator) -> nx.Graph:
        return self.build(nodes, rng)


def _without_options(build: Callable[[int], nx.Graph]) -> Callable[[], Static]:
    return lambda: Static(lambda nodes, rng: build(nodes))


ISOLATED = _without_options(nx.empty_graph)()
"""No links at all."""


@validate_call
def grid(columns: _Count | None = None) -> Static:
    """Rows of `columns` nodes, by default as many as make it square. The last may be short."""

    def build(nodes: int, rng: np.random.Generator) -> nx.Graph:
        width = min(columns or math.ceil(math.sqrt(nodes)), nodes)
        full = nx.grid_2d_graph(math.ceil(nodes / width), width)
        return nx.convert_node_labels_to_integers(full, ordering="sorted").subgraph(range(nodes))

    return Static(build)


@validate_call
def regular(degree: _Count = 3) -> Static:
    """A random graph in which every node has `degree` links."""

    def build(nodes: int, rng: np.random.Generator) -> nx.Graph:
        if degree >= nodes or degree * nodes % 2:
            raise InputError(f"{nodes} nodes cannot have {degree} links each")
        return nx.random_regular_graph(degree, nodes, seed=int(rng.integers(2**32)))

    return Static(build)


@validate_call
def geometric(radius: Annotated[float, Field(gt=0)] = 0.5) -> Static:
    """Nodes at random places in a square of side 1, linked where they are within `radius`."""

    def build(nodes: int, rng: np.random.Generator) -> nx.Graph:
        places = dict(enumerate(rng.random((nodes, 2)).tolist()))
        return nx.random_geometric_graph(nodes, radius, pos=places)

    return Static(build)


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
    "ring": _without_options(nx.cycle_graph),
    "directed-ring": _without_options(lambda nodes: nx.cycle_graph(nodes, nx.DiGraph)),
    "line": _without_options(nx.path_graph),
    "complete": _without_options(nx.complete_graph),
    "star": _without_options(lambda nodes: nx.star_graph(range(nodes))),
    "grid": grid,
    "regular": regular,
    "geometric": geometric,
    "random": Random,
}


def parse(text: str, base_dir: Path = Path()) -> Topology:
    """Return the topology that `text` names, or the one in the file at that path."""
    if notation.is_path(text):
        return GraphFile.read(base_dir / Path(text).expanduser())
    topology: Topology = notation.build_function(text, TOPOLOGIES, arguments=3)
    return topology
