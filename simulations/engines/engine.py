"""What an engine is: a way to run the ServerApp and the ClientApp with a `Grid` between them."""

import re
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fl_app.config import Config
from simulations.engines.resources import Resources
from thinwire_link.common.errors import one_line


@dataclass
class Engine(ABC):
    """One start of an engine, for one run.

    Args:
        workers: The number of worker processes; by default, what the machine allows.
        send_code: Whether a federation's devices get thinwire's code from this machine.
    """

    config: Config
    nodes: int
    workers: int | None = None
    send_code: bool = False

    def check(self) -> None:  # noqa: B027
        """Raise `InputError` if the engine cannot be started. The run has no folder yet."""

    @abstractmethod
    def started(self, run_config: dict[str, Any], log: Path) -> AbstractContextManager:
        """Make the run, with its output in `log`. The block's end ends it."""

    @abstractmethod
    def is_running(self) -> bool:
        """Whether the run is still being made."""

    @property
    def handles(self) -> list[Any]:
        """What `select` finds readable as soon as the run has ended, if there is such a thing."""
        return []

    def check_start(self) -> None:  # noqa: B027
        """Raise `FederationError` if the engine, which has not begun its run, never will."""

    def cause_of_end(self, output: bytes) -> str:
        """Return why the engine has ended before its run did, given what it has printed."""
        text = re.sub(r"\x1b\[[0-9;]*m", "", output.decode(errors="replace"))
        if raised := re.search(r"^[\w.]*(?:Error|Exception)\b.*", text, re.MULTILINE):
            return f"the engine stopped: {one_line(raised[0])}"
        return "the engine stopped without a cause; the system may have ended it for lack of memory"

    @property
    def resources(self) -> Resources:
        """The workers of a simulation on this machine."""
        busy_nodes = self.config.active(self.nodes) + self.config.delayed_nodes
        return Resources.of_this_machine(busy_nodes, self.config.threads, self.workers)
