"""The start of an app's run: asks what nodes have of the first model, and packs the rest."""

import logging
import time
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message, MessageType, RecordDict
from flwr.common import Parameters
from flwr.serverapp import Grid

from thinwire_link.common import records
from thinwire_link.protocol import first_model, frames
from thinwire_link.server.link import ServerLink

MAX_ASKED = 8
"""So many nodes are asked. Another one that lacks more than they do gets the whole model."""

_log = logging.getLogger("flwr")


def introduce(link: ServerLink, grid: Grid, timeout: float, *, rounding: bool) -> None:
    """Have a link that has just started send its nodes only the arrays that they lack.

    With `rounding`, the link starts again from a model in which those arrays are rounded.
    """
    model = link.shared.model
    lacking = _lacking(link, grid, timeout)
    if not lacking:
        _log.info("Compressed: the nodes have the first model, so it is not sent.")
        return
    start = model | {name: first_model.rounded(model[name]) for name in lacking if rounding}
    payload = first_model.pack(start, lacking)
    link.start(start, payload)
    _log.info(
        "Compressed: the nodes lack %d of the first model's %d arrays, which take %d bytes.",
        *(len(lacking), len(model), len(payload)),
    )
    errors = [
        np.linalg.norm((start[name] - old).astype(float)) / np.linalg.norm(old.astype(float))
        for name, old in model.items()
        if not np.array_equal(start[name], old)
    ]
    if errors:
        _log.warning(
            "Compressed: the run starts from the first model with %d matrices rounded, each by at "
            'most %.1f%% of its norm. To start from every bit, pass first_model="exact".',
            *(len(errors), 100 * max(errors)),
        )


def _lacking(link: ServerLink, grid: Grid, timeout: float) -> set[str]:
    """Ask some nodes for the checksums of their first model. Return the arrays that one lacks."""
    deadline = time.monotonic() + timeout
    while not list(grid.get_node_ids()) and time.monotonic() < deadline:
        time.sleep(0.2)
    frame = frames.DownFrame(0, 0, 0, probe=True).to_bytes()
    nodes = list(grid.get_node_ids())[:MAX_ASKED]
    probes = [Message(frames.with_frame(RecordDict(), frame), n, MessageType.TRAIN) for n in nodes]
    replies = [r for r in grid.send_and_receive(probes, timeout=timeout) if r.has_content()]
    answers = [frames.frame_of(r.content) if frames.frame_size(r.content) else b"" for r in replies]
    link.bytes_down += len(frame) * len(nodes)
    link.bytes_up += sum(map(len, answers))
    model = link.shared.model
    limit = 64 * len(model)
    held = [{data[n : n + 4] for n in range(0, min(len(data), limit), 4)} for data in answers]
    common = set.intersection(*held) if held else set()
    crcs = zip(model, first_model.checksums(model), strict=True)
    return {name for name, crc in crcs if crc not in common}


def wrapped(strategy: Any) -> list[Any]:
    """Return a strategy, and those within it."""
    inner = getattr(strategy, "__dict__", {}).get("strategy")
    return [strategy, *(wrapped(inner) if inner else ())]


def replace_copies(strategy: Any, old: ArrayRecord, new: ArrayRecord) -> None:
    """Give a strategy that was built with the `old` first model, as `FedAdam` is, the `new` one."""
    before = list(records.views(old).values())
    tensors = [array.data for array in old.values()]

    def is_list(value: Any) -> bool:
        pairs = zip(value, before, strict=False) if isinstance(value, list) else ()
        same = [isinstance(a, np.ndarray) and np.array_equal(a, b) for a, b in pairs]
        return bool(same) and all(same) and len(value) == len(before)

    for part in wrapped(strategy):
        for name, value in list(vars(part).items()):
            if isinstance(value, ArrayRecord) and value == old:
                setattr(part, name, new.copy())
            elif isinstance(value, Parameters) and value.tensors == tensors:
                setattr(part, name, Parameters([a.data for a in new.values()], value.tensor_type))
            elif is_list(value):
                setattr(part, name, new.to_numpy_ndarrays())
