"""Natural sort order, in which `model2` comes before `model10`, for names and files."""

import re
from pathlib import Path


def natural_key(name: str) -> list[str | int]:
    """Return a sort key that reads digits as numbers.

    >>> sorted(["model10", "Model2", "model1"], key=natural_key)
    ['model1', 'Model2', 'model10']
    """
    parts = re.split(r"(\d+)", name.casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def children(folder: Path) -> list[Path]:
    """Return the entries of `folder` in natural order, without hidden and temporary ones."""
    paths = [path for path in folder.iterdir() if not path.name.startswith((".", "__", "~$"))]
    return sorted(paths, key=lambda path: (natural_key(path.name), path.name))


def subfolders(folder: Path) -> list[Path]:
    """Return the folders among `children`."""
    return [path for path in children(folder) if path.is_dir()]


def files(folder: Path, suffix: str) -> list[Path]:
    """Return the `children` whose names end in `suffix`, in either case."""
    return [path for path in children(folder) if path.suffix.lower() == suffix]
