"""The server's end of a link: it sends nodes a model, and decodes their updates."""

import time
from collections import defaultdict
from dataclasses import replace
from typing import Any

from flwr.app import Message, RecordDict
from numpy.typing import NDArray

from thinwire_link.common import records
from thinwire_link.common.errors import PayloadError
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import Traffic
from thinwire_link.common.saving import Saved
from thinwire_link.entropy.wire import Reader
from thinwire_link.protocol import frames
from thinwire_link.protocol.channel import Decoded
from thinwire_link.protocol.feedback import ErrorFeedback
from thinwire_link.protocol.frames import DownFrame, UpFrame
from thinwire_link.protocol.handshake import Handshake
from thinwire_link.protocol.layout import widened
from thinwire_link.protocol.link import Link
from thinwire_link.protocol.replica import ANY_VERSION, Replica
from thinwire_link.protocol.whole import whole_size
from thinwire_link.server.catching_up import CatchUp
from thinwire_link.server.replica_store import ReplicaStore
from thinwire_link.server.updates import Update, outcome_of


class ServerLink(Saved):
    """Knows which model each node holds, sends it what it lacks, and decodes its update.

    A node holds either the `shared` replica or one of its own. In synchronous rounds, `publish`
    moves the shared one, and `send` brings a node to it. An asynchronous server moves one node's
    replica with `send_own`. In both cases a reply goes to `second_try`, and is then turned into an
    `Update`: by `rounds.Round`, or by `receive`. Nodes are known by their Flower ids.

    Args:
        settings: The codecs, and what else both ends share.
        replicas: Where the nodes' own replicas are kept.
    """

    SAVED = {
        "shared": "shared",
        "feedback": "feedback",
        "held": "_held",
        "replicas": "replicas",
        "catch_up": "_catch_up",
        "levels": "levels",
        "bytes_up": "bytes_up",
        "bytes_down": "bytes_down",
    }

    def __init__(self, settings: Link, replicas: ReplicaStore | None = None) -> None:
        self.settings = settings
        self.replicas = replicas or ReplicaStore()
        self.bytes_up = self.bytes_down = 0
        """The length of all frames that `take_traffic` has reported."""
        self.traffic: dict[int, Traffic] = defaultdict(Traffic)
        self.greets = False
        """Whether a new node gets the handshake without having to ask for it."""
        self.app_dtypes: dict[str, str] | None = None
        """For a user's app: the `dtypes` of `app_arrays`, which the handshake has."""
        self.keys: dict[int, str] = {}
        """The key of the model in each node's messages."""
        self._tried: dict[int, set[int]] = defaultdict(set)
        self._shared_frames: dict[tuple, bytes] = {}
        self.start({})

    def start(self, model: Weights, first: bytes = b"") -> None:
        """Begin with a model that the nodes have, or can complete with a `first_model` payload."""
        self.shared = Replica(records.checked(model, model))
        self.feedback = ErrorFeedback()
        self.levels: list[list[float]] = []
        """Under secure aggregation: the root mean square of each part in the last two sums."""
        self.replicas.clear()
        self._first = first
        self._held: dict[int, int] = {}
        self._catch_up = CatchUp(self.replicas)
        self._shared_frames.clear()

    def copy(self) -> "ServerLink":
        """Return a link in the same state, which can change without changing this one."""
        twin = ServerLink(self.settings)
        twin.restore(self.snapshot())
        return twin

    @property
    def target(self) -> Weights:
        """The shared model plus the downlink's residual: what the nodes would hold uncompressed."""
        residual = self.feedback.residual
        model = self.shared.model
        return self.settings.layout.moved(model, residual) if residual else model

    def replica_of(self, node: int) -> Replica:
        """Return the replica that a node holds once it has applied its last frame."""
        return self.replicas.get(node) or self.shared

    def publish(self, model: Weights, server_round: int, *, lossless: bool = False) -> Weights:
        """Move the shared model by the downlink's code for its way to `model`, and return it."""
        old = self.shared
        model = self.settings.layout.with_frozen(model, old.model)
        self._shared_frames.clear()
        if lossless:
            self.shared = old.jump(model)
            self.feedback = ErrorFeedback()
            self._catch_up.old_versions.clear()
            for node in list(self._catch_up.follows):
                self._rejoin(node)
        else:
            self.shared, self.feedback = old.advance(
                self.settings, model, server_round, self.feedback
            )
            self._catch_up.retire(self.settings, old, self._held)
        return self.shared.model

    def _rejoin(self, node: int) -> None:
        """Have a node that is catching up get the whole shared model in place of its own."""
        if self._catch_up.follows.pop(node, None) is not None:
            self.replicas.drop(node)
            self._held[node] = ANY_VERSION

    def send(
        self, message: Message, server_round: int, target: Weights, key: str, **flags: bool
    ) -> Message:
        """Return a message with what its node lacks of the shared model, in place of `key`."""
        node = message.metadata.dst_node_id
        held = self._held.get(node, 0)
        self.keys[node] = key
        self._tried.pop(node, None)
        self._catch_up.prepare(node, held, self.shared, self.settings, target, server_round)
        since = self.shared.version if self.replica_of(node).version == held else ANY_VERSION
        size = self.shared.uncompressed_size(server_round, since, self.settings.frozen)
        self.traffic[node].bytes_uncompressed += size
        is_new = node not in self._held
        greet = is_new and (self.greets or key != records.ARRAYS)
        return self.framed(message, server_round, held, greet=greet, first=is_new, **flags)

    def send_own(
        self,
        message: Message,
        server_round: int,
        shard: int,
        model: Weights,
        *,
        lossless: bool = False,
        keep: bool = False,
    ) -> Message:
        """Return a message with a step of its node's own replica Mᵢ, which is Q(`model` − Mᵢ).

        What the step drops is still in the next difference, so this is error feedback without a
        residual. With `keep`, the node keeps its update for an `echo`.
        """
        held = new = self.replica_of(message.metadata.dst_node_id)
        if not records.are_equal(model, held.model):
            if lossless:
                new = replace(held, memory=b"").jump(model)
            else:
                weights = self.feedback.curvature or None
                new = held.approach(
                    self.settings, model, server_round, shard=shard, curvature=weights
                )
        return self._send_private(message, server_round, new, held.version, keep=keep)

    def echo(self, message: Message, server_round: int, own: Weights, weight: float) -> Message:
        """Return a message that has its node step by `weight` towards its `own` last model."""
        replica = self.replica_of(message.metadata.dst_node_id)
        if weight:
            replica = replica.echoed(self.settings, own, weight)
        return self._send_private(message, server_round, replica, replica.version, echo=weight)

    def _send_private(
        self, message: Message, server_round: int, new: Replica, held: int, **flags: Any
    ) -> Message:
        """The node is taken to get each frame. If it does not, the next checksum shows that."""
        node = message.metadata.dst_node_id
        if new is not self.shared:
            self.replicas.put(node, new)
        self._tried.pop(node, None)
        flags["private"] = True
        size = new.uncompressed_size(server_round, held, self.settings.frozen, **flags)
        self.traffic[node].bytes_uncompressed += size
        return self.framed(message, server_round, held, **flags)

    def framed(
        self,
        message: Message,
        server_round: int,
        held: int | None,
        *,
        greet: bool = False,
        first: bool = False,
        **flags: Any,
    ) -> Message:
        """Return a message with the frame for a node that holds version `held`, and count it.

        Args:
            greet: Add the handshake.
            first: Add what nodes lack of the first model.
            flags: Further fields of the `DownFrame`.
        """
        metadata = message.metadata
        node = metadata.dst_node_id
        replica = self.replica_of(node)
        key = self.keys.get(node, records.ARRAYS)
        is_shared = replica is self.shared and not flags.get("private")
        known = self._shared_frames if is_shared else {}
        kind = (server_round, held, greet, first, key, *flags.items())
        if kind not in known:
            private = flags.get("private", False)
            frame = replica.frame(server_round, held, private=private, frozen=self.settings.frozen)
            if first and frame.whole is None:
                flags["first"] = self._first
            if greet:
                handshake = Handshake.of(self.settings, replica.model, key, self.app_dtypes)
                flags["handshake"] = handshake.to_bytes()
            known[kind] = replace(frame, **flags).to_bytes()
        self.traffic[node].bytes_down += len(known[kind])
        if replica.steps and held != replica.version:
            budget = self.settings.down.budget_of(len(replica.steps[-1]), replica.model)
            self.traffic[node].add_budget(budget, replica.steering.needed)
        content = frames.with_frame(message.content, known[kind], key=key)
        return Message(
            content, node, metadata.message_type, ttl=metadata.ttl, group_id=metadata.group_id
        )

    def second_try(self, message: Message, reply: Message) -> Message | None:
        """Return what mends a missing handshake, or a node that is out of step: each only once."""
        node = message.metadata.dst_node_id
        code = reply.error.code if reply.has_error() else 0
        repairs = {frames.NEEDS_HANDSHAKE, frames.OUT_OF_STEP} - self._tried[node]
        if code not in repairs or frames.LINK not in message.content:
            return None
        self._tried[node].add(code)
        last = DownFrame.read_head(Reader(frames.frame_of(message.content)))
        flags = {"assisted": last.assisted, "private": last.private, "keep": last.keep}
        if code == frames.OUT_OF_STEP or node in self._held:
            self._rejoin(node)
        if code == frames.NEEDS_HANDSHAKE:
            return self.framed(message, last.server_round, 0, greet=True, first=True, **flags)
        self.traffic[node].resent = True
        # Uncompressed, a frame after the first needs a second try only for the frozen arrays.
        may_lack_frozen = node not in self._held or self.settings.down.is_identity
        replica = self.replica_of(node)
        if not replica.version or (self.settings.frozen and may_lack_frozen):
            size = replica.uncompressed_size(last.server_round, None, private=last.private)
            self.traffic[node].bytes_uncompressed += size
        return self.framed(message, last.server_round, None, **flags)

    def confirm(self, node: int, held: Replica) -> None:
        """Note that a node has applied its last frame, and so holds this replica."""
        self._held[node] = held.version
        self._catch_up.unconfirmed.discard(node)

    def read_frame(
        self, node: int, content: RecordDict, server_round: int, is_repeat: bool = False
    ) -> UpFrame:
        """Count and read the untrusted frame in a node's reply."""
        data = frames.frame_of(content)
        self.traffic[node].bytes_up += len(data)
        frame = UpFrame.from_bytes(data)
        if not is_repeat:  # An uncompressed run sends no update twice.
            size = whole_size(self.shared.model, self.settings.frozen)
            self.traffic[node].bytes_uncompressed += len(data) - len(frame.payload) + size
        if frame.server_round != server_round:
            raise PayloadError(f"the update is from round {frame.server_round}")
        return frame

    def decode(
        self,
        node: int,
        content: RecordDict,
        server_round: int,
        side: list[NDArray] | None = None,
        is_repeat: bool = False,
    ) -> Decoded | None:
        """Return the change in a node's untrusted reply, or None if it has none on purpose.

        Args:
            side: For the codec `nested`: the side information.
            is_repeat: For the codec `nested`: the node has had to send this update again.
        """
        held = self.replica_of(node)
        if records.NO_UPDATE in content:
            self.confirm(node, held)
            return None
        frame = self.read_frame(node, content, server_round, is_repeat)
        self.confirm(node, held)
        start = time.perf_counter()
        own = self.settings.own_uplinks.get(frame.shard)
        link = self.settings.with_uplink(own) if own else self.settings
        up = link.up_for(held.memory, lossless=records.HANDED_OVER in content).given(side=side)
        seed = link.up_seed(server_round, frame.shard)
        decoded = up.decode(frame.payload, held.model, seed)
        traffic = self.traffic[node]
        traffic.coding_seconds += time.perf_counter() - start
        traffic.coding_seconds += frames.note(content, frames.SECONDS, float) or 0.0
        traffic.distortion = frames.note(content, frames.DISTORTION, float)
        needed = frames.note(content, frames.NEEDED, int) or 0
        traffic.add_budget(up.budget_of(frames.frame_size(content), held.model), needed)
        if link.record_rates and (rates := up.ideal_rates(frame.payload, held.model, seed)):
            traffic.ideal_raw_bits = (traffic.ideal_raw_bits or 0) + rates.raw_bits
            traffic.ideal_entropy_bits = (traffic.ideal_entropy_bits or 0) + rates.entropy_bits
        return decoded

    def update(self, shard: int, reply: Message, decoded: Decoded | None) -> Update:
        """Return a reply and what was decoded of it as an update."""
        outcome = outcome_of(shard, reply)
        if decoded is None or not outcome.examples:
            return Update([outcome])
        if not outcome.has_finished:
            return Update([outcome], decoded.change)
        layout = self.settings.layout
        held = self.replica_of(reply.metadata.src_node_id).model
        final = decoded.whole or layout.applied(held, decoded.change)
        return Update([outcome], decoded.change, layout.with_frozen(final, held))

    def receive(self, shard: int, message: Message, reply: Message, server_round: int) -> Update:
        """Return the update of a node that has its own replica."""
        decoded = None
        try:
            if not reply.has_error():
                decoded = self.decode(message.metadata.dst_node_id, reply.content, server_round)
        except PayloadError as error:
            reply = records.rejection(error, message)
        if decoded and self.settings.down.uses_curvature:
            coded = self.settings.layout.coded(self.shared.model).items()
            change = [decoded.change[name].astype(widened(like).dtype) for name, like in coded]
            self.feedback = self.feedback.with_curvature(change)
        return self.update(shard, reply, decoded)

    def take_traffic(self) -> dict[int, Traffic]:
        """Return each node's traffic since the last call."""
        traffic = dict(self.traffic)
        self.traffic.clear()
        self._shared_frames.clear()
        self.bytes_up += sum(node.bytes_up for node in traffic.values())
        self.bytes_down += sum(node.bytes_down for node in traffic.values())
        return traffic
