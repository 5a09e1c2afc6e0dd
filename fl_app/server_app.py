"""The ServerApp: it assembles a run from the config, and leaves its fate in `run.json`."""

import logging
import secrets
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from datetime import UTC, datetime
from typing import Any

from flwr.app import Context, Message
from flwr.serverapp import Grid, ServerApp
from flwr.superlink.grid import HttpGrid

from fl_app import cluster
from fl_app.checkpoints import resumption
from fl_app.checkpoints.checkpoint import Checkpoint
from fl_app.config import Config, absolute, load_config
from fl_app.deployment.envelope import KEY_BYTES
from fl_app.deployment.experiment import ServerExperiment, experiment_of
from fl_app.deployment.fleet_grid import FleetGrid
from fl_app.run_folder import RunFolder
from fl_app.server import series
from fl_app.server.interruption import Interrupted, watching
from fl_app.server.metering import MeteredGrid
from fl_app.server.steady_grid import SteadyGrid
from strategies.registry import NodeRegistry
from thinwire_link.common.errors import describe

app = ServerApp()
_DEAD_WORKER = ("<class 'ray.exceptions.Actor", "<class 'ray.exceptions.OutOfMemory")
_LOCK_SECONDS = 0.5
_log = logging.getLogger("flwr")


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run the config in `context`, or the series that it names."""
    if path := context.run_config.get("series"):
        series.run(absolute(str(path), str(context.run_config.get("base-dir", ""))), grid, _make)
    else:
        _make(grid, context.run_config)


def _make(grid: Grid, values: Mapping[str, Any]) -> str:
    """Make a run, and return its status."""
    place = str(values.get("output-dir", "")), str(values.get("base-dir", ""))
    if resumed := values.get("resume") is True:
        folder = RunFolder(absolute(*place))
        resumption.check_changes(folder, load_config(values))
    else:
        folder = RunFolder.claim(*place)
    _log.info("Run folder: %s", folder.path)
    with Checkpoint(folder).held(_LOCK_SECONDS), watching(folder) as check_for_stop:
        folder.reopen()
        if resumed and "started" in folder.info():
            folder.update_info(resumed=[*folder.info().get("resumed", []), _now()])
        else:
            folder.update_info(started=_now(), config=dict(values))
        try:
            config = load_config({**values, "output-dir": str(folder.path), "resume": False})
            _run(config, grid, folder, check_for_stop, resumed)
        except Interrupted as interruption:
            folder.update_info(status="interrupted", ended=_now(), stopped_by=str(interruption))
        except Exception as error:
            folder.update_info(status="failed", ended=_now(), error=describe(error))
            raise
        else:
            folder.update_info(status="finished", ended=_now())
    return str(folder.info()["status"])


def _run(
    config: Config, grid: Grid, folder: RunFolder, check_for_stop: Callable[[], None], resumed: bool
) -> None:
    checkpoint = Checkpoint(folder)
    if not (saved := resumed and checkpoint.round is not None):
        checkpoint.update_start(config=config.as_run_config(), key=secrets.token_hex(KEY_BYTES))
    experiment = experiment_of(config)
    # This imports TensorFlow, which takes seconds: not before the quick checks have passed.
    from fl_app.server.run import ServerRun

    with ExitStack() as stack:
        nodes, fleet = 0, None
        if isinstance(experiment, ServerExperiment):
            nodes = experiment.nodes
            stack.enter_context(experiment.federation_held())
        if isinstance(grid, HttpGrid):
            key = bytes.fromhex(checkpoint.start()["key"])
            grid = fleet = FleetGrid(grid, key, config.round_timeout, config.join_timeout)
        _shelf = cluster.share(experiment, grid, check_for_stop) if config.ray_address else None
        inspect = None if fleet else _refuse_dead_worker
        steady = SteadyGrid(grid)
        metered = MeteredGrid(steady, check_for_stop, inspect)
        timeouts = {"timeout": config.round_timeout, "join_timeout": config.join_timeout}
        registry = NodeRegistry(nodes, check=experiment.admit, **timeouts)
        if fleet:
            registry.on_absence = lambda shards: folder.update_info(awaited=shards)
        registry.wait(metered, enough=config.quorum if saved and fleet else 0)
        experiment.check(registry.nodes)
        if not saved:
            checkpoint.update_start(nodes=registry.nodes)
        ServerRun(experiment, registry, folder, steady, metered, fleet).run()


def _refuse_dead_worker(reply: Message) -> None:
    """Flower would go on handing a dead Ray worker messages, and fail most nodes of every round."""
    if reply.has_error() and (reply.error.reason or "").startswith(_DEAD_WORKER):
        raise series.WorkerDiedError(
            "a simulation worker died; if memory ran out, use fewer workers or smaller batches"
        )


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
