"""One direction of a link: a model as bytes, relative to a model that both ends hold."""

import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from strategies.compression.codec import Codec, check_size, saturate
from strategies.compression.feedback import Feedback, Residual
from strategies.compression.floats import Uncompressed
from strategies.compression.wire import Reader, raw, sized
from strategies.errors import PayloadError, describe
from strategies.records import Weights, check_finite, check_layout


def checksum(model: Weights) -> int:
    """Return the CRC-32 of a model's values."""
    crc = 0
    for array in model.values():
        crc = zlib.crc32(raw(array), crc)
    return crc


def encode_whole(model: Weights) -> bytes:
    """Return every bit of a model."""
    return Uncompressed().encode(list(model.values()), 0)


def decode_whole(payload: bytes, like: Weights) -> Weights:
    """Return the model that `encode_whole` wrote."""
    return dict(zip(like, Uncompressed().decode(payload, list(like.values()), 0), strict=True))


@dataclass(frozen=True)
class Channel:
    """Sends the difference from a base model through a codec.

    Integer arrays, and those named in `exact`, bypass the codec: they travel as they are, and only
    when they differ from the base. With the codec `none` the whole model travels instead, since
    subtracting and adding the base would round it.
    """

    codec: Codec
    feedback: Feedback = "auto"
    exact: frozenset[str] = frozenset()

    @property
    def is_identity(self) -> bool:
        """Whether the codec is `none` in effect."""
        return bool(getattr(self.codec, "is_identity", False))

    def send(
        self, model: Weights, base: Weights, residual: Residual, seed: int
    ) -> tuple[bytes, Residual]:
        """Return the payload that moves `base` towards `model`, and what is then still owed."""
        if self.is_identity:
            return encode_whole(model), residual
        coded, exact = self._split(base)
        change = [np.asarray(_widened(model[name]) - base[name]) for name in coded]
        offered = residual.offer(change)
        body = bytes(self.codec.encode(offered, seed))
        if self.feedback not in ("off", 0):
            sent = self._decoded(body, change, seed)
            residual = residual.after(change, offered, sent, self.feedback)
        if not exact:
            return body, residual
        changed = [name for name in exact if raw(model[name]) != raw(base[name])]
        flags = np.packbits([name in changed for name in exact], bitorder="little").tobytes()
        values = encode_whole({name: model[name] for name in changed}) if changed else b""
        return flags + sized(values) + body, residual

    def receive(self, payload: bytes, base: Weights, seed: int) -> Weights:
        """Return `base` moved by an untrusted payload."""
        check_size(payload, base.values())
        if self.is_identity:
            return decode_whole(payload, base)
        coded, exact = self._split(base)
        model, reader = dict(base), Reader(payload)
        if exact:
            flags = np.unpackbits(np.asarray(reader.take((len(exact) + 7) // 8)), bitorder="little")
            changed = {name: base[name] for name, flag in zip(exact, flags, strict=False) if flag}
            if (values := bytes(reader.sized())) or changed:
                model |= decode_whole(values, changed)
        start = [_widened(base[name]) for name in coded]
        steps = self._decoded(bytes(reader.rest()), start, seed)
        with np.errstate(over="ignore"):
            for name, old, step in zip(coded, start, steps, strict=True):
                model[name] = saturate(old + step, base[name].dtype)
        return model

    def _split(self, model: Weights) -> tuple[list[str], list[str]]:
        """Return the names that go through the codec, and those that do not."""
        floats = {name for name, array in model.items() if array.dtype.kind == "f"} - self.exact
        return [n for n in model if n in floats], [n for n in model if n not in floats]

    def _decoded(self, body: bytes, like: list[NDArray], seed: int) -> list[NDArray]:
        """Decode with a codec that may be the user's, and so may fail in any way."""
        try:
            decoded = zip(self.codec.decode(body, like, seed), like, strict=True)
            arrays = [np.asarray(array, expected.dtype) for array, expected in decoded]
        except PayloadError:
            raise
        except Exception as error:
            raise PayloadError(f"the codec could not decode: {describe(error)}") from error
        for position, (array, expected) in enumerate(zip(arrays, like, strict=True)):
            check_layout(position, array.shape, array.dtype, expected)
            check_finite(position, array)
        return arrays


def _widened(array: NDArray) -> NDArray:
    """Differences of half-precision weights are taken in single precision."""
    return array.astype(np.promote_types(array.dtype, np.float32), copy=False)
