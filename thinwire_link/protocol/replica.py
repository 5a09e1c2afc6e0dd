"""A copy of a model that the sender and its receivers hold bit for bit."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from thinwire_link.codecs.codec import check_size
from thinwire_link.common.errors import PayloadError
from thinwire_link.common.records import Weights, check_finite
from thinwire_link.common.saving import savable
from thinwire_link.entropy.wire import Reader, varint
from thinwire_link.protocol.channel import Channel
from thinwire_link.protocol.damping import dot
from thinwire_link.protocol.feedback import ErrorFeedback, FeedbackMode, Sent, send_steered
from thinwire_link.protocol.frames import DownFrame
from thinwire_link.protocol.link import Link
from thinwire_link.protocol.steering import DOWNLINK_RADIUS, Steering
from thinwire_link.protocol.whole import checksum, decode_whole, encode_whole, whole_size

ANY_VERSION = -1
"""Stands for the version of a receiver that holds the frozen arrays, but can take no steps."""
_WELL_FITTED = 0.9


@savable("Replica")
@dataclass(frozen=True)
class Replica:
    """One version of a model that both ends of a link hold, moved by compressed steps.

    The sender moves it with `advance`, `approach` or `jump`, and makes a `frame` for each receiver,
    who will `follow` that. The sender decodes its own steps, so both get the same bits. It serves a
    server's broadcast, one node of an asynchronous server, and a peer's neighbours. It is never
    changed in place: the methods return the next one.

    Args:
        model: The arrays. Both ends start from the same ones.
        version: How often the model has been moved.
        memory: What the codec has kept of the steps so far.
        steps: At the sender, the latest steps' payloads, for receivers that have missed some.
        steering: At the sender, the budget of the next step under `auto`.

    >>> import numpy as np
    >>> from thinwire_link import parse
    >>> link = Link(downlink=parse("topk(k=1)"))
    >>> sender = receiver = Replica({"w": np.zeros(9)})
    >>> for server_round in (1, 2):
    ...     sender = sender.approach(link, {"w": np.arange(9.0)}, server_round)
    >>> receiver.follow(link, sender.frame(3, held=receiver.version)).model
    {'w': array([0., 0., 0., 0., 0., 0., 0., 7., 8.])}
    """

    model: Weights
    version: int = 0
    memory: bytes = b""
    steps: tuple[bytes, ...] = ()
    steering: Steering = field(default_factory=Steering)

    @cached_property
    def checksum(self) -> int:
        """The CRC-32 of the model's values."""
        return checksum(self.model)

    @cached_property
    def whole_size(self) -> int:
        """The length of the model as an uncompressed payload, with any frozen arrays."""
        return whole_size(self.model)

    def jump(self, model: Weights) -> "Replica":
        """Move to `model` exactly, or raise `PayloadError`. Every receiver will get it whole."""
        for name, array in model.items():
            check_finite(name, array)
        return replace(self, model=model, version=self.version + 1, steps=())

    def advance(
        self, link: Link, target: Weights, server_round: int, feedback: ErrorFeedback
    ) -> tuple["Replica", ErrorFeedback]:
        """Step by Q(`target` − model + residual), and return the error feedback after it too.

        This is for a target that was computed from this replica, and so lacks what was dropped.
        """
        if link.down.is_identity:
            return self.approach(link, target, server_round), feedback
        seed = link.down_seed(self.version + 1)
        channel = self._channel(link, server_round, sent_in=server_round + 1)
        sent = self._encode(link, channel, target, seed, feedback, link.error_feedback)
        return self._after(link, sent, seed), sent.feedback

    def approach(
        self,
        link: Link,
        target: Weights,
        server_round: int,
        *,
        header: int = 0,
        shard: int | None = None,
        curvature: Sequence[NDArray] | None = None,
    ) -> "Replica":
        """Step by Q(`target` − model), for a target that keeps what earlier steps dropped.

        Under `auto`, a noisy codec's step is scaled down to where it leaves the least error, or the
        replica could diverge. `header` is the bytes that will precede the frame, `shard` the only
        receiver of a private replica, and `curvature` the weights for a codec that uses them.
        """
        if link.down.is_identity:
            step = link.layout.differences(target, self.model) if link.summable else []
            memory = link.memory_after(self.memory, b"", step, link.down_seed(self.version + 1))
            return replace(self.jump(target), memory=memory)
        seed = link.down_seed(self.version + 1, shard)
        sent_in = server_round + 1 if shard is None else server_round
        channel = self._channel(link, server_round, sent_in, header).given(curvature=curvature)
        sent = self._encode(link, channel, target, seed, ErrorFeedback(), "off")
        energy = dot(sent.differences, sent.differences)
        if link.error_feedback == "auto" and energy:
            wanted = link.layout.differences(target, self.model)
            fit = max(dot(wanted, sent.differences) / energy, 0)
            if fit < _WELL_FITTED:
                target = link.layout.moved(target, [(fit - 1) * array for array in wanted])
                sent = self._encode(link, channel, target, seed, ErrorFeedback(), "off")
        after = self._after(link, sent, seed)
        return after if shard is None else replace(after, steps=(sent.payload,))

    def _channel(self, link: Link, server_round: int, sent_in: int, header: int = 0) -> Channel:
        """Return the channel of the next step, which knows the length of that step's frame."""
        empty = DownFrame(sent_in, self.version + 1, 0, (b"",), assisted=True).to_bytes()
        overhead = header + len(empty) - 1 + len(varint(self.whole_size))
        return link.down_for(self.memory).given(server_round=server_round, overhead=overhead)

    def _encode(
        self,
        link: Link,
        channel: Channel,
        target: Weights,
        seed: int,
        feedback: ErrorFeedback,
        mode: FeedbackMode,
    ) -> Sent:
        outgoing = channel.given(budget=self.steering.budget).outgoing(target, self.model)
        feedback = replace(feedback, steering=self.steering)
        most = link.most_unsent(link.downlink, target, DOWNLINK_RADIUS)
        sent = send_steered(channel, outgoing, seed, feedback, mode, most, remember=True)
        check_size(sent.payload, self.model.values())
        return sent

    def _after(self, link: Link, sent: Sent, seed: int) -> "Replica":
        """Take a step, and keep the last steps while they are shorter than the model."""
        bypassing = link.down.read_head(Reader(sent.payload), self.model)
        model = link.layout.moved(self.model | bypassing, sent.differences)
        memory = link.memory_after(self.memory, sent.memory, sent.differences, seed)
        steps = [*self.steps, sent.payload]
        excess = sum(map(len, steps)) - whole_size(self.model, link.frozen)
        while excess >= 0:
            excess -= len(steps.pop(0))
        return Replica(model, self.version + 1, memory, tuple(steps), sent.feedback.steering)

    def frame(
        self,
        server_round: int,
        held: int | None,
        *,
        private: bool = False,
        frozen: Collection[str] = (),
    ) -> DownFrame:
        """Return the frame for a receiver that holds version `held`, or None if that is unknown.

        It has the missing steps, or the whole model if they are gone or longer. The receiver of a
        `private` replica gets a step however long it is. Every version has the same `frozen`
        arrays, so they are sent only if `held` is None.
        """
        empty = DownFrame(server_round, self.version, self.checksum, private=private)
        if held == self.version:
            return empty
        if held is not None and 0 < self.version - held <= len(self.steps):
            frame = replace(empty, steps=self.steps[held - self.version :])
            if private or len(frame.to_bytes()) < whole_size(self.model, frozen) + len(self.memory):
                return frame
        whole = encode_whole(self.model, () if held is None else frozen)
        return replace(empty, whole=whole, memory=self.memory)

    def uncompressed_size(
        self, server_round: int, held: int | None, frozen: Collection[str] = (), **flags: Any
    ) -> int:
        """Return the length that the frame, with these `flags` set, has under the codec `none`."""
        head = DownFrame(server_round, self.version, 0, **flags).to_bytes()
        if held == self.version:
            return len(head)
        return len(head) + whole_size(self.model, () if held is None else frozen)

    def follow(self, link: Link, frame: DownFrame, shard: int = 0) -> "Replica":
        """Return the replica that an untrusted frame leads to, or raise `PayloadError`.

        Steps that were already applied are skipped. A private frame needs the receiver's `shard`.
        """
        missing = frame.version - self.version
        replica = self
        if frame.whole is not None:
            model = decode_whole(frame.whole, self.model, link.frozen)
            replica = Replica(model, frame.version, frame.memory)
        elif 0 <= missing <= len(frame.steps):
            for step in frame.steps[len(frame.steps) - missing :]:
                replica = replica._decode(link, step, shard if frame.private else None)
        else:
            raise PayloadError(
                f"version {frame.version} cannot be reached from version {self.version}"
            )
        if replica.checksum != frame.checksum:
            raise PayloadError("the node's model differs from the server's")
        return replica

    def _decode(self, link: Link, step: bytes, shard: int | None) -> "Replica":
        seed = link.down_seed(self.version + 1, shard)
        decoded = link.down_for(self.memory).decode(step, self.model, seed, remember=True)
        differences = [decoded.change[name] for name in link.layout.coded(self.model)]
        memory = link.memory_after(self.memory, decoded.memory, differences, seed)
        return Replica(link.layout.applied(self.model, decoded.change), self.version + 1, memory)

    def echoed(self, link: Link, own: Weights, weight: float) -> "Replica":
        """Return a private replica after `weight` times its way to its node's `own` model."""
        return replace(self, model=link.layout.stepped(self.model, own, weight), steps=())
