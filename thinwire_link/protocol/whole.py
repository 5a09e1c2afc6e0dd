"""A whole model as bytes: every bit of it, without a codec."""

import zlib
from collections.abc import Collection

from thinwire_link.codecs.codec import WITHOUT_FROZEN
from thinwire_link.codecs.floats import Uncompressed
from thinwire_link.common.records import Weights


def checksum(model: Weights) -> int:
    """Return the CRC-32 of a model's values."""
    crc = 0
    for array in model.values():
        crc = zlib.crc32(array.astype(array.dtype.newbyteorder("<"), copy=False).ravel().data, crc)
    return crc


def encode_whole(model: Weights, frozen: Collection[str] = ()) -> bytes:
    """Return a model as a `none` payload, without the `frozen` arrays, which the receiver holds."""
    payload = Uncompressed().encode([a for name, a in model.items() if name not in frozen], 0)
    return bytes([WITHOUT_FROZEN]) + payload if frozen else payload


def whole_size(model: Weights, frozen: Collection[str] = ()) -> int:
    """Return the length of what `encode_whole` writes."""
    return len(encode_whole({}, frozen)) + raw_size(model, frozen)


def raw_size(model: Weights, frozen: Collection[str] = ()) -> int:
    """Return the bytes of the arrays that are not frozen."""
    return sum(array.nbytes for name, array in model.items() if name not in frozen)


def decode_whole(payload: bytes, like: Weights, frozen: Collection[str] = ()) -> Weights:
    """Return the model that `encode_whole` wrote. Arrays that it left out are those of `like`."""
    sent = like
    if frozen and payload[:1] == bytes([WITHOUT_FROZEN]):
        payload = payload[1:]
        sent = {name: array for name, array in like.items() if name not in frozen}
    arrays = Uncompressed().decode(payload, list(sent.values()), 0)
    return like | dict(zip(sent, arrays, strict=True))
