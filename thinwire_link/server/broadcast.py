"""The shared model, as the server publishes it and as a node follows it."""

from dataclasses import dataclass, field, replace

from thinwire_link.common.errors import PayloadError
from thinwire_link.common.records import Weights
from thinwire_link.common.saving import Saved, State
from thinwire_link.entropy.wire import varint
from thinwire_link.link import Link
from thinwire_link.protocol.channel import Channel, Received, checksum, decode_whole, encode_whole
from thinwire_link.protocol.feedback import Residual
from thinwire_link.protocol.frames import DownFrame
from thinwire_link.protocol.tracking import approach


@dataclass
class Broadcast(Saved):
    """The numbered versions of the model that the server and the nodes hold bit for bit.

    The server applies each step by decoding its own payload, as the nodes will. It keeps past
    steps only while together they are shorter than the whole model.
    """

    SAVED = {
        "model": "model",
        "version": "version",
        "steps": "steps",
        "residual": "residual",
        "memory": "memory",
    }

    link: Link
    model: Weights
    version: int = 0
    steps: list[bytes] = field(default_factory=list)
    residual: Residual = field(default_factory=Residual)
    memory: bytes = b""

    def __post_init__(self) -> None:
        self._hold(self.model)

    def restore(self, state: State) -> None:
        """Take on a state."""
        super().restore(state)
        self._hold(self.model)

    def _hold(self, model: Weights) -> None:
        self.model, self.whole, self._checksum = model, encode_whole(model), checksum(model)

    def advance(self, target: Weights, server_round: int | None = None) -> None:
        """Publish a version as near to `target` as the downlink's codec allows."""
        if self.link.down.is_identity:
            self.jump(target)
            return
        down, seed = self._next(server_round or self.version + 1)
        sent = down.transmit(target, self.model, self.residual, seed, follow=True)
        assert sent.received
        self.residual = sent.residual
        self._append(sent.payload, sent.received)

    def approach(self, target: Weights, server_round: int, header: int) -> None:
        """Do as `advance`, for a sender with a residual of its own, and a `header` in front."""
        down, seed = self._next(server_round, header)
        self._append(*approach(down, target, self.model, seed))

    def _next(self, number: int, header: int = 0) -> tuple[Channel, int]:
        """Return the channel and the seed of the next step."""
        empty = DownFrame(number + 1, self.version + 1, 0, (b"",), assisted=True).to_bytes()
        overhead = header + len(empty) - 1 + len(varint(len(self.whole)))
        down = self.link.down.given(memory=self.memory, server_round=number, overhead=overhead)
        return down, self.link.down_seed(self.version + 1)

    def _append(self, step: bytes, received: Received) -> None:
        self.version += 1
        self.memory = received.memory
        self._hold(received.model)
        self.steps = [*self.steps, step]
        size = sum(map(len, self.steps))
        while size >= len(self.whole):
            size -= len(self.steps.pop(0))

    def jump(self, model: Weights) -> None:
        """Publish `model` exactly. Every node will get it whole."""
        self.version += 1
        self.steps, self.residual = [], Residual()
        self._hold(model)

    def frame(self, server_round: int, held: int | None, *, steps: bool = True) -> bytes:
        """Return the shortest frame for a node that holds version `held`, or nothing known.

        Without `steps`, it is the frame of an uncompressed downlink.
        """
        return self.catch_up(server_round, held, steps=steps).to_bytes()

    def catch_up(self, server_round: int, held: int | None, *, steps: bool = True) -> DownFrame:
        """Return that frame before it is bytes."""
        empty = DownFrame(server_round, self.version, self._checksum)
        if held == self.version:
            return empty
        if steps and held is not None and self.version - held <= len(self.steps):
            frame = replace(empty, steps=tuple(self.steps[held - self.version :]))
            if len(frame.to_bytes()) < len(self.whole) + len(self.memory):
                return frame
        return replace(empty, whole=self.whole, memory=self.memory if steps else b"")


def follow(link: Link, frame: DownFrame, model: Weights, version: int) -> Weights:
    """Return the shared model for a node that holds `version` of it, or raise `PayloadError`.

    Steps that the node has already applied are skipped, so a frame may safely repeat them.
    """
    return follow_remembering(link, frame, model, version, b"")[0]


def follow_remembering(
    link: Link, frame: DownFrame, model: Weights, version: int, memory: bytes, shard: int = 0
) -> tuple[Weights, bytes]:
    """Do as `follow`, and carry the codec's memory along. A private frame needs the `shard`."""
    if frame.whole is not None:
        model, memory = decode_whole(frame.whole, model), frame.memory
    elif not 0 <= frame.version - version <= len(frame.steps):
        raise PayloadError(f"version {frame.version} cannot be reached from version {version}")
    else:
        for number, step in enumerate(frame.steps, frame.version - len(frame.steps) + 1):
            if number > version:
                seed = link.down_seed(number, shard if frame.private else None)
                received = link.down.given(memory=memory).take(step, model, seed, remember=True)
                model, memory = received.model, received.memory
    if checksum(model) != frame.checksum:
        raise PayloadError("the node's model differs from the server's")
    return model, memory
