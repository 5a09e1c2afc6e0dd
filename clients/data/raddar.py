"""Matrices in CSV files, laid out as the radar data set RAD-DAR: CLASS/RECORDING/FRAME.csv."""

from collections import Counter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from clients.data.source import TEST_FRACTION, Source
from clients.natural import files, subfolders
from thinwire_link.common.errors import InputError

_LARGEST = 3.4e38  # What float32 holds.


def find_frames(root: Path) -> dict[Path, list[Path]]:
    """Return each class folder's CSV files. They lie in it, or in its folders of recordings."""
    found = {
        folder: [path for part in (folder, *subfolders(folder)) for path in files(part, ".csv")]
        for folder in subfolders(root)
    }
    if len(found) == 1:  # An archive often unpacks into a folder of its own.
        return find_frames(next(iter(found)))
    return found


def read_raddar(frames: dict[Path, list[Path]], fraction: float | None = TEST_FRACTION) -> Source:
    """Read the frames, and hold out a `fraction` of the recordings, if one is given.

    Recordings are held out whole, since neighbouring frames are nearly alike.
    """
    notes = [
        f"{folder.name} has no CSV files and is no class" for folder in frames if not frames[folder]
    ]
    classes = [folder for folder in frames if frames[folder]]
    paths = [path for folder in classes for path in frames[folder]]
    x = _stacked(paths)
    y = np.repeat(np.arange(len(classes)), [len(frames[folder]) for folder in classes])
    numbers: dict[Path, int] = {}
    recording = np.array([numbers.setdefault(path.parent, len(numbers)) for path in paths])
    names = [folder.name for folder in classes]
    lone = any(len(np.unique(recording[y == label])) < 2 for label in range(len(classes)))
    if lone and fraction:
        notes.append("a class has only one recording, so test and training frames share recordings")
    if lone or not fraction:
        return Source(x, y, class_names=names, groups={"recording": recording}, notes=notes)
    test = _held_out(y, recording, fraction)
    groups = {"recording": recording[~test]}
    return Source(x[~test], y[~test], x[test], y[test], names, groups, notes=notes)


def read_matrix(path: Path) -> NDArray[np.float32]:
    """Read a table of numbers without a header. Unless commas separate them, a comma is decimal."""
    from strategies.sheet import is_numbering, read_sheet

    sheet = read_sheet(path).without_titles()
    if not len(sheet):
        raise InputError(f"{path} is empty")
    matrix = sheet.numbers("." if sheet.separator == "," else ",")
    if (bad := ~(np.abs(matrix) < _LARGEST)).any():
        raise sheet.error(bad, "is not a number; write plain numbers, no header")
    for kind, edge in (("row", matrix[0]), ("column", matrix[:, 0])):
        if len(edge) > 4 and is_numbering(edge):
            raise InputError(f"the first {kind} of {path} only counts; save it without the header")
    return matrix.astype(np.float32)


def _stacked(paths: list[Path]) -> NDArray:
    matrices = [read_matrix(path) for path in paths]
    [(usual, _)] = Counter(matrix.shape for matrix in matrices).most_common(1)
    for path, matrix in zip(paths, matrices, strict=True):
        if matrix.shape != usual:
            raise InputError(f"{path} has shape {matrix.shape}, but most files have {usual}")
    return np.stack(matrices)


def _held_out(labels: NDArray, recording: NDArray, fraction: float) -> NDArray[np.bool_]:
    """Mark a fraction of each class's recordings: at least one, and never all."""
    rng = np.random.default_rng(0)
    held: list[int] = []
    for label in np.unique(labels):
        own = rng.permutation(np.unique(recording[labels == label]))
        held.extend(own[: min(max(1, round(fraction * len(own))), len(own) - 1)])
    return np.isin(recording, held)
