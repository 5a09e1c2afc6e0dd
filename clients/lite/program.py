"""A program: all that a node needs to train a model with LiteRT, as one zip archive.

    header.json     the `Header`
    step, answer    two LiteRT graphs
    first           what the seeds do not give of the first weights: the bits that differ
    config.json, metadata.json, gaps    a `.keras` file, without the bytes of its weights

A program comes from another machine, so its sizes are checked before anything is unpacked.
"""

import hashlib
import io
import math
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from clients.lite import philox
from thinwire_link.common.errors import InputError, describe, one_line

MOST_BYTES = 1 << 24
"""Of a program as it is sent, and of each part of it but `first`."""
MOST_WEIGHT_BYTES = 1 << 28
KERAS_FILES = ("config.json", "metadata.json")
KERAS_WEIGHTS = "model.weights.h5"
_HEADER = "header.json"
_DAMAGED = "the model's program is damaged"
_Count = Annotated[int, Field(ge=0, lt=2**31)]
_Shape = Annotated[tuple[_Count, ...], Field(max_length=8)]
Distribution = Literal["uniform", "normal", "truncated_normal"]


class Draw(BaseModel, frozen=True):
    """Seeded values, as `scale` · value + `shift`."""

    distribution: Distribution
    seed: tuple[int, int]
    scale: float
    shift: float

    def values(self, count: int) -> NDArray[np.float32]:
        """Return so many of them."""
        drawn = philox.draw(self.distribution, self.seed, count)
        return drawn * np.float32(self.scale) + np.float32(self.shift)


class Array(BaseModel, frozen=True):
    """One of a model's arrays. `offset` is its place in the weights of a `.keras` file."""

    shape: _Shape
    dtype: Literal["float32", "int32", "int64"] = "float32"
    draw: Draw | None = None
    offset: _Count

    @property
    def size(self) -> int:
        """Its bytes."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def seeded(self) -> NDArray[np.uint8]:
        """Return the bytes that its seed gives, or zeros."""
        if self.draw and self.dtype == "float32":
            return self.draw.values(math.prod(self.shape)).view(np.uint8)
        return np.zeros(self.size, np.uint8)


class Noise(BaseModel, frozen=True):
    """An input of the graph `step`, as for dropout: a draw of one of the model's generators."""

    distribution: Distribution
    generator: _Count


class Header(BaseModel, frozen=True):
    """What the graphs' inputs and outputs mean.

    `step` takes the arrays, samples, targets, each sample's weight of 1 or 0, and the `noises`. It
    gives the sum of the reported losses, and for each array that is not `frozen` its gradient or,
    if it is `exact`, its new value. `answer` takes the arrays, samples, targets and other outputs.
    It gives the model's outputs, and then the reported and the training losses of both.
    """

    format: Literal[1] = 1
    recipe: str
    arrays: list[Array]
    exact: list[_Count] = []
    frozen: list[_Count] = []
    statistics: list[tuple[_Count, _Count, Annotated[float, Field(ge=0, lt=1)]]] = []
    """Each batch-norm layer's mean, variance and momentum."""
    generators: Annotated[int, Field(ge=0, lt=2**16)] = 0
    noises: list[Noise] = []
    has_own_loss: bool = False
    outline: list[str] = []


@dataclass(frozen=True)
class Program:
    """A program's bytes, and its header."""

    data: bytes
    header: Header

    @classmethod
    def of(cls, header: Header, parts: dict[str, bytes]) -> Self:
        """Pack a program."""
        parts = {_HEADER: header.model_dump_json(exclude_defaults=True).encode(), **parts}
        with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            for name, content in parts.items():
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 9)
        return cls.read(data.getvalue())

    @classmethod
    def read(cls, data: bytes) -> Self:
        """Open an untrusted program, or raise `InputError`."""
        try:
            header = Header.model_validate_json(_unpacked(data, _HEADER, MOST_BYTES))
        except ValueError as error:
            raise InputError(
                f"the model's program is unusable: {one_line(describe(error), 200)}"
            ) from None
        if sum(array.size for array in header.arrays) > MOST_WEIGHT_BYTES:
            raise InputError(f"the model has over {MOST_WEIGHT_BYTES >> 20} MB of weights")
        return cls(data, header)

    @property
    def digest(self) -> str:
        """The hash by which a node and its server tell that they have the same."""
        return digest_of(self.data)

    def part(self, name: str) -> bytes:
        """Return one of its files."""
        return _unpacked(self.data, name, MOST_BYTES)

    def first_weights(self) -> list[NDArray]:
        """Return the fresh model."""
        arrays = self.header.arrays
        size = sum(array.size for array in arrays)
        differing = io.BytesIO(_unpacked(self.data, "first", size))
        if len(differing.getvalue()) != size:
            raise InputError(_DAMAGED)
        weights = []
        for array in arrays:
            bits = array.seeded()
            bits ^= np.frombuffer(differing.read(array.size), np.uint8)
            weights.append(bits.view(array.dtype).reshape(array.shape))
        return weights

    def save_for_keras(self, weights: Sequence[NDArray], path: Path) -> None:
        """Write the `.keras` file that Keras would, by putting the weights between its gaps."""
        gaps = io.BytesIO(self.part("gaps"))
        pairs = sorted(
            zip(self.header.arrays, weights, strict=True), key=lambda pair: pair[0].offset
        )
        with zipfile.ZipFile(path, "w") as archive:
            for name in KERAS_FILES:
                archive.writestr(name, self.part(name))
            with archive.open(KERAS_WEIGHTS, "w") as file:
                end = 0
                for array, values in pairs:
                    file.write(gaps.read(array.offset - end))
                    file.write(np.asarray(values, array.dtype).tobytes())
                    end = array.offset + array.size
                file.write(gaps.read())


def digest_of(data: bytes) -> str:
    """Return the hash of a program's bytes."""
    return hashlib.sha256(data).hexdigest()[:16]


def _unpacked(data: bytes, name: str, most: int) -> bytes:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            entry = archive.getinfo(name)
            if len(data) > MOST_BYTES or entry.file_size > most:
                raise InputError(f"the model's program has over {MOST_BYTES >> 20} MB")
            if entry.compress_type != zipfile.ZIP_DEFLATED:  # Other methods ignore the limit.
                raise InputError(_DAMAGED)
            with archive.open(entry) as file:
                return file.read(most)
    except (zipfile.BadZipFile, KeyError, EOFError, zlib.error, RuntimeError):
        raise InputError(_DAMAGED) from None
