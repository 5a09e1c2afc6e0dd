"""A topology in a file: an adjacency matrix, a stack of them, or a list of edges."""

import re
from dataclasses import dataclass
from pathlib import Path

import networkx as nx
import numpy as np
from numpy.typing import NDArray

from strategies.text_file import COMMENT, is_numbering, is_word, read_table, to_number
from thinwire_link.common.errors import InputError, describe, one_line

_NETWORKX_ATTRIBUTES = r"\{.*"
_MAY_MEAN_NO_LINK = re.compile(r"0+([.,]0*)?\D*|no|off|false", re.IGNORECASE)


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


def _text(path: Path) -> list[list[float | None]]:
    """Read rows of numbers, without a header, the labels of the rows, or columns of text."""
    table = read_table(path, ignore=f"{COMMENT}|{_NETWORKX_ATTRIBUTES}")
    rows, header = dict(table.rows), []
    if rows and _is_header(rows[min(rows)], len(rows)):
        header = rows.pop(min(rows))
    end = _first_text_column(list(rows.values()))
    named_corner = len(header[:end]) == len(rows) + 1 > 3 and _number(header[0]) is None
    labelled = named_corner or header[:1] == [""]
    start = 1 if labelled or all(is_word(row[0]) for row in rows.values()) else 0
    width = max(map(len, rows.values()), default=0)
    if named := _named_columns(header, end, width):
        doubtful = _doubtful_columns(header, list(rows.values()), named, width)
    else:
        doubtful = [*range(0 if labelled or end - start > 3 else start), *range(end, width)]
    numbers: list[list[float | None]] = []
    for line, row in rows.items():
        columns = named or range(start, min(end, len(row)))
        values = [_number(table.cell(line, column)) for column in columns]
        if None in values:
            problem = "is not a number; nodes have numbers, and # starts a comment"
            raise table.error(line, columns[values.index(None)], problem)
        if numbers and len(values) != len(numbers[0]):
            raise InputError(
                f"{path}, line {line} has {len(values)} numbers, and the first {len(numbers[0])}"
            )
        for column in doubtful:
            if row[column:] and _MAY_MEAN_NO_LINK.fullmatch(row[column]):
                place = "a column named weight" if named else "the third column"
                problem = f"may mean no link; put weights in {place}, as plain numbers"
                raise table.error(line, column, problem)
        numbers.append(values)
    return numbers


def _named_columns(header: list[str], first_text: int, width: int) -> list[int]:
    """Return the columns of an edge's ends and weight, if the header names both ends."""
    names = [name.lower() for name in header]
    ends = [n for n, name in enumerate(names) if name in ("source", "target", "from", "to")]
    if len(ends) != 2:
        return []
    if "weight" in names[:width]:
        return [*ends, names.index("weight")]
    start = 0 if names[0] else 1
    third_is_weight = ends == [start, start + 1] and first_text > start + 2
    return [*ends, start + 2] if third_is_weight else ends


def _doubtful_columns(
    header: list[str], rows: list[list[str]], named: list[int], width: int
) -> list[int]:
    """Return the columns beside the `named` ones in which a 0 or a no could mean no link."""
    weighted, doubtful = "weight" in map(str.lower, header), []
    for column in range(0 if header[0] else 1, width):
        numbers = [to_number(row[column]) for row in rows if row[column:] and row[column]]
        harmless = weighted or (len(numbers) > 2 and is_numbering(numbers))
        if column not in named and (None in numbers or not harmless):
            doubtful.append(column)
    return doubtful


def _first_text_column(rows: list[list[str]]) -> int:
    """Return the first column from the third on with text and no number, or else the width."""
    width = max(map(len, rows), default=0)
    for column in range(2, width):
        cells = [row[column] for row in rows if row[column:] and row[column]]
        if all(_number(cell) is None for cell in cells) and any(
            is_word(cell) or cell[0].isdigit() for cell in cells
        ):
            return column
    return width


def _is_header(first: list[str], rows: int) -> bool:
    """Whether a row has only words, labels after an empty corner, or a square's column numbers."""
    numbers = [_number(cell) for cell in first]
    numbered = len(first) == rows - 1 > 3 and is_numbering(numbers)
    corner = not first[0] and len(set(first)) == len(first)
    return numbered or corner or all(number is None for number in numbers)


def _number(cell: str) -> float | None:
    return to_number({"true": "1", "false": "0"}.get(cell.lower(), cell))
