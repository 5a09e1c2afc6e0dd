"""The `local` engine: the ServerApp in a forked process, and simulated nodes in forks of that."""

import os
import secrets
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Context, RecordDict
from threadpoolctl import threadpool_limits

from clients.data.cache import cache_folder
from fl_app.config import load_config
from fl_app.server import federation
from simulations.engines.engine import Engine
from simulations.engines.fork_server import ForkServer
from simulations.engines.local_grid import LocalGrid
from simulations.engines.resources import Resources
from thinwire_link.common.flower_internals import act_as_server

_END_SECONDS = 5


class LocalEngine(Engine):
    """Starts a run through the `ForkServer`. No process of the run outlives the launcher."""

    def check(self) -> None:
        """Refuse a federation whose server is not running."""
        if self.config.federation:
            federation.wait_for_server(self.config)

    @contextmanager
    def started(self, run_config: dict[str, Any], log: Path) -> Iterator[None]:
        """Make one run."""
        job = {
            "run_config": run_config,
            "nodes": self.nodes,
            "resources": vars(self.resources),
            "send_code": self.send_code,
            "environment": {**os.environ, "THINWIRE_CACHE": str(cache_folder())},
            "directory": os.getcwd(),
        }
        self._server = ForkServer.shared()
        with log.open("ab") as output:
            self._lifeline = self._server.fork(job, output)
        with self._lifeline:
            try:
                yield
            finally:
                with (
                    suppress(OSError),
                    socket.socket(fileno=os.dup(self._lifeline.fileno())) as end,
                ):
                    end.shutdown(socket.SHUT_WR)
                self._lifeline.poll(_END_SECONDS)

    def is_running(self) -> bool:
        """Whether the run's server still has its end of the lifeline, on which it never writes."""
        return not self._lifeline.poll()

    @property
    def handles(self) -> list[Any]:
        """The lifeline."""
        return [self._lifeline]

    def cause_of_end(self, output: bytes) -> str:
        """Also look at what the fork server has printed."""
        return super().cause_of_end(output + self._server.last_words())


def preload() -> None:
    """Import what the two apps would, without running anything in TensorFlow."""
    for module in ("fl_app.server_app", "fl_app.client_app", "clients.keras_learner"):
        import_module(module)


def run_job(job: dict[str, Any], lifeline: Connection) -> None:
    """Be the server of one run, in a forked process that has its own process group."""
    from fl_app import server_app

    os.environ.update(job["environment"] | {"KERAS_BACKEND": os.environ["KERAS_BACKEND"]})
    os.chdir(job["directory"])
    sys.path[:] = job["path"]
    run_id = secrets.randbits(62)
    run_config = job["run_config"]
    act_as_server(run_id)

    def end_with_launcher() -> None:
        lifeline.poll(None)
        shutil.rmtree(run_config["launcher-dir"], ignore_errors=True)
        os.killpg(0, signal.SIGKILL)

    if run_config["federation"]:
        grid = federation.stream_grid(load_config(run_config), send_code=job["send_code"])
    else:
        grid = _local_grid(job, run_id, lifeline)
    threading.Thread(target=end_with_launcher, daemon=True).start()
    server_app.app(grid, Context(run_id, 0, {}, RecordDict(), run_config))


def _local_grid(job: dict[str, Any], run_id: int, lifeline: Connection) -> LocalGrid:
    """Return the grid of a simulation, whose workers this forks."""
    from fl_app.client_app import app

    resources = Resources(**job["resources"])

    def prepare_worker(number: int) -> None:
        lifeline.close()
        np.random.seed()  # Or a user's code would draw the same numbers in every worker.
        threadpool_limits(1)  # As in Ray's workers: sums depend on the number of threads.
        if resources.gpus:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            cards = visible.split(",") if visible else range(resources.gpus)
            os.environ["CUDA_VISIBLE_DEVICES"] = str(cards[number % resources.gpus])

    size = {"nodes": job["nodes"], "workers": resources.workers}
    return LocalGrid(app, run_id, job["run_config"], **size, prepare_worker=prepare_worker)
