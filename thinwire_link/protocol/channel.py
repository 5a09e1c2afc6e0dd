"""One direction of a link: a model as bytes, relative to a model that both ends hold."""

import zlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.codec import (
    COARSE_STATISTICS,
    WITHOUT_FROZEN,
    Codec,
    FloatCodec,
    check_size,
    saturate,
)
from thinwire_link.codecs.context import Bounded, Budgeted, CodecContext, ContextAware, Remembering
from thinwire_link.codecs.floats import Uncompressed
from thinwire_link.codecs.summable import Summable
from thinwire_link.common.errors import PayloadError, describe
from thinwire_link.common.records import Weights, check_finite, check_layout
from thinwire_link.entropy.rates import Rates
from thinwire_link.entropy.wire import Reader, raw, sized
from thinwire_link.protocol import statistics
from thinwire_link.protocol.damping import dot
from thinwire_link.protocol.feedback import ErrorFeedback, FeedbackMode, distortion
from thinwire_link.protocol.statistics import Pairs

_WITHOUT_FROZEN = bytes([WITHOUT_FROZEN])
"""Payload format 3: this byte, and a `none` payload of the arrays that are not frozen."""
_STATISTICS_SHARE = 0.2
"""The most that batch-norm statistics take of a budget."""


def checksum(model: Weights) -> int:
    """Return the CRC-32 of a model's values."""
    crc = 0
    for array in model.values():
        crc = zlib.crc32(array.astype(array.dtype.newbyteorder("<"), copy=False).ravel().data, crc)
    return crc


def encode_whole(model: Weights, frozen: Collection[str] = ()) -> bytes:
    """Return every bit of a model, but for the `frozen` arrays, which the receiver must hold."""
    payload = Uncompressed().encode(list(_without(model, frozen).values()), 0)
    return _WITHOUT_FROZEN + payload if frozen else payload


def whole_size(model: Weights, frozen: Collection[str] = ()) -> int:
    """Return the length of what `encode_whole` writes."""
    return len(encode_whole({}, frozen)) + _raw_size(model, frozen)


def decode_whole(payload: bytes, like: Weights, frozen: Collection[str] = ()) -> Weights:
    """Return the model that `encode_whole` wrote. Arrays that it left out are those of `like`."""
    body, sent = _whole_parts(payload, like, frozen)
    return like | dict(zip(sent, Uncompressed().decode(body, list(sent.values()), 0), strict=True))


def _whole_parts(payload: bytes, like: Weights, frozen: Collection[str]) -> tuple[bytes, Weights]:
    """Return the `none` payload within a whole model, and the arrays of `like` that it carries."""
    if frozen and payload[:1] == _WITHOUT_FROZEN:
        return payload[1:], _without(like, frozen)
    return payload, like


def _without(model: Weights, frozen: Collection[str]) -> Weights:
    return {name: array for name, array in model.items() if name not in frozen}


def _raw_size(model: Weights, frozen: Collection[str]) -> int:
    return sum(array.nbytes for array in _without(model, frozen).values())


@dataclass(frozen=True)
class Received:
    """A model, the decoded change of its coded arrays, and the codec's memory after it."""

    model: Weights
    change: list[NDArray] = field(default_factory=list)
    memory: bytes = b""


@dataclass(frozen=True)
class Change:
    """A model's difference from a base: the `head` of a payload, and the `arrays` for the codec."""

    head: bytes
    arrays: list[NDArray]
    model_bytes: int


@dataclass(frozen=True)
class Sent:
    """A payload, and the sender's error feedback after it."""

    payload: bytes
    feedback: ErrorFeedback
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
    subtracting and adding the base would round it. The `frozen` arrays are left out of that, and
    are no part of the model's size, to which a codec's `ratio` refers. The `statistics` are among
    the `exact` arrays, but are quantized where they would take over a fifth of a budget.

    A `follower` is the other direction's codec, if that learns from this one's steps. The memory
    is then the follower's with its length, and after it the codec's own.
    """

    codec: Codec
    feedback_mode: FeedbackMode = "auto"
    exact: frozenset[str] = frozenset()
    context: CodecContext = field(default_factory=CodecContext)
    frozen: frozenset[str] = frozenset()
    statistics: Pairs = ()
    follower: Summable | None = None

    @property
    def is_identity(self) -> bool:
        """Whether the codec is `none` in effect."""
        return bool(getattr(self.codec, "is_identity", False))

    @property
    def uses_curvature(self) -> bool:
        """Whether the codec weighs errors. Unless given, the weights come from its changes."""
        return bool(getattr(self.codec, "uses_curvature", False))

    def given(self, **fields: Any) -> "Channel":
        """Return the channel with some fields of its `CodecContext` changed."""
        return replace(self, context=replace(self.context, **fields))

    def check_fits(self, model: Weights) -> None:
        """Raise `InputError` if the codec cannot carry a change of all that training moves."""
        coded, exact = self._split(model)
        moving = [n for n in exact if n in self.exact or model[n].size <= statistics.MAX_COUNTER]
        head = self._head(model, model, [name for name in moving if name not in self.frozen], 0)
        if isinstance(
            codec := self._with_overhead(head, _raw_size(model, self.frozen))._codec, Bounded
        ):
            codec.check_fits([_widened(model[name]) for name in coded])

    def difference(self, model: Weights, base: Weights) -> list[NDArray]:
        """Return `model` − `base`, of the arrays that go through the codec."""
        return [np.asarray(_widened(model[name]) - base[name]) for name in self.coded(base)]

    def coded(self, model: Weights) -> list[str]:
        """Return the names of the arrays that go through the codec."""
        return self._split(model)[0]

    def rebased(self, model: Weights, old: Weights, new: Weights) -> Weights:
        """Return `new` + (`model` − `old`), and `model` itself where it bypasses the codec."""
        moved = self.moved(new, (_widened(model[name]) - old[name] for name in self.coded(old)))
        return model | {name: moved[name] for name in self.coded(old)}

    def with_lookahead(self, base: Weights, residual: list[NDArray]) -> Weights:
        """Return `base` plus the share of the residual that the codec's `lookahead` names.

        A node that trains from `base` alone learns again what it has not yet been able to send.
        `head_start` is the attribute's earlier name, which a user's codec may have.

        A residual whose norm is over the codec's `lookahead_radius` times the model's is mostly the
        node's own drift, which training from there would amplify. With batch norm, the model's norm
        says nothing of its function, so no radius applies.
        """
        share = getattr(self.codec, "head_start", getattr(self.codec, "lookahead", 0))
        if not (share and residual and self.feedback_mode == "auto"):
            return base
        if (radius := getattr(self.codec, "lookahead_radius", None)) and not self.statistics:
            weights = [base[name] for name in self.coded(base)]
            if dot(residual, residual) > radius**2 * dot(weights, weights):
                return base
        return self.moved(base, (share * array for array in residual))

    def send(
        self, model: Weights, base: Weights, feedback: ErrorFeedback, seed: int
    ) -> tuple[bytes, ErrorFeedback]:
        """Return only the payload and the error feedback of `encode`."""
        sent = self.encode(model, base, feedback, seed)
        return sent.payload, sent.feedback

    def encode(
        self,
        model: Weights,
        base: Weights,
        feedback: ErrorFeedback,
        seed: int,
        *,
        measure: bool = False,
        follow: bool = False,
    ) -> Sent:
        """Encode `model` − `base`. With `measure`, find the distortion; with `follow`, decode."""
        change = self.change_of(model, base)
        sent = self.encode_change(
            change, feedback, seed, measure=measure, follow=base if follow else None
        )
        return replace(sent, received=Received(model)) if self.is_identity else sent

    def change_of(self, model: Weights, base: Weights) -> Change:
        """Return all that `encode_change` needs of two models, which can then be freed."""
        size = _raw_size(base, self.frozen)
        if self.is_identity:
            return Change(encode_whole(model, self.frozen), [], size)
        changed = [name for name in self._split(base)[1] if raw(model[name]) != raw(base[name])]
        head = self._head(model, base, changed, _STATISTICS_SHARE)
        return Change(head, self.difference(model, base), size)

    def encode_change(
        self,
        given: Change,
        feedback: ErrorFeedback,
        seed: int,
        *,
        measure: bool = False,
        follow: Weights | None = None,
        bound: float | None = None,
    ) -> Sent:
        """Encode a change. To `follow` its base, decode it too. No norm will be over `bound`."""
        head, error = given.head, 0.0 if measure else None
        if self.is_identity:
            return Sent(head, feedback, None, error)
        change = wanted = clipped(given.arrays, bound)
        if self.feedback_mode == "auto":
            feedback, change = feedback.damped(wanted)
        z = clipped(feedback.compensated(change), bound)
        channel = self._with_overhead(head, given.model_bytes).given(change=change)
        if self.uses_curvature and self.context.curvature is None:
            feedback = feedback.with_curvature(change)
            channel = channel.given(curvature=feedback.curvature)
        # The sender lacks the side information, but a right decode gives what a plain payload does.
        plain = bytes(channel.given(assisted=False)._codec.encode(z, seed))
        received = (
            None if follow is None else self.decode(head + plain, follow, seed, remember=True)
        )
        if (feeds_back := self.feedback_mode not in ("off", 0)) or measure:
            decode = partial(channel._codec.decode, plain, change, seed)
            sent = received.change if received else _checked(decode, change)
            error = distortion(z, sent) if measure else None
        payload = channel._codec.encode(z, seed) if self.context.assisted else plain
        if feeds_back:
            damper = feedback.damper.after_sending(wanted, sent)
            feedback = replace(feedback.after(change, z, sent, self.feedback_mode), damper=damper)
        unassisted = head + plain if self.context.assisted else None
        return Sent(head + payload, feedback, unassisted, error, received)

    def receive(self, payload: bytes, base: Weights, seed: int) -> Weights:
        """Return only the model of `decode`."""
        return self.decode(payload, base, seed).model

    def decode(
        self, payload: bytes, base: Weights, seed: int, *, remember: bool = False
    ) -> Received:
        """Move `base` by an untrusted payload. With `remember`, update the codec's memory too."""
        check_size(payload, base.values())
        if self.is_identity:
            return Received(decode_whole(payload, base, self.frozen))
        exact, body, like = self._parts(payload, base)
        codec, memory = self._codec, self.memories(self.context.memory)[0]

        def decode() -> list[NDArray]:
            nonlocal memory
            if remember and isinstance(codec, Remembering):
                arrays, memory = codec.decode_and_remember(body, like, seed)
                return arrays
            return codec.decode(body, like, seed)

        change = _checked(decode, like)
        memory = self.memory_after(change, seed, memory) if remember else self.context.memory
        return Received(self.moved(base, change) | exact, change, memory)

    def memories(self, memory: bytes) -> tuple[bytes, bytes]:
        """Return the codec's part of a memory, and the follower's."""
        if not (self.follower and memory):
            return memory, b""
        followed = bytes((reader := Reader(memory)).sized())
        return bytes(reader.rest()), followed

    def memory_after(self, change: list[NDArray], seed: int, own: bytes = b"") -> bytes:
        """Return the memory once the follower has seen a step, given the codec's `own`."""
        if not self.follower:
            return own
        return sized(self.follower.learn(change, self.memories(self.context.memory)[1], seed)) + own

    def ideal_rates(self, payload: bytes, base: Weights, seed: int) -> Rates | None:
        """Return what papers would count for a payload that decodes, if the codec can say."""
        if self.is_identity:
            body, sent = _whole_parts(payload, base, self.frozen)
            return Uncompressed().ideal_rates(body, list(sent.values()), seed)
        if not isinstance(codec := self._codec, FloatCodec):
            return None
        return codec.ideal_rates(*self._parts(payload, base)[1:], seed)

    @property
    def _codec(self) -> Codec:
        if not isinstance(self.codec, ContextAware):
            return self.codec
        own, _ = self.memories(self.context.memory)
        return self.codec.given(replace(self.context, memory=own))

    def _with_overhead(self, head: bytes, size: int) -> "Channel":
        overhead = self.context.overhead + len(head)
        return self.given(overhead=overhead, model_bytes=size, on_link=True)

    def _head(self, model: Weights, base: Weights, changed: list[str], share: float) -> bytes:
        """Return the part of a payload with the `changed` arrays that bypass the codec."""
        coded, exact = self._split(base)
        if not exact:
            return b""
        flags = np.packbits([name in changed for name in exact], bitorder="little").tobytes()
        arrays = {name: model[name] for name in changed}
        values = encode_whole(arrays) if arrays else b""
        if arrays and self.statistics and isinstance(self.codec, Budgeted):
            least = statistics.encode(arrays, base, self.statistics, 0)
            codec = self._with_overhead(
                flags + sized(least) + b"..", _raw_size(base, self.frozen)
            )._codec
            assert isinstance(codec, Budgeted)
            room = int(share * codec.spare_bytes([_widened(base[name]) for name in coded]))
            if len(values) > len(least) + max(room, 0):
                values = statistics.encode(arrays, base, self.statistics, room)
        return flags + sized(values)

    def _split(self, model: Weights) -> tuple[list[str], list[str]]:
        """Return the names that go through the codec, and those that do not."""
        floats = {name for name, array in model.items() if array.dtype.kind == "f"} - self.exact
        return [n for n in model if n in floats], [n for n in model if n not in floats]

    def _parts(self, payload: bytes, base: Weights) -> tuple[Weights, bytes, list[NDArray]]:
        """Return a payload's exact arrays, the codec's part of it, and the codec's `like`."""
        (coded, exact), reader, arrays = self._split(base), Reader(payload), {}
        if exact:
            flags = np.unpackbits(np.asarray(reader.take((len(exact) + 7) // 8)), bitorder="little")
            changed = {name: base[name] for name, flag in zip(exact, flags, strict=False) if flag}
            if (values := bytes(reader.sized()))[:1] == bytes([COARSE_STATISTICS]):
                arrays = statistics.decode(values, base, list(changed), self.statistics)
            elif values or changed:
                arrays = decode_whole(values, changed)
        return arrays, bytes(reader.rest()), [_widened(base[name]) for name in coded]

    def moved(self, base: Weights, change: Iterable[NDArray]) -> Weights:
        """Return `base` with a change added to the arrays that go through the codec."""
        with np.errstate(over="ignore"):
            return base | {
                name: saturate(_widened(base[name]) + step, base[name].dtype, copy=False)
                for name, step in zip(self.coded(base), change, strict=True)
            }


def clipped(arrays: list[NDArray], bound: float | None) -> list[NDArray]:
    """Return the arrays, scaled down if their norm is over `bound`."""
    if bound is None or (norm := dot(arrays, arrays) ** 0.5) <= bound:
        return arrays
    return [np.asarray(array * (bound / norm)) for array in arrays]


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
