"""Before a run on devices' own data, those far outside the example's range have it widened."""

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from clients.data import Dataset, rescaling
from fl_app.config import Config
from strategies.registry import NodeRegistry
from thinwire_link.common import records
from thinwire_link.common.errors import FederationError

_RANGE = "range"


def answer(data: Dataset) -> RecordDict:
    """Return a device's range if it is far outside."""
    own = rescaling.range_if_far(data)
    if own is None:
        return RecordDict()
    return RecordDict({_RANGE: ConfigRecord({_RANGE: own.astype("<f4").tobytes()})})


def pooled_range(data: Dataset, config: Config, registry: NodeRegistry, grid: Grid) -> str:
    """Ask the devices, and return the setting `pooled-range`. It is empty if none is far."""
    if config.dp_sgd or config.input_scaling != "auto" or not rescaling.has_fixed_scale(data):
        return ""
    nodes = dict(sorted(registry.node_ids.items()))
    queries = [Message(RecordDict(), node, f"query.{_RANGE}") for node in nodes.values()]
    replies = grid.send_and_receive(queries, timeout=config.round_timeout)
    ranges = [rescaling.assumed_range(data)]
    for shard, (_, reply) in zip(nodes, records.paired(queries, replies), strict=True):
        if reply.has_content() and _RANGE in reply.content:
            told = reply.content[_RANGE].get(_RANGE)
            fits = isinstance(told, bytes) and len(told) == 4 * ranges[0].size
            values = np.frombuffer(told, "<f4") if isinstance(told, bytes) and fits else [np.nan]
            if not np.isfinite(values).all():
                raise FederationError(f"node {shard} sent a range that does not fit the data")
            ranges.append(np.reshape(values, ranges[0].shape).astype(float))
    if len(ranges) == 1:
        return ""
    return ",".join(f"{value:.7g}" for value in rescaling.pooled(ranges).ravel())
