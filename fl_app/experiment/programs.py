"""When a node trains with LiteRT, and where the server and the device keep its program."""

import contextlib
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from flwr.app import ConfigRecord, RecordDict

from clients.lite.program import Program
from fl_app import atomic
from thinwire_link.common import records
from thinwire_link.common.errors import InputError

if TYPE_CHECKING:
    from clients.keras_learner import KerasLearner

ACTION = "program"
"""Of the query that brings a device the program, or tells it that it has the right one."""
NONE_KEPT = "none"
TO_INSTALL = "install it there with pip install './device[tensorflow]'"


def runs_litert(runtime: str) -> bool:
    """Whether a node on this machine trains with LiteRT, under a value of the setting `runtime`."""
    return runtime == "litert" or (runtime == "auto" and not find_spec("tensorflow"))


def write(path: Path, program: Program) -> None:
    """Keep a program."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(path) as draft:
        draft.write_bytes(program.data)


def made(learner: "KerasLearner", recipe: str, samples: tuple, kept: Path | None) -> Program:
    """Convert a Keras learner's model, unless the `kept` program still passes the check."""
    from clients.lite import conversion

    with contextlib.suppress(OSError, ValueError):
        if kept and (program := Program.read(kept.read_bytes())).header.recipe == recipe:
            conversion.check(program, learner, *samples)
            return program
    program = conversion.converted(learner, recipe, *samples)
    if kept:
        write(kept, program)
    return program


def as_content(program: Program, held: str) -> RecordDict:
    """Return the message for a device that holds the program with this digest."""
    data = b"" if held == program.digest else program.data
    return RecordDict({ACTION: ConfigRecord({ACTION: data})})


def from_content(content: RecordDict) -> Program | None:
    """Return the program in an untrusted message, or None if the device is to keep its own."""
    data = records.part(content, ACTION, ConfigRecord).get(ACTION)
    if not isinstance(data, bytes):
        raise InputError("the model's program is missing")
    return Program.read(data) if data else None
