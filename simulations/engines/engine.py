"""What an engine is: a way to run the ServerApp and the ClientApp with a `Grid` between them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from fl_app.config import Config
from simulations.engines.resources import Resources
from thinwire_link.common.errors import one_line


@dataclass
class Engine(ABC):
    """One start of an engine, for one run or several. Making it checks that it can be started.

    Args:
        config: The settings of the run with the most nodes at work.
        workers: The number of worker processes; by default, what the machine allows.
        send_code: Whether a federation's devices get thinwire's code from this machine.
    """

    runs_per_start: ClassVar[int] = 1
    config: Config
    nodes: int
    workers: int | None = None
    send_code: bool = False

    @abstractmethod
    def started(self, run_configs: Sequence[dict[str, Any]], log: Path) -> AbstractContextManager:
        """Make the runs in order, with their output in `log`. The block's end ends them."""

    @abstractmethod
    def is_running(self) -> bool:
        """Whether the runs are still being made."""

    @property
    def handles(self) -> list[Any]:
        """What `select` finds readable as soon as the runs have ended, if there is such a thing."""
        return []

    def check_start(self) -> None:  # noqa: B027
        """Raise `FederationError` if the engine, which has not begun its first run, never will."""

    def cause_of_end(self, output: bytes) -> str:
        """Return why the engine has ended before its runs did, given what it has printed."""
        text = re.sub(r"\x1b\[[0-9;]*m", "", output.decode(errors="replace"))
        if raised := re.search(r"^[\w.]*(?:Error|Exception)\b.*", text, re.MULTILINE):
            return f"the engine stopped: {one_line(raised[0])}"
        return "the engine stopped without a cause; the system may have ended it for lack of memory"

    @property
    def resources(self) -> Resources:
        """The workers of a simulation on this machine."""
        busy_nodes = self.config.active(self.nodes) + self.config.delayed_nodes
        return Resources.of_this_machine(busy_nodes, self.config.threads, self.workers)
