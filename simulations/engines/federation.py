"""The engine of a federation: the ServerApp in a process of this machine, with a `StreamGrid`."""

import io
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from clients.models import saved
from fl_app.config import load_config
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
    with tempfile.TemporaryDirectory() as scratch:
        app, data = Path(scratch), io.BytesIO()
        if job["send_code"]:
            bundle.add_code(app)
        bundle.add_own_modules(app, job["run_config"])
        if notation.is_path(config.model):
            saved.add_to_bundle(config.path(config.model), app)
        files = sorted(app.rglob("*.py"))
        with zipfile.ZipFile(data, "w") as archive:
            for path in files:  # Without dates, so that devices can tell files that they have.
                name = zipfile.ZipInfo(path.relative_to(app).as_posix())
                archive.writestr(name, path.read_bytes(), zipfile.ZIP_DEFLATED, 9)
    hub = HubClient(server_folder(config.path(config.federation)))
    return StreamGrid(hub, data.getvalue() if files else b"")
