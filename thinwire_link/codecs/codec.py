"""The interface of a codec, and the base class of the built-in ones."""

import copy
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field

from thinwire_link.codecs import ties
from thinwire_link.codecs.context import CodecContext
from thinwire_link.common.errors import PayloadError
from thinwire_link.common.records import check_finite
from thinwire_link.entropy.rates import Rates
from thinwire_link.entropy.wire import Reader, raw

PAYLOAD_FORMAT = 2
"""The format of most codecs. Format 1 is read too."""
WITHOUT_FROZEN, LISTS_ROWS, TIED, COARSE_STATISTICS = 3, 4, 5, 6
"""The other formats: see `encode_whole`, the low-rank codecs, `ties`, and `statistics`."""
_CRC_BYTES = 4

# The types of the options that several codecs take.
Count = Annotated[int, Field(ge=1, lt=2**62, strict=True)]
Fraction = Annotated[float, Field(gt=0, le=1, strict=True)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)]
Levels = Annotated[int, Field(ge=1, le=2**20, strict=True)]


@runtime_checkable
class Codec(Protocol):
    """Turns a list of arrays into bytes and back. Any object with these two methods is a codec.

    It keeps no state between calls, and both ends pass the same seed.

    >>> class Half:
    ...     def encode(self, arrays, seed):
    ...         return np.concatenate(arrays, axis=None).astype("<f2").tobytes()
    ...     def decode(self, payload, like, seed):
    ...         parts = np.split(np.frombuffer(payload, "<f2"), np.cumsum([a.size for a in like]))
    ...         return [part.reshape(a.shape) for part, a in zip(parts, like)]
    >>> isinstance(Half(), Codec)
    True
    """

    def encode(self, arrays: Sequence[NDArray], seed: int) -> bytes:
        """Return the payload. Any randomness derives from `seed`."""

    def decode(self, payload: bytes, like: Sequence[NDArray], seed: int) -> list[NDArray]:
        """Return arrays with the shapes and dtypes of `like`, whose values mean nothing."""


def check_size(payload: bytes, like: Iterable[NDArray]) -> None:
    """Refuse, unread, a payload longer than any that these arrays could need."""
    limit = 4096 + sum(2 * array.nbytes + 8 * array.size + 256 for array in like)
    if len(payload) > limit:
        raise PayloadError(f"the payload has {len(payload)} bytes; the limit is {limit}")


def saturate(values: NDArray, dtype: np.dtype, *, copy: bool = True) -> NDArray:
    """Cast to a float type, holding at its largest value instead of overflowing."""
    with np.errstate(over="ignore"):
        cast = np.array(values, dtype, copy=copy or None)
    largest = np.finfo(dtype).max
    return np.clip(cast, -largest, largest, out=cast)


class FloatCodec(ABC):
    """The base of the built-in codecs. A subclass defines `write` and `read`, for float arrays.

    A payload is a format byte, the integer and boolean arrays as they are, the non-empty float
    arrays, and a CRC-32 of all that. NaN and infinity are refused at both ends.
    """

    flat: ClassVar[bool] = True
    """Whether `write` and `read` get the arrays as vectors, or in their shapes."""
    payload_format: ClassVar[int] = PAYLOAD_FORMAT
    sends_ties_once: ClassVar[bool] = True
    """Whether, on a link, `write` gets zeros for a matrix that repeats an earlier one."""
    context: ClassVar[CodecContext] = CodecContext()

    def given(self, context: CodecContext) -> Self:
        """Return a copy of this codec for one message, with its `context` set."""
        codec = copy.copy(self)
        object.__setattr__(codec, "context", context)
        return codec

    @property
    def is_identity(self) -> bool:
        """Whether nothing is lost, as with `none`. A link then sends models, not differences."""
        return False

    @abstractmethod
    def write(self, vectors: list[NDArray], seed: int) -> bytes:
        """Encode the vectors."""

    @abstractmethod
    def read(self, reader: Reader, like: list[NDArray], seed: int) -> list[NDArray]:
        """Decode vectors with the sizes and dtypes of `like`."""

    def encode(self, arrays: Sequence[NDArray], seed: int) -> bytes:
        """Return the payload for `arrays`."""
        arrays = [np.asarray(array) for array in arrays]
        for position, array in enumerate(arrays):
            if array.dtype.kind not in "biuf":
                raise PayloadError(f"array {position} has dtype {array.dtype}, which is not real")
            check_finite(position, array)
        codec, parts = self.with_overhead(arrays), []
        if self.context.on_link and self.sends_ties_once and (copies := ties.copies_in(arrays)):
            parts = [bytes([TIED]) + ties.write(copies)]
            arrays = [np.zeros_like(a) if n in copies else a for n, a in enumerate(arrays)]
            overhead = codec.context.overhead + len(parts[0])
            codec = codec.given(replace(codec.context, overhead=overhead))
        parts += [bytes([self.payload_format]), *(raw(a) for a in arrays if not _is_coded(a))]
        if floats := self.floats(arrays):
            parts.append(codec.write(floats, seed))
        body = b"".join(parts)
        return body + zlib.crc32(body).to_bytes(_CRC_BYTES, "little")

    def decode(self, payload: bytes, like: Sequence[NDArray], seed: int) -> list[NDArray]:
        """Return the arrays in `payload`, or raise `PayloadError`."""
        return self.unwrap(payload, like, lambda reader, floats: self.read(reader, floats, seed))

    def round_trip(self, *arrays: ArrayLike, seed: int = 0) -> list[NDArray]:
        """Return what a receiver would decode for `arrays`."""
        sent = [np.asarray(array) for array in arrays]
        return self.decode(self.encode(sent, seed), sent, seed)

    def ideal_rates(self, payload: bytes, like: Sequence[NDArray], seed: int) -> Rates | None:
        """Return the bits that papers would count for the floats in `payload`, if defined."""
        rates = Rates()

        def read(reader: Reader, floats: list[NDArray]) -> list[NDArray]:
            reader.rates = rates
            return self.read(reader, floats, seed)

        self.unwrap(payload, like, read)
        return rates

    def floats(self, arrays: Sequence[NDArray]) -> list[NDArray]:
        """Return those of `arrays` that `write` gets: the non-empty float arrays."""
        return [array.reshape(-1) if self.flat else array for array in arrays if _is_coded(array)]

    def with_overhead(self, arrays: Sequence[NDArray]) -> Self:
        """Return this codec, with the bytes that `write` does not produce in `context.overhead`."""
        context = self.context
        rest = 1 + sum(array.nbytes for array in arrays if not _is_coded(array)) + _CRC_BYTES
        size = context.model_bytes or sum(array.nbytes for array in arrays)
        return self.given(replace(context, overhead=context.overhead + rest, model_bytes=size))

    def unwrap(
        self,
        payload: bytes,
        like: Sequence[NDArray],
        read: Callable[[Reader, list[NDArray]], list[NDArray]],
    ) -> list[NDArray]:
        """Check a payload and return its arrays, with `read` for the floats."""
        like = [np.asarray(array) for array in like]
        check_size(payload, like)
        reader, copies = _checked_reader(memoryview(payload), like)
        exact = iter(
            [reader.raw(array.size, array.dtype) for array in like if not _is_coded(array)]
        )
        floats = self.floats(like)
        coded = iter(read(reader, floats) if floats else [])
        reader.finish()
        arrays = [next(coded if _is_coded(array) else exact).reshape(array.shape) for array in like]
        for position, array in enumerate(arrays):
            check_finite(position, array)
        return [arrays[copies[n]].copy() if n in copies else a for n, a in enumerate(arrays)]


def _is_coded(array: NDArray) -> bool:
    return array.dtype.kind == "f" and array.size > 0


def _checked_reader(payload: memoryview, like: list[NDArray]) -> tuple[Reader, dict[int, int]]:
    """Return a reader that is past the formats, and the arrays that repeat earlier ones."""
    body = payload[:-_CRC_BYTES]
    reader = Reader(body)
    copies = ties.read(reader, like) if (found := reader.take(1)[0]) == TIED else {}
    reader.format = found = reader.take(1)[0] if found == TIED else found
    if found not in (1, PAYLOAD_FORMAT, LISTS_ROWS):
        raise PayloadError(f"the payload has format {found}, which no codec of this version reads")
    if zlib.crc32(body) != int.from_bytes(payload[-_CRC_BYTES:], "little"):
        raise PayloadError("the payload is cut or altered: its checksum does not match")
    return reader, copies
