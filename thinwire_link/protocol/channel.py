"""One direction of a link: a model as bytes, relative to a model that both ends hold."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.codec import Codec, FloatCodec, check_size, saturate
from thinwire_link.codecs.context import Bounded, CodecContext, ContextAware, Remembering
from thinwire_link.codecs.floats import Uncompressed
from thinwire_link.codecs.rates import Rates
from thinwire_link.common.errors import PayloadError, describe
from thinwire_link.common.records import Weights, check_finite, check_layout
from thinwire_link.entropy.wire import Reader, raw, sized
from thinwire_link.protocol.feedback import Feedback, Residual, distortion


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
class Received:
    """A model, the decoded change of its coded arrays, and the codec's memory after it."""

    model: Weights
    change: list[NDArray] = field(default_factory=list)
    memory: bytes = b""


@dataclass(frozen=True)
class Sent:
    """A payload, and what its sender knows of it."""

    payload: bytes
    residual: Residual
    unassisted: bytes | None = None
    """For an assisted payload, the one to send if it cannot be decoded."""
    distortion: float | None = None
    received: Received | None = None
    """What the other end will hold, if the sender asked to `follow`."""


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
    context: CodecContext = field(default_factory=CodecContext)

    @property
    def is_identity(self) -> bool:
        """Whether the codec is `none` in effect."""
        return bool(getattr(self.codec, "is_identity", False))

    @property
    def uses_curvature(self) -> bool:
        """Whether the codec weighs errors. Unless given, the weights come from its changes."""
        return bool(getattr(self.codec, "uses_curvature", False))

    def given(self, **circumstances: Any) -> "Channel":
        """Return the channel with some fields of its `CodecContext` changed."""
        return replace(self, context=replace(self.context, **circumstances))

    def check_fits(self, model: Weights, frozen: frozenset[str] = frozenset()) -> None:
        """Raise `InputError` if the codec cannot carry a change of all but the `frozen` arrays."""
        coded, exact = self._split(model)
        head = _exact_part(model, exact, [name for name in exact if name not in frozen])
        if isinstance(codec := self._beside(head, model)._codec, Bounded):
            codec.check_fits([_widened(model[name]) for name in coded])

    def difference(self, model: Weights, base: Weights) -> list[NDArray]:
        """Return `model` − `base`, of the arrays that go through the codec."""
        return [np.asarray(_widened(model[name]) - base[name]) for name in self._split(base)[0]]

    def ahead(self, base: Weights, residual: Residual) -> Weights:
        """Return the model to train from: `base`, with the codec's `lookahead` of what is owed.

        A node that trains from `base` alone learns again what it has not yet been able to send.
        """
        share = getattr(self.codec, "lookahead", 0) if self.feedback == "auto" else 0
        if not (share and residual.owed):
            return base
        return self.moved(base, [share * owed for owed in residual.owed])

    def send(
        self, model: Weights, base: Weights, residual: Residual, seed: int
    ) -> tuple[bytes, Residual]:
        """Return the payload that moves `base` towards `model`, and what is then still owed."""
        sent = self.transmit(model, base, residual, seed)
        return sent.payload, sent.residual

    def transmit(
        self,
        model: Weights,
        base: Weights,
        residual: Residual,
        seed: int,
        *,
        measure: bool = False,
        follow: bool = False,
    ) -> Sent:
        """Do as `send`. With `measure`, also find the distortion; with `follow`, also `take`."""
        if self.is_identity:
            error = 0.0 if measure else None
            return Sent(encode_whole(model), residual, None, error, Received(model))
        exact = self._split(base)[1]
        head = _exact_part(model, exact, [n for n in exact if raw(model[n]) != raw(base[n])])
        change = wanted = self.difference(model, base)
        if self.feedback == "auto":
            residual, change = residual.damped(wanted)
        channel, offered, error = self._beside(head, base), residual.offer(change), None
        if self.uses_curvature and self.context.curvature is None:
            residual = residual.curved_by(change)
            channel = channel.given(curvature=residual.curvature)
        # The sender lacks the side information, but a right decode gives what a plain payload does.
        plain = bytes(channel.given(assisted=False)._codec.encode(offered, seed))
        received = self.take(head + plain, base, seed, remember=True) if follow else None
        if (feeds_back := self.feedback not in ("off", 0)) or measure:
            decode = partial(channel._codec.decode, plain, change, seed)
            sent = received.change if received else _checked(decode, change)
            error = distortion(offered, sent) if measure else None
            if feeds_back:
                residual = residual.after(change, offered, sent, self.feedback)
                residual = replace(residual, damper=residual.damper.having_sent(wanted, sent))
        if self.context.assisted:
            assisted = channel._codec.encode(offered, seed)
            return Sent(head + assisted, residual, head + plain, error, received)
        return Sent(head + plain, residual, None, error, received)

    def receive(self, payload: bytes, base: Weights, seed: int) -> Weights:
        """Return `base` moved by an untrusted payload."""
        return self.take(payload, base, seed).model

    def take(self, payload: bytes, base: Weights, seed: int, *, remember: bool = False) -> Received:
        """Do as `receive`. With `remember`, also bring the codec's memory up to date."""
        check_size(payload, base.values())
        if self.is_identity:
            return Received(decode_whole(payload, base))
        exact, body, like = self._opened(payload, base)
        codec, memory = self._codec, self.context.memory

        def decode() -> list[NDArray]:
            nonlocal memory
            if remember and isinstance(codec, Remembering):
                arrays, memory = codec.decode_and_remember(body, like, seed)
                return arrays
            return codec.decode(body, like, seed)

        change = _checked(decode, like)
        return Received(self.moved(base, change) | exact, change, memory)

    def ideal_rates(self, payload: bytes, base: Weights, seed: int) -> Rates | None:
        """Return what papers would count for a payload that decodes, if the codec can say."""
        if self.is_identity:
            return Uncompressed().ideal_rates(payload, list(base.values()), seed)
        if not isinstance(codec := self._codec, FloatCodec):
            return None
        return codec.ideal_rates(*self._opened(payload, base)[1:], seed)

    @property
    def _codec(self) -> Codec:
        return (
            self.codec.given(self.context) if isinstance(self.codec, ContextAware) else self.codec
        )

    def _beside(self, head: bytes, model: Weights) -> "Channel":
        size = sum(array.nbytes for array in model.values())
        overhead = self.context.overhead + len(head)
        return self.given(overhead=overhead, model_bytes=size, on_link=True)

    def _split(self, model: Weights) -> tuple[list[str], list[str]]:
        """Return the names that go through the codec, and those that do not."""
        floats = {name for name, array in model.items() if array.dtype.kind == "f"} - self.exact
        return [n for n in model if n in floats], [n for n in model if n not in floats]

    def _opened(self, payload: bytes, base: Weights) -> tuple[Weights, bytes, list[NDArray]]:
        """Return a payload's exact arrays, the codec's part of it, and the codec's `like`."""
        (coded, exact), reader, arrays = self._split(base), Reader(payload), {}
        if exact:
            flags = np.unpackbits(np.asarray(reader.take((len(exact) + 7) // 8)), bitorder="little")
            changed = {name: base[name] for name, flag in zip(exact, flags, strict=False) if flag}
            if (values := bytes(reader.sized())) or changed:
                arrays = decode_whole(values, changed)
        return arrays, bytes(reader.rest()), [_widened(base[name]) for name in coded]

    def moved(self, base: Weights, change: list[NDArray]) -> Weights:
        """Return `base` with a change added to the arrays that go through the codec."""
        with np.errstate(over="ignore"):
            return base | {
                name: saturate(_widened(base[name]) + step, base[name].dtype)
                for name, step in zip(self._split(base)[0], change, strict=True)
            }


def _exact_part(model: Weights, exact: list[str], changed: list[str]) -> bytes:
    if not exact:
        return b""
    flags = np.packbits([name in changed for name in exact], bitorder="little").tobytes()
    return flags + sized(encode_whole({name: model[name] for name in changed}) if changed else b"")


def _checked(decode: Callable[[], list[NDArray]], like: list[NDArray]) -> list[NDArray]:
    """Decode with a codec that may be the user's, and so may fail in any way."""
    try:
        decoded = zip(decode(), like, strict=True)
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
