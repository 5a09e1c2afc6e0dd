"""Updates as vectors of integers on a shared scale, whose sum cannot overflow."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.codec import Codec, saturate
from thinwire_link.common import records
from thinwire_link.common.errors import PayloadError
from thinwire_link.common.records import Weights
from thinwire_link.entropy.wire import Reader, raw, varint
from thinwire_link.entropy.words import read_words, signed, write_words
from thinwire_link.protocol.damping import dot
from thinwire_link.protocol.link import Link
from thinwire_link.protocol.replica import Replica

WIDE_BITS = 32
_ENERGY_BITS = 64
MAX_NODES = 1 << 16
_NARROW_RANGE = 3.0
_WIDE_RANGE = 1024.0
"""What a node can send, in multiples of the nodes' root mean square."""
_FIRST_LEVEL = 0.25
"""The root mean square that is assumed before any is known."""
_ENERGY_UNIT = 2.0**-36
_LEAST_LEVEL = 1e-12
_MOST_LEVEL = 1e30


def can_be_summed(codec: Codec) -> bool:
    """Whether secure aggregation can use this codec as its uplink."""
    link = Link(uplink=codec)
    return bool(link.summable) or link.up.is_identity


class Parts:
    """The linear map from the arrays' differences to the values that a round sums.

    Under `summable` the coded arrays become their coefficients, which are the first `narrow`
    parts. Every other array that is not frozen is a part as it is.
    """

    def __init__(self, link: Link, shared: Replica, server_round: int) -> None:
        self._model = link.layout.unfrozen(shared.model)
        self._layout = link.layout
        memory = link.up_for(shared.memory).context.memory
        self.check = zlib.crc32(memory, shared.checksum)
        """Nodes that differ in this would send values that cannot be added."""
        coded = link.layout.coded(self._model) if link.summable else {}
        self._coded = {name: array for name, array in coded.items() if array.size}
        self._plain = {name: a for name, a in self._model.items() if name not in self._coded}
        self._subspace = None
        self.bits = WIDE_BITS
        if link.summable and self._coded:
            like = list(self._coded.values())
            self._subspace = link.summable.subspace(like, memory, link.up_seed(server_round, 0))
            self.bits = link.summable.bits
        narrow = self._subspace.sizes if self._subspace else []
        self.narrow = len(narrow)
        self.sizes = [*narrow, *(array.size for array in self._plain.values())]

    def of(self, differences: Weights) -> list[NDArray]:
        """Return the parts of each array's difference."""
        arrays = [differences[name] for name in self._coded]
        parts = self._subspace.coefficients(arrays) if self._subspace else []
        return [*parts, *(differences[name].astype(np.float64).ravel() for name in self._plain)]

    def change(self, parts: Sequence[NDArray]) -> Weights:
        """Return the change of the shared model, as `ModelLayout` defines it, for these parts."""
        arrays = self._subspace.arrays(parts[: self.narrow]) if self._subspace else []
        change = dict(zip(self._coded, arrays, strict=True))
        for (name, old), part in zip(self._plain.items(), parts[self.narrow :], strict=True):
            difference = part.reshape(old.shape)
            if self._layout.is_coded(name, old):
                change[name] = difference
            elif old.dtype.kind == "f":
                change[name] = saturate(old + difference, old.dtype)
            else:
                change[name] = np.asarray(old + records.cast(difference, "int64")).astype(old.dtype)
        return change


@dataclass(frozen=True)
class Scales:
    """The scales of one round, which the server tells each node.

    A node with the weight p sends round(p·x/step), within ±(1 + p·(largest word − nodes)). The
    weights add up to at most 1, so the sum fits a word. Last come the node's weighted mean squares
    of the parts, whose sum gives the next round's `levels`.

    Args:
        nodes: How many nodes take part.
        examples: Theirs together.
        levels: The root mean square of each part, or none in a run's first sum.
    """

    parts: Parts
    nodes: int
    examples: int
    levels: tuple[float, ...] = ()

    def to_bytes(self) -> bytes:
        """Return it as it is sent."""
        numbers = (self.parts.check, self.nodes, self.examples, len(self.levels))
        return b"".join(map(varint, numbers)) + raw(np.array(self.levels, np.float32))

    @classmethod
    def read(cls, reader: Reader, parts: Parts) -> "Scales":
        """Read what `to_bytes` wrote."""
        check = reader.varint()
        nodes = reader.varint(MAX_NODES)
        examples = reader.varint()
        levels = reader.raw(reader.varint(len(parts.sizes)), np.dtype(np.float32))
        if check != parts.check:
            raise PayloadError("the node's model differs from the server's")
        in_range = ((levels >= _LEAST_LEVEL / 2) & (levels <= 2 * _MOST_LEVEL)).all()
        if not (nodes and examples and in_range and len(levels) in (0, len(parts.sizes))):
            raise PayloadError("the scales of the secure sum are unusable")
        return cls(parts, nodes, examples, tuple(levels.tolist()))

    @property
    def _levels(self) -> NDArray:
        return np.array(self.levels or [_FIRST_LEVEL] * len(self.parts.sizes), np.float64)

    @property
    def _steps(self) -> list[tuple[int, float]]:
        """Each part's bits and step."""
        narrow = self.parts.bits + (self.nodes - 1).bit_length(), _NARROW_RANGE
        count = self.parts.narrow if self.levels else 0
        kinds = [narrow] * count + [(WIDE_BITS, _WIDE_RANGE)] * (len(self.parts.sizes) - count)
        pairs = zip(kinds, self._levels, strict=True)
        return [(bits, reach * level / 2 ** (bits - 1)) for (bits, reach), level in pairs]

    @property
    def _words(self) -> list[tuple[int, int]]:
        """How many words of how many bits follow each other."""
        pairs = zip(self.parts.sizes, self._steps, strict=True)
        return [*((size, bits) for size, (bits, _) in pairs), (len(self.parts.sizes), _ENERGY_BITS)]

    def _rounded(self, values: NDArray, examples: int, bits: int) -> NDArray[np.int64]:
        # The widest words keep two bits free, as a float64 cannot hold their limit exactly.
        largest = 2 ** (min(bits, 62) - 1) - 1
        limit = 1 + (largest - self.nodes) * examples // self.examples
        weighted = np.clip(values * (examples / self.examples), -limit, limit)
        return np.asarray(np.rint(weighted), np.int64)

    def vector(self, parts: Sequence[NDArray], examples: int) -> NDArray[np.int64]:
        """Return the integers of a node that has so many `examples`."""
        pairs = zip(parts, self._steps, strict=True)
        words = [self._rounded(part / step, examples, bits) for part, (bits, step) in pairs]
        energies = np.array([dot([part], [part]) / max(part.size, 1) for part in parts])
        energies /= self._levels**2 * _ENERGY_UNIT
        return np.concatenate([*words, self._rounded(energies, examples, _ENERGY_BITS)])

    def _split(self, vector: NDArray) -> list[tuple[NDArray, int]]:
        sizes, bits = zip(*self._words, strict=True)
        return list(zip(np.split(vector, np.cumsum(sizes)[:-1]), bits, strict=True))

    def mean(self, total: NDArray, examples: int) -> tuple[list[NDArray], NDArray]:
        """Return the mean parts and their root mean squares, for a sum over so many `examples`."""
        *words, energies = (
            signed(*pair) * (self.examples / examples) for pair in self._split(total)
        )
        levels = self._levels * np.sqrt(np.maximum(energies, 1) * _ENERGY_UNIT)
        parts = [part * step for part, (_, step) in zip(words, self._steps, strict=True)]
        return parts, np.clip(levels, _LEAST_LEVEL, _MOST_LEVEL)

    def write_vector(self, vector: NDArray) -> bytes:
        """Return a masked vector as it is sent: its words, and their CRC-32."""
        body = b"".join(write_words(words, bits) for words, bits in self._split(vector))
        return body + zlib.crc32(body).to_bytes(4, "little")

    def read_vector(self, reader: Reader) -> NDArray[np.int64]:
        """Read what `write_vector` wrote."""
        data = reader.rest()
        if zlib.crc32(data[:-4]) != int.from_bytes(data[-4:], "little"):
            raise PayloadError("the payload is cut or altered: its checksum does not match")
        body = Reader(data[:-4])
        words = [read_words(body, size, bits) for size, bits in self._words]
        body.finish()
        return np.concatenate(words)
