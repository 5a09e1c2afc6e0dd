"""The copy of the latest model that a device keeps for its owner, as `model.keras`."""

import logging
from functools import cache
from pathlib import Path

from flwr.app import Context

from clients.learner import Arrays
from fl_app import atomic
from fl_app.checkpoints.timer import CheckpointTimer
from fl_app.client.peer_node import PeerNode
from fl_app.client.worker import Worker, identity, worker_for
from fl_app.experiment import alarms
from fl_app.run_folder import ALARMS, MODEL
from thinwire_link.common.errors import describe
from thinwire_link.mod import SHARED_MODEL, shared_model

_SHARE = 0.02
"""The share of the time that saving may take while a device is busy."""


@cache
def _timer() -> CheckpointTimer:
    return CheckpointTimer(_SHARE)


def save(context: Context, *, regardless: bool = False) -> None:
    """Write the shared model, or the node's own where there is none, if that is affordable."""
    if not (regardless or _timer().is_due()) or not (worker := worker_for(context)).device:
        return
    if worker.config.own_models:
        weights = PeerNode(worker, identity(context)[0], context).device.model
    elif SHARED_MODEL in context.state:
        weights = shared_model(context)
    else:
        return
    try:
        with _timer().timing(), atomic.replacing(worker.device.folder / MODEL) as draft:
            arrays = list(weights.values())
            worker.experiment.learner.save(arrays, draft)
            _save_alarms(worker, arrays, worker.device.folder, identity(context)[0])
    except OSError as error:
        logging.getLogger("flwr").warning("The model was not saved: %s", describe(error))


def _save_alarms(worker: Worker, weights: Arrays, folder: Path, shard: int) -> None:
    """Write what is normal for this device under a reconstruction's weights."""
    data = worker.experiment.data
    own = worker.plan.shards[shard].train
    if alarms.are_raised(data) and len(own):
        normal = alarms.normal_of(data, own, worker.experiment.learner.reconstructing(weights))
        with atomic.replacing(folder / ALARMS) as draft:
            alarms.alarms_of(data, [normal], [None] * shard + [0]).write(draft)
