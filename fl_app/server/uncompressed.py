"""The bytes that an asynchronous run would send without compression.

In rounds, the uncompressed run makes the same exchanges, and the link counts them. An asynchronous
one does not: its transfers take longer, so its nodes come in another order, and a node is sent no
model if the server has not stepped since its last one. So that run's schedule is played here, by
the real strategy and client mods, with a small stand-in for the model and no training.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from flwr.app import ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from clients.faults import drops_out
from fl_app.grids.run_grid import PollingGrid
from strategies.asynchronous.compensation import CompensationMod
from strategies.base import RunParts
from strategies.registry import NodeRegistry
from strategies.simulated.clock import Clock
from thinwire_link import CompressionMod, Link
from thinwire_link.common import records
from thinwire_link.common.flower_internals import set_metadata
from thinwire_link.common.records import Weights
from thinwire_link.common.reports import RoundMetrics, Status, Traffic
from thinwire_link.protocol.frames import frame_size
from thinwire_link.protocol.whole import whole_size

_STAND_IN = {"w": np.zeros(8)}
_STAND_IN_BYTES = whole_size(_STAND_IN)


@dataclass(frozen=True, kw_only=True)
class _FullSizeClock(Clock):
    added: int
    """How much longer the run's model is than the stand-in."""

    def full_size(self, size: int) -> int:
        """Return the length of a frame with the run's model in place of the stand-in, if any."""
        return size + self.added if size >= _STAND_IN_BYTES else size

    def transfer(self, shard: int, *, down: int = 0, up: int = 0, round_trips: int = 0) -> float:
        down = self.full_size(down)
        up = self.full_size(up)
        return super().transfer(shard, down=down, up=up, round_trips=round_trips)


class UncompressedSchedule(PollingGrid):
    """Plays an asynchronous run with the codec `none`, and is the grid of its nodes."""

    def __init__(self, parts: RunParts, model: Weights) -> None:
        self._config = parts.config
        self._round = self._sent = 0
        added = whole_size(model, parts.link.frozen) - _STAND_IN_BYTES
        self._clock = _FullSizeClock(**vars(parts.clock), added=added)
        registry = NodeRegistry()
        registry.restore(parts.registry.snapshot())
        self._contexts = {
            node: Context(0, node, {"partition-id": shard}, RecordDict(), {})
            for shard, node in registry.node_ids.items()
        }
        in_memory = parts.config.model_copy(update={"mirror_megabytes": math.inf})
        plain = replace(parts, config=in_memory, registry=registry, link=Link(), clock=self._clock)
        self._strategy = parts.config.strategy_class.for_run(plain)
        self._arrays = records.to_record(_STAND_IN)
        self._replies: dict[str, Message] = {}
        self._app = ClientApp(mods=[CompressionMod(Link(), _STAND_IN), CompensationMod()])
        self._app.train()(self._train)

    @staticmethod
    def is_needed(parts: RunParts) -> bool:
        """Whether a run has such a schedule. Real arrivals and nodes that stop cannot be played."""
        config = parts.config
        is_unknown = parts.has_real_order or config.nodes_stop or config.dp_sgd
        return config.asynchronous and not parts.link.is_lossless and not is_unknown

    def correct(self, number: int, metrics: RoundMetrics) -> None:
        """Put this schedule's bytes into a round's metrics. After a resume, it catches up first."""
        while self._round < number:
            self._round += 1
            self._sent = 0
            self._strategy.configure_train(self._round, self._arrays, ConfigRecord(), self)
            arrays, reported = self._strategy.aggregate_train(self._round, [])
            self._arrays = arrays or self._arrays
            played = RoundMetrics.of(reported)
            # An upload counts in the round that takes it, which may be long after it was made.
            uploads = sum(o.status in (Status.TRAINED, Status.STALE) for o in played.outcomes)
            frames = sum(traffic.bytes_up for traffic in played.traffic.values())
            self._sent += frames + uploads * self._clock.added
        for traffic in metrics.traffic.values():
            traffic.bytes_uncompressed = 0
        metrics.traffic[0] = Traffic(bytes_uncompressed=self._sent)  # No node has this id.

    def _train(self, message: Message, context: Context) -> Message:
        config = self._config
        shard = int(context.node_config["partition-id"])
        number = message.content.config_records[records.CONFIG][records.SERVER_ROUND]
        assert isinstance(number, int)
        if drops_out(config.drop_out_rate, config.seed, number, shard):
            return Message(Error(records.DROPPED, ""), reply_to=message)
        trained = {"w": message.content.array_records[records.ARRAYS]["w"].numpy() + 1}
        metrics = MetricRecord({records.NUM_EXAMPLES: 1})
        content = RecordDict({records.ARRAYS: records.to_record(trained), records.METRICS: metrics})
        return Message(content, reply_to=message)

    def get_node_ids(self) -> Iterable[int]:
        """Return the run's nodes."""
        return list(self._contexts)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        """Answer each message at once."""
        for message in messages:
            node = message.metadata.dst_node_id
            key = str(node)
            set_metadata(message, message_id=key)
            self._sent += self._clock.full_size(frame_size(message.content))
            self._replies[key] = self._app(message, self._contexts[node])
            yield key

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """Return the replies."""
        return [self._replies.pop(key) for key in message_ids]
