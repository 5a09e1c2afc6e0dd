"""The server's end of a link on which each node holds a model of its own."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from flwr.app import Message, RecordDict

from thinwire_link.common import records
from thinwire_link.common.errors import PayloadError
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import Traffic
from thinwire_link.common.saving import Saved
from thinwire_link.entropy.wire import varint
from thinwire_link.link import Link
from thinwire_link.protocol import frames
from thinwire_link.protocol.channel import Received, checksum, encode_whole
from thinwire_link.protocol.feedback import Residual
from thinwire_link.protocol.frames import DownFrame
from thinwire_link.protocol.tracking import approach
from thinwire_link.server.mirror_brake import MirrorBrake
from thinwire_link.server.mirror_store import Mirror, MirrorStore
from thinwire_link.server.reception import Reception, opened


class Mirrors(Saved):
    """Keeps a mirror Mᵢ of each node's model, and sends it R = Q(S − Mᵢ) for the server's model S.

    Both ends then add R to Mᵢ. What one reply drops is still in the next difference, so this is
    error feedback with no residual.

    A node is taken to have received each frame. If it has not, its checksum shows that at the next
    one, and `again` sends it the whole mirror. Nodes need `CompressionMod(link, initial)`.
    """

    SAVED = {"store": "store", "_frames": "_frames", "_steps": "_steps", "brake": "brake"}

    def __init__(
        self, link: Link | None = None, *, max_bytes: float = 1e9, folder: Path | None = None
    ) -> None:
        self.link = link or Link()
        self.store = MirrorStore({}, 0)
        self._limits = max_bytes, folder
        self._traffic: dict[int, Traffic] = defaultdict(Traffic)
        self._frames: dict[int, DownFrame] = {}
        self._steps = Residual()
        self._whole_size = 0
        self.brake: MirrorBrake | None = None

    def start(self, initial: Weights) -> None:
        """Take every node to hold the first model."""
        self.link.check_fits(initial)
        self.store.close()
        self.store = MirrorStore(initial, *self._limits)
        self._whole_size = len(encode_whole(initial))
        if self.link.error_feedback == "auto" and not self.link.down.is_identity:
            self.brake = MirrorBrake(self.link.down, initial)

    def steadied(self, before: Weights, after: Weights, turn: int) -> Weights:
        """Return the server's next model: `after`, unless lagging mirrors make the run swing."""
        return self.brake.steadied(before, after, turn) if self.brake else after

    def take_traffic(self) -> dict[int, Traffic]:
        """Return each node id's traffic since the last call."""
        traffic, self._traffic = dict(self._traffic), defaultdict(Traffic)
        return traffic

    @property
    def least_upload(self) -> int:
        """The bytes that an update is known to take before it is made."""
        return self._whole_size if self.link.up.is_identity else 0

    def pack(
        self,
        node: int,
        shard: int,
        model: Weights,
        number: int,
        *,
        keep: bool = False,
        exact: bool = False,
    ) -> RecordDict:
        """Return the records that bring a node near `model`, or with `exact` to it.

        `number` is the node's round. With `keep`, its update may be followed by `echo`.
        """
        mirror = self.store.get(node)
        frame = DownFrame(number, mirror.version, 0, private=True, keep=keep)
        if not all(map(np.array_equal, model.values(), mirror.model.values())):
            frame = replace(frame, version=mirror.version + 1)
            if exact or self.link.down.is_identity:
                mirror = Mirror(model, frame.version)
                frame = replace(frame, whole=encode_whole(model))
            else:
                step, received = self._step(model, mirror, frame, shard)
                mirror = Mirror(received.model, frame.version, received.memory)
                frame = replace(frame, steps=(step,))
            self.store.put(node, mirror)
        if self.brake:
            self.brake.gave(mirror.model)
        return self._framed(node, frame, mirror)

    def _step(
        self, model: Weights, mirror: Mirror, frame: DownFrame, shard: int
    ) -> tuple[bytes, Received]:
        overhead = len(replace(frame, steps=(b"",)).to_bytes()) - 1 + len(varint(self._whole_size))
        down = self.link.down.given(
            memory=mirror.memory,
            server_round=frame.server_round,
            overhead=overhead,
            curvature=self._steps.curvature or None,
        )
        return approach(down, model, mirror.model, self.link.down_seed(frame.version, shard))

    def echo(self, node: int, own: Weights, weight: float, number: int) -> RecordDict:
        """Return the records that have a node add its `own` last update to its model, weighted."""
        mirror = self.store.get(node)
        if weight:
            mirror = replace(mirror, model=self.link.echoed(mirror.model, own, weight))
            self.store.put(node, mirror)
        return self._framed(
            node, DownFrame(number, mirror.version, 0, private=True, echo=weight), mirror
        )

    def again(self, node: int, reply: Message) -> RecordDict | None:
        """If the node says that it is out of step, return its last frame as a whole model."""
        out_of_step = reply.has_error() and reply.error.code == frames.OUT_OF_STEP
        if not out_of_step or self._frames[node].whole is not None:
            return None
        mirror, self._traffic[node].resent = self.store.get(node), True
        frame = replace(self._frames[node], whole=encode_whole(mirror.model), memory=mirror.memory)
        return self._framed(node, replace(frame, echo=0.0), mirror)

    def _framed(self, node: int, frame: DownFrame, mirror: Mirror) -> RecordDict:
        data = replace(frame, checksum=checksum(mirror.model)).to_bytes()
        moves = bool(frame.steps) or frame.whole is not None
        head = replace(frame, steps=(), whole=None if frame.whole is None else b"", memory=b"")
        self._frames[node] = head
        self._traffic[node].bytes_down += len(data)
        self._traffic[node].bytes_uncompressed += len(head.to_bytes()) + moves * self._whole_size
        return frames.with_frame(RecordDict(), data)

    def unpack(self, node: int, message: Message, reply: Message) -> tuple[Message, Weights]:
        """Return a reply with the model in place of its frame, and the model that the node held."""
        mirror = self.store.get(node)
        if reply.has_error() or records.NO_UPDATE in reply.content:
            return reply, mirror.model
        reception = Reception(
            link=self.link,
            server_round=self._frames[node].server_round,
            held=mirror.model,
            memory=mirror.memory,
            traffic=self._traffic[node],
        )
        try:
            frame = reception.frame(reply.content, self._whole_size)
            model = reception.decode(frame, reply.content).model
        except PayloadError as error:
            return records.rejection(error, message), mirror.model
        if self.link.down.uses_curvature:
            self._steps = self._steps.curved_by(self.link.down.difference(model, mirror.model))
        frozen = {name: mirror.model[name] for name in self.link.frozen}
        return opened(reply, model | frozen), mirror.model


def frame_size(content: RecordDict) -> int:
    """Return the length of the frame in a message's content, or 0 without one."""
    try:
        return len(frames.frame_of(content))
    except PayloadError:
        return 0
