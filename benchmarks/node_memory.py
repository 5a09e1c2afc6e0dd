"""What `CompressionMod` adds to a node's memory, in models: what it keeps, and at its peak.

    python -m benchmarks.node_memory

The model has twelve layers of a million weights. The peak is that of NumPy's and Python's
allocations during one message, with the message itself and the node's state, less the same without
compression. It is the largest of five rounds.
"""

import logging
import pickle
import tracemalloc
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from benchmarks.app_grid import CountingGrid
from benchmarks.codec_speed import update
from benchmarks.common import print_table
from thinwire_link import Compressed, CompressionMod

STEP = [array for seed in range(4) for array in update(1000, seed)]
MODEL_BYTES = sum(array.nbytes for array in STEP)


def train(message: Message, context: Context) -> Message:
    weights = message.content.array_records["arrays"].to_numpy_ndarrays()
    for weight, step in zip(weights, STEP, strict=True):
        weight += step
    content = {"arrays": ArrayRecord(weights), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(content), reply_to=message)


def measured(codec: str) -> tuple[float, float]:
    """Return the most that the node kept, and its highest peak."""
    app, kept, peaks = ClientApp(mods=[CompressionMod()] if codec else []), [0], [0]
    app.train()(train)

    def node(message: Message, context: Context) -> Message:
        parts = [pickle.dumps(dict(part)) for part in (message.content, context.state)]
        tracemalloc.start()
        message.content, context.state = (RecordDict(pickle.loads(part)) for part in parts)
        reply: Message = app(message, context)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        kept.append(len(pickle.dumps(dict(context.state))))
        return reply

    strategy: Any = FedAvg(fraction_evaluate=0, min_train_nodes=1, min_available_nodes=1)
    first = ArrayRecord([np.zeros_like(array) for array in STEP])
    (Compressed(strategy, codec) if codec else strategy).start(CountingGrid(node, 1, {}), first, 5)
    return max(kept) / MODEL_BYTES, max(peaks) / MODEL_BYTES


def main() -> None:
    logging.getLogger("flwr").setLevel(logging.ERROR)
    plain, rows = measured("")[1], []
    for codec in ("budget(ratio=1000)", "budget(ratio=100)"):
        kept, peak = measured(codec)
        rows.append({"codec": f"`{codec}`", "kept": f"{kept:.1f}", "peak": f"{peak - plain:.1f}"})
    print_table(rows)


if __name__ == "__main__":
    main()
