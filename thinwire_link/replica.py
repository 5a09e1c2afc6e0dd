"""A copy of a model that the sender and its receivers hold bit for bit."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from thinwire_link.common.errors import PayloadError
from thinwire_link.common.records import Weights, check_finite
from thinwire_link.common.saving import savable
from thinwire_link.entropy.wire import varint
from thinwire_link.link import Link
from thinwire_link.protocol.channel import (
    Channel,
    Sent,
    checksum,
    decode_whole,
    encode_whole,
    whole_size,
)
from thinwire_link.protocol.damping import dot
from thinwire_link.protocol.feedback import ErrorFeedback
from thinwire_link.protocol.frames import DownFrame

ANY_VERSION = -1
"""Stands for the version of a receiver that holds the frozen arrays, but can take no steps."""
_WELL_FITTED = 0.9


@savable("Mirror")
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

    @cached_property
    def checksum(self) -> int:
        """The CRC-32 of the model's values."""
        return checksum(self.model)

    @cached_property
    def whole_size(self) -> int:
        """The length of the model as an uncompressed payload, with any frozen arrays."""
        return whole_size(self.model)

    def checked(self) -> "Replica":
        """Return this replica, or raise `PayloadError` if its model holds NaN or infinity."""
        for name, array in self.model.items():
            check_finite(name, array)
        return self

    def jump(self, model: Weights) -> "Replica":
        """Move to `model` exactly. Every receiver will get it whole."""
        return Replica(model, self.version + 1, self.memory).checked()

    def _uncoded(self, link: Link, target: Weights) -> "Replica":
        """Take the step of the codec `none`, from which the uplink's codec may learn."""
        replica, down = self.jump(target), link.down.given(memory=self.memory)
        if not down.follower:
            return replica
        change, seed = down.difference(target, self.model), link.down_seed(replica.version)
        return replace(replica, memory=down.memory_after(change, seed))

    def advance(
        self, link: Link, target: Weights, server_round: int, feedback: ErrorFeedback
    ) -> tuple["Replica", ErrorFeedback]:
        """Step by Q(`target` − model + residual), and return the error feedback after it too.

        This is for a target that was computed from this replica, and so lacks what was dropped.
        """
        if link.down.is_identity:
            return self._uncoded(link, target), feedback
        channel, seed = self._next_step(link, server_round)
        sent = channel.encode(target, self.model, feedback, seed, follow=True)
        return self._after(sent, link), sent.feedback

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
            return self._uncoded(link, target)
        channel, seed = self._next_step(link, server_round, header, shard)
        channel = replace(channel.given(curvature=curvature), feedback_mode="off")
        sent = channel.encode(target, self.model, ErrorFeedback(), seed, follow=True)
        assert sent.received
        if link.error_feedback == "auto" and (energy := dot(step := sent.received.change, step)):
            wanted = channel.difference(target, self.model)
            if (fit := max(dot(wanted, step) / energy, 0)) < _WELL_FITTED:
                target = channel.moved(target, [(fit - 1) * array for array in wanted])
                sent = channel.encode(target, self.model, ErrorFeedback(), seed, follow=True)
        return self._after(sent, link, private=shard is not None)

    def _next_step(
        self, link: Link, server_round: int, header: int = 0, shard: int | None = None
    ) -> tuple[Channel, int]:
        """Return the channel, which knows the frame's overhead, and the seed of the next step."""
        sent_in = server_round + 1 if shard is None else server_round
        empty = DownFrame(sent_in, self.version + 1, 0, (b"",), assisted=True).to_bytes()
        overhead = header + len(empty) - 1 + len(varint(self.whole_size))
        channel = link.down.given(memory=self.memory, server_round=server_round, overhead=overhead)
        return channel, link.down_seed(self.version + 1, shard)

    def _after(self, sent: Sent, link: Link, *, private: bool = False) -> "Replica":
        """Take a step. A shared replica keeps steps while they are shorter than its model."""
        assert sent.received
        steps = [sent.payload] if private else [*self.steps, sent.payload]
        size, limit = sum(map(len, steps)), whole_size(self.model, link.frozen)
        while size >= limit and not private:
            size -= len(steps.pop(0))
        return Replica(sent.received.model, self.version + 1, sent.received.memory, tuple(steps))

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
        model, memory = self.model, self.memory
        if frame.whole is not None:
            model, memory = decode_whole(frame.whole, model, link.frozen), frame.memory
        elif 0 <= (missing := frame.version - self.version) <= len(frame.steps):
            steps = frame.steps[len(frame.steps) - missing :]
            for version, step in enumerate(steps, self.version + 1):
                seed = link.down_seed(version, shard if frame.private else None)
                received = link.down.given(memory=memory).decode(step, model, seed, remember=True)
                model, memory = received.model, received.memory
        else:
            raise PayloadError(
                f"version {frame.version} cannot be reached from version {self.version}"
            )
        if (replica := Replica(model, frame.version, memory)).checksum != frame.checksum:
            raise PayloadError("the node's model differs from the server's")
        return replica
