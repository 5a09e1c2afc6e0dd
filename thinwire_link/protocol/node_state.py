"""What a node's end of a link keeps in `context.state`, as Flower's records."""

from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from thinwire_link.common import records
from thinwire_link.protocol.damping import Damper
from thinwire_link.protocol.feedback import ErrorFeedback
from thinwire_link.replica import Replica

SHARED_MODEL = "link.model"
RESIDUAL = "link.residual"
_ARRAYS = (RESIDUAL, "link.curvature", "link.last")
_NUMBERS = "link.numbers"
_DATA = "link.bytes"
_DAMPER = ("gain", "level", "lowest", "push", "pull", "watched")


def _numbers(state: RecordDict) -> dict[str, Any]:
    return dict(state.get(_NUMBERS, {}))


def data(state: RecordDict, key: str) -> bytes:
    """Return the bytes that were kept under a key, or none."""
    return cast(bytes, state.config_records.get(_DATA, ConfigRecord()).get(key, b""))


def keep_data(state: RecordDict, **values: bytes) -> None:
    """Keep bytes under their keys."""
    state[_DATA] = ConfigRecord({**state.config_records.get(_DATA, {}), **values})


def replica(state: RecordDict) -> Replica | None:
    """Return the node's replica of the shared model, if it has one."""
    if SHARED_MODEL not in state:
        return None
    model = records.views(records.part(state, SHARED_MODEL, ArrayRecord))
    return Replica(model, int(_numbers(state)["version"]), data(state, "memory"))


def keep_replica(state: RecordDict, new: Replica) -> None:
    """Replace the node's replica."""
    state[SHARED_MODEL] = records.to_record(new.model)
    state[_NUMBERS] = MetricRecord(_numbers(state) | {"version": new.version})
    keep_data(state, memory=new.memory)


def feedback(state: RecordDict) -> ErrorFeedback:
    """Return the uplink's error feedback."""
    residual, curvature, last = (
        list(records.views(records.part(state, key, ArrayRecord)).values()) for key in _ARRAYS
    )
    numbers = _numbers(state)
    damper = Damper(**{key: numbers[key] for key in _DAMPER if key in numbers}, last=last)
    return ErrorFeedback(residual, numbers.get("weight", 1.0), curvature, damper)


def keep_feedback(state: RecordDict, new: ErrorFeedback) -> None:
    """Replace the uplink's error feedback."""
    for key, arrays in zip(_ARRAYS, (new.residual, new.curvature, new.damper.last), strict=True):
        if arrays:
            state[key] = records.to_record({str(n): array for n, array in enumerate(arrays)})
        else:
            state.pop(key, None)
    numbers = {key: getattr(new.damper, key) for key in _DAMPER} | {"weight": new.weight}
    state[_NUMBERS] = MetricRecord(_numbers(state) | numbers)
