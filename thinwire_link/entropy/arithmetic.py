"""An adaptive binary arithmetic coder, in integers alone, compiled by Numba.

Writing and reading are one function, `code_bit`, so a model is written once and cannot differ
between the two ends. It returns the bit: the one it was given, or the one it read.
"""

import numpy as np
from numpy.typing import NDArray

from thinwire_link.common.errors import PayloadError
from thinwire_link.entropy.compiler import inlined

Coder = NDArray[np.int64]
"""The coder's state: an array of the five fields below."""
_LOW, _HIGH, _VALUE, _PLACE, _READING = range(5)
_WINDOW_BYTES = 5
_TOP = 8 * (_WINDOW_BYTES - 1)
_MASK = (1 << 8 * _WINDOW_BYTES) - 1
PRIOR_COUNT, _INCREMENT = 2, 5
"""A context starts as if it had seen each bit 0.4 times."""
_WEIGHT_BITS = 22
_MAX_WEIGHT = 1 << _WEIGHT_BITS


def start_writing(capacity: int) -> tuple[Coder, NDArray[np.uint8]]:
    """Return a coder and its buffer. Bytes beyond `capacity` are counted but not kept."""
    return np.array([0, _MASK, 0, 0, False], np.int64), np.zeros(capacity, np.uint8)


def finish_writing(coder: Coder, buffer: NDArray[np.uint8]) -> bytes | None:
    """Return the stream, or None if it outgrew its buffer."""
    if coder[_PLACE] >= buffer.size:
        return None
    return buffer[: coder[_PLACE]].tobytes() + bytes([_closing_byte(coder)])


def start_reading(stream: bytes | memoryview) -> tuple[Coder, NDArray[np.uint8]]:
    """Return a coder and its buffer, for an untrusted stream."""
    value = int.from_bytes(bytes(stream[:_WINDOW_BYTES]).ljust(_WINDOW_BYTES, b"\0"))
    return np.array([0, _MASK, value, 0, True], np.int64), np.frombuffer(stream, np.uint8).copy()


def finish_reading(coder: Coder, buffer: NDArray[np.uint8]) -> None:
    """Refuse a stream that does not end where and as its writer would have ended it."""
    if (spare := buffer.size - 1 - coder[_PLACE]) > 0:
        raise PayloadError(f"the payload has {spare} bytes too many")
    if spare or buffer[-1] != _closing_byte(coder):
        raise PayloadError("the payload is cut short")


def _closing_byte(coder: Coder) -> int:
    return int(coder[_LOW] >> _TOP) + 1


@inlined
def is_reading(coder: Coder) -> bool:
    """Whether the coder reads, or writes."""
    return bool(coder[_READING])


@inlined
def exhausted(coder: Coder, buffer: NDArray[np.uint8]) -> bool:
    """Whether the coder has run past the end of its buffer."""
    return bool(coder[_PLACE] >= buffer.size)


@inlined
def code_weighted(coder: Coder, buffer: NDArray[np.uint8], zeros: int, ones: int, bit: int) -> int:
    """Code a bit whose odds of 0 to 1 are `zeros` to `ones`: both above 0, and below 2²³ in sum."""
    low, high, value, place = coder[_LOW], coder[_HIGH], coder[_VALUE], coder[_PLACE]
    share, total = (high - low) * zeros, zeros + ones
    middle = low + (share >> _WEIGHT_BITS if total == _MAX_WEIGHT else share // total)
    if coder[_READING]:
        bit = 1 if value > middle else 0
    if bit:
        low = middle + 1
    else:
        high = middle
    while low >> _TOP == high >> _TOP:
        if coder[_READING]:
            ahead = place + _WINDOW_BYTES
            value = (value << 8 & _MASK) | (buffer[ahead] if ahead < buffer.size else 0)
        elif place < buffer.size:
            buffer[place] = low >> _TOP
        low, high, place = low << 8 & _MASK, (high << 8 & _MASK) | 0xFF, place + 1
    coder[_LOW], coder[_HIGH], coder[_VALUE], coder[_PLACE] = low, high, value, place
    return bit


@inlined
def code_bit(
    coder: Coder, buffer: NDArray[np.uint8], counts: NDArray[np.int32], context: int, bit: int
) -> int:
    """Code a bit with the odds in `counts[context]`, and count it there."""
    zeros, ones = counts[context, 0], counts[context, 1]
    bit = code_weighted(coder, buffer, zeros, ones, bit)
    if zeros + ones >= _MAX_WEIGHT:
        counts[context, 0], counts[context, 1] = zeros // 2 + 1, ones // 2 + 1
    counts[context, bit] += _INCREMENT
    return bit
