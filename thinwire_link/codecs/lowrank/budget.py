"""The low-rank codecs: `lowrank` has a fixed rank, and `budget` and `auto` a number of bytes."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from pydantic.dataclasses import dataclass

from thinwire_link.codecs.codec import LISTS_ROWS, Count, FloatCodec, Positive
from thinwire_link.codecs.lowrank import approximation, importance, threads
from thinwire_link.codecs.lowrank.allocation import Allocation, allocate
from thinwire_link.codecs.lowrank.approximation import EMPTY_BLOCK_BITS, Approximation
from thinwire_link.codecs.lowrank.blocks import MAX_RANK, Block, blocks_of
from thinwire_link.codecs.lowrank.fitting import Fitter
from thinwire_link.codecs.lowrank.memory import Memory, read_memory, write_memory
from thinwire_link.codecs.lowrank.portable import PER_OCTAVE
from thinwire_link.codecs.lowrank.quantizers import Quantizer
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
_RATIO_ALONE = 10
"""The ratio of `auto` where no link steers it."""
_BYTES_A_ROW = 8
"""A payload lists at most one row of a table for so many of its bytes."""


class _LowRankCodec(FloatCodec):
    """A payload is the base step, and one arithmetic-coded stream of all blocks' approximations."""

    flat: ClassVar[bool] = False
    payload_format: ClassVar[int] = LISTS_ROWS
    lookahead: ClassVar[float] = 0.6
    """A node trains from the shared model plus this share of its residual. Above ½, the residual
    cannot grow to twice the distance to the node's optimum."""

    @abstractmethod
    def _rank(self, shape: tuple[int, int]) -> int:
        """Return how many singular directions the sender needs."""

    @abstractmethod
    def _fit(self, fitters: list[Fitter], exponent: int) -> Payload:
        """Return the payload for matrices that were divided by 2^`exponent`."""

    def _memory(self, blocks: tuple[Block, ...]) -> Memory:
        return read_memory(b"", blocks)

    def _weights(self, blocks: tuple[Block, ...]) -> list[float]:
        return [1.0] * len(blocks)

    def _most_rows(self, block: Block) -> int:
        return block.max_listed_rows

    def write(self, vectors: list[NDArray], seed: int) -> Payload:
        blocks, exponent = blocks_of(vectors), exponent_of(vectors)
        memory = self._memory(blocks)
        if exponent is None:
            return (
                _payload(list(map(Approximation.empty, blocks, memory)), 0, 1 + len(blocks)) or b""
            )
        weights = self._weights(blocks)

        def fitter(place: int) -> Fitter:
            block = blocks[place]
            rows = block.changed_rows(vectors, self._most_rows(block))
            blank = Approximation.empty(block, memory[place], rows)
            rank = self._rank((blank.terms.spaces[0].size, block.shape[1]))
            fetch = partial(block.gather, vectors, exponent, rows)
            rank, draw = min(rank, block.max_rank), [seed % 2**64, place]
            return Fitter(blank, fetch, rank, weights[place], draw)

        with threads.over_blocks(sum(block.size for block in blocks)) as each:
            return self._fit(list(each(fitter, range(len(blocks)))), exponent)

    def read(self, reader: Reader, like: list[NDArray], seed: int) -> list[NDArray]:
        return self._read([], reader, like)

    def _read(self, found: Allocation, reader: Reader, like: list[NDArray]) -> list[NDArray]:
        """Return the arrays, and put their approximations in the empty list `found`."""
        header = reader.signed_varint(_MAX_HEADER)
        if header == _UNCOMPRESSED:
            return [reader.raw(array.size, array.dtype) for array in like]
        exponent, base = divmod(header - (header > _UNCOMPRESSED), PER_OCTAVE)
        blocks, stream = blocks_of(like), reader.rest()
        found += approximation.read_approximations(
            stream, blocks, self._memory(blocks), base, lists_rows=reader.format == LISTS_ROWS
        )

        def scattered(part: Approximation) -> dict[int, NDArray]:
            if not (part.count or part.correction):
                return {n: np.zeros(like[n].shape, like[n].dtype) for n in part.block.places}
            return part.block.scatter(part.matrix(), exponent, like, part.rows)

        with threads.over_blocks(sum(block.size for block in blocks)) as each:
            arrays = {n: array for some in each(scattered, found) for n, array in some.items()}
        return [arrays[place] for place in range(len(like))]

    def ideal_rates(self, payload: Payload, like: Sequence[NDArray], seed: int) -> None:
        """Return nothing: these symbols have no fixed alphabet, and no histogram of their own."""


def _empty_bits(blocks: Sequence[Block]) -> int:
    return sum(EMPTY_BLOCK_BITS + bool(block.max_listed_rows) for block in blocks)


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

    def _rank(self, shape: tuple[int, int]) -> int:
        return self.rank + 8

    def _fit(self, fitters: list[Fitter], exponent: int) -> Payload:
        allocation, quantizer = [], Quantizer(share=float(self.step))
        for fitter in fitters:
            fitted = fitter.blank._replace(base_log_step=-4 * PER_OCTAVE)
            for direction in range(min(self.rank, fitter.rank)):
                fitted = fitter.add_rank_one_term(fitted, direction, quantizer) or fitted
            if not fitter.rank:
                fitted = fitter.add_correction(fitted, quantizer) or fitted
            allocation.append(fitted)
        capacity = int(sum(fitted.bits + 16 for fitted in allocation) / 4) + 16
        return _payload(allocation, exponent, capacity) or b""


class Filling(_LowRankCodec):
    """A codec that fills a number of bytes. What it decodes depends on neither that nor a seed."""

    @property
    @abstractmethod
    def _limit(self) -> int:
        """The bytes to fill, with the overhead. They are raised to what one value needs."""

    @abstractmethod
    def _check_room(self, least: int) -> None:
        """Refuse an option that allows fewer than the `least` bytes."""

    @abstractmethod
    def enlarged(self, factor: float) -> "Filling":
        """Return the codec for a step that needs `factor` times the bytes."""

    def budget_of(self, size: int) -> int:
        """Return the budget of a frame of `size` bytes, as far as its receiver can tell."""
        return size

    @property
    def is_limited(self) -> bool:
        """Whether anything but the context's `budget` sets the bytes."""
        return True

    @property
    def _available(self) -> int:
        return self._limit - self.context.overhead

    def check_fits(self, like: Sequence[NDArray]) -> None:
        """Refuse a number of bytes that leaves no room for one value."""
        self.with_overhead(like)._workable(self.floats(like))

    def spare_bytes(self, like: Sequence[NDArray]) -> int:
        """Return the bytes beyond those that one value needs."""
        codec = self.with_overhead(like)
        return codec._limit - codec._least(self.floats(like))

    def _least(self, floats: list[NDArray]) -> int:
        if not (blocks := blocks_of(floats)):
            return self.context.overhead
        value_bits = max(block.size for block in blocks).bit_length() + _ONE_VALUE_BITS
        return self.context.overhead + _HEADER_BYTES + 2 + (_empty_bits(blocks) + value_bits) // 8

    def _workable(self, floats: list[NDArray]) -> "Filling":
        """Return this codec, or the smallest budget that works if its limit is below that."""
        least = self._least(floats)
        self._check_room(least)
        return self if self._limit >= least else Budget(bytes=least).given(self.context)

    def write(self, vectors: list[NDArray], seed: int) -> Payload:
        workable = self._workable(vectors)
        if workable is not self:
            return workable.write(vectors, seed)
        header = signed_varint(_UNCOMPRESSED)
        if len(header) + sum(vector.nbytes for vector in vectors) <= self._available:
            return b"".join([header, *map(raw, vectors)])
        return super().write(vectors, seed)

    def _rank(self, shape: tuple[int, int]) -> int:
        return _SPARE_DIRECTIONS + 8 * self._available // sum(shape)

    def _most_rows(self, block: Block) -> int:
        return self._available // _BYTES_A_ROW

    def _memory(self, blocks: tuple[Block, ...]) -> Memory:
        return read_memory(self.context.memory, blocks)

    def _weights(self, blocks: tuple[Block, ...]) -> list[float]:
        change = self.floats(self.context.change)
        return importance.of_blocks(blocks, change) if change else super()._weights(blocks)

    def _fit(self, fitters: list[Fitter], exponent: int) -> Payload:
        bits = 8.0 * (self._available - 2) - _empty_bits([fitter.blank.block for fitter in fitters])
        while True:
            payload = _payload(allocate(fitters, bits), exponent, self._available)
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
                left.after_message(each.terms.left.values) if each.rows is None else left,
                right.after_message(each.terms.right.values),
            )
            for each, (left, right) in zip(found, self._memory(blocks), strict=True)
        )
        return arrays, write_memory(memory, blocks)


@dataclass(frozen=True, kw_only=True)
class Budget(Filling):
    """`budget(bytes=N)` or `budget(ratio=R)`: sends the closest update that fits a size.

    Each layer becomes Σ aᵢbᵢᵀ + C: quantized rank-one terms, and a correction of single values.
    The ranks and steps minimize the squared error within the budget. That is `bytes`, or the raw
    model's size over `ratio`. It holds for the payload, and on a link for the whole frame.
    A link's frozen arrays are no part of the model's size. A `ratio` always leaves room for one
    value, and `bytes` that do not are refused.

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

    def budget_of(self, size: int) -> int:
        """Return the fixed budget, unless a frame of `size` bytes has had more."""
        return max(self._limit, size)

    def _check_room(self, least: int) -> None:
        _refuse_below(least, self.bytes, "budget(bytes={})")

    def enlarged(self, factor: float) -> "Budget":
        """Return a budget of `factor` times the bytes."""
        if self.bytes:
            return Budget(bytes=int(factor * self.bytes))
        return Budget(ratio=max((self.ratio or 1) / factor, 1.0))


@dataclass(frozen=True, kw_only=True)
class Auto(Filling):
    """`auto`: `budget`, with the bytes that the link finds for each message. See `steering`.

    No frame is longer than `max_bytes`, if that is given. Without a link, the ratio is 10.

    >>> arrays = [np.random.default_rng(0).normal(size=(100, 100))]
    >>> len(Auto().encode(arrays, 0)) <= 8000, len(Auto(max_bytes=500).encode(arrays, 0)) <= 500
    (True, True)
    """

    max_bytes: Count | None = None

    @property
    def is_limited(self) -> bool:
        """Whether `max_bytes` or an allowance leaves less than the context's `budget`."""
        return self._available < self.context.budget

    @property
    def _limit(self) -> int:
        context = self.context
        wanted = context.overhead + (context.budget or context.model_bytes // _RATIO_ALONE)
        return min(wanted, self.max_bytes or wanted, context.allowance or wanted)

    def _check_room(self, least: int) -> None:
        _refuse_below(least, self.max_bytes, "auto(max_bytes={})")

    def enlarged(self, factor: float) -> "Auto":
        """Return this codec, since the link finds the bytes of a longer step too."""
        return self


def _refuse_below(least: int, given: int | None, spelling: str) -> None:
    if given and given < least:
        raise InputError(
            f"a budget of {given} bytes is too small for this model; "
            f"the smallest that works is {spelling.format(least)}"
        )
