"""One direction of a link: a model's change as a payload, and back."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire_link.codecs.codec import COARSE_STATISTICS, Codec, FloatCodec, check_size
from thinwire_link.codecs.context import Bounded, CodecContext, ContextAware, Remembering
from thinwire_link.codecs.lowrank.budget import Filling
from thinwire_link.common.errors import PayloadError, describe
from thinwire_link.common.records import Weights, check_finite, check_layout
from thinwire_link.entropy.rates import Rates
from thinwire_link.entropy.wire import Reader, raw, sized
from thinwire_link.protocol import statistics
from thinwire_link.protocol.layout import ModelLayout, widened
from thinwire_link.protocol.whole import decode_whole, encode_whole, raw_size

_STATISTICS_SHARE = 0.2
"""The most that batch-norm statistics take of a budget."""


@dataclass(frozen=True)
class Outgoing:
    """A change that is ready to be encoded. It no longer needs the two models' memory."""

    head: bytes
    """The start of the payload, with the arrays that bypass the codec."""
    differences: list[NDArray]
    model_bytes: int


@dataclass(frozen=True)
class Decoded:
    """The change that a payload holds, and the codec's memory after it."""

    change: Weights
    memory: bytes = b""
    whole: Weights | None = None
    """The sender's model, if it has travelled uncompressed."""


@dataclass(frozen=True)
class Channel:
    """Writes and reads payloads: a head of the arrays that bypass the codec, and then the codec's.

    An array that bypasses the codec travels as it is, and only if it has changed. Batch-norm
    statistics are quantized where they would take over a fifth of a budget. Under the codec `none`
    the whole model travels instead, since subtracting and adding the base would round it.
    """

    codec: Codec
    layout: ModelLayout = field(default_factory=ModelLayout)
    context: CodecContext = field(default_factory=CodecContext)

    @property
    def is_identity(self) -> bool:
        """Whether the codec loses nothing, as `none` does."""
        return bool(getattr(self.codec, "is_identity", False))

    @property
    def uses_curvature(self) -> bool:
        """Whether the codec weighs each value's error by `CodecContext.curvature`."""
        return bool(getattr(self.codec, "uses_curvature", False))

    @property
    def has_budget(self) -> bool:
        """Whether the codec fills a number of bytes."""
        return isinstance(self.codec, Filling)

    def budget_of(self, size: int, model: Weights) -> int:
        """Return the budget of a frame of `size` bytes, or 0 if the codec has none."""
        if not self.has_budget:
            return 0
        return int(self._codec_after(b"", raw_size(model, self.layout.frozen)).budget_of(size))

    def is_limited(self, outgoing: Outgoing) -> bool:
        """Whether a fixed budget or a cap sets the size, and not the context's `budget`."""
        return bool(self._codec_after(outgoing.head, outgoing.model_bytes).is_limited)

    def given(self, **fields: Any) -> "Channel":
        """Return the channel with some fields of its `CodecContext` changed."""
        return replace(self, context=replace(self.context, **fields))

    def check_fits(self, model: Weights) -> None:
        """Raise `InputError` if the codec cannot carry a change of all that training moves."""
        moving = {
            name: array
            for name, array in self.layout.unfrozen(self.layout.bypassing(model)).items()
            if name in self.layout.exact or array.size <= statistics.MAX_COUNTER
        }
        codec = self._codec_after(self._head(moving, model, 0), raw_size(model, self.layout.frozen))
        if isinstance(codec, Bounded):
            codec.check_fits(self._like(model))

    def outgoing(self, model: Weights, base: Weights) -> Outgoing:
        """Return the change from `base` to `model`."""
        size = raw_size(base, self.layout.frozen)
        if self.is_identity:
            return Outgoing(encode_whole(model, self.layout.frozen), [], size)
        bypassing = self.layout.bypassing(base)
        changed = {n: model[n] for n, old in bypassing.items() if raw(model[n]) != raw(old)}
        head = self._head(changed, base, _STATISTICS_SHARE)
        return Outgoing(head, self.layout.differences(model, base), size)

    def encode(self, outgoing: Outgoing, seed: int) -> bytes:
        """Return the payload of a change."""
        if self.is_identity:
            return outgoing.head
        codec = self._codec_after(outgoing.head, outgoing.model_bytes)
        return outgoing.head + bytes(codec.encode(outgoing.differences, seed))

    def decode(
        self, payload: bytes, base: Weights, seed: int, *, remember: bool = False
    ) -> Decoded:
        """Read an untrusted payload of a change from `base`. To `remember`, update the memory."""
        check_size(payload, base.values())
        if self.is_identity:
            model = decode_whole(payload, base, self.layout.frozen)
            return Decoded(self.layout.change(model, base), whole=model)
        reader = Reader(payload)
        change = self.layout.unfrozen(base | self.read_head(reader, base))
        body = bytes(reader.rest())
        differences, memory = self.decode_body(body, self._like(base), seed, remember=remember)
        change.update(zip(self.layout.coded(base), differences, strict=True))
        return Decoded(change, memory)

    def decode_body(
        self, body: bytes, like: list[NDArray], seed: int, *, remember: bool = False
    ) -> tuple[list[NDArray], bytes]:
        """Return the differences in the codec's part of a payload, and the memory after it."""
        codec = self._codec()
        memory = self.context.memory
        try:
            if remember and isinstance(codec, Remembering):
                arrays, memory = codec.decode_and_remember(body, like, seed)
            else:
                arrays = codec.decode(body, like, seed)
            arrays = [np.asarray(a, other.dtype) for a, other in zip(arrays, like, strict=True)]
        except PayloadError:
            raise
        except Exception as error:  # A user's codec may fail in any way.
            raise PayloadError(f"the codec could not decode: {describe(error)}") from error
        for position, (array, expected) in enumerate(zip(arrays, like, strict=True)):
            check_layout(position, array, expected)
            check_finite(position, array)
        return arrays, memory

    def ideal_rates(self, payload: bytes, base: Weights, seed: int) -> Rates | None:
        """Return what papers would count for a payload that decodes, if the codec can say."""
        if self.is_identity:
            rates = Rates()
            for array in self.layout.unfrozen(base).values():
                if array.dtype.kind == "f":
                    rates.add_floats(array.size, min(8 * array.itemsize, 32))
            return rates
        codec = self._codec()
        if not isinstance(codec, FloatCodec):
            return None
        reader = Reader(payload)
        self.read_head(reader, base)
        return codec.ideal_rates(bytes(reader.rest()), self._like(base), seed)

    def _codec(self, **fields: Any) -> Any:
        if not isinstance(self.codec, ContextAware):
            return self.codec
        return self.codec.given(replace(self.context, **fields))

    def _codec_after(self, head: bytes, model_bytes: int) -> Any:
        """Return the codec for a payload that begins with `head`."""
        overhead = self.context.overhead + len(head)
        return self._codec(overhead=overhead, model_bytes=model_bytes, on_link=True)

    def _like(self, model: Weights) -> list[NDArray]:
        return [widened(array) for array in self.layout.coded(model).values()]

    def _head(self, changed: Weights, base: Weights, share: float) -> bytes:
        """Write a flag for each array that bypasses the codec, and then the `changed` ones."""
        flags = [name in changed for name in self.layout.bypassing(base)]
        if not flags:
            return b""
        start = np.packbits(flags, bitorder="little").tobytes()
        values = encode_whole(changed) if changed else b""
        pairs = self.layout.statistics
        if changed and pairs and self.has_budget:
            least = statistics.encode(changed, base, pairs, 0)
            longest_head = start + sized(least) + bytes(2)  # The length may take two more bytes.
            codec = self._codec_after(longest_head, raw_size(base, self.layout.frozen))
            room = int(share * codec.spare_bytes(self._like(base)))
            if len(values) > len(least) + max(room, 0):
                values = statistics.encode(changed, base, pairs, room)
        return start + sized(values)

    def read_head(self, reader: Reader, base: Weights) -> Weights:
        """Read the start of an untrusted payload: the changed arrays that bypass the codec."""
        names = list(self.layout.bypassing(base))
        if not names:
            return {}
        flags = np.unpackbits(np.asarray(reader.take((len(names) + 7) // 8)), bitorder="little")
        changed = {name: base[name] for name, flag in zip(names, flags, strict=False) if flag}
        values = bytes(reader.sized())
        if values[:1] == bytes([COARSE_STATISTICS]):
            return statistics.decode(values, base, list(changed), self.layout.statistics)
        return decode_whole(values, changed) if values or changed else {}
