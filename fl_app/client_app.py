"""The ClientApp: a thin adapter between Flower's messages and `KerasClient`."""

import logging
import time
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from fl_app.worker import identity, worker_for
from strategies import records
from strategies.compression import shared_model
from strategies.errors import ThinwireError, describe
from strategies.roster import Hello

OPTIMIZER = "optimizer"


def brief_errors(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Answer with the cause of a failure; its traceback stays in the node's log."""
    try:
        return call_next(message, context)
    except Exception as error:
        if not isinstance(error, ThinwireError):
            logging.getLogger("flwr").exception("The node failed")
        return records.failure(describe(error), message)


def compression(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Apply the run's codecs, and report how long the node took to load."""
    start = time.perf_counter()
    _, mod = worker_for(context).parts
    seconds = time.perf_counter() - start
    reply = mod(message, context, call_next)
    if reply.has_content() and records.METRICS in reply.content:
        reply.content.metric_records[records.METRICS]["load-s"] = seconds
    return reply


app = ClientApp(mods=[brief_errors])


@app.query()
def hello(message: Message, context: Context) -> Message:
    """Say which shard this node holds."""
    worker, (number, nodes) = worker_for(context), identity(context)
    shard = worker.plan.shards[number]
    digest = shard.digest(worker.experiment.data)
    answer = Hello(shard=number, nodes=nodes, examples=len(shard.train), digest=digest)
    return answer.reply_to(message)


@app.train(mods=[compression])
def train(message: Message, context: Context) -> Message:
    """Evaluate the shared model, then train."""
    from clients.keras_client import KerasClient

    worker, state = worker_for(context), context.state
    kept = state.array_records[OPTIMIZER].to_numpy_ndarrays() if OPTIMIZER in state else None
    bench, _ = worker.parts
    client = KerasClient(
        bench, identity(context)[0], evaluations=worker.config.evaluations, optimizer_state=kept
    )
    received = records.from_record(message.content.array_records[records.ARRAYS])
    config: dict[str, Any] = dict(message.content.config_records[records.CONFIG])
    content = RecordDict()
    if client.evaluations:
        start = time.perf_counter()
        loss, _, scores = client.evaluate(list(shared_model(context).values()), config)
        seconds = time.perf_counter() - start
        content[records.EVALUATION] = _evaluation(loss, scores, seconds, bench.data.num_classes)
    weights, examples, metrics = client.fit(list(received.values()), config)
    slots = client.optimizer_state if worker.config.optimizer_state == "kept" else None
    # A diverged round is rejected, and must not poison the node's later ones.
    if slots and all(np.isfinite(array).all() for array in (*weights, *slots)):
        state[OPTIMIZER] = ArrayRecord(slots)
    content[records.ARRAYS] = records.to_record(dict(zip(received, weights, strict=True)))
    numbers = {key: float(value) for key, value in metrics.items()}
    content[records.METRICS] = MetricRecord({records.NUM_EXAMPLES: examples, **numbers})
    return Message(content, reply_to=message)


def _evaluation(loss: float, scores: dict[str, Any], seconds: float, classes: int) -> MetricRecord:
    """Fold a NumPyClient's scalars for each class into lists, which are far shorter."""
    lists = {
        name: [scores.pop(f"{name}-{label}") for label in range(classes)]
        for name in ("examples", "correct")
        if f"{name}-0" in scores
    }
    return MetricRecord({"loss": loss, "seconds": seconds, **scores, **lists})
