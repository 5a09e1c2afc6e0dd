"""How a run reaches the devices of a federation: through its `thinwire server`."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from clients.models import saved
from fl_app.config import Config
from fl_app.federation.folders import server_folder
from fl_app.grids.hub_client import HubClient
from fl_app.grids.stream_grid import StreamGrid
from fl_app.server import bundle
from thinwire_link.common import notation
from thinwire_link.common.errors import FederationError, InputError

_START_SECONDS = 10
"""The time for a server that was started just before the run."""


def wait_for_server(config: Config) -> None:
    """Return once the federation's `thinwire server` answers, or raise `InputError`."""
    folder = server_folder(config.path(config.federation))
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


def stream_grid(config: Config, *, send_code: bool) -> Grid:
    """Return the grid to the federation's devices."""
    hub = HubClient(server_folder(config.path(config.federation)))
    own_code = partial(_written, bundle.add_code) if send_code else dict
    return StreamGrid(hub, lambda named: _written(partial(_add_code, config, named)), own_code)


def _add_code(config: Config, named: dict[str, Any], app: Path) -> None:
    """Write the user's modules that some settings name."""
    bundle.add_own_modules(app, named | {"base-dir": config.base_dir})
    if notation.is_path(model := named.get("model", "")):
        saved.add_to_bundle(config.path(model), app)


def _written(write: Callable[[Path], None]) -> dict[str, bytes]:
    """Return the modules that a function writes into a folder."""
    with tempfile.TemporaryDirectory() as scratch:
        app = Path(scratch)
        write(app)
        return {path.relative_to(app).as_posix(): path.read_bytes() for path in app.rglob("*.py")}
