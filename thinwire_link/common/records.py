"""The keys of the records in thinwire's messages, and checked conversions to and from NumPy."""

import io
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import TypeVar

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from numpy.typing import NDArray

from thinwire_link.common.errors import PayloadError
from thinwire_link.common.flower_internals import ErrorCode, deserialized, serialized

Weights = dict[str, NDArray]
"""A model's arrays by name, in the model's order."""

ARRAYS = "arrays"
CONFIG = "config"
METRICS = "metrics"
EVALUATION = "evaluation"
SERVER_ROUND = "server-round"
NUM_EXAMPLES = "num-examples"
FINISHED = "finished"
"""A metric that is 1 once the node has reached its target."""
EPSILON = "epsilon"
NOISE = "noise"
"""The metrics of a private node: its ε so far, and its noise multiplier."""
SPENT = "spent"
"""A metric that is 1 if the node has `FINISHED` because its privacy budget is spent."""
NEW = "new"
"""A metric that is 1 if the node remembers no earlier training of this run."""
NO_UPDATE = "no-update"
"""A record in a reply that has no model on purpose."""
HANDED_OVER = "exact"
"""A record in a reply whose model must arrive bit for bit, whatever that costs."""

REJECTED = 100
"""The code of an error reply that stands for an unusable update. Flower's own are far lower."""
DROPPED = 103
"""The code of the error reply of a node that plays a drop-out."""
UNUSED = 104
"""The code of an error reply that stands for an update whose round was abandoned."""
UNANSWERED = (
    ErrorCode.NODE_UNAVAILABLE,
    ErrorCode.MESSAGE_UNAVAILABLE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE,
)
"""The codes of error replies that stand for silence."""

MAX_EXAMPLES = 10**9
NUMPY = "numpy.ndarray"
"""Flower's name for an array in the .npy format."""

_MAX_NPY_HEADER = 2048
_SILENCE = "no reply"
_Record = TypeVar("_Record", ArrayRecord, ConfigRecord, MetricRecord)
_Key = TypeVar("_Key")
_NPY_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}


def to_record(weights: Mapping[str, NDArray]) -> ArrayRecord:
    """Wrap arrays for a message or for a node's state, as Flower does but with one copy of each."""
    return ArrayRecord({name: _wrapped(np.asarray(array)) for name, array in weights.items()})


def _wrapped(array: NDArray) -> Array:
    if array.dtype.kind not in "biuf":
        return Array(array)
    dtype, header = _npy_header(array.dtype, array.shape)
    return Array(dtype, array.shape, NUMPY, b"".join([header, array.ravel().data]))


@lru_cache(maxsize=4096)
def _npy_header(dtype: np.dtype, shape: tuple[int, ...]) -> tuple[str, bytes]:
    stream = io.BytesIO()
    fields = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, fields)
    return str(dtype), stream.getvalue()


def from_record(record: ArrayRecord) -> Weights:
    """Unwrap arrays that this process, or its own saved state, wrapped."""
    return {name: array.copy() for name, array in views(record).items()}


def views(record: ArrayRecord) -> Weights:
    """Unwrap untrusted arrays of any shapes and dtypes, read-only and without a copy."""
    return {name: _view(name, array.data) for name, array in record.items()}


def to_bytes(content: RecordDict) -> bytes:
    """Return records as bytes, in Flower's own protobuf form."""
    return serialized(content)


def from_bytes(data: object) -> RecordDict:
    """Return the records in untrusted bytes that `to_bytes` wrote."""
    try:
        return deserialized(data)
    except Exception:
        raise PayloadError("its records cannot be read") from None


def part(content: RecordDict, key: str, kind: type[_Record]) -> _Record:
    """Return a record, or an empty one if none of that kind has the key.

    Flower's views, such as `array_records`, form reference cycles. They would keep each decoded
    model in memory until the next garbage collection.
    """
    record = content.get(key)
    return record if isinstance(record, kind) else kind()


def examples_in(metrics: Mapping[str, object]) -> int:
    """Return the count of examples in a node's untrusted metrics."""
    examples = metrics.get(NUM_EXAMPLES)
    if not isinstance(examples, int) or not 0 < examples <= MAX_EXAMPLES:
        raise PayloadError(f"num-examples is not a whole number from 1 to {MAX_EXAMPLES}")
    return examples


def screened(record: ArrayRecord | None, like: Weights) -> Weights:
    """Unwrap untrusted arrays, which must be finite and match `like` in name, shape and dtype."""
    return checked(None if record is None else views(record), like)


def checked(model: Weights | None, like: Weights) -> Weights:
    """Return finite arrays that match `like` in name, shape and dtype, in its order."""
    if model is None or set(model) != set(like):
        raise PayloadError(f"its {len(model or ())} arrays are not the model's {len(like)}")
    for name, expected in like.items():
        check_layout(name, model[name], expected)
        check_finite(name, model[name])
    return {name: model[name] for name in like}


def _view(name: str, data: bytes) -> NDArray:
    # `np.load` would allocate whatever shape the header claims.
    width = 2 if data[6:7] == b"\x01" else 4
    start = 8 + width + int.from_bytes(data[8 : 8 + width], "little")
    if start > _MAX_NPY_HEADER or not (found := _npy_layout(data[:start])):
        raise PayloadError(f"array {name} is not a NumPy array")
    shape, fortran, dtype = found
    if len(data) - start != math.prod(shape) * dtype.itemsize:
        raise PayloadError(f"array {name} has the wrong number of bytes")
    return np.frombuffer(data, dtype, offset=start).reshape(shape, order="F" if fortran else "C")


@lru_cache(maxsize=4096)
def _npy_layout(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype] | None:
    stream = io.BytesIO(header)
    try:
        shape, fortran, dtype = _NPY_HEADER_READERS[np.lib.format.read_magic(stream)](stream)
        np.broadcast_to(np.zeros((), np.uint8), shape)
    except Exception:
        return None
    return None if dtype.hasobject or dtype.shape or not dtype.itemsize else (shape, fortran, dtype)


def outline(model: Weights) -> list[tuple]:
    """Return each array's name, dtype and shape."""
    return [(name, array.dtype, array.shape) for name, array in model.items()]


def are_equal(first: Weights, second: Weights) -> bool:
    """Whether two models have the same arrays."""
    same_values = map(np.array_equal, first.values(), second.values())
    return outline(first) == outline(second) and all(same_values)


def cast(array: NDArray, dtype: np.dtype | str) -> NDArray:
    """Undo a change of dtype: Flower's strategies turn integers into floats, and widen floats."""
    rounds = array.dtype.kind == "f" and np.dtype(dtype).kind != "f"
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(np.rint(array) if rounds else array, dtype)


def check_layout(name: object, array: NDArray, like: NDArray) -> None:
    """Refuse a shape or dtype other than that of `like`."""
    if array.shape != like.shape:
        raise PayloadError(f"array {name} has shape {array.shape}, not {like.shape}")
    if array.dtype != like.dtype:
        raise PayloadError(f"array {name} has dtype {array.dtype}, not {like.dtype}")


def check_finite(name: object, array: NDArray) -> None:
    """Refuse NaN and infinity."""
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise PayloadError(f"array {name} holds NaN or infinity")


def rejection(reason: object, reply_to: Message) -> Message:
    """Return the reply that stands in for an unusable update."""
    return Message(Error(REJECTED, str(reason)), reply_to=reply_to)


def failure(reason: str, reply_to: Message) -> Message:
    """Return the reply of a node that could not do what was asked."""
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=reply_to)


def no_reply(reply_to: Message) -> Message:
    """Return the reply that stands in for one that never came."""
    return Message(Error(ErrorCode.REPLY_MESSAGE_UNAVAILABLE, _SILENCE), reply_to=reply_to)


def stands_for_silence(reply: Message) -> bool:
    """Whether `no_reply` made this reply."""
    return reply.has_error() and reply.error.reason == _SILENCE and reply.error.code in UNANSWERED


def paired(
    messages: Iterable[Message], replies: Iterable[Message]
) -> Iterator[tuple[Message, Message]]:
    """Pair each message with its node's first reply, in the order of the messages.

    Replies are drawn only as they are needed, so lazy ones in that order are never all in memory.
    """
    source = iter(replies)
    early: dict[int, Message] = {}
    for message in messages:
        node = message.metadata.dst_node_id
        while node not in early and (reply := next(source, None)) is not None:
            early.setdefault(reply.metadata.src_node_id, reply)
        yield message, early.pop(node) if node in early else no_reply(message)


def ask(grid: Grid, messages: Mapping[_Key, Message], timeout: float) -> dict[_Key, Message]:
    """Send messages to different nodes, and return each one's reply under the message's key."""
    sent = list(messages.values())
    replies = grid.send_and_receive(sent, timeout=timeout) if sent else []
    return {key: reply for key, (_, reply) in zip(messages, paired(sent, replies), strict=True)}
