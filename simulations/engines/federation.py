"""The engine of a federation: the ServerApp in a process of this machine, with a `StreamGrid`."""

import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from clients.models import saved
from fl_app.config import Config, load_config
from fl_app.federation.folders import server_folder
from fl_app.grids.hub_client import HubClient
from fl_app.grids.stream_grid import StreamGrid
from simulations.engines import bundle
from simulations.engines.local import LocalEngine
from thinwire_link.common import notation
from thinwire_link.common.errors import FederationError, InputError

_START_SECONDS = 10
"""The time for a server that was started just before the run."""


class FederationEngine(LocalEngine):
    """Runs on the devices of a running `thinwire server`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        folder = server_folder(self.config.path(self.config.federation))
        deadline = time.monotonic() + _START_SECONDS
        while True:
            try:
                HubClient(folder).close()
                return
            except FederationError:
                if time.monotonic() > deadline:
                    cause = f"its server is not running here; start thinwire server {folder}"
                    raise InputError(f"federation: {cause}") from None
            time.sleep(0.1)

    def grid_options(self) -> dict[str, Any]:
        """Name `stream_grid`."""
        return {"maker": [__name__, stream_grid.__name__], "send_code": self.send_code}


def stream_grid(job: dict[str, Any], *_: Any) -> Grid:
    """Return the grid for a run's process."""
    config = load_config(job["run_config"])
    hub = HubClient(server_folder(config.path(config.federation)))
    return StreamGrid(hub, partial(_code, config, send_code=job["send_code"]))


def _code(config: Config, named: dict[str, Any], *, send_code: bool) -> dict[str, bytes]:
    """Return the user's modules that some settings name, and with `send_code` thinwire's own."""
    with tempfile.TemporaryDirectory() as scratch:
        app = Path(scratch)
        if send_code:
            bundle.add_code(app)
        bundle.add_own_modules(app, named | {"base-dir": config.base_dir})
        if notation.is_path(named.get("model", "")):
            saved.add_to_bundle(config.path(config.model), app)
        return {path.relative_to(app).as_posix(): path.read_bytes() for path in app.rglob("*.py")}
