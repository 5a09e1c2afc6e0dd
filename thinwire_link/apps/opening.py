"""The start of an app's run: asks what nodes have of the first model, and packs the rest."""

import logging
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message, MessageType, RecordDict
from flwr.common import Parameters
from flwr.serverapp import Grid

from thinwire_link.common import records
from thinwire_link.common.records import Weights
from thinwire_link.protocol import first_model, frames

MAX_ASKED = 8
"""So many nodes are asked. Another one that lacks more than they do gets the whole model."""

_log = logging.getLogger("flwr")


@dataclass(frozen=True)
class Opening:
    """The model that a run starts from, the payload for its nodes, and what asking them took."""

    model: Weights
    payload: bytes = b""
    bytes_up: int = 0
    bytes_down: int = 0


def open_run(model: Weights, grid: Grid, timeout: float, *, exact: bool) -> Opening:
    """Return the start of a run, for which what nodes lack is rounded unless it must be `exact`."""
    deadline = time.monotonic() + timeout
    while not (nodes := list(grid.get_node_ids())[:MAX_ASKED]) and time.monotonic() < deadline:
        time.sleep(0.2)
    frame = frames.DownFrame(0, 0, 0, probe=True).to_bytes()
    probes = [Message(frames.with_frame(RecordDict(), frame), n, MessageType.TRAIN) for n in nodes]
    contents = [
        r.content for r in grid.send_and_receive(probes, timeout=timeout) if r.has_content()
    ]
    answers = [frames.frame_of(c) if frames.frame_size(c) else b"" for c in contents] or [b""]
    limit = 64 * len(model)
    held = [{data[n : n + 4] for n in range(0, min(len(data), limit), 4)} for data in answers]
    crcs = zip(model, first_model.checksums(model), strict=True)
    lacking = {name for name, crc in crcs if not all(crc in own for own in held)}
    traffic = sum(map(len, answers)), len(frame) * len(nodes)
    if not lacking:
        _log.info("Compressed: the nodes have the first model, so it is not sent.")
        return Opening(model, b"", *traffic)
    start = model if exact else model | {name: first_model.rounded(model[name]) for name in lacking}
    payload = first_model.pack(start, lacking)
    _log.info(
        "Compressed: the nodes lack %d of the first model's %d arrays, which take %d bytes.",
        *(len(lacking), len(model), len(payload)),
    )
    if changed := [name for name in lacking if not np.array_equal(start[name], model[name])]:
        error = max(
            np.linalg.norm((start[n] - model[n]).astype(float))
            / np.linalg.norm(model[n].astype(float))
            for n in changed
        )
        _log.warning(
            "Compressed: the run starts from the first model with %d matrices rounded, each by at "
            'most %.1f%% of its norm. To start from every bit, pass first_model="exact".',
            *(len(changed), 100 * error),
        )
    return Opening(start, payload, *traffic)


def wrapped(strategy: Any) -> list[Any]:
    """Return a strategy, and those within it."""
    inner = getattr(strategy, "__dict__", {}).get("strategy")
    return [strategy, *(wrapped(inner) if inner else ())]


def replace_copies(strategy: Any, old: ArrayRecord, new: ArrayRecord) -> None:
    """Give a strategy that was built with the `old` first model, as `FedAdam` is, the `new` one."""
    before, tensors = list(records.views(old).values()), [array.data for array in old.values()]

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
