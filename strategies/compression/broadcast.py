"""The shared model, as the server publishes it and as a node follows it."""

from dataclasses import dataclass, field

from strategies.compression.channel import checksum, decode_whole, encode_whole
from strategies.compression.feedback import Residual
from strategies.compression.frames import DownFrame
from strategies.compression.link import Link
from strategies.errors import PayloadError
from strategies.records import Weights


@dataclass
class Broadcast:
    """The numbered versions of the model that the server and the nodes hold bit for bit.

    The server applies each step by decoding its own payload, as the nodes will. It keeps past
    steps only while together they are shorter than the whole model.
    """

    link: Link
    model: Weights
    version: int = 0
    steps: list[bytes] = field(default_factory=list)
    residual: Residual = field(default_factory=Residual)

    def __post_init__(self) -> None:
        self._hold(self.model)

    def _hold(self, model: Weights) -> None:
        self.model, self.whole, self._checksum = model, encode_whole(model), checksum(model)

    def advance(self, target: Weights) -> None:
        """Publish a version as near to `target` as the downlink's codec allows."""
        self.version += 1
        down, seed = self.link.down, self.link.down_seed(self.version)
        if down.is_identity:
            self._hold(target)
        else:
            step, self.residual = down.send(target, self.model, self.residual, seed)
            self._hold(down.receive(step, self.model, seed))
            self.steps.append(step)
        size = sum(map(len, self.steps))
        while size >= len(self.whole):
            size -= len(self.steps.pop(0))

    def frame(self, server_round: int, held: int | None, *, steps: bool = True) -> bytes:
        """Return the shortest frame for a node that holds version `held`, or nothing known."""
        head = (server_round, self.version, self._checksum)
        if held == self.version:
            return DownFrame(*head).to_bytes()
        if steps and held is not None and self.version - held <= len(self.steps):
            frame = DownFrame(*head, steps=tuple(self.steps[held - self.version :])).to_bytes()
            if len(frame) < len(self.whole):
                return frame
        return DownFrame(*head, whole=self.whole).to_bytes()


def follow(link: Link, frame: DownFrame, model: Weights, version: int) -> Weights:
    """Return the shared model for a node that holds `version` of it, or raise `PayloadError`.

    Steps that the node has already applied are skipped, so a frame may safely repeat them.
    """
    if frame.whole is not None:
        model = decode_whole(frame.whole, model)
    elif not 0 <= frame.version - version <= len(frame.steps):
        raise PayloadError(f"version {frame.version} cannot be reached from version {version}")
    else:
        for number, step in enumerate(frame.steps, frame.version - len(frame.steps) + 1):
            if number > version:
                model = link.down.receive(step, model, link.down_seed(number))
    if checksum(model) != frame.checksum:
        raise PayloadError("the node's model differs from the server's")
    return model
