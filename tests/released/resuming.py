"""What is done with a stored run, wherever it has been unpacked: by a release, and by the tests."""

import numpy as np
from flwr.app import Context, RecordDict

import thinwire
from fl_app import server_app
from fl_app.checkpoints.checkpoint import Checkpoint
from fl_app.run_folder import RunFolder
from tests.fl_app.deployment.devices import Devices
from tests.support import run_app, saved_model


def resume(run):
    """The run's data, and its federation if it has one, lie beside the folder `run`."""
    start = Checkpoint(RunFolder(run)).start()
    place = {"resume": True, "output-dir": str(run), "base-dir": str(run.parent)}
    config = start["config"] | place
    if not config["federation"]:
        run_app(run, start["nodes"], **config)
        return
    devices = Devices(run.parent / config["federation"], start["nodes"], config)
    server_app.app(devices, Context(1, 0, {}, RecordDict(), config))


def answers(run):
    """Return the run's predictions for the new samples beside it."""
    table = run.parent / "new.csv"
    return thinwire.load(run).predict(table if table.exists() else np.load(run.parent / "new.npy"))


def sampled_weights(run):
    """Return about a thousand evenly spaced weights of the run's model."""
    weights = np.concatenate(saved_model(run).get_weights(), axis=None)
    return weights[:: 1 + weights.size // 1000]
