"""Many runs within one of Flower's, so that Ray and TensorFlow start only once."""

import json
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fl_app import run_folder
from fl_app.server.grids import WrappingGrid
from thinwire_link.common.errors import FederationError

CONFIGURE, SETTINGS = "query.configure", "settings"
"""The message that starts a node afresh, and where it and the node's state have the new config."""
_PATIENCE_SECONDS = 600
_log = logging.getLogger("flwr")


class WorkerDiedError(FederationError):
    """No later run can be made with these workers either."""


class _SeriesGrid(WrappingGrid):
    """Knows which messages are still out when a run ends."""

    def __init__(self, grid: Grid) -> None:
        super().__init__(grid)
        self._out: set[str] = set()

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        self._out.update(ids := list(self._grid.push_messages(messages)))
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        replies = list(self._grid.pull_messages(message_ids))
        self._out -= {reply.metadata.reply_to_message_id for reply in replies}
        return replies

    def configure(self, values: dict[str, Any], nodes: int) -> None:
        """Have all nodes forget the last run, once none is at work for it."""
        self.collect(self._out, _PATIENCE_SECONDS)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while len(ids := list(self.get_node_ids())) < nodes and time.monotonic() < deadline:
            time.sleep(0.1)
        content = RecordDict({SETTINGS: ConfigRecord(values)})
        messages = [Message(content, node, CONFIGURE) for node in ids]
        replies = self.send_and_receive(messages, timeout=_PATIENCE_SECONDS)
        if self._out or sum(reply.has_content() for reply in replies) < nodes:
            raise WorkerDiedError("the workers did not all take the next run's settings")


def write(path: Path, nodes: int, configs: list[dict[str, Any]]) -> None:
    """Write the file that the setting `series` names."""
    path.write_text(json.dumps({"nodes": nodes, "configs": configs}), encoding="utf-8")


def run(path: Path, grid: Grid, make: Callable[[Grid, dict[str, Any]], str]) -> None:
    """`make` each run, which returns its status. Go on past a failure, unless a worker died."""
    series, steady = json.loads(path.read_bytes()), _SeriesGrid(grid)
    for values in series["configs"]:
        steady.configure(values, series["nodes"])
        with _logging_to(Path(values["output-dir"], run_folder.LOG)):
            try:
                if make(steady, values) == "interrupted":
                    return
            except WorkerDiedError:
                raise
            except Exception:
                _log.exception("The run failed")


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setLevel(logging.INFO)
    _log.addHandler(handler)
    try:
        yield
    finally:
        _log.removeHandler(handler)
        handler.close()
