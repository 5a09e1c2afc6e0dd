"""The codecs that send an update as quantized rank-one pieces."""

import functools
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from pydantic.dataclasses import dataclass
from threadpoolctl import ThreadpoolController

from thinwire_link.codecs.codec import FloatCodec
from thinwire_link.codecs.factored.allocation import allocate
from thinwire_link.codecs.factored.blocks import MAX_PIECES, Block, blocks_of
from thinwire_link.codecs.factored.chains import FLAG_BITS, Chain, read_chains, write_chains
from thinwire_link.codecs.factored.exact import PER_OCTAVE
from thinwire_link.codecs.factored.fitting import Target
from thinwire_link.codecs.factored.memory import Memory, read_memory, write_memory
from thinwire_link.codecs.factored.quantizers import Relative
from thinwire_link.codecs.options import Count, Positive
from thinwire_link.codecs.scaling import exponent_of
from thinwire_link.common.errors import InputError
from thinwire_link.entropy.wire import Reader, raw, signed_varint

Payload = bytes
"""Within `Budget`, `bytes` is an option."""
_AS_THEY_ARE = 64
"""The base step that stands for plain floats. Those from it on are written one higher."""
_MAX_BASE = 1200 * PER_OCTAVE
_BASE_BYTES = 3
_ONE_VALUE_BITS = 24
"""What a single value costs beside its position."""
_SPARE_DIRECTIONS = 24
_TIGHT, _AMPLE = 0.08, 0.25
"""The bits for each value at which layers begin to be weighted, and are so in full."""
_HEAVIEST = 32.0


@functools.cache
def _threads() -> ThreadpoolController:
    return ThreadpoolController()


class _Factored(FloatCodec):
    """A payload is a base step, and one arithmetic-coded stream with a chain for each block."""

    flat: ClassVar[bool] = False
    lookahead: ClassVar[float] = 0.6
    """Above ½, so that what a node owes cannot grow to twice the way to its goal."""

    @abstractmethod
    def _rank(self, block: Block) -> int:
        """Return how many singular directions the sender needs."""

    @abstractmethod
    def _stream(self, targets: list[Target], empty: list[Chain], octaves: int) -> Payload:
        """Return the payload for matrices that were divided by 2^`octaves`."""

    def _memory(self, blocks: tuple[Block, ...]) -> Memory:
        return read_memory(b"", blocks)

    def _weights(self, blocks: tuple[Block, ...]) -> list[float]:
        return [1.0] * len(blocks)

    def write(self, vectors: list[NDArray], seed: int) -> Payload:
        blocks, exponent = tuple(blocks_of(vectors)), exponent_of(vectors)
        empty = [Chain(*pair, 0) for pair in zip(blocks, self._memory(blocks), strict=True)]
        if exponent is None:
            return _written(empty, 0, 1 + len(empty)) or b""
        rng = np.random.default_rng(seed % 2**64)
        # On one thread, as BLAS may add in another order on more.
        with _threads().limit(limits=1, user_api="blas"):
            targets = []
            for block, weight in zip(blocks, self._weights(blocks), strict=True):
                rank = min(self._rank(block), block.max_pieces)
                targets.append(Target(block.gather(vectors, exponent), rank, weight, rng))
            return self._stream(targets, empty, exponent)

    def read(self, reader: Reader, like: list[NDArray], seed: int) -> list[NDArray]:
        return self._read(reader, like)[0]

    def _read(self, reader: Reader, like: list[NDArray]) -> tuple[list[NDArray], list[Chain]]:
        base = reader.signed_varint(_MAX_BASE)
        if base == _AS_THEY_ARE:
            return [reader.raw(array.size, array.dtype) for array in like], []
        exponent, base = divmod(base - (base > _AS_THEY_ARE), PER_OCTAVE)
        blocks = tuple(blocks_of(like))
        chains = read_chains(reader.rest(), blocks, self._memory(blocks), base)
        arrays: dict[int, NDArray] = {}
        with _threads().limit(limits=1, user_api="blas"):
            for chain in chains:
                arrays |= chain.block.scatter(chain.matrix(), exponent, like)
        return [arrays[place] for place in range(len(like))], chains

    def ideal_rates(self, payload: Payload, like: Sequence[NDArray], seed: int) -> None:
        """Return nothing: these symbols have no fixed alphabet, and no histogram of their own."""


def _written(chains: list[Chain], octaves: int, capacity: int) -> Payload | None:
    base = chains[0].base + PER_OCTAVE * octaves
    head = signed_varint(base + (base >= _AS_THEY_ARE))
    stream = write_chains(chains, capacity)
    return stream and head + stream


@dataclass(frozen=True, kw_only=True)
class LowRank(_Factored):
    """`lowrank(rank=2)`: each matrix as `rank` pieces, each a product of two quantized vectors.

    A vector's step is `step` times its root mean square. So is that of the arrays that are no
    matrix and no matrix's bias.
    """

    rank: Annotated[int, Field(ge=1, le=MAX_PIECES, strict=True)] = 2
    step: Annotated[Positive, Field(ge=1e-4, le=1.5)] = 1.0

    def _rank(self, block: Block) -> int:
        return self.rank + 8

    def _stream(self, targets: list[Target], empty: list[Chain], octaves: int) -> Payload:
        chains = []
        for target, chain in zip(targets, empty, strict=True):
            chain = replace(chain, base=-4 * PER_OCTAVE)
            for direction in range(min(self.rank, target.rank)):
                chain = target.piece(chain, direction, Relative(self.step)) or chain
            if not target.rank:
                chain = target.patch(chain, Relative(self.step)) or chain
            chains.append(chain)
        return _written(chains, octaves, int(sum(c.bits + 16 for c in chains) / 4) + 16) or b""


@dataclass(frozen=True, kw_only=True)
class Budget(_Factored):
    """`budget(bytes=N)` or `budget(ratio=R)`: the closest update that it can fit.

    The budget is N bytes, or the raw model's over R. On a link it holds for the whole frame, with
    the arrays that bypass the codec; on its own, for the payload.

    >>> arrays = [np.outer(np.arange(300), np.cos(np.arange(200))).astype(np.float32)]
    >>> payload = Budget(ratio=1000).encode(arrays, 0)
    >>> error = Budget(ratio=1000).decode(payload, arrays, 0)[0] - arrays[0]
    >>> len(payload) <= 240, bool(np.linalg.norm(error) < 0.2 * np.linalg.norm(arrays[0]))
    (True, True)
    """

    bytes: Count | None = None
    ratio: Annotated[Positive, Field(ge=1)] | None = None

    def __post_init__(self) -> None:
        if (self.bytes is None) == (self.ratio is None):
            raise InputError("give either bytes or ratio")

    @property
    def _limit(self) -> int:
        return self.bytes or int(self.context.model_bytes / (self.ratio or 1))

    @property
    def _room(self) -> int:
        return self._limit - self.context.overhead

    def check_fits(self, like: Sequence[NDArray]) -> None:
        """Refuse a budget that leaves no room for one value."""
        self.beside(like)._check(self.floats(like))

    def _check(self, floats: list[NDArray]) -> None:
        least, size = self.context.overhead, self.context.model_bytes
        if blocks := blocks_of(floats):
            position = max(block.size for block in blocks).bit_length()
            least += _BASE_BYTES + 2 + (FLAG_BITS * len(blocks) + position + _ONE_VALUE_BITS) // 8
        if self._limit < least:
            ratio = math.floor(100 * size / least) / 100
            other = f", or budget(ratio={ratio:.10g})" if ratio >= 1 else ""
            raise InputError(
                f"a budget of {self._limit} bytes is too small for this model; "
                f"the smallest that works is budget(bytes={least}){other}"
            )

    def write(self, vectors: list[NDArray], seed: int) -> Payload:
        self._check(vectors)
        head = signed_varint(_AS_THEY_ARE)
        if len(head) + sum(vector.nbytes for vector in vectors) <= self._room:
            return b"".join([head, *map(raw, vectors)])
        return super().write(vectors, seed)

    def _rank(self, block: Block) -> int:
        return _SPARE_DIRECTIONS + 8 * self._room // sum(block.shape)

    def _memory(self, blocks: tuple[Block, ...]) -> Memory:
        return read_memory(self.context.memory, blocks)

    def _weights(self, blocks: tuple[Block, ...]) -> list[float]:
        """Favour the narrow layers, on a link that has the bytes for it.

        An error harms a layer by its share of the layer's norm, and the usual initializers give
        n × m weights a squared norm in proportion to nm/(n + m). Adam moves all weights alike, so
        by squared error alone a wide layer's noise would keep the narrow ones waiting.
        """
        bits = 8 * self._room / sum(block.size for block in blocks)
        power = math.log(bits / _TIGHT, _AMPLE / _TIGHT) if self.context.on_link else 0
        widths = [block.size / sum(block.shape) for block in blocks]
        return [min(max(widths) / w, _HEAVIEST) ** min(max(power, 0), 1) for w in widths]

    def _stream(self, targets: list[Target], empty: list[Chain], octaves: int) -> Payload:
        room = 8.0 * (self._room - 2) - FLAG_BITS * len(empty)
        while True:
            payload = _written(allocate(targets, empty, room), octaves, self._room)
            if payload and len(payload) <= self._room:
                return payload
            room -= 8 + room / 256

    def decode_and_remember(
        self, payload: Payload, like: Sequence[NDArray], seed: int
    ) -> tuple[list[NDArray], Payload]:
        """Return the arrays, and the memory with their pieces in it."""
        chains: list[Chain] = []

        def read(reader: Reader, floats: list[NDArray]) -> list[NDArray]:
            arrays, chains[:] = self._read(reader, floats)
            return arrays

        arrays = self.unwrap(payload, like, read)
        if not chains:
            return arrays, self.context.memory
        blocks = tuple(chain.block for chain in chains)
        memory = tuple(
            (
                left.remembering([piece.left.values for piece in chain.pieces]),
                right.remembering([piece.right.values for piece in chain.pieces]),
            )
            for chain, (left, right) in zip(chains, self._memory(blocks), strict=True)
        )
        return arrays, write_memory(memory, blocks)
