"""The two low-rank codecs: `lowrank` has a fixed rank, and `budget` a fixed number of bytes."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from pydantic.dataclasses import dataclass

from thinwire_link.codecs.codec import Count, FloatCodec, Positive
from thinwire_link.codecs.lowrank import approximation
from thinwire_link.codecs.lowrank.allocation import Allocation, allocate
from thinwire_link.codecs.lowrank.approximation import EMPTY_BLOCK_BITS, Approximation
from thinwire_link.codecs.lowrank.blocks import MAX_RANK, Block, blocks_of
from thinwire_link.codecs.lowrank.fitting import Fitter, relative_step
from thinwire_link.codecs.lowrank.memory import Memory, read_memory, write_memory
from thinwire_link.codecs.lowrank.portable import PER_OCTAVE
from thinwire_link.codecs.scaling import exponent_of
from thinwire_link.common.errors import InputError
from thinwire_link.entropy.wire import Reader, raw, signed_varint

Payload = bytes
"""Within `Budget`, `bytes` is an option."""
_UNCOMPRESSED = 64
"""The header that announces plain floats. A base step from this value on is written one higher."""
_MAX_HEADER = 1200 * PER_OCTAVE
_HEADER_BYTES = 3
_ONE_VALUE_BITS = 24
"""What a single value costs beside its position."""
_SPARE_DIRECTIONS = 24
_WEIGHTS_FROM, _WEIGHTS_FULL = 0.08, 0.25
"""The bits for each value at which layers begin to be weighted, and are so in full."""
_MAX_WEIGHT = 32.0


@cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController  # Late, as its import sets a variable of OpenMP.

    return ThreadpoolController()


class _LowRankCodec(FloatCodec):
    """A payload is the base step, and one arithmetic-coded stream of all blocks' approximations."""

    flat: ClassVar[bool] = False
    lookahead: ClassVar[float] = 0.6
    """A node trains from the shared model plus this share of its residual. Above ½, the residual
    cannot grow to twice the distance to the node's optimum."""

    @abstractmethod
    def _rank(self, block: Block) -> int:
        """Return how many singular directions the sender needs."""

    @abstractmethod
    def _fit(self, fitters: list[Fitter], empty: Allocation, exponent: int) -> Payload:
        """Return the payload for matrices that were divided by 2^`exponent`."""

    def _memory(self, blocks: tuple[Block, ...]) -> Memory:
        return read_memory(b"", blocks)

    def _weights(self, blocks: tuple[Block, ...]) -> list[float]:
        return [1.0] * len(blocks)

    def write(self, vectors: list[NDArray], seed: int) -> Payload:
        blocks, exponent = blocks_of(vectors), exponent_of(vectors)
        empty = [Approximation(*pair, 0) for pair in zip(blocks, self._memory(blocks), strict=True)]
        if exponent is None:
            return _payload(empty, 0, 1 + len(empty)) or b""
        rng = np.random.default_rng(seed % 2**64)
        # On one thread, as BLAS may add in another order on more.
        with _thread_pools().limit(limits=1, user_api="blas"):
            fitters = []
            for block, weight in zip(blocks, self._weights(blocks), strict=True):
                rank = min(self._rank(block), block.max_rank)
                fitters.append(Fitter(block.gather(vectors, exponent), rank, weight, rng))
            return self._fit(fitters, empty, exponent)

    def read(self, reader: Reader, like: list[NDArray], seed: int) -> list[NDArray]:
        return self._read([], reader, like)

    def _read(self, found: Allocation, reader: Reader, like: list[NDArray]) -> list[NDArray]:
        """Return the arrays, and put their approximations in the empty list `found`."""
        header = reader.signed_varint(_MAX_HEADER)
        if header == _UNCOMPRESSED:
            return [reader.raw(array.size, array.dtype) for array in like]
        exponent, base = divmod(header - (header > _UNCOMPRESSED), PER_OCTAVE)
        blocks, stream = blocks_of(like), reader.rest()
        found += approximation.read_approximations(stream, blocks, self._memory(blocks), base)
        arrays: dict[int, NDArray] = {}
        with _thread_pools().limit(limits=1, user_api="blas"):
            for each in found:
                arrays |= each.block.scatter(each.matrix(), exponent, like)
        return [arrays[place] for place in range(len(like))]

    def ideal_rates(self, payload: Payload, like: Sequence[NDArray], seed: int) -> None:
        """Return nothing: these symbols have no fixed alphabet, and no histogram of their own."""


def _payload(allocation: Allocation, exponent: int, capacity: int) -> Payload | None:
    base = allocation[0].base_log_step + PER_OCTAVE * exponent
    stream = approximation.write_approximations(allocation, capacity)
    return stream and signed_varint(base + (base >= _UNCOMPRESSED)) + stream


@dataclass(frozen=True, kw_only=True)
class LowRank(_LowRankCodec):
    """`lowrank(rank=2)`: sends each layer's matrix as Σ aᵢbᵢᵀ, with `rank` quantized terms.

    A vector's step is `step` times its root mean square, also for arrays that are in no matrix.

    >>> LowRank(rank=1, step=0.01).round_trip([[1.0, 2.0], [3.0, 6.0]])[0].round()
    array([[1., 2.],
           [3., 6.]])
    """

    rank: Annotated[int, Field(ge=1, le=MAX_RANK, strict=True)] = 2
    step: Annotated[Positive, Field(ge=1e-4, le=1.5)] = 1.0

    def _rank(self, block: Block) -> int:
        return self.rank + 8

    def _fit(self, fitters: list[Fitter], empty: Allocation, exponent: int) -> Payload:
        allocation, quantizer = [], partial(relative_step, self.step)
        for fitter, blank in zip(fitters, empty, strict=True):
            fitted = replace(blank, base_log_step=-4 * PER_OCTAVE)
            for direction in range(min(self.rank, fitter.rank)):
                fitted = fitter.add_rank_one_term(fitted, direction, quantizer) or fitted
            if not fitter.rank:
                fitted = fitter.add_correction(fitted, quantizer) or fitted
            allocation.append(fitted)
        capacity = int(sum(fitted.bits + 16 for fitted in allocation) / 4) + 16
        return _payload(allocation, exponent, capacity) or b""


@dataclass(frozen=True, kw_only=True)
class Budget(_LowRankCodec):
    """`budget(bytes=N)` or `budget(ratio=R)`: sends the closest update that fits a size.

    Each layer becomes Σ aᵢbᵢᵀ + C: quantized rank-one terms, and a correction of single values.
    The ranks and steps minimize the squared error within the budget. That is `bytes`, or the raw
    model's size over `ratio`. It holds for the payload, and on a link for the whole frame.
    A link's frozen arrays are no part of the model's size.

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
    def _available(self) -> int:
        return self._limit - self.context.overhead

    def check_fits(self, like: Sequence[NDArray]) -> None:
        """Refuse a budget that leaves no room for one value."""
        self.with_overhead(like)._check(self.floats(like))

    def _check(self, floats: list[NDArray]) -> None:
        least, size = self.context.overhead, self.context.model_bytes
        if blocks := blocks_of(floats):
            value_bits = max(block.size for block in blocks).bit_length() + _ONE_VALUE_BITS
            least += _HEADER_BYTES + 2 + (EMPTY_BLOCK_BITS * len(blocks) + value_bits) // 8
        if self._limit < least:
            ratio = math.floor(100 * size / least) / 100
            other = f", or budget(ratio={ratio:.10g})" if ratio >= 1 else ""
            raise InputError(
                f"a budget of {self._limit} bytes is too small for this model; "
                f"the smallest that works is budget(bytes={least}){other}"
            )

    def write(self, vectors: list[NDArray], seed: int) -> Payload:
        self._check(vectors)
        header = signed_varint(_UNCOMPRESSED)
        if len(header) + sum(vector.nbytes for vector in vectors) <= self._available:
            return b"".join([header, *map(raw, vectors)])
        return super().write(vectors, seed)

    def _rank(self, block: Block) -> int:
        return _SPARE_DIRECTIONS + 8 * self._available // sum(block.shape)

    def _memory(self, blocks: tuple[Block, ...]) -> Memory:
        return read_memory(self.context.memory, blocks)

    def _weights(self, blocks: tuple[Block, ...]) -> list[float]:
        """Favour the narrow layers, on a link that has the bytes for it.

        An error harms a layer by its share of the layer's norm, and the usual initializers give
        n × m weights a squared norm in proportion to nm/(n + m). Adam moves all weights alike, so
        by squared error alone a wide layer's noise would take the bytes of the narrow ones.
        """
        bits = 8 * self._available / sum(block.size for block in blocks)
        span = _WEIGHTS_FULL / _WEIGHTS_FROM
        power = math.log(bits / _WEIGHTS_FROM, span) if self.context.on_link else 0
        widths = [block.size / sum(block.shape) for block in blocks]
        return [min(max(widths) / w, _MAX_WEIGHT) ** min(max(power, 0), 1) for w in widths]

    def _fit(self, fitters: list[Fitter], empty: Allocation, exponent: int) -> Payload:
        bits = 8.0 * (self._available - 2) - EMPTY_BLOCK_BITS * len(empty)
        while True:
            payload = _payload(allocate(fitters, empty, bits), exponent, self._available)
            if payload and len(payload) <= self._available:
                return payload
            bits -= 8 + bits / 256

    def decode_and_remember(
        self, payload: Payload, like: Sequence[NDArray], seed: int
    ) -> tuple[list[NDArray], Payload]:
        """Return the arrays, and the memory updated with their factors."""
        found: Allocation = []
        arrays = self.unwrap(payload, like, partial(self._read, found))
        if not found:
            return arrays, self.context.memory
        blocks = tuple(each.block for each in found)
        memory = tuple(
            (
                left.after_message([term.left.values for term in each.terms]),
                right.after_message([term.right.values for term in each.terms]),
            )
            for each, (left, right) in zip(found, self._memory(blocks), strict=True)
        )
        return arrays, write_memory(memory, blocks)
