"""A graph that the user has saved: an adjacency matrix, a stack of them, or a list of edges."""

import csv
import math
from dataclasses import dataclass
from pathlib import Path

import networkx as nx
import numpy as np
from numpy.typing import NDArray

from strategies.text_file import lines_of
from thinwire_link.common.errors import InputError, describe, one_line


@dataclass(frozen=True)
class GraphFile:
    """A file's numbers. What they are depends on their shape and on the number of nodes."""

    path: Path
    table: NDArray

    @classmethod
    def read(cls, path: Path) -> "GraphFile":
        """Read a `.mat` file, a `.npy` file, or text."""
        read = {".mat": _matlab, ".npy": _numpy}.get(path.suffix.lower(), _text)
        try:
            path.stat()
            table = np.asarray(read(path), np.float64)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror or error}") from None
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
        except Exception as error:
            raise InputError(f"{path}: {one_line(describe(error))}") from None
        if table.ndim not in (2, 3) or not table.size or not (table >= 0).all():
            raise InputError(f"{path} holds no table of numbers from 0")
        return cls(path, table)

    @property
    def period(self) -> int:
        """The number of snapshots. After the last, they start again."""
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
        names = listed and table[:, :2].max() > 1 and (rows != nodes or not _symmetric(table))
        if rows == columns and not names:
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


def _symmetric(table: NDArray) -> bool:
    return np.array_equal(table, table.T)


def _numpy(path: Path) -> NDArray:
    with path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _matlab(path: Path) -> NDArray:
    from pymatreader import read_mat

    found = {name: value for name, value in read_mat(path).items() if not name.startswith("__")}
    if "graph" not in found and len(found) != 1:
        raise InputError(f"it has no variable called graph, but {', '.join(found) or 'none'}")
    value = found.get("graph", next(iter(found.values())))
    return np.asarray(value.toarray() if hasattr(value, "toarray") else value)


def _text(path: Path) -> list[list[float]]:
    """Read rows of numbers, without comments, a header, or the labels around a matrix."""
    rows = _cells(path)
    if rows and _is_header(first := next(iter(rows.values())), len(rows)):
        del rows[next(iter(rows))]
        named_corner = len(_trimmed(first)) == len(rows) + 1 > 3 and _number(first[0]) is None
        if named_corner or not first[0]:
            rows = {line: row[1:] for line, row in rows.items()}
    table: list[list[float]] = []
    for line, row in rows.items():
        values = [_number(cell) for cell in _trimmed(row)]
        if None in values:
            cell = row[values.index(None)][:30]
            raise InputError(f"line {line}: {cell!r} is not a number; only a header may have words")
        if table and len(values) != len(table[0]):
            raise InputError(
                f"line {line} has {len(values)} numbers, and the first {len(table[0])}"
            )
        table.append([value or 0.0 for value in values])
    return table


def _cells(path: Path) -> dict[int, list[str]]:
    """Return the rows that have something by their lines, from the first column that has."""
    # networkx writes an edge's attributes in braces.
    lines = [line.partition("{")[0] for line in lines_of(path)]
    separator = next((mark for mark in ";\t," if any(mark in line for line in lines)), " ")
    read = enumerate(csv.reader(lines, delimiter=separator, skipinitialspace=True), 1)
    rows = {line: [cell.strip() for cell in row] for line, row in read if "".join(row).strip()}
    start = min((n for row in rows.values() for n, cell in enumerate(row) if cell), default=0)
    return {line: row[start:] for line, row in rows.items()}


def _is_header(first: list[str], rows: int) -> bool:
    """Words, an empty corner, or the numbers of the columns above a square."""
    numbers = [_number(cell) for cell in _trimmed(first)]
    counts = numbers in ([*range(rows - 1)], [*range(1, rows)]) and len(numbers) > 3
    return counts or not first[0] or all(number is None for number in numbers)


def _trimmed(row: list[str]) -> list[str]:
    return row[: max((place + 1 for place, cell in enumerate(row) if cell), default=0)]


def _number(cell: str) -> float | None:
    try:
        value = float({"true": "1", "false": "0"}.get(cell.lower(), cell.replace(",", ".")))
    except ValueError:
        return None
    return value if math.isfinite(value) else None
