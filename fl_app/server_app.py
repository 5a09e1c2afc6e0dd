"""The ServerApp: it makes the run that its config describes, and writes how it ended."""

import logging
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from functools import partial
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

import clients
from fl_app import cluster, run_folder
from fl_app.checkpoints import resumption
from fl_app.checkpoints.checkpoint import Checkpoint, locked
from fl_app.config import Config, absolute, load_config
from fl_app.deployment.device_grid import DeviceGrid
from fl_app.deployment.envelope import KEY_BYTES
from fl_app.deployment.experiment import ServerExperiment, experiment_of
from fl_app.run_folder import RunFolder
from fl_app.server import series
from fl_app.server.control import Interrupted, LauncherChannel, stop_requests
from fl_app.server.grid import RunGrid
from strategies.registry import NodeRegistry
from thinwire_link.common.errors import describe

clients.configure_tensorflow()
app = ServerApp()

_LOCK_SECONDS = 0.5
_log = logging.getLogger("flwr")


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run the config in `context`, or the series of configs that it names."""
    if path := context.run_config.get("series"):
        listed = absolute(str(path), str(context.run_config.get("base-dir", "")))
        series.run(listed, grid, partial(_make, own_log=True))
    else:
        _make(grid, context.run_config)


def _make(grid: Grid, values: Mapping[str, Any], *, own_log: bool = False) -> str:
    """Make a run, and return its status. With `own_log`, write `flwr.log` as well."""
    place = str(values.get("output-dir", "")), str(values.get("base-dir", ""))
    resumed = values.get("resume") is True
    folder = RunFolder(absolute(*place)) if resumed else RunFolder.claim(*place)
    _log.info("Run folder: %s", folder.path)
    begun = False

    def begin() -> None:
        """Mark the run as under way. Until then, no file of a resumed run changes."""
        nonlocal begun
        if not begun:
            begun, info = True, folder.info()
            again = {"resumed": [*info.get("resumed", []), _now()]}
            first = {"started": _now(), "config": resumption.recorded(values)}
            folder.reopen(**again if resumed and "started" in info else first)
            if own_log:
                stack.enter_context(_logging_to(folder))

    with ExitStack() as stack:
        try:
            if resumed:
                resumption.check_settings(folder, load_config(values))
            stack.enter_context(locked(Checkpoint(folder).path, folder, _LOCK_SECONDS))
            check_for_stop = stack.enter_context(stop_requests(folder))
            if not (resumed and resumption.has_results(folder)):
                begin()
            config = load_config({**values, "output-dir": str(folder.path)})
            _run(config, grid, folder, check_for_stop, begin)
        except Interrupted as interruption:
            if begun:
                folder.update_info(status="interrupted", ended=_now(), stopped_by=str(interruption))
            return "interrupted"
        except Exception as error:
            if not begun:
                LauncherChannel(str(values.get("launcher-dir", ""))).refuse(error)
                raise
            if own_log:
                _log.exception("The run failed")
            folder.update_info(status="failed", ended=_now(), error=describe(error))
            raise
        folder.update_info(status="finished", ended=_now())
    return "finished"


def _run(
    config: Config,
    grid: Grid,
    folder: RunFolder,
    check_for_stop: Callable[[], None],
    begin: Callable[[], None],
) -> None:
    checkpoint = Checkpoint(folder)
    saved = config.resume and checkpoint.round is not None
    # Devices keep their state under this key, so a run that starts over gets a new one.
    key = checkpoint.start()["key"] if saved else secrets.token_hex(KEY_BYTES)
    if not resumption.has_results(folder):
        checkpoint.update_start(config=resumption.recorded(config.as_run_config()))
    experiment = experiment_of(config)
    resumption.check_data(folder, experiment)
    # This imports TensorFlow, which takes seconds: not before the quick checks have passed.
    from fl_app.server.run import ServerRun

    with ExitStack() as stack:
        nodes, removed = 0, []
        if isinstance(experiment, ServerExperiment):
            nodes, removed = experiment.nodes, experiment.removed
            stack.enter_context(experiment.federation_held())
        if fleet := DeviceGrid.of(grid):
            fleet.begin(bytes.fromhex(key), config, nodes)
        _shared = cluster.share(experiment, grid, check_for_stop) if config.ray_address else None
        run_grid = RunGrid(fleet or grid, check_for_stop, simulated=not fleet)
        timeouts = {"timeout": config.round_timeout, "join_timeout": config.join_timeout}
        registry = NodeRegistry(nodes, check=experiment.admit, **timeouts)
        if fleet:
            registry.on_absence = partial(LauncherChannel(config.launcher_dir).tell, "awaited")
        registry.removed = removed
        # Only a federation's server can do without a shard, and pooled samples cannot come later.
        may_start = fleet and (saved or (nodes and not config.pools_samples))
        registry.wait(run_grid, enough=config.quorum if may_start else 0)
        experiment.check(registry.nodes, deployed=fleet is not None)
        if not resumption.has_results(folder):
            checkpoint.update_start(nodes=registry.nodes)
            if fleet and isinstance(experiment, ServerExperiment):
                experiment.fit_scale_to_devices(registry, run_grid, fleet)
        ServerRun(experiment, registry, folder, run_grid, fleet).run(key, begin)


@contextmanager
def _logging_to(folder: RunFolder) -> Iterator[None]:
    handler = logging.FileHandler(folder.path / run_folder.LOG, encoding="utf-8")
    handler.setLevel(logging.INFO)
    _log.addHandler(handler)
    try:
        yield
    finally:
        _log.removeHandler(handler)
        handler.close()


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
