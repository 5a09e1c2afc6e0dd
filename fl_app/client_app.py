"""The ClientApp: a thin adapter between Flower's messages and a `Node`."""

import time

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

import clients
from clients.faults import drops_out
from fl_app.client import device_state, failures, versions
from fl_app.client.node import Node
from fl_app.client.peer_node import PeerNode
from fl_app.client.worker import identity, worker_for
from fl_app.experiment import ranges
from fl_app.federation import handover
from fl_app.federation.folders import RESIDENT, DeviceFolder
from strategies.asynchronous.compensation import CompensationMod
from strategies.consensus.messages import Stage, StageRequest
from strategies.consensus.relay.relayed import RelayedStage
from thinwire_link.common import records


def brief_errors(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Answer with the cause of a failure; its traceback stays in the node's log."""
    try:
        return call_next(message, context)
    except Exception as error:
        return records.failure(failures.told(error, context), message)


def compression(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Apply the run's codecs, and report how long the node took to load."""
    start = time.perf_counter()
    mod = worker_for(context).mod
    seconds = time.perf_counter() - start
    reply = mod(message, context, call_next)
    if reply.has_content() and records.METRICS in reply.content:
        reply.content.metric_records[records.METRICS]["load-s"] = seconds
    return reply


def compensation(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Hold a step back and correct it, if the server asks for that."""
    return CompensationMod(worker_for(context).link.layout.exact)(message, context, call_next)


clients.configure_tensorflow()
app = ClientApp(mods=[brief_errors, device_state.enveloped])


@app.query()
def node_info(message: Message, context: Context) -> Message:
    """Say which shard this node holds. A device first gets ready, outside any round's deadline."""
    worker = worker_for(context)
    if context.node_config.get(RESIDENT):
        worker.link.check_fits(worker.initial)
    info = worker.experiment.node_info(*identity(context))
    if worker.config.dp_sgd:
        from fl_app.client.privacy_budget import PrivacyBudget

        (budget := PrivacyBudget(worker, context)).check_run()
        info = info.model_copy(update={"epsilon": budget.earlier_epsilon})
    return info.reply_to(message)


@app.query("range")
def own_range(message: Message, context: Context) -> Message:
    """Tell the range of the device's readings, if they lie far outside the federation's example."""
    worker = worker_for(context)
    is_withheld = worker.config.dp_sgd or worker.least_nodes
    content = RecordDict() if is_withheld else ranges.answer(worker.experiment.data)
    return Message(content, reply_to=message)


@app.query("save")
def save(message: Message, context: Context) -> Message:
    """Send a simulated node's state, for the checkpoint."""
    if worker_for(context).device:
        return records.failure("a device's state stays on the device", message)
    return Message(RecordDict(dict(context.state)), reply_to=message)


@app.query("restore")
def restore(message: Message, context: Context) -> Message:
    """Take a simulated node's state from the checkpoint."""
    if DeviceFolder.of(context.node_config):
        return records.failure("a device's state stays on the device", message)
    context.state.update(message.content)
    return Message(RecordDict(), reply_to=message)


@app.train(mods=[compression, compensation])
def train(message: Message, context: Context) -> Message:
    """Evaluate the shared model, then train."""
    worker, shard = worker_for(context), identity(context)[0]
    number = message.content.config_records[records.CONFIG][records.SERVER_ROUND]
    assert isinstance(number, int)
    if dropped := _drop_out(message, context, number):
        return dropped
    received = records.from_record(message.content.array_records[records.ARRAYS])
    return Message(Node(worker, shard, context).answer(received, number), reply_to=message)


@app.train("peer")
def relay_stage(message: Message, context: Context) -> Message:
    """Do one stage of a consensus round."""
    orders = StageRequest.of(message.content)
    if orders.stage is Stage.TRAIN and (dropped := _drop_out(message, context, orders.round)):
        return dropped
    node = PeerNode(worker_for(context), identity(context)[0], context, len(orders.neighbours))
    return Message(
        RelayedStage(node.device, node, orders).answer(message.content), reply_to=message
    )


@app.evaluate("test")
@app.evaluate("validation")
@app.evaluate("model")
def own_model(message: Message, context: Context) -> Message:
    """Score the model that this node keeps, or hand it in."""
    node = PeerNode(worker_for(context), identity(context)[0], context)
    return Message(node.shown(message.metadata.message_type), reply_to=message)


def on_a_copy(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Save the state, and then leave it as it is, so that a longer run can go on from it."""
    device_state.save(context, regardless=True)
    state = RecordDict(dict(context.state))
    place = (context.run_id, context.node_id, context.node_config)
    return call_next(message, Context(*place, state, context.run_config))


@app.evaluate("final", mods=[on_a_copy, compression])
def final_model(message: Message, context: Context) -> Message:
    """Keep the model with which the rounds have ended."""
    versions.keep_final(context)
    return Message(RecordDict(), reply_to=message)


@app.query(handover.OFFER)
def offer(message: Message, context: Context) -> Message:
    """Judge a finished run's model on the device's own held-out samples."""
    return Message(versions.judge(message.content, context), reply_to=message)


@app.query(handover.RELEASE)
def release(message: Message, context: Context) -> Message:
    """Use that model from now on, if it was the better one."""
    versions.switch(message.content, context)
    return Message(RecordDict(), reply_to=message)


@app.query("direct")
@app.evaluate("direct")
def direct(message: Message, context: Context) -> Message:
    """Start, ask or halt the thread that trains with the neighbours, over direct links."""
    from fl_app.client.direct_node import answer

    return Message(answer(message.content, context), reply_to=message)


@app.query("samples")
def samples(message: Message, context: Context) -> Message:
    """Send the shard itself, if the run is a centralized one."""
    worker = worker_for(context)
    if not worker.config.pools_samples:
        return records.failure("a node sends its samples only under strategy=centralized", message)
    shard = worker.plan.shards[identity(context)[0]]
    data = worker.experiment.data
    arrays = {"x": data.scaling.filled(data.x_train[shard.train]), "y": shard.targets(data)}
    return Message(RecordDict({records.ARRAYS: records.to_record(arrays)}), reply_to=message)


def _drop_out(message: Message, context: Context, number: int) -> Message | None:
    config = worker_for(context).config
    if drops_out(config.drop_out_rate, config.seed, number, identity(context)[0]):
        return Message(Error(records.DROPPED, ""), reply_to=message)
    return None
