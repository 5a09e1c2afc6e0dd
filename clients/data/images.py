"""Folders of images: CLASS/*.png, or train/CLASS/*.png beside test/CLASS/*.png."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from clients.data.listing import listed
from clients.data.source import Source
from clients.natural import children, subfolders
from thinwire_link.common.errors import InputError, describe

if TYPE_CHECKING:
    from PIL.Image import Image

_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_TRAINING, _TEST = ("train", "training"), ("test", "testing", "val", "valid", "validation")
_LONGEST_SIDE = 224
_MOST_PIXELS, _MOST_BYTES = 80_000_000, 1 << 32
_DEEPEST = 3
_ORIENTATION, _ON_ITS_SIDE = 0x0112, (5, 6, 7, 8)
"""The EXIF tag, and its values that exchange width and height."""


@dataclass
class ImageFiles:
    """The images of a folder, each with its class, which is "" if there are no class folders."""

    training: dict[Path, str] = field(default_factory=dict)
    test: dict[Path, str] = field(default_factory=dict)
    skipped: list[Path] = field(default_factory=list)

    @property
    def paths(self) -> list[Path]:
        """All the images."""
        return [*self.training, *self.test]


def find_images(root: Path) -> ImageFiles:
    """Return the images below a folder, in natural order."""
    for _ in range(_DEEPEST):  # An archive often unpacks into a folder of its own.
        if len(inner := subfolders(root)) == 1 and not any(map(_is_image, children(inner[0]))):
            root = inner[0] if subfolders(inner[0]) else root
    found, folders = ImageFiles(), {folder.name.lower(): folder for folder in subfolders(root)}
    parts = [root]
    if training := [folders[name] for name in _TRAINING if name in folders]:
        parts = training[:1] + [folders[name] for name in _TEST if name in folders][:1]
        found.skipped += [path for path in children(root) if path not in parts]
    for part, classes in zip(parts, (found.training, found.test), strict=False):
        below = {path: folder.name for folder in subfolders(part) for path in _below(folder)}
        loose = {path: "" for path in children(part) if not path.is_dir()}
        named = {path: name for path, name in below.items() if _is_image(path)}
        classes |= named or {path: "" for path in loose if _is_image(path)}
        found.skipped += [path for path in loose | below if path not in classes]
    return found


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def _below(folder: Path, depth: int = _DEEPEST) -> list[Path]:
    return [
        file
        for path in children(folder)
        for file in (_below(path, depth - 1) if depth and path.is_dir() else [path])
    ]


def read_images(found: ImageFiles, like: tuple[int, ...] | None = None) -> Source:
    """Read images as bytes of shape (height, width, channels): `like`, or their most usual size.

    There is one channel if all images are grey, and otherwise three.
    """
    notes = [f"skipped, as no images of a class: {listed([path.name for path in found.skipped])}"]
    notes *= bool(found.skipped)
    headers = [_header(path) for path in found.paths]
    shape = _wanted_shape(like) if like else _usual_shape(headers[: len(found.training)])
    if len(headers) * np.prod(shape) > _MOST_BYTES:
        raise InputError(
            f"{len(headers):,} images of shape {shape} take more than {_MOST_BYTES >> 30} GB; "
            "use fewer or smaller ones"
        )
    if resized := sum(header[:2] != shape[:2] for header in headers):
        notes.append(f"{resized} images are resized to a width of {shape[1]}, height {shape[0]}")
    x = np.empty((len(headers), *shape), np.uint8)
    for place, path in enumerate(found.paths):
        x[place] = _pixels(path, shape)
    y_train, y_test = (
        np.array(list(part.values())) if any(part.values()) else None
        for part in (found.training, found.test)
    )
    names = [name for name in dict.fromkeys((found.training | found.test).values()) if name]
    x_train, x_test = np.split(x, [len(found.training)])
    return Source(
        x_train, y_train, x_test if found.test else None, y_test, names or None, notes=notes
    )


@contextmanager
def _opened(path: Path) -> Iterator["Image"]:
    from PIL import Image

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of odd metadata, and of sizes that are refused here.
            with Image.open(path, formats=_FORMATS) as image:
                if image.width * image.height > _MOST_PIXELS:
                    raise Image.DecompressionBombError
                yield image
    except Image.DecompressionBombError:
        raise InputError(f"{path} has more than {_MOST_PIXELS:,} pixels") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"{path} is no whole image: {describe(error)}") from None


def _header(path: Path) -> tuple[int, int, int]:
    """Return an image's height and width when it is upright, and its channels."""
    with _opened(path) as image:
        width, height = image.size
        if image.getexif().get(_ORIENTATION) in _ON_ITS_SIDE:
            width, height = height, width
        mode = image.mode
    if mode == "F":
        raise InputError(f"{path} holds fractions of unknown range; save such data as an .npz file")
    return height, width, 1 if mode.startswith(("1", "I")) or mode in ("L", "LA") else 3


def _usual_shape(headers: list[tuple[int, int, int]]) -> tuple[int, int, int]:
    sizes = Counter(header[:2] for header in headers)
    tied = [size for size, count in sizes.items() if count == max(sizes.values())]
    height, width = sorted(tied, key=lambda size: (size[0] * size[1], size))[len(tied) // 2]
    shrink = min(1, _LONGEST_SIDE / max(height, width))
    channels = max(header[2] for header in headers)
    return max(1, round(height * shrink)), max(1, round(width * shrink)), channels


def _wanted_shape(like: tuple[int, ...]) -> tuple[int, int, int]:
    if len(like) < 2 or like[2:] not in ((), (1,), (3,)):
        raise InputError(f"these are images, but the samples must have shape {like}")
    return like[0], like[1], like[2] if like[2:] else 1


def _pixels(path: Path, shape: tuple[int, int, int]) -> NDArray[np.uint8]:
    from PIL import Image, ImageOps

    with _opened(path) as file:
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, and not scale them.
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if "A" in image.mode.removeprefix("LAB") or "transparency" in image.info:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("L" if shape[2] == 1 else "RGB")
        image = image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(shape)
