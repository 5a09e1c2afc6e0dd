"""What a codec is, and what the built-in ones share."""

import copy
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import ClassVar, Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.context import CodecContext
from thinwire_link.codecs.rates import Rates
from thinwire_link.common.errors import PayloadError
from thinwire_link.common.records import check_finite
from thinwire_link.entropy.wire import Reader, raw

PAYLOAD_FORMAT = 2
"""The latest format. Every earlier one is read too."""
_CRC_BYTES = 4


@runtime_checkable
class Codec(Protocol):
    """Turns arrays into bytes and back. A codec keeps no state between calls."""

    def encode(self, arrays: Sequence[NDArray], seed: int) -> bytes:
        """Return the payload. Any randomness derives from `seed`."""

    def decode(self, payload: bytes, like: Sequence[NDArray], seed: int) -> list[NDArray]:
        """Return arrays with the shapes and dtypes of `like`, whose values mean nothing."""


def check_size(payload: bytes, like: Iterable[NDArray]) -> None:
    """Refuse, unread, a payload longer than any that these arrays could need."""
    limit = 4096 + sum(2 * array.nbytes + 8 * array.size + 256 for array in like)
    if len(payload) > limit:
        raise PayloadError(f"the payload has {len(payload)} bytes; the limit is {limit}")


def saturate(values: NDArray, dtype: np.dtype) -> NDArray:
    """Cast to a float type, holding at its largest value instead of overflowing."""
    with np.errstate(over="ignore"):
        cast = np.array(values, dtype)
    largest = np.finfo(dtype).max
    return np.clip(cast, -largest, largest, out=cast)


class FloatCodec(ABC):
    """A codec that defines only how non-empty float arrays are written and read.

    A payload is a format byte, the integer and boolean arrays as they are, the floats, and a
    CRC-32 of all that. NaN and infinity are refused at both ends.
    """

    flat: ClassVar[bool] = True
    """Whether `write` and `read` get the arrays as vectors, or in their shapes."""
    payload_format: ClassVar[int] = PAYLOAD_FORMAT
    context: ClassVar[CodecContext] = CodecContext()

    def given(self, context: CodecContext) -> Self:
        """Return this codec for one message of a link."""
        codec = copy.copy(self)
        object.__setattr__(codec, "context", context)
        return codec

    @property
    def is_identity(self) -> bool:
        """Whether this is `none` in effect. A link then sends models, not differences."""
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
        parts = [bytes([self.payload_format]), *(raw(a) for a in arrays if not _coded(a))]
        if floats := self.floats(arrays):
            parts.append(self.beside(arrays).write(floats, seed))
        body = b"".join(parts)
        return body + zlib.crc32(body).to_bytes(_CRC_BYTES, "little")

    def decode(self, payload: bytes, like: Sequence[NDArray], seed: int) -> list[NDArray]:
        """Return the arrays in `payload`, or raise `PayloadError`."""
        return self.unwrap(payload, like, lambda reader, floats: self.read(reader, floats, seed))

    def ideal_rates(self, payload: bytes, like: Sequence[NDArray], seed: int) -> Rates | None:
        """Return what papers would count for the floats in `payload`, where that is defined."""
        rates = Rates()

        def read(reader: Reader, floats: list[NDArray]) -> list[NDArray]:
            reader.rates = rates
            return self.read(reader, floats, seed)

        self.unwrap(payload, like, read)
        return rates

    def floats(self, arrays: Sequence[NDArray]) -> list[NDArray]:
        """Return the arrays that `write` gets."""
        return [array.reshape(-1) if self.flat else array for array in arrays if _coded(array)]

    def beside(self, arrays: Sequence[NDArray]) -> Self:
        """Return the codec with the rest of a payload for `arrays` counted in its situation."""
        context = self.context
        rest = 1 + sum(array.nbytes for array in arrays if not _coded(array)) + _CRC_BYTES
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
        reader = _opened(memoryview(payload))
        exact = iter([reader.raw(array.size, array.dtype) for array in like if not _coded(array)])
        floats = self.floats(like)
        coded = iter(read(reader, floats) if floats else [])
        reader.finish()
        arrays = [next(coded if _coded(array) else exact).reshape(array.shape) for array in like]
        for position, array in enumerate(arrays):
            check_finite(position, array)
        return arrays


def _coded(array: NDArray) -> bool:
    return array.dtype.kind == "f" and array.size > 0


def _opened(payload: memoryview) -> Reader:
    body = payload[:-_CRC_BYTES]
    reader = Reader(body)
    if not 1 <= (found := reader.take(1)[0]) <= PAYLOAD_FORMAT:
        raise PayloadError(f"the payload has format {found}; the latest known is {PAYLOAD_FORMAT}")
    if zlib.crc32(body) != int.from_bytes(payload[-_CRC_BYTES:], "little"):
        raise PayloadError("the payload is cut or altered: its checksum does not match")
    return reader
