"""A device's part in the end of a run: it judges the new version, keeps it, and switches."""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Context, RecordDict
from numpy.typing import NDArray

from clients import tasks
from clients.client import ShardClient
from clients.data.scaling import moments
from clients.data.windows import Samples, values_of
from clients.learner import Answers, Arrays, Score, scored
from clients.models import saved
from fl_app import atomic, migration
from fl_app.client import device_state, health
from fl_app.client.peer_node import PeerNode
from fl_app.client.worker import worker_for
from fl_app.experiment import alarms, verdicts
from fl_app.experiment.on_device import DeviceExperiment
from fl_app.federation import replay
from fl_app.federation.handover import Holdings, Offer, Release, as_content, from_content
from fl_app.federation.pipe import STATE
from fl_app.shelf import ALARMS, MODEL, SHARED, TASK, Version
from strategies.text_file import read_json
from thinwire_link.common.errors import InputError, describe
from thinwire_link.common.records import Weights
from thinwire_link.mod import SHARED_MODEL, shared_model
from thinwire_link.protocol.whole import checksum

_PERSONAL = "personal.npz"


def keep_final(context: Context) -> None:
    """Store the shared model with which the rounds have ended, until it is judged."""
    if device := worker_for(context).device:
        (device.folder / STATE).mkdir(exist_ok=True)
        for stale in (device.folder / STATE).glob("final-*.npz"):
            stale.unlink()
        with atomic.replacing(_final_path(context)) as draft:
            replay.write_weights(draft, shared_model(context))


def _final_path(context: Context) -> Path:
    return (
        _experiment(context).shelf.device
        / STATE
        / f"final-{device_state.run_key(context).hex()}.npz"
    )


def _experiment(context: Context) -> DeviceExperiment:
    experiment = worker_for(context).experiment
    if not isinstance(experiment, DeviceExperiment):
        raise InputError("only a device with a folder keeps versions")
    return experiment


def judge(content: RecordDict, context: Context) -> RecordDict:
    """Compare the run's model with the one in use, and keep it as a version, not used yet."""
    offer = from_content(Offer, content)
    experiment = _experiment(context)
    shelf = experiment.shelf
    if shelf.orders().allow(offer.number):
        raise InputError(f"it already has a version {offer.number} of {shelf.name}")
    shared = _new_model(offer, context)
    client = experiment.judging_client()
    shelf.adopt()
    used = shelf.in_use()
    used = used if used and used.verdict.uses != "baseline" else None
    judged = verdicts.judge(
        client,
        list(shared.values()),
        experiment.config.personal_epochs,
        previous=_score_of(used, experiment, client) if used else None,
        has_previous=bool(used),
        beats_baseline=offer.beats_baseline,
    )
    rows = values_of(client.data.x_train)
    means, deviations, _, _ = moments(rows) if client.data.columns else np.zeros((4, 0))
    version = Version(
        number=offer.number,
        verdict=judged.verdict,
        compared_with=used.number if used else None,
        metric=experiment.learner.criterion,
        recipe=experiment.recipe,
        is_exact=checksum(shared) == offer.checksum,
        is_discreet=experiment.config.is_discreet,
        trained_until=experiment.data.trained_until,
        means=means.tolist(),
        deviations=deviations.tolist(),
    )
    with shelf.adding(version) as folder:
        replay.write_weights(folder / SHARED, shared)
        description = experiment.data.description() | {"sample_shape": experiment.data.sample_shape}
        (folder / TASK).write_text(json.dumps(description, indent=2), "utf-8")
        if version.is_taken:
            _write_model(folder, version, client, judged.weights)
    shelf.prune(experiment.config.start_version)
    _final_path(context).unlink(missing_ok=True)
    if version.is_discreet:  # Which older versions it keeps would show its verdicts.
        return as_content(Holdings(exact=[offer.number] if version.is_exact else []))
    exact = [each.number for each in shelf.versions() if each.is_exact]
    return as_content(Holdings(exact=exact, verdict=judged.verdict))


def _new_model(offer: Offer, context: Context) -> Weights:
    worker = worker_for(context)
    if offer.steps:
        return replay.followed(worker.initial, offer.steps)
    if worker.config.own_models:
        return PeerNode(worker, _experiment(context).settings.shard, context).device.model
    if _final_path(context).exists():
        return replay.read_weights(_final_path(context))
    if SHARED_MODEL not in context.state:
        raise InputError("it has received no model in this run")
    return shared_model(context)


def _write_model(folder: Path, version: Version, client: ShardClient, weights: Arrays) -> None:
    """Write the model that the device answers with, and what is normal here under it."""
    learner = client.learner
    data = client.data
    if version.verdict.uses != "baseline":
        learner.save(weights, folder / MODEL)
    if version.verdict.uses == "personal":
        replay.write_weights(folder / _PERSONAL, dict(zip(learner.initial, weights, strict=True)))
    if alarms.are_raised(data) and len(client.own.train):
        is_plain = version.verdict.uses == "baseline"
        model = data.task.baseline_outputs if is_plain else learner.reconstructing(weights)
        normal = alarms.normal_of(data, client.own.train, model)
        alarms.alarms_of(data, [normal], [None] * client.shard + [0]).write(folder / ALARMS)


def _score_of(used: Version, experiment: DeviceExperiment, client: ShardClient) -> Score | None:
    """Score the model in use on the rows that are held out now, if it can answer them."""
    folder = experiment.shelf.folder(used.number)
    x, y = client.held_out
    if not len(y):
        return None
    try:
        if used.recipe != experiment.recipe:
            return _score_of_file(folder, experiment, x, y)
        weights = replay.read_weights(
            folder / (_PERSONAL if used.verdict.uses == "personal" else SHARED)
        )
        return client.learner.score(list(weights.values()), x, np.arange(len(y)), y)
    except Exception as error:
        logging.getLogger("flwr").warning("The model in use has no score: %s", describe(error))
        return None


def _score_of_file(folder: Path, experiment: DeviceExperiment, x: Samples, y: NDArray) -> Score:
    """Score a model of another architecture, which may have other columns or classes too."""
    description = migration.description(read_json(folder / TASK))
    own_task = tasks.restored(description["task"])
    task = experiment.data.task
    network = saved.as_function(saved.load(folder / MODEL, remote=False))

    def model(samples: NDArray) -> NDArray:
        return task.translated(network(samples), own_task)

    if description["columns"] == experiment.data.columns:
        return experiment.learner.score_of(model, x, y)
    task = task if task.has_classes else own_task
    data = experiment.own_data_as(description | {"task": task.description()})

    def answer(samples: NDArray, _: Any) -> Answers:
        return model(samples), np.nan, np.zeros(len(samples))

    return scored(task, answer, data.x_test, np.arange(len(data.y_test)), data.y_test)


def switch(content: RecordDict, context: Context) -> None:
    """Take the orders that release the run's version."""
    experiment = _experiment(context)
    experiment.shelf.obey(from_content(Release, content).orders)
    health.measure(experiment.device).write(experiment.device.folder)
