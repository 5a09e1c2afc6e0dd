"""Colours, axes and file formats that all figures share."""

import io
import os
import warnings
from pathlib import Path
from typing import IO

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from thinwire_link.common.errors import InputError, one_line

# fmt: off
COLOURS = (
    "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#7b3294",
    "#8c6d31", "#8fb300",
)
# fmt: on
GREY = "#b4b4b4"
PRINT_DPI = 200
_FORMATS = (".pdf", ".png", ".svg")


class NothingToShow(InputError):
    """The runs did not measure what a figure shows."""


class Plot(Figure):
    """A figure that a notebook shows without pyplot."""

    def __init__(self, width: float = 7.5, height: float = 4.0) -> None:
        super().__init__(figsize=(width, height), layout="constrained")

    def _repr_png_(self) -> bytes:
        write(self, stream := io.BytesIO(), "png", dpi=100)
        return stream.getvalue()


def literal(text: object, limit: int = 60) -> str:
    """Return a user's text, cut short, so that matplotlib reads no formula in it."""
    return one_line(str(text), limit).replace("$", r"\$")


def tidy(axes: Axes) -> Axes:
    """Give a chart a light grid, and remove its top and right borders."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#ececec")
    axes.set_axisbelow(True)
    return axes


def whole_numbers(most: int = 8) -> MaxNLocator:
    """Return ticks for rounds or nodes."""
    return MaxNLocator(most, integer=True, min_n_ticks=1)


def write(figure: Figure, target: Path | IO[bytes], form: str, dpi: int) -> None:
    """Write a figure with its text as text, in fonts that publishers take."""
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "pdf.fonttype": 42}),
        warnings.catch_warnings(),
    ):
        if form == "svg":  # The browser has the glyphs.
            warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(target, format=form, dpi=dpi)


def save(figure: Figure, *paths: str | os.PathLike[str]) -> None:
    """Write a figure as `.pdf`, `.png` or `.svg`."""
    for path in (Path(path).expanduser() for path in paths):
        if path.suffix.lower() not in _FORMATS:
            raise InputError(f"{path}: a figure's file ends in {', '.join(_FORMATS)}")
        path.parent.mkdir(parents=True, exist_ok=True)
        write(figure, path, path.suffix.lower()[1:], PRINT_DPI)
