"""The codec `summable`, whose messages can be added without being decoded."""

import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from pydantic.dataclasses import dataclass

from thinwire_link.codecs.codec import FloatCodec
from thinwire_link.codecs.lowrank.blocks import blocks_of
from thinwire_link.codecs.scaling import exponent_of
from thinwire_link.codecs.summable.integers import Integers
from thinwire_link.codecs.summable.subspace import Layer, Subspace, layers_for
from thinwire_link.common.errors import InputError
from thinwire_link.entropy.wire import Reader

_HEADERS, _LAYER_HEADER = 24, 4
"""The bytes that are set aside for the frame and the payload, and for each layer."""
_subspace = lru_cache(maxsize=4)(Subspace)


@dataclass(frozen=True, kw_only=True)
class Summable(FloatCodec):
    """`summable(ratio=300)`: sends each matrix times a low-rank factor that all nodes share.

    The factor follows the steps of the shared model, and lies on the two sides of a matrix in turn.
    So messages alternate between two sizes, whose mean is at most the arrays' size over `ratio`.
    Each coefficient has `bits` bits. `nodes` leaves room in that size for the bits that a masked
    sum over so many nodes adds. However high the ratio, each matrix keeps rank 1.

    >>> codec, ones = Summable(ratio=1, bits=8), [np.ones((10, 10))]
    >>> total = codec.add([codec.encode(ones, 0), codec.encode([2 * ones[0]], 0)], ones, 0)
    >>> codec.decode(total, ones, 0)[0].mean().round(1)
    np.float64(3.0)
    """

    ratio: Annotated[float, Field(ge=1, allow_inf_nan=False, strict=True)] = 300.0
    bits: Annotated[int, Field(ge=2, le=12, strict=True)] = 3
    nodes: Annotated[int, Field(ge=1, le=100_000, strict=True)] = 1

    flat: ClassVar[bool] = False
    sends_ties_once: ClassVar[bool] = False
    lookahead: ClassVar[float] = 0.6

    @property
    def _word_bytes(self) -> float:
        return (self.bits + (self.nodes - 1).bit_length()) / 8

    def _values(self, like: Sequence[NDArray], layers: int) -> float:
        size = sum(array.nbytes for array in like) / self.ratio
        return (size - _HEADERS - _LAYER_HEADER * layers) / self._word_bytes

    def _layers(self, like: Sequence[NDArray]) -> tuple[Layer, ...]:
        return layers_for(blocks := blocks_of(list(like)), self._values(like, len(blocks)))

    def subspace(self, like: Sequence[NDArray], memory: bytes, seed: int) -> Subspace:
        """Return the factors for non-empty float arrays. Half precision counts as single."""
        kinds = tuple((array.shape, array.dtype) for array in like)
        wide = [np.broadcast_to(np.zeros((), np.promote_types(t, "f4")), s) for s, t in kinds]
        return _subspace(self._layers(wide), kinds, memory, seed)

    def write(self, vectors: list[NDArray], seed: int) -> bytes:
        exponent = exponent_of(vectors) or 0
        parts = self.subspace(vectors, self.context.memory, seed).coefficients(vectors, exponent)
        return b"".join(Integers.of(part, self.bits, exponent).to_bytes() for part in parts)

    def _integers(self, reader: Reader, like: list[NDArray], seed: int) -> list[Integers]:
        sizes = self.subspace(like, self.context.memory, seed).sizes
        return [Integers.read(reader, size) for size in sizes]

    def read(self, reader: Reader, like: list[NDArray], seed: int) -> list[NDArray]:
        parts = self._integers(reader, like, seed)
        exponent = max((part.top for part in parts if part.counts.any()), default=0)
        values = [part.values(exponent) for part in parts]
        return self.subspace(like, self.context.memory, seed).arrays(values, exponent)

    def add(self, payloads: Sequence[bytes], like: Sequence[NDArray], seed: int) -> bytes:
        """Return a payload of the sum, by integer arithmetic on those of one seed and memory.

        No matrix is formed. The arrays must all be floats.
        """
        if any(array.dtype.kind != "f" for array in like):
            raise InputError("only payloads of float arrays can be added")
        terms = []

        def read(reader: Reader, floats: list[NDArray]) -> list[NDArray]:
            terms.append(self._integers(reader, floats, seed))
            return [np.broadcast_to(np.zeros((), a.dtype), a.shape) for a in floats]

        for payload in payloads:
            self.unwrap(payload, like, read)
        parts = (Integers.total(same).to_bytes() for same in zip(*terms, strict=True))
        body = b"".join([bytes([self.payload_format]), *parts])
        return body + zlib.crc32(body).to_bytes(4, "little")

    def learn(self, step: Sequence[NDArray], memory: bytes, seed: int) -> bytes:
        """Return the memory after a step of the shared model, by whatever codec it came."""
        if not (floats := self.floats(step)):
            return memory
        return self.subspace(floats, memory, seed).memory_after(floats, exponent_of(floats) or 0)

    def decode_and_remember(
        self, payload: bytes, like: Sequence[NDArray], seed: int
    ) -> tuple[list[NDArray], bytes]:
        """Return the arrays, and the memory that has their coefficients."""
        arrays = self.decode(payload, like, seed)
        return arrays, self.learn(arrays, self.context.memory, seed)

    def ideal_rates(self, payload: bytes, like: Sequence[NDArray], seed: int) -> None:
        """Return nothing: the words have a fixed width, and there is no other rate to count."""
