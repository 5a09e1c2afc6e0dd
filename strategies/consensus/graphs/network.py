"""A topology for the nodes of one run: each round's links, and what they lose."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

import networkx as nx

from strategies.consensus.graphs.topologies import Static, Topology
from thinwire_link.common.errors import InputError, describe, one_line
from thinwire_link.common.randomness import generator

_SURVEYED_ROUNDS = 200


@dataclass(frozen=True)
class Survey:
    """A topology's strongly connected `groups` over time, and whether all its links are mutual."""

    groups: list[list[int]]
    mutual: bool
    mean_neighbors: float
    links: dict[tuple[int, int], float]
    """For each (sender, receiver), the share of the rounds that have that link."""


@dataclass(frozen=True)
class Network:
    """The graph of each round, for a `topology` on so many `nodes`.

    A link is down for a round with the chance `link_loss`, and a packet that is sent is lost with
    the chance `message_loss`.
    """

    topology: Topology
    nodes: int
    seed: int = 0
    link_loss: float = 0.0
    message_loss: float = 0.0
    _surveys: dict[int, Survey] = field(default_factory=dict, init=False, compare=False, repr=False)

    def graph(self, server_round: int, active: Sequence[int]) -> nx.DiGraph:
        """Return the links that are up. An edge from j to i means that i hears j."""
        graph = self._whole(server_round, active)
        if not self.link_loss:
            return graph
        pairs = sorted({(min(edge), max(edge)) for edge in graph.edges})
        draws = generator(self.seed, "link-loss", server_round).random(len(pairs))
        down = [pair for pair, draw in zip(pairs, draws, strict=True) if draw < self.link_loss]
        graph = graph.copy()
        graph.remove_edges_from([*down, *(pair[::-1] for pair in down)])
        return graph

    def loses(self, server_round: int, sender: int, receiver: int, purpose: str) -> bool:
        """Whether a packet is lost."""
        if not self.message_loss:
            return False
        rng = generator(self.seed, f"message-loss {purpose} {receiver}", server_round, sender)
        return bool(rng.random() < self.message_loss)

    @cached_property
    def _static(self) -> nx.DiGraph:
        return self._built(0, self.nodes)

    def _whole(self, server_round: int, active: Sequence[int]) -> nx.DiGraph:
        if isinstance(self.topology, Static):
            return self._static
        if not getattr(self.topology, "among_active", False):
            return self._built(server_round, self.nodes)
        graph = nx.relabel_nodes(self._built(server_round, len(active)), dict(enumerate(active)))
        graph.add_nodes_from(range(self.nodes))
        return graph

    def _built(self, server_round: int, nodes: int) -> nx.DiGraph:
        try:
            given = self.topology(
                server_round, nodes, generator(self.seed, "topology", server_round)
            )
            graph = nx.DiGraph(given if isinstance(given, nx.Graph) else nx.Graph(list(given)))
        except Exception as error:
            raise InputError(f"topology: {describe(error)}") from error
        if unknown := set(graph) - set(range(nodes)):
            raise InputError(
                f"topology: it has the nodes {one_line(str(unknown), 60)}, "
                f"but those of this run are 0 to {nodes - 1}"
            )
        graph.remove_edges_from(list(nx.selfloop_edges(graph)))
        graph.add_nodes_from(range(nodes))
        return nx.relabel_nodes(graph, int)

    def survey(self, rounds: int) -> Survey:
        """Look at the graphs of a run's first rounds, with all nodes active and no link lost."""
        if rounds in self._surveys:
            return self._surveys[rounds]
        union = nx.empty_graph(self.nodes, create_using=nx.DiGraph)
        mutual = True
        links = []
        seen: Counter[tuple[int, int]] = Counter()
        for number in range(min(rounds, getattr(self.topology, "period", _SURVEYED_ROUNDS))):
            graph = self._whole(number + 1, range(self.nodes))
            mutual = mutual and all(graph.has_edge(i, j) for j, i in graph.edges)
            union.add_edges_from(graph.edges)
            seen.update(list(graph.edges))
            links.append(graph.number_of_edges())
        groups = sorted(map(sorted, nx.strongly_connected_components(union)))
        shares = {link: count / len(links) for link, count in sorted(seen.items())}
        self._surveys[rounds] = Survey(groups, mutual, fmean(links) / self.nodes, shares)
        return self._surveys[rounds]
