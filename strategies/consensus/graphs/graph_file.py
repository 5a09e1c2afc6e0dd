"""A topology in a file: an adjacency matrix, a stack of them, or a list of edges."""

from dataclasses import dataclass
from pathlib import Path

import networkx as nx
import numpy as np
from numpy.typing import NDArray

from thinwire_link.common.errors import InputError, describe, one_line

_NETWORKX_ATTRIBUTES = r"\{.*"
_MAY_MEAN_NO_LINK = r"0+([.,]0*)?\D*|no|off|false"


@dataclass(frozen=True)
class GraphFile:
    """The numbers in a topology's file. Calling it returns the graph of a round.

    Row i of a matrix is not 0 for the nodes that node i receives from. A list of edges links two
    nodes in each row, both ways, unless a third column is 0.
    """

    path: Path
    table: NDArray

    @classmethod
    def read(cls, path: Path) -> "GraphFile":
        """Read a `.mat` file, a `.npy` file, or text."""
        read = {".mat": _matlab, ".npy": _numpy}.get(path.suffix.lower(), _text)
        try:
            path.stat()
            table = np.asarray(read(path), np.float64)
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"{path}: {error.strerror or error}") from None
        except Exception as error:
            raise InputError(f"{path}: {one_line(describe(error))}") from None
        if table.ndim not in (2, 3) or not table.size or not (table >= 0).all():
            raise InputError(f"{path} holds no table of numbers from 0")
        return cls(path, table)

    @property
    def period(self) -> int:
        """The number of graphs in the file, after which they repeat."""
        return int(self._stack.shape[2])

    @property
    def _stack(self) -> NDArray:
        table = np.atleast_3d(self.table)
        time_first = table.shape[0] != table.shape[1] == table.shape[2]
        return np.moveaxis(table, 0, 2) if time_first else table

    def __call__(self, server_round: int, nodes: int, rng: np.random.Generator) -> nx.Graph:
        table = self._stack[:, :, (server_round - 1) % self.period]
        rows, columns = table.shape
        listed = self.table.ndim == 2 and columns in (2, 3)
        # Two edges, or three with their weights, are a square too, but they name a node 2.
        beyond_one = listed and table[:, :2].max() > 1
        if rows == columns and not (beyond_one and (rows != nodes or (table != table.T).any())):
            if rows != nodes:
                raise InputError(f"{self.path} is a matrix for {rows} nodes; the run has {nodes}")
            return nx.from_numpy_array(table.T != 0, create_using=nx.DiGraph)
        if not listed:
            raise InputError(
                f"{self.path} has {rows} rows of {columns} numbers: "
                "it is neither a square matrix nor a list of edges, with two nodes to a row"
            )
        return self._edges(table, nodes)

    def _edges(self, table: NDArray, nodes: int) -> nx.Graph:
        ends = table[:, :2]
        low, high = ends.min(), ends.max()
        if (ends % 1).any() or (low, high) not in ((0, nodes - 1), (1, nodes)):
            raise InputError(
                f"{self.path} links nodes {low:g} to {high:g}, but the run has {nodes}: "
                f"number them 0 to {nodes - 1}, or 1 to {nodes}"
            )
        graph = nx.empty_graph(nodes)
        graph.add_edges_from((ends - low)[table[:, 2:].all(axis=1)].astype(int).tolist())
        return graph


def _numpy(path: Path) -> NDArray:
    with path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _matlab(path: Path) -> NDArray:
    from pymatreader import read_mat

    found = {name: value for name, value in read_mat(path).items() if not name.startswith("__")}
    if "graph" not in found and len(found) != 1:
        raise InputError(f"{path} has no variable graph, but {', '.join(found) or 'none'}")
    value = found.get("graph", next(iter(found.values())))
    return np.asarray(value.toarray() if hasattr(value, "toarray") else value)


def _text(path: Path) -> NDArray:
    """Read rows of numbers, without a header, the labels of the rows, or columns of text."""
    from strategies.sheet import COMMENT, is_numbering, read_sheet

    sheet = read_sheet(path, ignore=f"{COMMENT}|{_NETWORKX_ATTRIBUTES}").without_titles()
    if not len(sheet):
        return np.zeros(0)
    numbers = np.select([sheet.marked("true"), sheet.marked("false")], [1, 0], sheet.numbers())
    header, top = [name.lower() for name in sheet[:1].rows()[0]], numbers[0]
    numbered = len(top) == len(sheet) - 1 > 3 and is_numbering(top)
    labelled = not header[0] and len(set(header)) == len(header)
    has_header = numbered or labelled or np.isnan(top).all()
    if has_header:
        sheet, numbers = sheet[1:], numbers[1:]
    columns, filled, words = np.arange(len(top)), sheet.filled(), sheet.words()
    lengths = (filled * (columns + 1)).max(axis=1)
    is_text = np.isnan(numbers).all(axis=0) & (words | sheet.marked(r"\d.*")).any(axis=0)
    end = min(columns[is_text & (columns > 1)], default=lengths.max(initial=0))
    labelled |= has_header and end == len(sheet) + 1 > 3 and np.isnan(top[0])
    start = int(labelled or words[:, 0].all())
    named = _named_columns(header, end, filled) if has_header else []
    if named:
        counts_rows = [len(sheet) > 2 and is_numbering(values) for values in numbers.T]
        has_words = (filled & np.isnan(sheet.numbers())).any(axis=0)
        harmless = ~has_words & (np.array(counts_rows) | ("weight" in header))
        doubtful = ~np.isin(columns, named) & ~harmless & (columns >= (not header[0]))
    else:
        doubtful = (columns >= end) | ((columns < start) & (not labelled and end - start <= 3))
        counts = np.minimum(lengths, end) - start
        if (uneven := counts != counts[:1]).any():
            row = np.argmax(uneven)
            line = f"{path}, line {sheet.lines[row]}"
            raise InputError(f"{line} has {counts[row]} numbers, and the first {counts[0]}")
    used = named or list(range(start, end))
    if (bad := np.isnan(numbers) & np.isin(columns, used)).any():
        raise sheet.error(bad, "is not a number; nodes have numbers, and # starts a comment")
    if (bad := sheet.marked(_MAY_MEAN_NO_LINK) & doubtful).any():
        place = "a column named weight" if named else "the third column"
        raise sheet.error(bad, f"may mean no link; put weights in {place}, as plain numbers")
    return numbers[:, used]


def _named_columns(header: list[str], first_text: int, filled: NDArray) -> list[int]:
    """Return the columns of an edge's ends and weight, if the header names both ends."""
    ends = [n for n, name in enumerate(header) if name in ("source", "target", "from", "to")]
    if len(ends) != 2:
        return []
    if "weight" in header and filled[:, header.index("weight")].any():
        return [*ends, header.index("weight")]
    start = 0 if header[0] else 1
    third_is_weight = ends == [start, start + 1] and first_text > start + 2
    return [*ends, start + 2] if third_is_weight else ends
