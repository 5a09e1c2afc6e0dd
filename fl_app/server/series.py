"""Many runs within one `flwr run`, so that a sweep starts Ray and TensorFlow only once."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fl_app.server.grid import RunGrid, WorkerDiedError

CONFIGURE, SETTINGS = "query.configure", "settings"
"""The message that starts a node afresh, and where it and the node's state have the new config."""
_PATIENCE_SECONDS = 600


def write(path: Path, nodes: int, configs: list[dict[str, Any]]) -> None:
    """Write the file that the setting `series` names."""
    path.write_text(json.dumps({"nodes": nodes, "configs": configs}), encoding="utf-8")


def run(path: Path, grid: Grid, make: Callable[[Grid, dict[str, Any]], str]) -> None:
    """`make` each run, which returns its status. Go on past a failure, unless a worker died."""
    series, shared = json.loads(path.read_bytes()), RunGrid(grid)
    with shared.housekeeping():
        for values in series["configs"]:
            _configure(shared, values, series["nodes"])
            try:
                if make(shared, values) == "interrupted":
                    return
            except WorkerDiedError:
                raise
            except Exception:  # The run's folder has its cause.
                continue


def _configure(grid: RunGrid, values: dict[str, Any], nodes: int) -> None:
    """Have all nodes forget the last run, once none is at work for it."""
    grid.collect(grid.unanswered, _PATIENCE_SECONDS)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while len(ids := list(grid.get_node_ids())) < nodes and time.monotonic() < deadline:
        time.sleep(0.1)
    content = RecordDict({SETTINGS: ConfigRecord(values)})
    messages = [Message(content, node, CONFIGURE) for node in ids]
    replies = grid.send_and_receive(messages, timeout=_PATIENCE_SECONDS)
    if grid.unanswered or sum(reply.has_content() for reply in replies) < nodes:
        raise WorkerDiedError("the workers did not all take the next run's settings")
